"""The small cases that `trial.py` runs on an accelerator, each against plain JAX."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_scan import hardware, routes, trial
from pallas_scan.fused import fused_scan
from pallas_scan.plan import Config


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def launches() -> None:
    """A kernel with BlockSpecs, as the lessons launch them."""

    def double(x_ref: Any, out_ref: Any) -> None:
        out_ref[...] = 2 * x_ref[...]

    x, tiles = _normal(16, 256), pl.BlockSpec((8, 128), lambda i, j: (i, j))
    specs = {"grid": (2, 2), "in_specs": [tiles], "out_specs": tiles}
    launch = routes.natively(hardware.device_for(), double, x, [x], **specs)
    trial.compare(launch(x), 2 * x, 0)


def _rectified(scan: Any, x: Any, whh: Any) -> jax.Array:
    return scan(lambda h, row: (jax.nn.relu(row + whh / 4 * h),) * 2, jnp.zeros_like(whh), x)[1]


def _selective(scan: Any, u: Any, b: Any) -> jax.Array:
    """As in Mamba: it is linear, each lane has several states, and the lanes share `b`."""

    def step(h: Any, row: Any) -> Any:
        h = h / 2 + row[0][:, None] * row[1][None, :]
        return h, (h * row[1][None, :]).sum(1)

    return scan(step, jnp.zeros((u.shape[1], b.shape[1]), u.dtype), (u, b))[1]


def _both_passes(recurrence: Any, scan: Any, *arrays: Any) -> Any:
    states, pull_back = jax.vjp(functools.partial(recurrence, scan), *arrays)
    return states, pull_back(jnp.ones_like(states))


def scans() -> None:
    """Both passes on ragged shapes: in order, and then in chunks, from checkpoints."""
    for recurrence, config, arrays in (
        (_rectified, None, (_normal(50, 300), _normal(300))),
        (_selective, Config(chunks=2), (_normal(16, 130), _normal(16, 8))),
    ):
        ours, plain = (
            jax.jit(functools.partial(_both_passes, recurrence, scan))(*arrays)
            for scan in (functools.partial(fused_scan, config=config), lax.scan)
        )
        trial.compare(ours, plain, 1e-4)
