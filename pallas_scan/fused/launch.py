"""Lay a scan's arrays across the lanes of its proved kernel, and run that as a sweep."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_scan import dispatch, jaxprs
from pallas_scan.steps import linear, replay
from pallas_scan.steps.parts import is_complex, places
from pallas_scan.steps.scan import Kernel
from pallas_scan.sweep import Arrays, Linear, Sweep

_LONGEST_STRETCH = 32  # Each program keeps a stretch of states, which should stay in the cache.
# Reduce in the kernel only for four or more shared gradients, since that takes two barriers a step.
_LEAST_SUMS = 4


@dataclasses.dataclass(frozen=True)
class Replay:
    """How a backward kernel works out the forward one's carries again, from its checkpoints."""

    forward: Kernel
    # Pairs of a forward input and a backward input that hold the same part of an array.
    twins: tuple[tuple[int, int], ...]


def _stretch(kernel: Kernel) -> int:
    """The steps between checkpoints. About the square root of the length takes least memory."""
    return min(pl.next_power_of_2(math.isqrt(kernel.length)), _LONGEST_STRETCH)


def _completed(kernel: Kernel, arrays: Sequence[Any]) -> tuple[Kernel, list[Any]]:
    given = len(arrays) - (len(kernel.inputs) - kernel.parameter_count)
    arrays = [*arrays[:given], *kernel.more_parameters(*arrays[:given]), *arrays[given:]]
    # `jax.jit` keeps its static arguments, and that function may hold a traced value.
    return dataclasses.replace(kernel, more_parameters=list), arrays


def launch(kernel: Kernel, arrays: Sequence[Any]) -> list[jax.Array]:
    """The last carries and the stacked ys. A carry that is given None starts at zero."""
    return _launch(*_completed(kernel, arrays), every=0)[0]


def launch_with_checkpoints(kernel: Kernel, arrays: Sequence[Any]) -> Any:
    """Those, and each part of each carry at every checkpoint, as it lies across the lanes."""
    return _launch(*_completed(kernel, arrays), every=_stretch(kernel))


def launch_replaying(
    kernel: Kernel, arrays: Sequence[Any], replay: Replay, earlier: Sequence[Any], checkpoints: Any
) -> list[jax.Array]:
    """A backward kernel. `earlier` is the arrays that the forward one was given."""
    forward, earlier = _completed(replay.forward, earlier)
    replay = dataclasses.replace(replay, forward=forward)
    return _launch(*_completed(kernel, arrays), _stretch(kernel), replay, earlier, checkpoints)[0]


def _stepper(kernel: Kernel, names: Mapping[int, str], results: Mapping[int, str]) -> Any:
    """A sweep's step, from the names of the kernel's inputs and of the outputs that it wants."""

    def take_step(t: Any, **values: jax.Array) -> Arrays:
        args = [values.get(names.get(i, "")) for i in range(len(kernel.step.inputs))]
        return dict(zip(results.values(), replay.evaluate(kernel.step, args, results), strict=True))

    return take_step


def _only(kernel: Kernel, carries: Sequence[int], names: Mapping[int, str], name: str) -> Sweep:
    """A sweep that advances some carries, which are numbered as outputs, and writes nothing."""
    step, results = kernel.step, {i: names[kernel.carries[i]] for i in carries}
    operations = jaxprs.needed(step.jaxpr.eqns, [step.jaxpr.outvars[i] for i in carries])[0]
    used = set[int]().union(*map(step.sources, carries))
    return Sweep(
        name=name,
        step=_stepper(kernel, names, results),
        reads=tuple(names[i] for i in sorted(used & names.keys()) if i >= kernel.carries.stop),
        carries=tuple(results.values()),
        reverse=kernel.reverse,
        foreign=True,
        operations=len(operations),
    )


def _linear(kernel: Kernel, names: Mapping[int, str], sweep: Sweep) -> Linear | None:
    groups = [
        tuple(numbers[i : i + 1 + is_complex(parts)])
        for parts, numbers in zip(kernel.outputs, places(kernel.outputs), strict=True)
        for i in range(0, len(numbers), 1 + is_complex(parts))
        if numbers[i] < len(kernel.carries)
    ]
    if not (found := linear.states_and_totals(kernel.step, groups)):
        return None
    states = _only(kernel, [i for group in found[0] for i in group], names, sweep.name)
    if {*states.reads} & {*sweep.replayed}:
        return None

    def named(carries: Sequence[int]) -> tuple[str, ...]:
        return tuple(sweep.carries[i] for i in carries)

    states = states.replace(bundles=sweep.bundles)
    return Linear(states, groups=tuple(map(named, found[0])), totals=named(found[1]))


