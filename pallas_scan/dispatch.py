"""Choose a back end for a device, and hand it a sweep in the layout that it wants."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import custom_batching, lax

from pallas_scan import hardware
from pallas_scan.backends import BACKENDS, COMPILERS, NO_CPU_COMPILER, candidates
from pallas_scan.hardware import Device
from pallas_scan.plan import Backend, Config, Plan, given, require
from pallas_scan.portable import portable
from pallas_scan.shapes import fold, without
from pallas_scan.sweep import Arrays, Sweep

MAX_AHEAD = 256  # Each load ahead is unrolled, so this bounds the time to compile.
CPU, XLA = BACKENDS["cpu"], BACKENDS["xla"]


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def automatic_backend(device: Device, dtype: Any, caller: str) -> Backend:
    """The best back end that runs natively, or `lax.scan` with one warning."""
    if device.platform == "cpu":
        return CPU
    if dtype == np.float64:
        return XLA
    obstacles = []
    for backend in candidates(device):
        if not (obstacle := backend.why_not_native(device)):
            return backend
        obstacles.append(obstacle)
    why = "; ".join(obstacles) or f"there is none for {device.name}"
    warn_once(f"{caller} is using lax.scan in place of a kernel: {why}.")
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
        raise TypeError(f"config must be an indrnn_kernels.Config or None, got {config!r}.")
    for name in given(config):
        if name not in backend.fields:
            takes = ", ".join(backend.fields) or "no config"
            raise ValueError(f"config.{name} does not apply to {backend}, which takes {takes}.")
    ahead = config.ahead or 1
    require(ahead <= MAX_AHEAD, "ahead", ahead, f"be at most {MAX_AHEAD}")
    return config


def make_plan(
    x: Any,
    *others: Any,
    caller: str,
    time_axis: int,
    backend: str = "auto",
    interpret: bool | None = None,
    config: Config | None = None,
) -> Plan:
    """Check a caller's options, and settle which kernel runs on sequences like `x`."""
    names = ("auto", *COMPILERS, XLA.name)
    if not isinstance(backend, str) or backend not in names:
        raise ValueError(f"backend must be one of {names}, got {backend!r}.")
    device, traced = hardware.device_for(x, others), hardware.is_traced((x, others))
    chosen = automatic_backend(device, x.dtype, caller) if backend == "auto" else BACKENDS[backend]
    obstacle, for_here = NO_CPU_COMPILER if chosen is CPU else None, True
    if chosen.module:
        if x.dtype == np.float64:
            raise TypeError(
                f"x is float64, which backend={chosen.name!r} lacks. Use backend='xla'."
            )
        if missing := chosen.why_missing():
            raise ValueError(f"backend={chosen.name!r} is not available. {missing}.")
        obstacle = chosen.why_not_native(device)
        for_here = device.platform in chosen.platforms or not traced
    return Plan(
        backend=chosen,
        device=device,
        time_axis=time_axis,
        interpret=should_interpret(interpret, obstacle, for_here=for_here),
        config=Config() if config is None else _check_config(config, chosen),
        or_cpu=traced and interpret is None and bool(chosen.module) and not obstacle,
    )


def _time_axis_for(plan: Plan, shape: Sequence[int], itemsize: int) -> int:
    """Where the kernel wants time. Moving it to the front turns short rows into lanes."""
    lanes = fold(shape, plan.time_axis)[2]
    return 0 if plan.backend.too_narrow(lanes, itemsize) else plan.time_axis


def blocks(plan: Plan, shape: Sequence[int], dtype: Any) -> Config:
    """The plan's config with nothing left open, for sequences of this shape and dtype."""
    itemsize, steps = np.dtype(dtype).itemsize, shape[plan.time_axis]
    if _time_axis_for(plan, shape, itemsize) != plan.time_axis:
        plan, shape = plan.replace(time_axis=0), (steps, *without(shape, plan.time_axis))
    return plan.backend.blocks(plan, shape, itemsize)


def _launch(plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    """Choose the blocks, and hand a compiler its arrays as (rows, time, lanes)."""
    first = arrays[sweep.reads[0]]
    plan = plan.replace(config=blocks(plan, first.shape, first.dtype))
    sweep = sweep.replace(step=portable(sweep.step))
    if plan.backend is CPU:
        return CPU.launch(plan, sweep, arrays)
    axis = _time_axis_for(plan, first.shape, first.dtype.itemsize)
    moved = {name: jnp.moveaxis(arrays[name], plan.time_axis, axis) for name in sweep.reads}
    shape = sweep.shape(moved)
    folded = fold(shape, axis)
    arrays = {
        n: a.reshape(folded if n in moved else folded[::2]) for n, a in (arrays | moved).items()
    }
    return {
        name: jnp.moveaxis(a.reshape(shape), axis, plan.time_axis)
        if name in sweep.writes
        else a.reshape(without(shape, axis))
        for name, a in plan.backend.launch(plan, sweep, arrays).items()
    }


def _launch_where_it_runs(plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    if not plan.or_cpu:
        return _launch(plan, sweep, arrays)
    on_cpu = Plan(backend=CPU, device=hardware.CPU, time_axis=plan.time_axis, interpret=True)
    return hardware.where_it_runs(
        arrays,
        native=functools.partial(_launch, plan, sweep),
        on_cpu=functools.partial(_launch, on_cpu, sweep),
    )


def _no_second_derivative(*_: Any) -> Any:
    raise NotImplementedError(
        "The kernels give first derivatives in reverse mode only. "
        "Pass backend='xla' for forward mode and second derivatives."
    )


def run(plan: Plan, sweep: Sweep, **named: jax.Array | None) -> Arrays:
    """Run a sweep on the arrays that are not None. Under `vmap` it just has more rows."""
    arrays = {name: array for name, array in named.items() if array is not None}
    if plan.backend is XLA:
        return XLA.launch(plan, sweep, arrays)

    @custom_batching.custom_vmap
    def launch(arrays: Arrays) -> Arrays:
        return _launch_where_it_runs(plan, sweep, arrays)

    @launch.def_vmap
    def _(size: int, batched: Sequence[dict[str, bool]], arrays: Arrays) -> Any:
        wide = {n: a if batched[0][n] else lax.broadcast(a, (size,)) for n, a in arrays.items()}
        inner = plan.replace(time_axis=plan.time_axis + 1, backend=plan.backend if size else XLA)
        results = run(inner, sweep, **wide)
        return results, dict.fromkeys(results, True)

    guarded = jax.custom_jvp(launch)
    guarded.defjvp(_no_second_derivative)
    return guarded(arrays)
