"""Choose a back end for a device, and hand it a sweep in the layout that it wants."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import custom_batching

from pallas_scan import chunks, hardware, jaxprs, sharding, trial
from pallas_scan.backends import (
    BACKENDS,
    COMPILERS,
    NO_CPU_COMPILER,
    compiler_for,
    narrow,
    spelled_out,
)
from pallas_scan.hardware import Device
from pallas_scan.plan import Backend, Config, Plan, Refused, given, require
from pallas_scan.reverse_only import not_differentiable
from pallas_scan.shapes import fold, with_axis, without
from pallas_scan.steps.portable import portable
from pallas_scan.sweep import Arrays, Sweep

MAX_AHEAD = 256  # Each load ahead is unrolled, so this bounds the time to compile.
_MANY_CARRIES = 8  # With more carries than this, a thread has no registers for a second lane.
_WIDE = (np.float64, np.int64, np.uint64)
CPU, XLA = BACKENDS["cpu"], BACKENDS["xla"]


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def automatic_backend(device: Device, dtype: Any, caller: str) -> Backend:
    """The back end that runs natively, or `lax.scan` with one warning."""
    if device.platform == "cpu":
        return CPU
    if dtype in _WIDE:
        return XLA
    try:
        return compiler_for(device, trial.SCANS)
    except Refused as reason:
        warn_once(f"{caller} is using lax.scan in place of a kernel: {reason}.")
        return XLA


def should_interpret(interpret: object, obstacle: str | None, *, for_here: bool) -> bool:
    """Settle `interpret`. Native code for a device that is not here may still be traced."""
    if interpret is None:
        return obstacle is not None
    if not isinstance(interpret, bool):
        raise TypeError(f"interpret must be True, False or None, got {interpret!r}.")
    if not interpret and obstacle and for_here:
        raise ValueError(f"interpret=False, but {obstacle}. Pass interpret=None to interpret it.")
    return interpret


def _check_config(config: object, backend: Backend) -> Config:
    if not isinstance(config, Config):
        raise TypeError(
            f"config must be an indrnn_kernels.Config (which is pallas_scan.Config) or None, "
            f"got {config!r}."
        )
    for name in given(config):
        if name not in backend.fields:
            takes = ", ".join(backend.fields) or "no config"
            raise ValueError(f"config.{name} does not apply to {backend}, which takes {takes}.")
    ahead = config.ahead or 1
    require(ahead <= MAX_AHEAD, "ahead", ahead, f"be at most {MAX_AHEAD}")
    return config


def make_plan(
    *arrays: Any,
    dtype: Any,
    caller: str,
    time_axis: int,
    backend: str = "auto",
    interpret: bool | None = None,
    config: Config | None = None,
) -> Plan:
    """Check a caller's options, and settle which kernel runs on these arrays."""
    names = ("auto", *COMPILERS, XLA.name)
    if not isinstance(backend, str) or backend not in names:
        raise ValueError(f"backend must be one of {names}, got {backend!r}.")
    device, traced = hardware.device_for(arrays), hardware.is_traced(arrays)
    chosen = automatic_backend(device, dtype, caller) if backend == "auto" else BACKENDS[backend]
    obstacle, for_here = NO_CPU_COMPILER if chosen is CPU else None, True
    if chosen.module:
        if dtype in _WIDE:
            raise TypeError(
                f"x is {dtype}, which backend={chosen.name!r} lacks. Use backend='xla'."
            )
        if missing := chosen.why_missing():
            raise ValueError(f"backend={chosen.name!r} is not available: {missing}.")
        obstacle = chosen.why_not_native(device, trial.SCANS)
        for_here = device.platform == chosen.platform or not traced
    return Plan(
        backend=chosen,
        device=device,
        time_axis=time_axis,
        interpret=should_interpret(interpret, obstacle, for_here=for_here),
        config=Config() if config is None else _check_config(config, chosen),
        or_cpu=traced and interpret is None and bool(chosen.module) and not obstacle,
        caller=caller,
        automatic=backend == "auto",
    )


