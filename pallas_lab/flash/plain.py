"""Attention in plain JAX, for wherever no kernel runs.

It takes a few queries at a time, and works their scores out again for the gradients. So its memory
grows with the length, and not with its square.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_lab.flash import masks

_QUERIES_AT_ONCE = 256


def attend(
    arrays: tuple[Array, Array, Array], scale: Any, mask: masks.Mask, given: dict[str, Array]
) -> Array:
    """In float32 at least. As in the kernels, padding reaches no result."""
    dtype = arrays[0].dtype

    def real_rows(array: Array, name: str) -> Array:
        if name in given:
            is_real = jnp.arange(array.shape[1])[None] < given[name][:, None]
            array = jnp.where(is_real[..., None, None], array, 0)
        return array.astype(jnp.promote_types(dtype, jnp.float32))

    q, k, v = map(real_rows, arrays, ("query_length", "key_length", "key_length"))
    batch, queries, heads, width = q.shape

    def one_position(row: tuple[Array, Array]) -> Array:
        position, query = row
        grouped = query.reshape(batch, k.shape[2], -1, width)
        scores = jnp.einsum("bhgw,bkhw->bhgk", grouped, k) * jnp.asarray(scale, q.dtype)
        seen = masks.visible(mask, given, position)[:, None, None]
        scores = jnp.where(seen, scores, -jnp.inf)
        weights = jnp.exp(scores - masks.finite(lax.stop_gradient(scores.max(3, keepdims=True))))
        total = weights.sum(3, keepdims=True)
        mixed = jnp.einsum("bhgk,bkhw->bhgw", weights, v) / jnp.where(total == 0, 1, total)
        mixed = jnp.where(total == 0, 0, mixed)  # Or a NaN in padding's cotangent would reach `v`.
        return mixed.reshape(batch, heads, width).astype(dtype)

    rows = jnp.arange(queries), q.swapaxes(0, 1)
    if queries <= _QUERIES_AT_ONCE:
        return jax.vmap(one_position, out_axes=1)(rows)
    return lax.map(jax.checkpoint(one_position), rows, batch_size=_QUERIES_AT_ONCE).swapaxes(0, 1)
