"""Attention's forward and backward passes: the kernels, and what plain JAX does around them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from pallas_lab.flash import launches, masks, rows
from pallas_lab.flash.arrays import Given, Operands, Results, Upstream
from pallas_lab.flash.cores import BLOCK, Cores
from pallas_lab.flash.launches import Plan
from pallas_lab.flash.masks import Mask
from pallas_scan.reverse_only import reverse_only
from pallas_scan.sharding import equally_varying

_Saved = tuple[Operands[Array], Given, Results[Array]]
# Keys for each program. With fewer, merging the results would cost more than the split saves.
_LEAST_SHARE = 256
_LEAST_SCALE = 1e-30  # A masked score is -inf, and a scale of exactly zero would make it NaN.


def _forward(
    plan: Plan, operands: Operands[Array], given: Given, *, precise: bool = True
) -> tuple[tuple[Array, Array], _Saved]:
    with jax.enable_x64(False):
        if plan.learns_scale:
            operands = dataclasses.replace(
                operands, scale=jnp.maximum(operands.scale, _LEAST_SCALE)
            )
        tables = rows.tables(plan.mask, given, "query")
        results = launches.forward(plan, operands, tables, precise=precise)
        if (length := given.extents.query_length) is not None:
            is_real = jnp.arange(plan.mask.queries)[None] < length
            total = jnp.where(is_real[..., None], results.total, 0)  # To the kernel, padding is 0s.
            results = dataclasses.replace(results, total=total)
        residual = masks.log_sum_exp(operands.scale.reshape(()) * results.most, results.total)
    return (results.out, residual), (operands, given, results)


def _shared_by_keys(mask: Mask, k: Array, given: Given) -> Array:
    """The offset that a head's keys share, in each column: the midpoint of their range.

    It is held within twice the key that is nearest to zero, and is 0 if the keys have both signs.
    Then subtracting it makes no key larger, so the correction that uses it can do no harm.
    """
    in_use, k = masks.keys_in_use(mask, given)[..., None, None], k[:, : mask.keys]
    low = jnp.where(in_use, k, jnp.inf).min(1, keepdims=True).astype(jnp.float32)
    high = jnp.where(in_use, k, -jnp.inf).max(1, keepdims=True).astype(jnp.float32)
    middle = jnp.clip((low + high) / 2, 2 * jnp.minimum(high, 0), 2 * jnp.maximum(low, 0))
    return jnp.where(jnp.isfinite(middle), middle, 0)


def _backward(
    plan: Plan, saved: _Saved, cotangents: tuple[Array, Array]
) -> tuple[Operands[Array | None], None]:
    (operands, given, results), (g, g_residual), mask = saved, cotangents, plan.mask
    with jax.enable_x64(False):
        most, sees = masks.finite(results.most), results.total != 0
        # Raising a score takes weight from the rest of its row, in proportion to FlashAttention's
        # delta, the row sum of `g * out`. It is subtracted from `g @ v.T`, and if the values share
        # an offset the two nearly cancel. So it needs more of `out` than 16 bits.
        out = results.out.astype(jnp.float32) + jnp.float32(results.remainder)
        delta = (g.astype(jnp.float32) * out).sum(-1)
        # The residual's slope by a score is that score's weight, so it only shifts delta.
        delta, g_residual = (jnp.where(sees, x, 0) for x in (delta - g_residual, g_residual))
        log_total = jnp.log2(jnp.where(results.total == 0, 1, results.total))
        per_query = jnp.stack([rows.to_slots(mask, x) for x in (most, log_total, delta)], axis=2)
        folded = dataclasses.replace(operands, q=rows.folded(mask, operands.q))
        inputs = plan, folded, Upstream(rows.folded(mask, g), per_query)
        of_queries = launches.queries_gradient(*inputs, rows.tables(mask, given, "query"))
        of_keys = launches.keys_gradient(*inputs, rows.tables(mask, given, "key"))
        # The gradients of a row's scores add up to the residual's, so an offset that the keys
        # share should cancel in `dq`. Rounded to 16 bits they add up to a little more or less, and
        # `dq` is out by that excess times the offset.
        dq, excess = rows.unfolded(mask, of_queries.dq), rows.from_slots(mask, of_queries.d_total)
        excess = operands.scale.reshape(()) * jnp.where(sees, excess - g_residual, 0)
        shared = _shared_by_keys(mask, operands.k, given)
        error = excess[..., None] * shared.repeat(dq.shape[2] // shared.shape[2], 2)
        dq = (dq.astype(jnp.float32) - error).astype(dq.dtype)
        d_scale = None
        if of_queries.d_scale is not None:  # It is from the scores less their maximum.
            shares = rows.from_slots(mask, of_queries.d_scale) + g_residual * most
            d_scale = jnp.where(sees, shares, 0).sum().reshape(1, 1)
    return Operands(dq, of_keys.dk, of_keys.dv, d_scale), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(plan: Plan, operands: Operands[Array], given: Given) -> tuple[Array, Array]:
    return _forward(plan, operands, given, precise=False)[0]


_attention.defvjp(_forward, _backward)


def attend(
    arrays: Sequence[Array],
    scale: Array | float,
    given: Given,
    *,
    mask: Mask,
    cores: type[Cores],
    interpret: bool,
    programs: int,
) -> tuple[Array, Array]:
    """The output and the residual. `programs` is how many it takes to fill the card."""
    q, k, v = arrays
    (batch, queries, heads, width), (keys, key_heads) = q.shape, k.shape[1:3]
    learns_scale = not isinstance(scale, float)
    # The kernels take a row's maximum before they scale it, so a negative sign moves to q.
    if isinstance(scale, float):
        q = -q if scale < 0 else q
        size = jnp.asarray(np.full((1, 1), max(abs(scale), _LEAST_SCALE), np.float32))
    else:
        sign = jnp.where(scale < 0, -1, 1)
        q, size = q * sign.astype(q.dtype), (sign * scale).astype(jnp.float32).reshape(1, 1)

    mask, parts = dataclasses.replace(mask, row_multiple=cores.row_multiple), 1
    if mask.is_decoding:  # The heads of a group become rows of one block, and read their keys once.
        mask = dataclasses.replace(mask, fold=heads // key_heads)
        wanted = pl.cdiv(programs, batch * key_heads * pl.cdiv(mask.rows("query"), BLOCK))
        parts = max(min(wanted, keys // _LEAST_SHARE), 1)

    plan = Plan(cores=cores, interpret=interpret, mask=mask, parts=parts, learns_scale=learns_scale)
    k, v = (rows.padded(array, mask.rows("key"), cores.padded(width)) for array in (k, v))
    operands = Operands(rows.padded(q, queries, cores.padded(width)), k, v, size)
    out, residual = _attention(plan, reverse_only(equally_varying(operands, given)), given)
    return out[..., :width], residual
