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
from typing import Any, Literal, NamedTuple

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_lab.diagnosis.analysis import prefetch
from pallas_lab.diagnosis.analysis.launches import Call, CannotTell, allocated
from pallas_lab.diagnosis.analysis.touches import (
    COPIES,
    Touch,
    Window,
    is_pipelined,
    touches,
    window,
    without_layouts,
)
from pallas_lab.diagnosis.analysis.tracing import is_plain_jax
from pallas_scan import jaxprs
from pallas_scan.compat import scan_inputs

# KNOWN has its true value. DATA is defined, but comes from memory. MAYBE is undefined or not,
# as the data decides. Each mark above those names one source of undefined values.
KNOWN, DATA, MAYBE = range(3)
MARK = jnp.uint16  # In uint8, the reductions that XLA 0.12.1 fuses on a CPU can return garbage.
Cause = Literal[
    "unwritten", "padding", "masked", "parallel", "overwritten", "dropped", "unawaited", "in use",
    "maybe",
]  # fmt: skip

_MOVES = (
    "broadcast_in_dim", "broadcast_to", "concatenate", "copy", "pad", "reshape", "rev", "slice",
    "split", "squeeze", "stack", "tile", "transpose", "unstack",
)  # fmt: skip
_HINTS = ("multiple_of", "max_contiguous", "layout_cast")
_MATRICES = {"dimension_numbers": (((1,), (0,)), ((), ()))}


class Marked(NamedTuple):
    value: Any  # Meaningless wherever the mark is not KNOWN.
    mark: Any


@dataclasses.dataclass(frozen=True)
class Memory:
    """A Ref of the kernel. A prefetched table has values, and a semaphore has no marks."""

    marks: Any = None
    blame: Callable[[Cause], int] = lambda _: DATA  # The mark that names this Ref and a cause.
    table: Any = None
    held: Marked | None = None  # A constant, for which `run_state` made a Ref.
    buffer: str = ""  # As `Operand.stages`.
    rotates: bool = False  # A Mosaic GPU pipeline hands out its slots in turn, one to a step.
    readers: Any = None  # For each element, the number of the last `wgmma` that read it.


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
        for x in inputs:  # `False & x` and `True | x` are known, whatever x is.
            mark = jnp.where((x.mark == KNOWN) & (x.value == (name == "or")), KNOWN, mark)
    return [mark]


def _value(index: Any) -> Any:
    return index.value if isinstance(index, Marked) else index


def _window(touch: Touch) -> Window:
    shape = touch.ref.marks.shape
    part = window(shape, range(len(shape)), touch, _value)
    if not part.is_box:
        raise CannotTell("a copy, or a transposed Ref, strides or gathers")
    return part


def _overlap(ref: Any, part: Window) -> tuple[Any, list[Any]]:
    """A slice inside the Ref that holds all of the window that is, and how far it was moved."""
    sizes = list(map(min, part.most, ref.shape))
    ends = zip(part.start, sizes, ref.shape, strict=True)
    starts = [jnp.clip(start, 0, n - size) for start, size, n in ends]
    moved = [start - wanted for start, wanted in zip(starts, part.start, strict=True)]
    return tuple(map(pl.ds, starts, sizes)) or ..., moved


def _shifted(marks: Any, axis: int, first: Any, count: int, end: Any, fill: Any) -> Any:
    """`count` entries of an axis from `first` on, with `fill` outside 0 to `end`."""
    index = first + jnp.arange(count)
    inside = jnp.expand_dims((index >= 0) & (index < end), range(1, marks.ndim - axis))
    return jnp.where(inside, jnp.take(marks, index, axis, mode="clip"), jnp.asarray(fill, MARK))


def _fetch(touch: Touch, past_edge: int = DATA) -> Any:
    """The marks in a window that may hang over the edge, or be of a computed size."""
    part, ref = _window(touch), touch.ref.marks
    place, moved = _overlap(ref, part)
    marks = ref[place]
    for axis in part.axes:
        end = jnp.minimum(marks.shape[axis], part.size[axis] - moved[axis])
        marks = _shifted(marks, axis, -moved[axis], part.most[axis], end, past_edge)
    gone = [axis for axis in range(marks.ndim) if axis not in part.axes]
    return marks.transpose(*gone, *part.axes).reshape([part.most[axis] for axis in part.axes])


def _deliver(touch: Touch, marks: Any, *, in_full: bool = False) -> None:
    """The reverse of `_fetch`. `in_full` disregards a computed size."""
    part, ref = _window(touch), touch.ref.marks
    place, moved = _overlap(ref, part)
    old = ref[place]
    gone = [axis for axis in range(old.ndim) if axis not in part.axes]
    marks = marks.reshape((1,) * len(gone) + marks.shape).transpose(np.argsort(gone + part.axes))
    for axis in part.axes:  # Memory is never KNOWN, so here that mark means "not stored to".
        end = marks.shape[axis] if in_full else part.size[axis]
        marks = _shifted(marks, axis, moved[axis], old.shape[axis], end, KNOWN)
    ref[place] = jnp.where(marks == KNOWN, old, marks)