def without_kernel(plan: Plan, reason: Refused) -> Plan:
    """Fall back to `lax.scan` with one warning, or for a named back end, say why not."""
    if plan.automatic:
        warn_once(f"{plan.caller} is using lax.scan in place of a kernel: {reason}.")
    elif plan.backend is not XLA:
        raise ValueError(
            f"backend={plan.backend.name!r} cannot run this step: {reason}. "
            "Use backend='auto' or 'xla'."
        )
    return plan.replace(backend=XLA)


def _time_axis_for(plan: Plan, shape: Sequence[int], itemsize: int) -> int:
    """Where the kernel wants time. Moving it to the front turns short rows into lanes."""
    lanes = fold(shape, plan.time_axis)[2]
    return 0 if plan.backend.too_narrow(lanes, itemsize) else plan.time_axis


def blocks(plan: Plan, shape: Sequence[int], dtype: Any) -> Config:
    """The plan's config with nothing left open, for sequences of this shape and dtype."""
    itemsize, steps = np.dtype(dtype).itemsize, shape[plan.time_axis]
    plan = plan.replace(last_axis=without(shape, plan.time_axis)[-1])
    if _time_axis_for(plan, shape, itemsize) != plan.time_axis:
        plan, shape = plan.replace(time_axis=0), (steps, *without(shape, plan.time_axis))
    return plan.backend.blocks(plan, shape, itemsize)


def _whole_shape(plan: Plan, sweep: Sweep, arrays: Arrays) -> tuple[int, ...]:
    axis = plan.time_axis
    states = (without(a.shape, axis) if n in sweep.reads else a.shape for n, a in arrays.items())
    steps = sweep.steps or arrays[sweep.reads[0]].shape[axis]
    return with_axis(np.broadcast_shapes(*states), axis, steps)


