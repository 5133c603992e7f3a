"""No kernel, but a `lax.scan` that JAX can differentiate in every way."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_scan.plan import Backend, Plan
from pallas_scan.shapes import without
from pallas_scan.sweep import Arrays, Sweep


def _launch(plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    rows = {name: jnp.moveaxis(arrays[name], plan.time_axis, 0) for name in sweep.reads}
    spread = functools.partial(jnp.broadcast_to, shape=without(plan.shape, plan.time_axis))
    arrays = {n: spread(a) for n, a in (sweep.starts | arrays).items() if n not in sweep.reads}

    def step(carry: Arrays, now: tuple[jax.Array, Arrays]) -> tuple[Arrays, Arrays]:
        t, row = now
        new = jax.tree.map(spread, sweep.step(t, **arrays | carry | jax.tree.map(spread, row)))
        written = {name: new[name].astype(dtype) for name, dtype in sweep.writes.items()}
        return {name: new[name] for name in carry}, written

    times = jnp.arange(plan.shape[plan.time_axis], dtype=jnp.int32)
    carry = {name: arrays[name] for name in sweep.carries}
    carry, written = lax.scan(step, carry, (times, rows), reverse=sweep.reverse)
    results = {name: jnp.moveaxis(a, 0, plan.time_axis) for name, a in written.items()}
    return results | {name: carry[name] for name in sweep.returns}


BACKEND = Backend(name="xla", title="XLA", launch=_launch)
