"""Which elements each program of a kernel reads and writes.

We evaluate only the integer arithmetic of the kernel's body: program ids, loop
counters, indices and masks. Everything loaded from memory stays `UNKNOWN`, except
prefetched scalars whose values are given. The evaluation is ordinary JAX, mapped over
the programs, so a large grid is quick.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_lab.analysis import prefetch
from pallas_lab.analysis.boxes import Boxes
from pallas_lab.analysis.launches import Call, CannotTell, Operand, cpu, whole
from pallas_lab.analysis.tracing import is_plain_jax
from pallas_scan import jaxprs
from pallas_scan.compat import scan_inputs

MAX_ACCESSES = 2**23
UNKNOWN: Any = object()

# For each primitive on a Ref: whether it reads, and whether it writes.
_EFFECTS = {
    "get": (True, False),
    "masked_load": (True, False),
    "swap": (False, True),
    "masked_swap": (False, True),
    "addupdate": (True, True),
    "atomic_rmw": (True, True),
}


@dataclasses.dataclass(frozen=True)
class Access:
    """One load or store in the source of a kernel, and every time that it happens."""

    operand: int
    reads: bool
    writes: bool
    atomic: bool
    certain: bool  # False under a condition or mask that depends on data.
    dynamic: tuple[bool, ...]  # Per axis: whether the index is computed at run time.
    leaves_garbage: bool  # A masked load with no `other`.
    local: Boxes  # In the coordinates of the block, and in order within a program.


@dataclasses.dataclass(frozen=True)
class Footprint:
    refs: list[Operand]  # The operands, and then all scratch memory. `Access.operand` counts these.
    accesses: list[Access]
    opaque: dict[int, str]  # Operands that are also used in a way we cannot follow, and how.
    opaque_writes: set[int]
    pointwise: bool  # Stored values depend on the loaded ones alone, element by element.


@dataclasses.dataclass(frozen=True)
class _Ref:
    operand: int


@dataclasses.dataclass(frozen=True)
class _Table:
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Site:
    operand: int
    primitive: str
    certain: bool
    dynamic: tuple[bool, ...]
    leaves_garbage: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Record:
    """Boxes for one site. Loops and the grid each add a leading axis."""

    low: jax.Array
    high: jax.Array
    active: jax.Array
    exact: jax.Array  # False if a mask left something that is not a box.
    site: _Site = dataclasses.field(metadata={"static": True})


def _known(value: Any) -> bool:
    return value is not UNKNOWN and not isinstance(value, _Ref | _Table)


def _is_index(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biu"


def _select(operand: Operand, indexers: Sequence[Any]) -> tuple[list[Any], list[Any], list[int]]:
    """Compose indexers into a start and stride per axis, and the sizes of the axes left."""
    ndim = len(operand.block)
    start: list[Any] = [0] * ndim
    stride, size = [1] * ndim, list(operand.block)
    alive = [axis for axis in range(ndim) if not operand.squeezed[axis]]
    for indexer in indexers:
        if not hasattr(indexer, "indices") or any(jnp.ndim(s) for s in start):
            raise CannotTell("it is reshaped, transposed or gathered from twice")
        for axis, index in zip(list(alive), indexer.indices, strict=True):
            is_slice = isinstance(index, pl.Slice)
            offset = index.start if is_slice else index
            if not _known(offset) or (is_slice and not isinstance(index.size, int)):
                raise CannotTell("it is indexed with values loaded from memory")
            start[axis] = start[axis] + stride[axis] * offset
            if is_slice:
                stride[axis], size[axis] = stride[axis] * index.stride, index.size
            else:
                alive.remove(axis)
    return start, stride, [size[axis] if axis in alive else -1 for axis in range(ndim)]


def _coordinates(start: list[Any], stride: list[int], size: list[int]) -> list[jax.Array]:
    """The position on each axis of every selected element, by NumPy's indexing rules."""
    gathered = [axis for axis, s in enumerate(start) if jnp.ndim(s)]
    sliced = [axis for axis, n in enumerate(size) if n >= 0]
    extra = jnp.broadcast_shapes(*(jnp.shape(start[axis]) for axis in gathered))
    together = gathered and not any(gathered[0] < axis < gathered[-1] for axis in sliced)
    before = sum(axis < gathered[0] for axis in sliced) if together else 0
    shape = [size[axis] for axis in sliced]
    shape[before:before] = extra
    positions = []
    for axis, first in enumerate(start):
        if axis in sliced:
            place = sliced.index(axis)
            place += len(extra) * (place >= before)
            first = first + stride[axis] * lax.broadcasted_iota(jnp.int32, tuple(shape), place)
        elif axis in gathered:
            first = first.reshape(first.shape + (1,) * (len(sliced) - before))
        positions.append(jnp.broadcast_to(first, shape))
    return positions


