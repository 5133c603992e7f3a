"""A gated recurrence, h = a * h + (1 - a) * x with time first, by three kinds of scan."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_scan import fused_scan


def _in_order(scan: Callable[..., Any], x: jax.Array, a: jax.Array) -> jax.Array:
    def step(h: jax.Array, row: Any) -> tuple[jax.Array, jax.Array]:
        x, a = row
        h = a * h + (1 - a) * x
        return h, h

    return scan(step, jnp.zeros(x.shape[1:]), (x, a))[1]


def _associative(x: jax.Array, a: jax.Array) -> jax.Array:
    def compose(first: Any, second: Any) -> Any:
        return first[0] * second[0], second[0] * first[1] + second[1]

    return lax.associative_scan(compose, (a, (1 - a) * x))[1]


# The baseline first, and the kernel last.
SCANS: dict[str, Callable[..., jax.Array]] = {
    "scan": functools.partial(_in_order, lax.scan),
    "associative_scan": _associative,
    "fused_scan": functools.partial(_in_order, fused_scan),
}
