"""Which elements each program of a kernel reads and writes.

We evaluate only the integer arithmetic of the kernel's body: program ids, loop
counters, indices and masks. Everything loaded from memory stays `UNKNOWN`, except
prefetched scalars and other integers whose values are given. The evaluation is ordinary JAX,
mapped over the programs, so a large grid is quick.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_lab.diagnosis.analysis import prefetch
from pallas_lab.diagnosis.analysis.boxes import Boxes
from pallas_lab.diagnosis.analysis.launches import Call, CannotTell, Operand, allocated, cpu
from pallas_lab.diagnosis.analysis.touches import (
    COPIES,
    Touch,
    Window,
    is_pipelined,
    touches,
    window,
)
from pallas_lab.diagnosis.analysis.tracing import is_plain_jax
from pallas_lab.diagnosis.source import line_of
from pallas_scan import jaxprs
from pallas_scan.compat import scan_inputs

MAX_ACCESSES = 2**23
UNKNOWN: Any = object()
_ALSO_MIXING = ("transpose", "mma", "inline_mgpu")
_PLACES = ("program_id", "axis_index", "iota", "broadcasted_iota")


@dataclasses.dataclass(frozen=True)
class Site:
    """One load, store or end of a copy in the source of a kernel."""

    operand: int
    primitive: str
    reads: bool
    writes: bool
    atomic: bool
    certain: bool  # False under a condition or mask that depends on data.
    dynamic: tuple[bool, ...]  # Per axis: whether the index is computed at run time.
    leaves_garbage: bool  # A masked load with no `other`, or a copy that may pass the edge.
    clips: bool  # A copy that may hang over the edge.
    pipelined: bool
    partner: int | None  # The other end of a copy.
    line: str | None  # Of the reader's source.


@dataclasses.dataclass(frozen=True)
class Access(Site):
    """A site, and every time that it happens."""

    local: Boxes  # In the coordinates of the block, and in order within a program.
    when: np.ndarray  # For each box, a number that grows as its program goes on.
    strays: np.ndarray  # For each box, whether it is outside the `ref.at[...]` that was indexed.


@dataclasses.dataclass(frozen=True)
class Footprint:
    refs: list[Operand]  # The operands, and then all scratch memory. `Access.operand` counts these.
    scoped: dict[Any, int]  # Which of them each variable of a `run_scoped` is.
    accesses: list[Access]
    opaque: dict[int, str]  # Operands that are also used in a way we cannot follow, and how.
    opaque_writes: set[int]
    pointwise: bool  # Stored values depend on the loaded ones alone, element by element.

    def of(self, operand: int) -> list[Access]:
        return [access for access in self.accesses if access.operand == operand]


@dataclasses.dataclass(frozen=True)
class _Ref:
    operand: int


@dataclasses.dataclass(frozen=True)
class _Table:
    values: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Record:
    """Boxes for one site. Loops and the grid each add a leading axis."""

    low: jax.Array
    high: jax.Array
    active: jax.Array
    exact: jax.Array  # False if a mask left something that is not a box.
    strays: jax.Array
    site: Site = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Loop:
    body: list[_Record | _Loop]
    turns: int = dataclasses.field(metadata={"static": True})


def _duration(item: _Record | _Loop) -> int:
    return item.turns * sum(map(_duration, item.body)) if isinstance(item, _Loop) else 1


def _timed(items: Sequence[_Record | _Loop], now: Any) -> Iterator[tuple[Any, np.ndarray]]:
    """Each record, with the time of each turn of the loops around it."""
    for item in items:
        if isinstance(item, _Loop):
            turn = sum(map(_duration, item.body))
            yield from _timed(item.body, np.add.outer(now, turn * np.arange(item.turns)))
        else:
            yield item, np.asarray(now)
        now = now + _duration(item)


def _known(value: Any) -> bool:
    return value is not UNKNOWN and not isinstance(value, _Ref | _Table)


def _is_index(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biu"


def _index(value: Any) -> Any:
    if not _known(value):
        raise CannotTell("an index of it is loaded from memory, or worked out in floats")
    return value


def _coordinates(part: Window) -> list[jax.Array]:
    """The position on each axis of every selected element, by NumPy's indexing rules."""
    start, stride, size, sliced = part.start, part.stride, part.size, part.axes
    if part.is_transposed or not all(isinstance(n, int) for n in size):
        raise CannotTell("it is masked or strided, and also transposed or of a computed size")
    gathered = [axis for axis, s in enumerate(start) if jnp.ndim(s)]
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
        self.scoped: dict[Any, int] = {}
        self.transposes = False
        self.starts = {i: call.starts(call.operands[i]) for i in call.integers or {}}

    def _scratch(self, variable: Any, buffer: Operand) -> Any:
        """The Ref that `run_scoped` makes. A loop may bring us to the same one again."""
        if variable not in self.scoped:
            self.scoped[variable] = len(self.refs)
            self.refs.append(buffer)
        return self._ref(self.scoped[variable])

    def _ref(self, index: int) -> Any:
        return _Ref(index) if self.refs[index].holds_numbers else UNKNOWN

    def program(self, ids: jax.Array) -> tuple[list[_Record | _Loop], jax.Array]:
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
        records: list[_Record | _Loop] = []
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
            scoped = [self._scratch(*pair) for pair in allocated(equation).items()]
            return self.jaxpr(params["jaxpr"], [*inputs, *scoped], active, certain)
        if name == "run_state" and all(params["is_initialized"]):  # Each value becomes a Ref.
            held = [_Table(value) if _known(value) else value for value in inputs]
            return None, *self.jaxpr(params["jaxpr"], held, active, certain)[1:]
        if name in ("swap", "addupdate") and isinstance(inputs[0], _Table):
            raise CannotTell("it stores to a Ref that its indices may come from")
        if name in jaxprs.CALLS:
            return self.jaxpr(jaxprs.called(equation)[0], inputs, active, certain)
        if name == "get" and isinstance(inputs[0], _Table) and all(map(_known, inputs[1:])):
            value = prefetch.look_up(inputs[0].values, params["tree"].unflatten(inputs[1:]))
            return None if value is None else [value], [], False
        if refs:
            try:
                records = self._records(equation, inputs, active, certain)
                return self._loaded(equation, inputs), records, False
            except CannotTell as reason:
                self.opaque.update(dict.fromkeys(refs, str(reason)))
                self.opaque_writes.update(_written(equation, inputs, refs))
                return None, [], False
        return self._arithmetic(equation, inputs), [], False

    def _loaded(self, equation: Any, inputs: list[Any]) -> list[Any] | None:
        """What a load gives, if it is one number of an input whose values are known."""
        if equation.primitive.name != "get" or inputs[0].operand not in self.starts:
            return None
        call, ref = self.call, self.refs[inputs[0].operand]
        (touch,) = touches(equation, inputs)
        part = window(ref.block, ref.axes, touch, _index, wraps=call.wraps)
        if part.axes or not part.is_box:
            return None
        starts = self.starts[inputs[0].operand].reshape(*call.grid, len(ref.shape))
        at = jnp.asarray(starts)[tuple(self.ids)] + jnp.array(part.start, jnp.int32)
        return [jnp.asarray((call.integers or {})[inputs[0].operand])[tuple(at)]]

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
        if name == "broadcast_to":  # JAX 0.10 cannot batch Pallas's own.
            return [jnp.broadcast_to(inputs[0], params["shape"])]
        if not is_plain_jax(equation):
            return None  # An operation that only a kernel compiler knows.
        return list(jaxprs.bind(equation, inputs))

    def _records(self, equation: Any, inputs: list[Any], active: Any, certain: bool) -> Any:
        name, used = equation.primitive.name, touches(equation, inputs)
        indices = equation.invars[{"get": 1, "swap": 2}.get(name, len(inputs)) :]
        if not all(_is_index(index.aval) for index in indices):
            raise CannotTell("an index of it is a float, as `/` gives where `//` was meant")
        ends = [getattr(touch.ref, "operand", None) for touch in used]
        partners = ends[::-1] if name in COPIES else [None] * len(used)
        records = []
        for touch, operand, partner in zip(used, ends, partners, strict=True):
            if operand is None:
                continue
            ref = self.refs[operand]
            part = window(ref.block, ref.axes, touch, _index, wraps=self.call.wraps)
            self.transposes |= part.is_transposed
            if name in COPIES and not part.is_box:
                raise CannotTell("a copy strides or gathers")
            unfilled = name == "masked_load" and touch.mask is not None and touch.other is None
            site = Site(
                operand,
                name,
                reads=touch.reads,
                writes=touch.writes,
                atomic=touch.atomic,
                certain=certain and touch.mask is not UNKNOWN,
                dynamic=tuple(isinstance(start, jax.Array) for start in part.start),
                leaves_garbage=unfilled or touch.edge == "garbage",
                clips=touch.edge != "fault",
                pipelined=is_pipelined(equation),
                partner=partner,
                line=line_of(equation),
            )
            records.append(self._record(site, touch, part, active))
        return records

    def _record(self, site: Site, touch: Touch, part: Window, active: Any) -> _Record:
        mask = True if touch.mask is None or touch.mask is UNKNOWN else touch.mask
        strays = part.leaves_its_view & (touch.mask is None and not site.clips)
        if not part.start or (part.is_box and not jnp.ndim(mask)):
            low, size = (jnp.array(numbers, jnp.int32) for numbers in (part.start, part.size))
            happens = active & mask & (size > 0).all()
            return _Record(low, low + size, happens, jnp.array(True), strays, site)
        positions = _coordinates(part)
        keep = jnp.broadcast_to(mask, positions[0].shape)
        if self.by_element:
            low = jnp.stack(positions, -1).astype(jnp.int32)
            return _Record(low, low + 1, keep & active, jnp.array(True), keep & strays, site)
        low = jnp.stack([p.min(where=keep, initial=2**30) for p in positions])
        high = jnp.stack([p.max(where=keep, initial=-(2**30)) + 1 for p in positions])
        fills = keep.sum() == (high - low).prod()
        may_repeat = site.writes and any(jnp.ndim(start) for start in part.start)
        exact = ~keep.any() | (fills & (not may_repeat))
        return _Record(low, high, keep.any() & active, exact, strays, site)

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
        final = [tracked.get(i, UNKNOWN) for i in range(len(carry))]
        return final, [_Loop(records, length)], jnp.any(cut)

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
        reads: list[_Record | _Loop] = []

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


