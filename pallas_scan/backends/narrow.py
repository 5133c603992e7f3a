"""Pad a last axis of under 128, where a GPU would otherwise copy shared values to every lane.

A program with one row of 128 lanes can load a number that they share, and add up their gradients
for it. A narrower row makes a block of several rows, which can do neither.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_scan.backends.storage import Launch
from pallas_scan.hardware import WARPGROUP
from pallas_scan.plan import Plan
from pallas_scan.shapes import pad_to, without
from pallas_scan.sweep import Arrays, Sweep


def is_worth_widening(plan: Plan, sweep: Sweep, arrays: Arrays) -> bool:
    """Whether padding the lanes' own sequences takes less memory than spreading the shared ones."""
    lanes, has_blocks = plan.shape[-1], plan.config.rows or plan.config.lanes
    if not plan.backend.saves_memory or has_blocks or not 1 < lanes < WARPGROUP:
        return False
    reads = [arrays[name] for name in sweep.reads if name not in sweep.replayed]
    shared = len(sweep.sums) + sum(array.shape[-1] == 1 for array in reads)
    own = len(reads) + len(sweep.writes) - shared
    rows = math.prod(without(plan.shape, plan.time_axis)) // lanes
    spread = max(rows * lanes, WARPGROUP) * shared  # Less than a block is padded in any case.
    return plan.time_axis < len(plan.shape) - 1 and spread > rows * WARPGROUP * max(own, 1)


def widened(launch: Launch, plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    """The new lanes hold zeros, and are left out of the sums."""
    *leading, lanes = plan.shape

    def step(t: jax.Array, *, is_real: jax.Array, **values: jax.Array) -> Arrays:
        new = sweep.step(t, **values)
        return new | {name: jnp.where(is_real > 0, new[name], 0) for name in sweep.sums}

    wide = {
        name: pad_to(array, (*array.shape[:-1], WARPGROUP)) if array.shape[-1] > 1 else array
        for name, array in arrays.items()
    }
    sweep_wide = sweep.replace(
        bundles=(*sweep.bundles, sweep.replayed)
    )  # One launch pads them all.
    if sweep.sums:
        wide["is_real"] = jnp.array(np.arange(WARPGROUP) < lanes, jnp.int32, ndmin=len(leading))
        sweep_wide = sweep_wide.replace(step=step)
    results = launch(plan.replace(shape=(*leading, WARPGROUP)), sweep_wide, wide)
    return {name: array[..., :lanes] for name, array in results.items()}
