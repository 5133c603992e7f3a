"""Run a kernel's body on the *marks* of its values: which elements are undefined, and why.

Every value travels with an array of marks of its own shape, and every Ref is replaced by
a Ref of marks. An operation gives each element the highest mark that went into it. Program
ids, counters and masks keep their true values, so a `where` passes on only what it selects.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_lab.analysis import prefetch
from pallas_lab.analysis.launches import Call, CannotTell
from pallas_lab.analysis.tracing import is_plain_jax
from pallas_scan import jaxprs
from pallas_scan.compat import scan_inputs

# KNOWN has its true value. DATA is defined, but comes from memory. MAYBE is undefined or not,
# as the data decides. Each mark above those names one source of undefined values.
KNOWN, DATA, MAYBE = range(3)
MARK = jnp.uint8

_MOVES = (
    "broadcast_in_dim", "broadcast_to", "concatenate", "copy", "pad", "reshape", "rev", "slice",
    "split", "squeeze", "stack", "tile", "transpose", "unstack",
)  # fmt: skip
_HINTS = ("multiple_of", "max_contiguous", "layout_cast")
_UPDATES = ("addupdate", "atomic_rmw")


class Marked(NamedTuple):
    value: Any  # Meaningless wherever the mark is not KNOWN.
    mark: Any


@dataclasses.dataclass(frozen=True)
class Memory:
    """A Ref of the kernel. A prefetched table has values, and a semaphore has no marks."""

    marks: Any = None
    beyond_mask: int = DATA  # The mark of what a masked load leaves out.
    table: Any = None


def _dtype(aval: Any) -> Any:
    """Only whole numbers and booleans steer a kernel, so any other value may be a float32."""
    return aval.dtype if isinstance(aval.dtype, np.dtype) else np.float32


def _known(value: Any) -> Marked:
    return Marked(value, jnp.full(jnp.shape(value), KNOWN, MARK))


def _data(aval: Any, mark: Any = DATA) -> Marked:
    mark = jnp.broadcast_to(jnp.maximum(jnp.asarray(mark, MARK), DATA), aval.shape)
    return Marked(jnp.zeros(aval.shape, _dtype(aval)), mark)


def _highest(marks: Sequence[Any]) -> Any:
    return functools.reduce(jnp.maximum, marks, jnp.asarray(KNOWN, MARK))


def _worst(marks: Any) -> Any:
    return jnp.max(marks, initial=KNOWN)


def _choose(which: Marked, cases: Sequence[Any]) -> Any:
    """The marks of a selection. Where data chooses, an undefined case may or may not be taken."""
    shape = jnp.broadcast_shapes(jnp.shape(which.value), *map(jnp.shape, cases))
    cases = [jnp.broadcast_to(case, shape) for case in cases]
    picked = lax.select_n(jnp.broadcast_to(which.value, shape), *cases)
    least = functools.reduce(jnp.minimum, cases)
    either = jnp.where(least > MAYBE, least, jnp.minimum(_highest(cases), MAYBE))
    return jnp.where(which.mark == KNOWN, picked, jnp.maximum(either, which.mark))


def _product(params: Any, left: Any, right: Any) -> Any:
    """An element of a product takes the highest mark of its row and of its column."""
    (along, _), dims = params["dimension_numbers"], params["dimension_numbers"]
    a, b = (
        jnp.max(m, tuple(axes), keepdims=True, initial=KNOWN).astype(jnp.int32)
        for m, axes in zip((left, right), along, strict=True)
    )
    spread = lax.dot_general(a, jnp.ones_like(b), dims), lax.dot_general(jnp.ones_like(a), b, dims)
    return jnp.maximum(*spread).astype(MARK)


def _marks(equation: Any, inputs: Sequence[Marked]) -> list[Any] | None:
    """The marks of an ordinary operation's results, or None if we have no rule for it."""
    name, params, marks = equation.primitive.name, equation.params, [x.mark for x in inputs]
    shape = equation.outvars[0].aval.shape
    if name in _MOVES:
        return list(jaxprs.bind(equation, marks))
    if name in ("dynamic_slice", "dynamic_update_slice", "gather"):
        arrays = 2 if name == "dynamic_update_slice" else 1
        (moved,) = jaxprs.bind(equation, [*marks[:arrays], *(x.value for x in inputs[arrays:])])
        return [_highest([moved, *map(_worst, marks[arrays:])])]
    if name == "select_n":
        return [_choose(inputs[0], marks[1:])]
    if name == "dot_general":
        return [_product(params, *marks)]
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return [jnp.max(marks[0], tuple(params["axes"]), initial=KNOWN)]
    if name.startswith("cum"):
        return [lax.cummax(marks[0], params["axis"], params["reverse"])]
    alike = all(jnp.ndim(mark) in (0, len(shape)) for mark in marks)
    if not alike or jaxprs.mixes_elements(name) or name.startswith("scatter"):
        return None
    mark = jnp.broadcast_to(_highest(marks), shape)
    if name in ("and", "or") and equation.outvars[0].aval.dtype == bool:
        for x in inputs:  # One known side can settle it.
            mark = jnp.where((x.mark == KNOWN) & (x.value == (name == "or")), KNOWN, mark)
    return [mark]


