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


def _of_query(array: Array, position: Array, heads: int) -> Array:
    """One query's part of a mask or a bias, with its heads in groups as the scores have them."""
    row = jnp.asarray(array)[:, :, position if array.shape[2] > 1 else 0]
    return row.reshape(len(row), heads if row.shape[1] > 1 else 1, -1, row.shape[2])


def attend(
    arrays: tuple[Array, Array, Array], scale: Any, mask: masks.Mask, given: dict[str, Array]
) -> tuple[Array, Array]:
    """The output and the residual, worked out in float32 at least. Padding reaches neither."""
    dtype, offset = arrays[0].dtype, masks.near(given["offset"]) if "offset" in given else None
    filled = masks.key_length(mask, given.get("key_length"), offset)

    def real_rows(array: Array, length: Array | None) -> Array:
        if length is not None:
            is_real = jnp.arange(array.shape[1])[None] < length
            array = jnp.where(is_real[..., None, None], array, 0)
        return array.astype(jnp.promote_types(dtype, jnp.float32))

    q, k, v = map(real_rows, arrays, (given.get("query_length"), filled, filled))
    (batch, queries, heads, width), groups = q.shape, k.shape[2]

    def one_position(row: tuple[Array, Array]) -> tuple[Array, Array]:
        position, query = row
        grouped = query.reshape(batch, groups, -1, width)
        scores = jnp.einsum("bhgw,bkhw->bhgk", grouped, k) * jnp.asarray(scale, q.dtype)
        seen = masks.visible(mask, given, position)[:, None, None]
        if "bias" in given:
            scores += _of_query(given["bias"], position, groups).astype(q.dtype)
        if "mask" in given:
            seen &= _of_query(given["mask"], position, groups)
        scores = jnp.where(seen, scores, -jnp.inf)
        most = masks.finite(lax.stop_gradient(scores.max(3, keepdims=True)))
        weights = jnp.exp(scores - most)
        total = weights.sum(3, keepdims=True)
        mixed = jnp.einsum("bhgk,bkhw->bhgw", weights, v) / jnp.where(total == 0, 1, total)
        mixed = jnp.where(total == 0, 0, mixed)  # Or a NaN in padding's cotangent would reach `v`.
        residual = masks.log_sum_exp(most, total).reshape(batch, heads)
        return mixed.reshape(batch, heads, width).astype(dtype), residual

    rows = jnp.arange(queries), q.swapaxes(0, 1)
    if queries <= _QUERIES_AT_ONCE:
        return jax.vmap(one_position, out_axes=1)(rows)
    out, residual = lax.map(jax.checkpoint(one_position), rows, batch_size=_QUERIES_AT_ONCE)
    return out.swapaxes(0, 1), residual.swapaxes(0, 1)