def _groups(plan: Plan, sweep: Sweep, shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    """The axes of a sequence in runs, each of which a compiler takes as one axis.

    Usually they are the rows, time and the lanes. But an array that has only some of a run's axes
    must be copied out to all of them. So where a program takes one row, the runs are cut finer.
    """
    axis, shape = plan.time_axis, plan.shape

    def runs(axes: range) -> list[list[int]]:
        def kind(i: int) -> Any:
            return [s[i] > 1 for s in shapes], bool(sweep.sums) and i == len(shape) - 1

        long = [i for i in axes if shape[i] > 1]
        return [list(run) for _, run in itertools.groupby(long, kind)] or [[]]

    rows, lanes = range(axis), range(axis + 1, len(shape))
    if not (plan.backend.broadcasts and plan.config.rows == 1):
        return [list(rows), [axis], list(lanes)]
    last, (width,) = math.prod(shape[i] for i in runs(lanes)[-1]), plan.sizes("lanes")
    fits = last >= width and last % max(width // hardware.WARPGROUP, 1) == 0
    return [*runs(rows), [axis], *(runs(lanes) if fits else [list(lanes)])]


def _fold(plan: Plan, array: jax.Array, groups: Sequence[Sequence[int]]) -> jax.Array:
    """A sequence with an axis for each group. One stays 1 if the kernel can broadcast along it."""
    is_one_number = math.prod(without(array.shape, plan.time_axis)) == 1
    keep = plan.backend.broadcasts and (plan.config.rows == 1 or is_one_number)
    shape = list(array.shape)
    for group in groups:
        if plan.time_axis not in group and not (keep and all(shape[i] == 1 for i in group)):
            for i in group:
                shape[i] = plan.shape[i]
    return jnp.broadcast_to(array, shape).reshape([math.prod(shape[i] for i in g) for g in groups])


def _try_lowering(plan: Plan, sweep: Sweep, arrays: Arrays) -> None:
    """Lower a caller's step now, in a short loop, while a refusal can still be answered."""
    short = plan.replace(config=dataclasses.replace(plan.config, ahead=1))
    shapes = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in arrays.items()}
    try:
        with hardware.standing_in(plan.device):
            launch = jax.jit(functools.partial(plan.backend.launch, short, sweep))
            launch.trace(shapes).lower(lowering_platforms=(plan.device.platform,))
    except Refused:
        raise
    except Exception as error:
        name = jaxprs.failing_operation(error)
        what = f"`{name}`" if name else f"it ({textwrap.shorten(str(error), 160)})"
        raise Refused(f"{plan.backend.title} cannot lower {what}") from error


def _launch_compiled(plan: Plan, sweep: Sweep, arrays: Arrays, itemsize: int) -> Arrays:
    """Hand a compiler its arrays as (rows, time, lanes), or with more axes if `_groups` says so."""
    old, new = plan.time_axis, _time_axis_for(plan, plan.shape, itemsize)
    state = without(plan.shape, old)
    plan = plan.replace(shape=with_axis(state, new, plan.shape[old]), time_axis=new)
    timed = {
        name: jnp.moveaxis(a, old, new) if name in sweep.reads else jnp.expand_dims(a, new)
        for name, a in arrays.items()
    }
    groups = _groups(plan, sweep, [a.shape for a in timed.values()])
    axis, folded = groups.index([new]), {n: _fold(plan, a, groups) for n, a in timed.items()}
    folded = {n: a if n in sweep.reads else a.squeeze(axis) for n, a in folded.items()}
    shape = tuple(math.prod(plan.shape[i] for i in group) for group in groups)
    plan = plan.replace(shape=shape, time_axis=axis)
    if sweep.foreign and not plan.interpret and plan.device.platform == plan.backend.platform:
        _try_lowering(plan, sweep, folded)

    def unfolded(name: str, array: jax.Array) -> jax.Array:
        if name not in sweep.sequences_out:
            return array.reshape(state)
        own = (*state[:-1], 1) if name in sweep.sums else state
        return jnp.moveaxis(array.reshape(with_axis(own, new, array.shape[axis])), new, old)

    return {name: unfolded(name, a) for name, a in plan.backend.launch(plan, sweep, folded).items()}


def _can_sum(plan: Plan) -> bool:
    """A program adds up one row of 128 lanes, which must lie along the last axis."""
    blocks = plan.config.rows or 1, plan.config.lanes or hardware.WARPGROUP
    return blocks == (1, hardware.WARPGROUP) and plan.shape[-1] >= hardware.WARPGROUP


def _launch_in_order(plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    """One kernel, for `plan.shape`."""
    if narrow.is_worth_widening(plan, sweep, arrays):
        return narrow.widened(_launch_in_order, plan, sweep, arrays)
    if sweep.sums and not (plan.backend.saves_memory and _can_sum(plan)):
        return spelled_out.sums(_launch_in_order, plan, sweep, arrays)
    if sweep.every and not plan.backend.saves_memory:
        spell_out = spelled_out.replay if sweep.replay else spelled_out.checkpoints
        return spell_out(_launch_in_order, plan, sweep, arrays)
    if plan.backend is XLA:
        return XLA.launch(plan, sweep, arrays)
    dtype = next((arrays[name].dtype for name in sweep.reads), np.dtype(np.float32))
    lacks = plan.backend.lacks(plan.device)
    replay = sweep.replay and sweep.replay.replace(step=portable(sweep.replay.step, lacks))
    rewritten = sweep.replace(step=portable(sweep.step, lacks), replay=replay)
    plan = plan.replace(
        last_axis=without(plan.shape, plan.time_axis)[-1],
        sequences=max(len(sweep.reads) + len(sweep.writes), plan.sequences),
        operations=sweep.operations,
        one_per_thread=bool(sweep.sums or sweep.every) or len(sweep.carries) > _MANY_CARRIES,
    )
    try:
        sized = plan.replace(config=blocks(plan, plan.shape, dtype))
        if plan.backend is CPU:
            return CPU.launch(sized, rewritten, arrays)
        return _launch_compiled(sized, rewritten, arrays, dtype.itemsize)
    except Refused as reason:
        return _launch_in_order(without_kernel(plan, reason), sweep, arrays)


def _launch(plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    plan = plan.replace(shape=_whole_shape(plan, sweep, arrays))
    if (count := chunks.count_for(plan, sweep)) > 1 and plan.backend is not XLA:
        if sweep.linear:
            return chunks.in_chunks(_launch_in_order, plan, sweep, arrays, count)
        if plan.config.chunks:
            warn_once(
                f"{plan.caller} is ignoring config.chunks and taking the steps in order. Chunks "
                "need a linear step, gain * h + offset for each float32 element of the state, and "
                "this step could not be shown to be one."
            )
    return _launch_in_order(plan, sweep, arrays)


def _launch_on_shards(plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    """Lanes never meet, so each device can run its own, and nothing is sent."""
    if not sharding.mesh_of(arrays):
        return _launch_where_it_runs(plan, sweep, arrays)
    axis, specs = plan.time_axis, []
    for name, array in arrays.items():
        spec = sharding.spec_of(array)
        if name in sweep.reads:
            sharding.check_time(spec, axis)
        specs.append(without(spec, axis) if name in sweep.reads else spec)
    state: list[Any] = []
    for cuts in zip(*specs, strict=True):
        state.append(next((cut for cut in cuts if cut is not None and cut not in state), None))
    sequence = [*state[:axis], None, *state[axis:]]

    def spec_for(name: str) -> Any:
        cuts = zip(sequence if name in sweep.reads else state, arrays[name].shape, strict=True)
        return jax.P(*(cut if n > 1 else None for cut, n in cuts))

    results = dict.fromkeys(sweep.sequences_out, jax.P(*sequence)) | dict.fromkeys(
        sweep.returns, jax.P(*state)
    )
    return sharding.per_shard(
        functools.partial(_launch_where_it_runs, plan, sweep),
        [arrays],
        [{n: spec_for(n) for n in arrays}],
        results,
    )


def _launch_where_it_runs(plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    if not plan.or_cpu or plan.backend is XLA:
        return _launch(plan, sweep, arrays)
    on_cpu = Plan(backend=CPU, device=hardware.CPU, time_axis=plan.time_axis, interpret=True)
    return hardware.where_it_runs(
        arrays,
        native=functools.partial(_launch, plan, sweep),
        on_cpu=functools.partial(_launch, on_cpu, sweep),
    )


def run(plan: Plan, sweep: Sweep, **named: jax.Array | None) -> Arrays:
    """Run a sweep on the arrays that are not None. Under `vmap` it just has more rows."""
    arrays = {name: array for name, array in named.items() if array is not None}
    if plan.backend is XLA:
        return _launch_on_shards(plan, sweep, arrays)

    @custom_batching.custom_vmap
    def launch(arrays: Arrays) -> Arrays:
        return _launch_on_shards(plan, sweep, arrays)

    @launch.def_vmap
    def _(size: int, batched: Sequence[dict[str, bool]], arrays: Arrays) -> Any:
        wide = {n: a if batched[0][n] else a[None] for n, a in arrays.items()}
        inner = plan.replace(time_axis=plan.time_axis + 1, backend=plan.backend if size else XLA)
        results = run(inner, sweep, **wide)
        moving = {name for name in arrays if batched[0][name]}
        alike = {
            name for name, sources in sweep.depends_on.items() if size and not sources & moving
        }
        results = {name: a[0] if name in alike else a for name, a in results.items()}
        return results, {name: name not in alike for name in results}

    return not_differentiable(launch)(arrays)