class _Walk:
    """One pass over a kernel's body, for one symbolic program."""

    def __init__(self, call: Call, max_turns: int, by_element: bool) -> None:
        self.call, self.max_turns, self.by_element = call, max_turns, by_element
        self.opaque: dict[int, str] = {}
        self.opaque_writes: set[int] = set()
        self.refs = [*call.operands, *call.scratch]
        self._scoped: dict[Any, int] = {}

    def _scratch(self, variable: Any) -> Any:
        """The Ref that `run_scoped` makes. A loop may bring us to the same one again."""
        if variable not in self._scoped:
            self._scoped[variable] = len(self.refs)
            self.refs.append(whole("scratch", False, variable))
        return self._ref(self._scoped[variable])

    def _ref(self, index: int) -> Any:
        return _Ref(index) if self.refs[index].holds_numbers else UNKNOWN

    def program(self, ids: jax.Array) -> tuple[list[_Record], jax.Array]:
        self.ids = ids
        body, call = self.call.body, self.call
        refs = [UNKNOWN] * len(body.invars)
        for i, table in enumerate(call.tables or ()):
            refs[i] = _Table(table) if _is_index(table) else UNKNOWN
        for i in range(len(refs) - call.first_ref):
            refs[call.first_ref + i] = self._ref(i)
        _, records, cut_short = self.jaxpr(body, refs, True, True)
        return records, cut_short

    def jaxpr(self, closed: Any, args: Sequence[Any], active: Any, certain: bool) -> Any:
        """Return the outputs, the records, and whether a loop outran `max_turns`."""
        jaxpr, _ = jaxprs.opened(closed)
        consts, count = len(jaxpr.constvars), len(jaxpr.constvars) + len(jaxpr.invars)
        args = [*[UNKNOWN] * (count - len(args)), *args][:count]
        records: list[_Record] = []
        cut_short: Any = False

        def literal(atom: jex.Literal) -> Any:
            return atom.val if _is_index(atom.aval) else UNKNOWN

        def apply(equation: Any, inputs: list[Any]) -> list[Any]:
            nonlocal cut_short
            outputs, more, cut = self.equation(equation, inputs, active, certain)
            records.extend(more)
            cut_short = cut_short | cut
            return outputs or [UNKNOWN] * len(equation.outvars)

        outputs = jaxprs.evaluate(jaxpr, args[:consts], args[consts:], apply=apply, literal=literal)
        return outputs, records, cut_short

    def equation(self, equation: Any, inputs: list[Any], active: Any, certain: bool) -> Any:
        name, params = equation.primitive.name, equation.params
        refs = [value.operand for value in inputs if isinstance(value, _Ref)]
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(params, inputs, active, certain)
        if name == "run_scoped":
            scoped = [*params["jaxpr"].constvars, *params["jaxpr"].invars][len(inputs) :]
            return self.jaxpr(
                params["jaxpr"], [*inputs, *map(self._scratch, scoped)], active, certain
            )
        if name in jaxprs.CALLS:
            return self.jaxpr(jaxprs.called(equation)[0], inputs, active, certain)
        if name == "get" and isinstance(inputs[0], _Table) and all(map(_known, inputs[1:])):
            value = prefetch.look_up(inputs[0].values, params["tree"].unflatten(inputs[1:]))
            return None if value is None else [value], [], False
        if refs:
            try:
                if name not in _EFFECTS:
                    raise CannotTell(f"it is passed to {name}")
                return None, [self._access(name, params, inputs, active, certain)], False
            except CannotTell as reason:
                self.opaque.update(dict.fromkeys(refs, str(reason)))
                self.opaque_writes.update(refs if _EFFECTS.get(name, (True, True))[1] else ())
                return None, [], False
        return self._arithmetic(equation, inputs), [], False

    def _arithmetic(self, equation: Any, inputs: list[Any]) -> list[Any] | None:
        name, params = equation.primitive.name, equation.params
        if name in ("program_id", "num_programs", "axis_index"):
            axis = self.call.axes.get(params.get("axis", params.get("axis_name")))
            if axis is None:
                return None
            return [jnp.int32(self.call.grid[axis]) if name == "num_programs" else self.ids[axis]]
        if name in ("multiple_of", "max_contiguous", "layout_cast"):
            return inputs
        plain = all(map(_known, inputs)) and not equation.effects
        if not plain or not all(_is_index(out.aval) for out in equation.outvars):
            return None
        if name == "broadcasted_iota":
            return [lax.broadcasted_iota(params["dtype"], params["shape"], params["dimension"])]
        if not is_plain_jax(equation):
            return None  # An operation that only a kernel compiler knows.
        return list(jaxprs.bind(equation, inputs))

    def _access(
        self, name: str, params: Any, inputs: list[Any], active: Any, certain: bool
    ) -> _Record:
        mask, garbage = None, False
        if "args_tree" in params:
            ref, indexers, third, fourth = params["args_tree"].unflatten(inputs)
            mask = third if name == "masked_load" else fourth
            garbage = name == "masked_load" and mask is not None and fourth is None
        else:
            ref, indexers = inputs[0], params["tree"].unflatten(inputs[1 + (name != "get") :])
        if mask is UNKNOWN:
            mask, certain = None, False
        start, stride, size = _select(self.refs[ref.operand], indexers)
        site = _Site(
            ref.operand, name, certain, tuple(isinstance(s, jax.Array) for s in start), garbage
        )
        scattered = any(s != 1 for s in stride) or any(jnp.ndim(s) for s in start)
        if not start or (mask is None and not scattered):
            low = jnp.array(start, jnp.int32)
            active = jnp.asarray(active & (0 not in size) & (True if mask is None else mask))
            return _Record(
                low, low + np.abs(np.array(size, np.int32)), active, jnp.array(True), site
            )
        positions = _coordinates(start, stride, size)
        keep = jnp.broadcast_to(True if mask is None else mask, positions[0].shape)
        if self.by_element:
            low = jnp.stack(positions, -1).astype(jnp.int32)
            return _Record(low, low + 1, keep & active, jnp.array(True), site)
        low = jnp.stack([p.min(where=keep, initial=2**30) for p in positions])
        high = jnp.stack([p.max(where=keep, initial=-(2**30)) + 1 for p in positions])
        exact = ~keep.any() | (keep.sum() == (high - low).prod())
        return _Record(low, high, keep.any() & active, exact, site)

    def _cond(self, params: Any, inputs: list[Any], active: Any, certain: bool) -> Any:
        index, *args = inputs
        branches = [
            self.jaxpr(branch, args, active & (index == i), certain)
            if _known(index)
            else self.jaxpr(branch, args, active, False)
            for i, branch in enumerate(params["branches"])
        ]
        outputs = [
            lax.select_n(index, *choices) if all(map(_known, (index, *choices))) else UNKNOWN
            for choices in zip(*(outputs for outputs, _, _ in branches), strict=True)
        ]
        cut_short = jnp.any(jnp.array([cut for _, _, cut in branches]))
        return outputs, [record for _, records, _ in branches for record in records], cut_short

    def _loop(self, turn: Any, carry: list[Any], length: int) -> Any:
        """Scan `turn` over the part of the carry that stays known."""

        def body(tracked: dict[int, Any], _: Any) -> Any:
            new, records, cut = turn([tracked.get(i, UNKNOWN) for i in range(len(carry))])
            return {i: new[i] for i in tracked if _known(new[i])}, (records, cut)

        tracked = {i: value for i, value in enumerate(carry) if _known(value)}
        while len(kept := jax.eval_shape(body, tracked, None)[0]) < len(tracked):
            tracked = {i: tracked[i] for i in kept}
        tracked, (records, cut) = lax.scan(body, tracked, length=length)
        return [tracked.get(i, UNKNOWN) for i in range(len(carry))], records, jnp.any(cut)

    def _scan(self, params: Any, inputs: list[Any], active: Any, certain: bool) -> Any:
        consts, carry, rows = scan_inputs(params, inputs)

        def turn(carry: list[Any]) -> Any:
            return self.jaxpr(
                params["jaxpr"], consts + carry + [UNKNOWN] * len(rows), active, certain
            )

        final, records, cut = self._loop(turn, carry, params["length"])
        return final + [UNKNOWN] * (len(params["jaxpr"].out_avals) - len(final)), records, cut

    def _while(self, params: Any, inputs: list[Any], active: Any, certain: bool) -> Any:
        a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        reads: list[_Record] = []

        def going(carry: list[Any]) -> Any:
            (go,), reads[:], _ = self.jaxpr(
                params["cond_jaxpr"], inputs[:a] + carry, active, certain
            )
            return go

        def turn(carry: list[Any]) -> Any:
            go = going(carry)
            live, sure = (active & go, certain) if _known(go) else (active, False)
            new, records, cut = self.jaxpr(params["body_jaxpr"], inputs[a:b] + carry, live, sure)
            new = [
                jnp.where(go, n, c) if all(map(_known, (go, n, c))) else UNKNOWN
                for n, c in zip(new, carry, strict=True)
            ]
            return new, reads + records, cut

        final, records, cut = self._loop(turn, inputs[b:], self.max_turns)
        unfinished = going(final)
        return final, records, cut | (unfinished & active if _known(unfinished) else False)