class Shadow:
    """One program of a kernel. `steering` collects the marks of its indices and conditions."""

    def __init__(self, call: Call, ids: jax.Array, fresh: Callable[[Any], Memory]) -> None:
        self.call, self.ids, self.fresh = call, ids, fresh
        self.steering = jax.new_ref(jnp.asarray(KNOWN, MARK))

    def run(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr, consts = jaxprs.opened(closed)
        args = [*map(_known, consts), *args]
        count = len(jaxpr.constvars)

        def literal(atom: jex.Literal) -> Marked:
            return _known(jnp.asarray(atom.val, _dtype(atom.aval)))

        return jaxprs.evaluate(
            jaxpr, args[:count], args[count:], apply=self._apply, literal=literal
        )

    def _steer(self, *values: Any) -> None:
        marks = [_worst(x.mark) for x in values if isinstance(x, Marked)]
        self.steering[...] = _highest([self.steering[...], *marks])

    def _apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        avals = [v.aval for v in equation.outvars]
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(params, inputs)
        if name in jaxprs.CALLS:
            return self.run(params.get("jaxpr", params.get("call_jaxpr")), inputs)
        if name == "run_scoped":
            inner = params["jaxpr"]
            scoped = [*inner.constvars, *inner.invars][len(inputs) :]
            return self.run(inner, [*inputs, *map(self.fresh, scoped)])
        if any(isinstance(x, Memory) for x in inputs):
            return self._access(name, params, inputs, avals)
        if name in _HINTS:
            return inputs
        if name in ("program_id", "num_programs", "axis_index"):
            axis = self.call.axes.get(params.get("axis", params.get("axis_name")))
            if axis is None:
                return [_data(avals[0])]
            return [
                _known(
                    jnp.int32(self.call.grid[axis]) if name == "num_programs" else self.ids[axis]
                )
            ]
        if name == "broadcasted_iota":
            return [
                _known(lax.broadcasted_iota(params["dtype"], params["shape"], params["dimension"]))
            ]
        plain = all(
            isinstance(v.aval.dtype, np.dtype) for v in (*equation.invars, *equation.outvars)
        )
        if plain and avals and is_plain_jax(equation) and (marks := _marks(equation, inputs)):
            if name == "dot_general":
                return [_data(avals[0], marks[0])]
            values = jaxprs.bind(equation, [x.value for x in inputs])
            return [
                Marked(value, mark.astype(MARK)) for value, mark in zip(values, marks, strict=True)
            ]
        doubt = jnp.minimum(_highest([_worst(x.mark) for x in inputs]), MAYBE)
        return [_data(aval, doubt) for aval in avals]

    def _access(self, name: str, params: Any, inputs: list[Any], avals: list[Any]) -> list[Any]:
        memory, stored, mask, other = inputs[0], None, None, None
        if name in ("get", "swap", "addupdate"):
            stored, rest = (None, inputs[1:]) if name == "get" else (inputs[1], inputs[2:])
            self._steer(*rest)
            indexers = params["tree"].unflatten([x.value for x in rest])
        elif name in ("masked_load", "masked_swap", "atomic_rmw"):
            memory, places, third, fourth = params["args_tree"].unflatten(inputs)
            stored, mask, other = (
                (None, third, fourth) if name == "masked_load" else (third, fourth, None)
            )
            self._steer(mask, *jax.tree.leaves(places, lambda x: isinstance(x, Marked)))
            indexers = params["args_tree"].unflatten([getattr(x, "value", x) for x in inputs])[1]
        else:  # A copy, say. The footprint reports that it cannot be followed.
            for x in inputs:
                if isinstance(x, Memory) and x.marks is not None:
                    x.marks[...] = jnp.full(x.marks.shape, DATA, MARK)
            return [_data(aval) for aval in avals]
        if (
            memory.table is not None
            and (value := prefetch.look_up(memory.table, indexers)) is not None
        ):
            return [_known(value)]
        if memory.marks is None:
            return [_data(aval) for aval in avals]
        if not all(hasattr(indexer, "indices") for indexer in indexers):
            raise CannotTell("a Ref is reshaped, transposed or given a layout")
        place = memory.marks
        for indexer in indexers:
            place = place.at[indexer.indices]
        old = place[...]
        if stored is not None:
            new = _highest([stored.mark, DATA, *([old] if name in _UPDATES else [])])
            new = new if mask is None else _choose(mask, [old, new])
            place[...] = jnp.broadcast_to(new, old.shape).astype(MARK)
        elif mask is not None:
            left_out = jnp.asarray(memory.beyond_mask, MARK) if other is None else other.mark
            old = _choose(mask, [left_out, old])
        return [_data(aval, old) for aval in avals]

    def _cond(self, params: Any, inputs: list[Any]) -> Any:
        """Where data decides, take the last branch: for `pl.when`, the one that does something."""
        index, *args = inputs
        self._steer(index)
        branches = [functools.partial(self.run, branch, args) for branch in params["branches"]]
        taken = jnp.where(index.mark == KNOWN, index.value, len(branches) - 1)
        outputs = lax.switch(taken, branches)
        return [Marked(x.value, jnp.maximum(x.mark, index.mark)) for x in outputs]

    def _scan(self, params: Any, inputs: list[Any]) -> Any:
        consts, carry, rows = scan_inputs(params, inputs)

        def turn(carry: list[Marked], row: list[Marked]) -> Any:
            outputs = self.run(params["jaxpr"], [*consts, *carry, *row])
            return outputs[: len(carry)], outputs[len(carry) :]

        final, stacked = lax.scan(turn, carry, rows, params["length"], params["reverse"])
        return [*final, *stacked]

    def _while(self, params: Any, inputs: list[Any]) -> Any:
        """Where data decides how long it runs, take one turn."""
        a, b = itertools.accumulate((params["cond_nconsts"], params["body_nconsts"]))

        def going(carry: list[Marked], first: bool) -> tuple[Any, Any]:
            (go,) = self.run(params["cond_jaxpr"], [*inputs[:a], *carry])
            self._steer(go)
            return jnp.where(go.mark == KNOWN, go.value, first), go.mark

        def turn(state: Any) -> Any:
            carry = self.run(params["body_jaxpr"], [*inputs[a:b], *state[1]])
            return going(carry, False), carry

        start = (going(inputs[b:], True), inputs[b:])
        (_, mark), final = lax.while_loop(lambda state: state[0][0], turn, start)
        return [Marked(x.value, jnp.maximum(x.mark, mark)) for x in final]