@dataclasses.dataclass(frozen=True)
class _Part:
    """Part of a Ref, with its axes in another order. JAX transposes Refs only in kernels."""

    ref: Any
    order: list[int]

    def __getitem__(self, _: Any) -> Any:
        return self.ref[...].transpose(self.order)

    def __setitem__(self, _: Any, value: Any) -> None:
        self.ref[...] = value.transpose(np.argsort(self.order))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.ref.shape[axis] for axis in self.order)


def _indexed(ref: Any, touch: Touch) -> _Part:
    """The touched part of a Ref of this shape."""
    order = list(range(len(ref.shape)))
    for transform in without_layouts(touch.transforms):
        if hasattr(transform, "permutation"):
            order = [order[axis] for axis in transform.permutation]
        elif len(indices := getattr(transform, "indices", ())) == len(order):
            indices = jax.tree.map(_value, indices, is_leaf=lambda x: isinstance(x, Marked))
            ref = ref.at[tuple(indices[i] for i in np.argsort(order))]
            kept = [a for a, i in zip(order, indices, strict=True) if isinstance(i, pl.Slice)]
            gathered = len(kept) != len(ref.shape)
            if gathered and order != sorted(order):
                raise CannotTell("a transposed Ref is gathered from")
            order = list(range(len(ref.shape))) if gathered else [*map(sorted(kept).index, kept)]
        else:
            raise CannotTell("a Ref is reshaped or aliased")
    return _Part(ref, order)