def _sweep(kernel: Kernel, given: Collection[int]) -> Sweep:
    """The step's inputs are "in0", "in1", ..., and its outputs after the carries "out1", ..."""
    step, carries = kernel.step, [f"in{i}" for i in kernel.carries]
    ys = {f"out{i}": aval.dtype for i, aval in enumerate(step.outputs) if i >= len(carries)}
    results, inputs, outputs = [*carries, *ys], places(kernel.inputs), places(kernel.outputs)
    # The gradients of what the lanes share at each step, which are the sum of every lane's part.
    last, layouts = (
        len(kernel.layout.shape) - 1,
        dict(zip(results, kernel.layout.outputs, strict=True)),
    )
    sums = [name for name in ys if kernel.gradients and last not in layouts[name]]
    return Sweep(
        name="fused_scan_backward" if kernel.gradients else "fused_scan",
        step=_stepper(kernel, _names(kernel), dict(enumerate(results))),
        reads=tuple(f"in{i}" for i in sorted(given) if i >= kernel.carries.stop),
        carries=tuple(carries),
        writes=ys,
        returns=tuple(carries),
        reverse=kernel.reverse,
        starts={
            f"in{i}": np.zeros((), replay.container(step.inputs[i].dtype))
            for i in kernel.carries
            if i not in given
        },
        steps=kernel.length,
        foreign=True,
        operations=len(step.jaxpr.eqns),
        bundles=tuple(tuple(f"in{i}" for i in numbers if i in given) for numbers in inputs),
        depends_on={
            results[part]: {f"in{k}" for source in sources for k in inputs[source]}
            for i, sources in kernel.counters
            for part in outputs[i]
        },
        sums=tuple(sums) if kernel.plan.backend.saves_memory and len(sums) >= _LEAST_SUMS else (),
    )


def _names(kernel: Kernel) -> dict[int, str]:
    return {i: f"in{i}" for i in range(len(kernel.step.inputs))}


def _unit_axes(kernel: Kernel) -> tuple[int, ...]:
    """The axes of size 1 to keep, from the end. A CPU would copy a result to give them back."""
    shape = kernel.step.outputs[-1].shape
    lanes = tuple(n for n in shape if n > 1)
    if kernel.plan.backend is not dispatch.CPU or lanes != kernel.layout.shape:
        return ()
    return tuple(axis - len(shape) for axis, n in enumerate(shape) if n == 1)


def _lifted(kernel: Kernel, arrays: Sequence[Any]) -> dict[int, jax.Array]:
    """Each part that the step uses, laid across the lanes, by its number among the inputs."""
    used, layout = kernel.step.sources().union(kernel.carries), kernel.layout
    found: dict[int, jax.Array] = {}
    for array, parts, numbers in zip(arrays, kernel.inputs, places(kernel.inputs), strict=True):
        if array is not None and used.intersection(numbers):
            found |= {i: x for i, x in zip(numbers, parts.split(array), strict=True) if i in used}
    if not found:  # A sweep takes its shape from its arrays.
        found = {kernel.carries.start: jnp.zeros_like(kernel.step.inputs[kernel.carries.start])}
    for i, array in found.items():
        array = layout.lift(array, layout.inputs[i], shares=i in kernel.gradients)
        if i < kernel.carries.stop:
            array = array.astype(replay.container(array.dtype))
        if i in kernel.carries:
            array = jnp.broadcast_to(array, layout.shape)
        found[i] = jnp.expand_dims(array, _unit_axes(kernel))
    return found


def _replaying(
    sweep: Sweep, arrays: Arrays, how: Replay, earlier: Sequence[Any], checkpoints: Sequence[Any]
) -> tuple[Sweep, Arrays]:
    """The backward sweep with the forward one inside it. What both read is passed only once."""
    forward, twins = how.forward, {ours: f"in{theirs}" for ours, theirs in how.twins}
    lifted = _lifted(forward, earlier) | dict(zip(forward.carries, checkpoints, strict=True))
    names = {
        i: twins[i] if i in twins and (twins[i] in arrays or i in forward.carries) else f"again{i}"
        for i in lifted
    }
    again = _only(forward, range(len(forward.carries)), names, sweep.name)
    needed = {*again.reads, *again.carries, *(names[i] for i in names if i < forward.carries.start)}
    more = {names[i]: array for i, array in lifted.items() if names[i] in needed - arrays.keys()}
    bundles = [
        tuple(names[i] for i in numbers if names.get(i) in more.keys() - {*again.carries})
        for numbers in places(forward.inputs)
    ]
    reads = tuple(dict.fromkeys((*sweep.reads, *again.reads, *again.carries)))
    return sweep.replace(
        replay=again, reads=reads, bundles=(*sweep.bundles, *bundles)
    ), arrays | more


# Inline, so that XLA need not store a constant cotangent, such as that of a sum, as a whole array.
@functools.partial(jax.jit, static_argnames=("kernel", "every", "how"), inline=True)
def _launch(
    kernel: Kernel,
    arrays: Sequence[Any],
    every: int,
    how: Replay | None = None,
    earlier: Sequence[Any] = (),
    checkpoints: Sequence[Any] = (),
) -> tuple[list[jax.Array], list[jax.Array]]:
    lifted, layout = _lifted(kernel, arrays), kernel.layout
    sweep, named = _sweep(kernel, lifted), {f"in{i}": array for i, array in lifted.items()}
    if how:
        sweep, named = _replaying(sweep.replace(every=every), named, how, earlier, checkpoints)
    elif every:
        sweep = sweep.replace(every=every, checkpoints={f"kept_{c}": c for c in sweep.carries})
    names = {i: name for i, name in _names(kernel).items() if name in (*named, *sweep.carries)}
    out = dispatch.run(kernel.plan, sweep.replace(linear=_linear(kernel, names, sweep)), **named)

    results = zip((*sweep.carries, *sweep.writes), layout.outputs, kernel.step.outputs, strict=True)
    lowered = [
        layout.lower(
            jnp.squeeze(out[name], _unit_axes(kernel)), axes, aval, shares=bool(kernel.gradients)
        )
        for name, axes, aval in results
    ]
    joining = zip(kernel.outputs, places(kernel.outputs), strict=True)
    joined = [parts.join([lowered[i] for i in numbers]) for parts, numbers in joining]
    return joined, [out[name] for name in sweep.checkpoints]
