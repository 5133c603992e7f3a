"""Attention in plain JAX, for wherever no kernel runs.

It takes a few queries at a time, and works their scores out again for the gradients. So its memory
grows with the length, and not with its square.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_lab.flash import masks
from pallas_lab.flash.arrays import Given

_QUERIES_AT_ONCE = 256


def _of_query(array: Array, position: Array | int, heads: int) -> Array:
    """One query's part of a mask or a bias, with its heads in groups as the scores have them."""
    row = array[:, :, position if array.shape[2] > 1 else 0]
    return row.reshape(len(row), heads if row.shape[1] > 1 else 1, -1, row.shape[2])


def _keys_in_use(mask: masks.Mask, given: Given, heads: int) -> Array | None:
    """(batch or 1, keys, heads or 1), or None if the shapes show that some query sees each key."""
    if (allowed := given.mask) is None:
        has_arrays = jax.tree.leaves((given.extents, given.segments))
        if not has_arrays and masks.key_span(mask, given.extents).stop is None:
            return None
        return masks.keys_in_use(mask, given)[..., None]
    if allowed.shape[2] == 1:
        by_head = masks.keys_in_use(mask, given)[:, None] & _of_query(allowed, 0, heads).any(2)
        return by_head.swapaxes(1, 2)

    def seen_by(query: Array) -> Array:
        return masks.visible(mask, given, query)[:, None] & _of_query(allowed, query, heads).any(2)

    return jax.vmap(seen_by)(jnp.arange(mask.queries, dtype=jnp.int32)).any(0).swapaxes(1, 2)


def attend(
    arrays: Sequence[Array], scale: Array | float, given: Given, *, mask: masks.Mask
) -> tuple[Array, Array]:
    """The output and the residual, worked out in float32 at least.

    Padded queries and unseen keys are replaced by zeros, since a weight of zero times NaN is NaN.
    """
    dtype, positions = arrays[0].dtype, jnp.arange(mask.queries, dtype=jnp.int32)
    q, k, v = (x.astype(jnp.float64 if dtype == jnp.float64 else jnp.float32) for x in arrays)
    if given.extents.query_length is not None:
        q = jnp.where((positions[None] < given.extents.query_length)[..., None, None], q, 0)
    if (in_use := _keys_in_use(mask, given, k.shape[2])) is not None:
        k, v = (jnp.where(in_use[..., None], x, 0) for x in (k, v))
    (batch, queries, heads, width), groups = q.shape, k.shape[2]

    def one_position(row: tuple[Array, Array]) -> tuple[Array, Array]:
        position, query = row
        grouped = query.reshape(batch, groups, -1, width)
        scores = jnp.einsum("bhgw,bkhw->bhgk", grouped, k) * jnp.asarray(scale, q.dtype)
        seen = masks.visible(mask, given, position)[:, None, None]
        if given.bias is not None:
            scores += _of_query(given.bias, position, groups).astype(q.dtype)
        if given.mask is not None:
            seen &= _of_query(given.mask, position, groups)
        scores = jnp.where(seen, scores, -jnp.inf)
        most = masks.finite(lax.stop_gradient(scores.max(3, keepdims=True)))
        weights = jnp.exp(scores - most)
        total = weights.sum(3, keepdims=True)
        mixed = jnp.einsum("bhgk,bkhw->bhgw", weights, v) / jnp.where(total == 0, 1, total)
        mixed = jnp.where(total == 0, 0, mixed)  # Or a NaN in padding's cotangent would reach `v`.
        residual = masks.log_sum_exp(most, total).reshape(batch, heads)
        return mixed.reshape(batch, heads, width).astype(dtype), residual

    rows = positions, q.swapaxes(0, 1)
    if queries <= _QUERIES_AT_ONCE:
        return jax.vmap(one_position, out_axes=1)(rows)
    out, residual = lax.map(jax.checkpoint(one_position), rows, batch_size=_QUERIES_AT_ONCE)
    return out.swapaxes(0, 1), residual.swapaxes(0, 1)