class Shadow:
    """One program of a kernel.

    `steering` collects the marks of its indices and conditions, and `spoiled` the mark of a
    buffer that is written to while the tensor cores read it.
    """

    def __init__(self, call: Call, ids: jax.Array, fresh: Callable[[Any], Memory]) -> None:
        self.call, self.ids, self.fresh = call, ids, fresh
        self.steering, self.spoiled = (jax.new_ref(jnp.asarray(KNOWN, MARK)) for _ in range(2))
        # How many `wgmma`s have been issued, and how many of them a wait has seen finished.
        self._issued, self._finished = (jax.new_ref(jnp.int32(0)) for _ in range(2))

    def run(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr, consts = jaxprs.opened(closed)
        count = len(jaxpr.constvars)
        if len(args) < count + len(jaxpr.invars):  # Else its constants are among the arguments.
            args = [*map(_known, consts), *args]

        def literal(atom: jex.Literal) -> Marked:
            return _known(jnp.asarray(atom.val, _dtype(atom.aval)))

        return jaxprs.evaluate(
            jaxpr, args[:count], args[count:], apply=self._apply, literal=literal
        )

    def _steer(self, *values: Any) -> None:
        marks = [_worst(x.mark) for x in values if isinstance(x, Marked)]
        self.steering[...] = _highest([self.steering[...], *marks])

    def _apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name.removesuffix("_p"), equation.params
        avals = [v.aval for v in equation.outvars]
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(params, inputs)
        if name in jaxprs.CALLS:
            return self.run(params.get("jaxpr", params.get("call_jaxpr")), inputs)
        if name == "run_scoped":
            return self.run(params["jaxpr"], [*inputs, *map(self.fresh, allocated(equation))])
        if name == "run_state" and all(params["is_initialized"]):
            return self._run_state(params["jaxpr"], inputs)
        if name in ("wgmma_wait", "wgmma_accumulator_deref"):
            left = params.get("n", params.get("wait_n")) if params else inputs[0].value
            self._finished[...] = jnp.maximum(self._finished[...], self._issued[...] - left)
        if any(isinstance(x, Memory) for x in inputs):
            return self._on_refs(equation, inputs)
        if name == "mma":
            total, left, right = (x.mark for x in inputs)
            return [_data(avals[0], jnp.maximum(total, _product(_MATRICES, left, right)))]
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

    def _on_refs(self, equation: Any, inputs: list[Any]) -> list[Any]:
        name, avals = equation.primitive.name, [v.aval for v in equation.outvars]
        try:
            used = touches(equation, inputs)
            for touch in used:
                leaves = jax.tree.leaves(touch.transforms, lambda x: isinstance(x, Marked))
                self._steer(touch.mask, *leaves)
            if name in COPIES:
                self._copy(*used, pipelined=is_pipelined(equation), on_tpu=name == "dma_start")
            elif name == "wgmma_ref":
                self._multiply(*used)
            elif used:
                result = self._access(used[0], avals[0] if avals else None)
                return [result] * len(avals)
        except CannotTell:  # The footprint reports that it cannot be followed.
            for x in inputs:
                if isinstance(x, Memory) and x.marks is not None:
                    x.marks[...] = jnp.full(x.marks.shape, DATA, MARK)
        return [_data(aval) for aval in avals]

    def _before_writing(self, touch: Touch) -> None:
        memory = touch.ref
        if memory.readers is not None:
            # JAX's guide promises that only the newest can be running, but it compiles no wait.
            reader = jnp.max(_indexed(memory.readers, touch)[...])
            doubt, fault = memory.blame("unawaited"), memory.blame("in use")
            mark = jnp.where(reader == self._issued[...], fault, doubt)
            mark = jnp.where(reader > self._finished[...], mark, KNOWN).astype(MARK)
            self.spoiled[...] = jnp.maximum(self.spoiled[...], mark)
        if memory.rotates:  # Whatever the other slots hold is now out of date.
            shape = memory.marks.shape
            slot = window(shape, range(len(shape)), touch, _value).start[0]
            mine = lax.broadcasted_iota(jnp.int32, shape, 0) == slot
            memory.marks[...] = jnp.where(mine, memory.marks[...], MARK(memory.blame("unwritten")))

    def _access(self, touch: Touch, aval: Any) -> Marked | None:
        memory, mask = touch.ref, touch.mask
        if memory.held is not None and not touch.transforms and not touch.writes:
            return memory.held  # type: ignore[no-any-return]
        if memory.table is not None:
            value = prefetch.look_up(memory.table, touch.transforms, _value)
            if value is not None:
                indices = (i for indexer in touch.transforms for i in indexer.indices)
                return Marked(value, _highest([i.mark for i in indices if isinstance(i, Marked)]))
        old = DATA
        if memory.marks is not None:
            place = _indexed(memory.marks, touch)
            old = place[...]
            if touch.writes:
                self._before_writing(touch)
                new = _highest([touch.stored.mark, DATA, *([old] if touch.reads else [])])
                new = new if mask is None else _choose(mask, [old, new])
                place[...] = jnp.broadcast_to(new, jnp.shape(old)).astype(MARK)
            elif mask is not None:
                left_out = MARK(memory.blame("masked")) if touch.other is None else touch.other.mark
                old = _choose(mask, [left_out, old])
        return None if aval is None else _data(aval, old)

    def _copy(self, source: Touch, target: Touch, *, pipelined: bool, on_tpu: bool) -> None:
        """A copy that is waited for does the same as one that is over at once."""
        if target.ref.marks is None:
            return
        if source.ref.marks is None:
            raise CannotTell("it copies a table")
        marks = _fetch(source, source.ref.blame("padding") if source.edge == "garbage" else DATA)
        old = _fetch(target)
        common = tuple(map(slice, map(min, marks.shape, old.shape)))  # Sizes may be computed.
        marks, old = marks[common], old[common]
        if target.reads:
            marks = jnp.maximum(marks, old)
        happens = source.mask or _known(jnp.bool(True))
        if pipelined and source.ref.rotates:
            old = jnp.full_like(old, target.ref.blame("dropped"))
        self._before_writing(target)
        # Of a short last block, a TPU's pipeline leaves the rest of the buffer as it was.
        fills_buffer = pipelined and on_tpu and target.ref.buffer == "input"
        _deliver(target, _choose(happens, [old, marks]), in_full=fills_buffer)
        if pipelined and source.ref.buffer == "output":  # The next block starts from nothing.
            blank = jnp.full_like(_fetch(source), source.ref.blame("unwritten"))
            _deliver(source, _choose(happens, [_fetch(source), blank]), in_full=True)

    def _multiply(self, total: Touch, *factors: Touch) -> None:
        self._issued[...] += 1
        marks = []
        for factor in factors:
            if isinstance(factor.ref, Marked):
                marks.append(factor.ref.mark)
                continue
            marks.append(_indexed(factor.ref.marks, factor)[...])
            if factor.ref.readers is not None:
                place = _indexed(factor.ref.readers, factor)
                place[...] = jnp.full(place.shape, self._issued[...])
        place = _indexed(total.ref.marks, total)
        place[...] = jnp.maximum(place[...], _product(_MATRICES, *marks))

    def _run_state(self, body: Any, inputs: list[Any]) -> list[Any]:
        """Every input that is not yet a Ref becomes one, and its last value is an output."""
        refs = [
            x
            if isinstance(x, Memory)
            else Memory(
                jax.new_ref(jnp.maximum(x.mark, DATA)),
                held=None if "Accumulator" in type(variable.aval).__name__ else x,
            )
            for x, variable in zip(inputs, body.invars, strict=True)
        ]
        self.run(body, refs)
        return [
            x if x is ref else Marked(x.value, ref.marks[...])
            for x, ref in zip(inputs, refs, strict=True)
        ]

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
