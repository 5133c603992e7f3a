"""No kernel, but a `lax.scan` that JAX can differentiate in every way."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from pallas_scan.plan import Backend, Plan
from pallas_scan.sweep import Arrays, Sweep


def _launch(plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    rows = {name: jnp.moveaxis(arrays[name], plan.time_axis, 0) for name in sweep.reads}

    def step(carry: Arrays, now: tuple[jax.Array, Arrays]) -> tuple[Arrays, Arrays]:
        t, row = now
        new = sweep.step(t, **arrays | carry | row)
        written = {name: new[name].astype(dtype) for name, dtype in sweep.writes.items()}
        return {name: new[name] for name in carry}, written

    times = jnp.arange(sweep.shape(rows)[0], dtype=jnp.int32)
    carry = {name: arrays[name] for name in sweep.carries}
    carry, written = lax.scan(step, carry, (times, rows), reverse=sweep.reverse)
    results = {name: jnp.moveaxis(a, 0, plan.time_axis) for name, a in written.items()}
    return results | {name: carry[name] for name in sweep.returns}


BACKEND = Backend(name="xla", title="XLA", launch=_launch)