def _pointwise(jaxpr: Any, tainted: set[Any]) -> bool:
    """Whether no stored value depends on a program id or on a neighbouring element."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        dirty = [not isinstance(v, jex.Literal) and v in tainted for v in equation.invars]
        if jaxprs.mixes_elements(name) or name == "transpose" or (name == "swap" and dirty[1]):
            return False
        # The leading inputs of a branch or a loop decide what runs, so they must be clean.
        deciding = {"cond": 1, "while": equation.params.get("cond_nconsts")}.get(name, 0)
        carried = len(equation.outvars) * (name == "while")
        if any(dirty[:deciding]) or any(dirty[len(dirty) - carried :]):
            return False
        flags = dirty[deciding:]
        for inner in jex.jaxprs_in_params(equation.params):
            if name == "while" and inner is not jaxprs.opened(equation.params["body_jaxpr"])[0]:
                continue
            variables = [*inner.constvars, *inner.invars]
            tainted.update(v for v, flag in zip(variables, flags, strict=False) if flag)
            if not _pointwise(inner, tainted):
                return False
            dirty = [any(not isinstance(v, jex.Literal) and v in tainted for v in inner.outvars)]
            if name in ("scan", "while") and dirty[0]:
                return False
        if name in ("program_id", "axis_index", "iota") or (any(dirty) and name not in _EFFECTS):
            tainted.update(equation.outvars)
    return True


def follow(call: Call) -> Footprint:
    """Follow every program through the kernel's body."""
    programs, max_turns, by_element = call.programs, 64, False
    while True:
        walk = _Walk(call, max_turns, by_element)
        with jax.default_device(cpu()):
            traced = jax.jit(jax.vmap(walk.program)).trace(programs)
            if sum(math.prod(r.active.shape) for r in traced.out_info[0]) > MAX_ACCESSES:
                raise CannotTell(
                    f"it makes over {MAX_ACCESSES:,} loads and stores; try smaller arrays"
                )
            quickly = {"xla_backend_optimization_level": 0} if cpu() else None  # It runs once.
            records, cut_short = jax.device_get(traced.lower().compile(quickly)(programs))
        if cut_short.any():
            max_turns *= 8
            if max_turns > MAX_ACCESSES:
                raise CannotTell("one of its loops does not seem to end")
        elif not all(record.exact.all() for record in records):
            by_element = True
        else:
            break
    accesses = []
    for record in records:
        site, where = record.site, record.active.nonzero()
        local = Boxes(where[0], record.low[where].astype(int), record.high[where].astype(int))
        atomic = site.primitive == "atomic_rmw"
        accesses.append(
            Access(
                site.operand,
                *_EFFECTS[site.primitive],
                atomic,
                site.certain,
                site.dynamic,
                site.leaves_garbage,
                local,
            )
        )
    return Footprint(
        walk.refs, accesses, walk.opaque, walk.opaque_writes, _pointwise(call.body, set())
    )


def in_array(accesses: Sequence[Access], starts: np.ndarray) -> Boxes:
    """The regions that these accesses to one operand touch, in its array's coordinates."""
    local = Boxes.join([access.local for access in accesses], starts.shape[1]).merged()
    offset = starts[local.program]
    return Boxes(local.program, local.low + offset, local.high + offset)
