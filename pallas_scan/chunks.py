"""Cut time into chunks that run at once, so that a linear scan with few lanes still fills a GPU.

A linear step takes a chunk's first state h to `gain * h + offset`. So one sweep finds each chunk's
gain and offset, a short one joins them, and a third runs every chunk from its true first state.
That is only as accurate as the serial sweep while errors cannot grow. So if any step's gain is
over one, or anything is not finite, the serial sweep finds the first states instead.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_scan import gains
from pallas_scan.backends.mosaic_gpu import stacked
from pallas_scan.backends.storage import Launch
from pallas_scan.hardware import WARPGROUP
from pallas_scan.plan import Plan
from pallas_scan.shapes import with_axis, without
from pallas_scan.sweep import Arrays, Linear, Sweep

# No GPU has been timed, so the rule is cautious: chunks do up to twice the work, in more launches.
_PROGRAMS_PER_CORE, _LEAST_STEPS, _LEAST_CHUNKS = 4, 256, 8
_MOST_APART = 32  # The addresses of more arrays would fill the registers, so those are stacked.
_LARGEST = 1e30  # Far enough from overflow that no sum of such numbers reaches it.


def count_for(plan: Plan, sweep: Sweep) -> int:
    """How many chunks to cut. By default, a number that divides the steps if one is near."""
    steps, unit = plan.shape[plan.time_axis], sweep.every or 1
    if plan.config.chunks:
        return max(min(plan.config.chunks, steps // unit), 1)
    if plan.device.kind != "gpu":
        return 1
    programs = math.ceil(math.prod(without(plan.shape, plan.time_axis)) / WARPGROUP)
    most = min(_PROGRAMS_PER_CORE * plan.device.cores // programs, steps // _LEAST_STEPS)
    if most < _LEAST_CHUNKS:
        return 1
    return next((n for n in range(most, most // 2, -1) if steps % (n * unit) == 0), most)


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, terms)


def _entries(linear: Linear) -> list[tuple[str, str]]:
    """The entries of the matrix of gains: 1 × 1 for a real state, and 2 × 2 for a complex one."""
    return [(row, column) for group in linear.groups for row in group for column in group]


def _gain(row: str, column: str) -> str:
    return f"gain_{row}_{column}"


def _change(row: str, column: str) -> str:
    """The gain less the identity. Near the identity, it has the digits that the gain has lost."""
    return f"change_{row}_{column}"


def _summary(linear: Linear, dtypes: dict[str, Any]) -> Sweep:
    """From zero, each state ends as its offset. "steepest" is the largest gain of any one step."""
    states = linear.states

    def step(t: Any, **values: jax.Array) -> Arrays:
        def advance(carry: Arrays) -> Arrays:
            return states.step(t, **values | carry)

        carry, steepest = {name: values[name] for name in states.carries}, values["steepest"]
        now: dict[tuple[str, str], jax.Array] = {}  # This step's gains,
        change: dict[tuple[str, str], jax.Array] = {}  # and the same less the identity.
        for half in range(max(map(len, linear.groups))):
            moved = {group[half] for group in linear.groups if half < len(group)}
            new, slopes = gains.of_step(advance, carry, moved)
            for row, column in (pair for pair in _entries(linear) if pair[1] in moved):
                now[row, column] = slopes[row].less(0)
                change[row, column] = slopes[row].less(row == column)
        for group in linear.groups:
            for row, column in itertools.product(group, repeat=2):
                so_far = {k: values[_gain(k, column)] for k in group}
                new[_gain(row, column)] = _total(now[row, k] * so_far[k] for k in group)
                new[_change(row, column)] = values[_change(row, column)] + _total(
                    change[row, k] * so_far[k] for k in group
                )
            for column in group:  # A bound on the squared norm of the gain, exact for a rotation.
                products = (sum(now[k, column] * now[k, other] for k in group) for other in group)
                steepest = jnp.maximum(steepest, sum(jnp.abs(product) for product in products))
        return new | {"steepest": steepest}

    starts = {name: np.zeros((), dtypes[name]) for name in states.carries}
    starts |= {_gain(*pair): starts[pair[0]] + (pair[0] == pair[1]) for pair in _entries(linear)}
    starts |= {_change(*pair): starts[pair[0]] for pair in _entries(linear)}
    starts["steepest"] = np.zeros((), np.result_type(*starts.values()))
    return states.replace(
        name=f"{states.name}_summarise",
        step=step,
        carries=tuple(starts),
        returns=tuple(starts),
        starts=starts,
        operations=2 * states.operations,
    )


def _join(linear: Linear, dtypes: dict[str, Any]) -> Sweep:
    """One step for each chunk, which writes the state that goes into it."""
    states = linear.states

    def step(t: Any, **values: jax.Array) -> Arrays:
        new = {f"first_{name}": values[name] for name in states.carries}
        for group in linear.groups:
            for row in group:
                direct, added = (
                    values[f"offset_{row}"]
                    + _total(values[part(row, k)] * values[k] for k in group)
                    for part in (_gain, _change)
                )
                is_slow = jnp.abs(values[_change(row, row)]) < 0.5
                new[row] = jnp.where(is_slow, values[row] + added, direct)
        return new

    reads = (
        *(f"offset_{name}" for name in states.carries),
        *(part(*pair) for part in (_gain, _change) for pair in _entries(linear)),
    )
    return Sweep(
        name=f"{states.name}_join",
        step=step,
        reads=reads,
        carries=states.carries,
        writes={f"first_{name}": dtypes[name] for name in states.carries},
        reverse=states.reverse,
        starts=states.starts,
        bundles=(*states.bundles, reads) if len(reads) > _MOST_APART else states.bundles,
    )


def _cut(plan: Plan, sweep: Sweep, arrays: Arrays, count: int) -> tuple[Plan, Arrays]:
    """With one more axis, for the chunks, just before time."""
    axis, shape = plan.time_axis, plan.shape
    cut = {
        name: a.reshape(*a.shape[:axis], count, -1, *a.shape[axis + 1 :])
        if name in sweep.reads
        else jnp.expand_dims(a, axis)
        for name, a in arrays.items()
    }
    shape = (*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])
    return plan.replace(shape=shape, time_axis=axis + 1), cut


def _unstacked(stacks: Arrays) -> Arrays:
    return {
        name: stack[i] if "+" in names else stack
        for names, stack in stacks.items()
        for i, name in enumerate(names.split("+"))
    }


def _first_states(launch: Launch, plan: Plan, linear: Linear, arrays: Arrays, count: int) -> Arrays:
    """The states on entering each chunk. `arrays` has only what `linear.states` takes."""
    states, axis = linear.states, plan.time_axis
    dtypes = {name: (states.starts | arrays)[name].dtype for name in states.carries}
    given = {name: arrays[name] for name in states.carries if name in arrays}
    inner, cut = _cut(plan, states, {n: a for n, a in arrays.items() if n not in given}, count)
    maps = launch(inner, _summary(linear, dtypes), cut)
    is_sound = maps.pop("steepest") <= 1
    starts = [jnp.expand_dims(h, axis) for h in given.values()]
    for value in [maps[name] for name in states.carries] + starts:
        is_sound &= abs(value) < _LARGEST

    def joined(stacks: Arrays) -> Arrays:
        named = {f"offset_{n}" if n in dtypes else n: a for n, a in maps.items()}
        firsts = {name: h for name, h in _unstacked(stacks).items() if name in given}
        short = plan.replace(shape=with_axis(without(plan.shape, axis), axis, count))
        return launch(short, _join(linear, dtypes), named | firsts)

    def in_turn(stacks: Arrays) -> Arrays:
        firsts = {f"first_{name}": name for name in states.carries}
        every = plan.shape[axis] // count
        serial = states.replace(name=f"{states.name}_in_turn", every=every, checkpoints=firsts)
        return launch(plan, serial, _unstacked(stacks))

    # Each operand of a `cond` takes a launch to make, so the parts of an array go in as one.
    stacks = lax.optimization_barrier(stacked(states, arrays))
    found = lax.cond(is_sound.all(), joined, in_turn, stacks)
    return {name: found[f"first_{name}"] for name in states.carries}


def _in_equal_chunks(
    launch: Launch, count: int, plan: Plan, sweep: Sweep, arrays: Arrays
) -> Arrays:
    assert sweep.linear
    linear, axis, before = sweep.linear, plan.time_axis, sweep.starts | arrays
    states = linear.states.replace(
        starts={n: h for n, h in sweep.starts.items() if n not in linear.totals}
    )
    needed = {
        n: a
        for n, a in arrays.items()
        if n in states.reads or n not in (*sweep.reads, *linear.totals)
    }
    firsts = {}
    if states.carries:
        firsts = _first_states(
            launch, plan, dataclasses.replace(linear, states=states), needed, count
        )
    inner, cut = _cut(
        plan, sweep, {n: a for n, a in arrays.items() if n not in sweep.carries}, count
    )
    each = sweep.replace(
        starts={name: np.zeros((), before[name].dtype) for name in linear.totals},
        bundles=tuple(bundle for bundle in sweep.bundles if not {*bundle} & {*sweep.carries}),
    )
    out = launch(inner, each, cut | firsts)

    results = {name: lax.collapse(out[name], axis, axis + 2) for name in sweep.sequences_out}
    last = 0 if sweep.reverse else count - 1
    results |= {name: lax.index_in_dim(out[name], last, axis, False) for name in states.carries}
    if linear.totals:  # Stacked, so that they are added up in one launch.
        totals = jnp.stack([out[name] for name in linear.totals]).sum(axis + 1)
        pairs = zip(linear.totals, lax.optimization_barrier(totals), strict=True)
        results |= {name: (before[name] + total).astype(out[name].dtype) for name, total in pairs}
    return results


def in_chunks(launch: Launch, plan: Plan, sweep: Sweep, arrays: Arrays, count: int) -> Arrays:
    """For a sweep that returns all its carries. Steps left over run in order, and cost a copy."""
    axis, unit = plan.time_axis, sweep.every or 1
    steps, chunked = plan.shape[axis], functools.partial(_in_equal_chunks, launch, count)
    if steps == (edge := steps - steps % (count * unit)):
        return chunked(plan, sweep, arrays)
    pieces: list[tuple[int, int, Launch]] = [(0, edge, chunked), (edge, steps, launch)]
    found = {}
    for start, stop, run in pieces[:: -1 if sweep.reverse else 1]:
        own = dict(arrays)
        for name in sweep.reads:
            size = unit if name in sweep.replayed else 1
            own[name] = lax.slice_in_dim(own[name], start // size, -(-stop // size), axis=axis)
        shape = with_axis(without(plan.shape, axis), axis, stop - start)
        found[start] = run(plan.replace(shape=shape), sweep, own)
        carries = {name: found[start][name] for name in sweep.carries}
        sweep, arrays = sweep.replace(starts={}), arrays | carries
    return carries | {
        name: jnp.concatenate([found[0][name], found[edge][name]], axis)
        for name in sweep.sequences_out
    }