def _written(equation: Any, inputs: list[Any], refs: list[int]) -> list[int]:
    """Which of its Refs an operation may write to."""
    try:
        used = touches(equation, inputs)
    except CannotTell:
        return refs
    return [touch.ref.operand for touch in used if touch.writes and isinstance(touch.ref, _Ref)]


def _pointwise(jaxpr: Any, tainted: set[Any]) -> bool:
    """Whether no stored value depends on a program id or on a neighbouring element."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        dirty = [not isinstance(v, jex.Literal) and v in tainted for v in equation.invars]
        mixes = jaxprs.mixes_elements(name.removeprefix("mosaic_gpu_")) or name in _ALSO_MIXING
        if mixes or (name in ("swap", "store") and dirty[1]):
            return False
        # A branch's index and a loop's condition decide what runs, so they must not depend on data.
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
        if name in _PLACES or (any(dirty) and name not in ("get", "load", "swap")):
            tainted.update(equation.outvars)
    return True


def _with_buffers_named(refs: list[Operand], accesses: list[Access], operands: int) -> Any:
    """Call each buffer of a pipeline after the array that passes through it."""
    refs = list(refs)
    for access in accesses:
        if access.pipelined and access.partner is not None and access.partner < operands:
            refs[access.operand] = dataclasses.replace(
                refs[access.operand],
                name=f"{refs[access.partner].name} buffer",
                stages="input" if access.writes else "output",
            )
    return refs


def follow(call: Call) -> Footprint:
    """Follow every program through the kernel's body."""
    programs, max_turns, by_element = call.programs, 64, False
    while True:
        walk = _Walk(call, max_turns, by_element)
        with jax.default_device(cpu()):
            traced = jax.jit(jax.vmap(walk.program)).trace(programs)
            shapes = jax.tree.leaves(traced.out_info[0], lambda item: isinstance(item, _Record))
            if sum(math.prod(record.active.shape) for record in shapes) > MAX_ACCESSES:
                raise CannotTell(
                    f"it makes over {MAX_ACCESSES:,} loads and stores; try smaller arrays"
                )
            # Run once: compile fast.
            quickly = {"xla_backend_optimization_level": 0} if cpu() else None
            items, cut_short = jax.device_get(traced.lower().compile(quickly)(programs))
        records = list(_timed(items, 0))
        if cut_short.any():
            max_turns *= 8
            if max_turns > MAX_ACCESSES:
                raise CannotTell("one of its loops does not seem to end")
        elif not all(record.exact.all() for record, _ in records):
            by_element = True
        else:
            break
    accesses = []
    for record, times in records:
        where = record.active.nonzero()
        local = Boxes(where[0], record.low[where].astype(int), record.high[where].astype(int))
        when = np.broadcast_to(times[where[1 : 1 + times.ndim]], len(local))
        accesses.append(
            Access(**vars(record.site), local=local, when=when, strays=record.strays[where])
        )
    return Footprint(
        _with_buffers_named(walk.refs, accesses, len(call.operands)),
        walk.scoped,
        accesses,
        walk.opaque,
        walk.opaque_writes,
        pointwise=not walk.transposes and _pointwise(call.body, set()),
    )


def in_array(accesses: Sequence[Access], starts: np.ndarray) -> Boxes:
    """The regions that these accesses to one operand touch, in its array's coordinates."""
    local = Boxes.join([access.local for access in accesses], starts.shape[1]).merged()
    offset = starts[local.program]
    return Boxes(local.program, local.low + offset, local.high + offset)
