"""Attention in float16 with no mask, and decoding against a full cache, by each implementation.

A shape is (batch, keys, channels), where the channels are the keys' heads times their width.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_scan.compat import pallas_module
from pallas_scan.hardware import AMPERE, Device

WIDTH = 128
GROUP = 4  # When decoding, the heads of queries for each head of keys.
DRAFTED = 8  # The queries in a step of speculative decoding.
TOLERANCE = 2**-6  # Sixteen roundings of float16, since XLA also rounds inside its gradients.


def _ours(q: Any, k: Any, v: Any, *offset: Any, implementation: Any = None) -> jax.Array:
    from pallas_lab import flash  # It needs Mosaic GPU, which the other problems do without.

    if not offset:
        return flash.attention(q, k, v, implementation=implementation)
    return flash.attention(
        q, k, v, is_causal=True, query_offset=offset[0], implementation=implementation
    )


def _jaxs(q: Any, k: Any, v: Any, *offset: Any, implementation: Any = "xla") -> jax.Array:
    if jax.default_backend() == "cpu":  # It has no product in float16.
        q, k, v = (jnp.float32(x) for x in (q, k, v))
    options: dict[str, Any] = {"implementation": implementation}
    if offset and q.shape[1] == 1:
        options["key_value_seq_lengths"] = offset[0] + 1
    elif offset:  # It has no offset, so several queries need a mask.
        own = offset[0][:, None, None, None] + jnp.arange(q.shape[1])[:, None]
        options["mask"] = jnp.arange(k.shape[1]) <= own
    return jax.nn.dot_product_attention(q, k, v, **options).astype(jnp.float16)


def _jaxs_hopper_kernel(q: Any, k: Any, v: Any) -> jax.Array:
    """It takes no scale, so that goes into the queries. Its blocks are not tuned here."""
    theirs = pallas_module("ops.gpu.attention_mgpu")
    backward = dict.fromkeys(("block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), 64)
    config = theirs.TuningConfig(block_q=64, block_kv=128, max_concurrent_steps=2, **backward)
    return theirs.attention(q * WIDTH**-0.5, k, v, config)


def contenders(device: Device, *, decoding: bool) -> dict[str, Callable[..., jax.Array]]:
    """Those that run on this device, with the baseline first."""
    found: dict[str, Callable[..., jax.Array]] = {"XLA": _jaxs, "flash.attention": _ours}
    if device.capability >= AMPERE:
        found["cuDNN"] = functools.partial(_jaxs, implementation="cudnn")
    if device.has_wgmma:
        other = "wgmma" if decoding else "mma"  # The one that is not the default.
        found[f"flash.attention, {other}"] = functools.partial(_ours, implementation=other)
    if device.has_wgmma and not decoding:
        found["JAX's Mosaic GPU kernel"] = _jaxs_hopper_kernel
    return found


def example(shape: Sequence[int], *, decoding: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """`(q, k, v, g)` with the true output and gradients.

    `decoding` is how many of the last positions are queries, if not all. Their offset replaces `g`.
    """
    batch, keys, heads = shape[0], shape[1], shape[2] // WIDTH
    rng, rows = np.random.default_rng(0), GROUP * decoding or keys
    last_seen = keys - decoding + np.arange(rows)[:, None] // GROUP if decoding else keys
    # Each head is a matrix here. When decoding, its rows are the group's at each position.
    q, k, v, g = (
        (size * rng.standard_normal((batch, heads, n, WIDTH), np.float32)).astype(np.float16)
        for n, size in ((rows, 1), (keys, 1), (keys, 16), (rows, 16))  # So that no result is tiny.
    )
    out, dq, dk, dv = (np.empty(x.shape, np.float32) for x in (q, q, k, v))
    for head in np.ndindex(batch, heads):
        query, key, value, d_out = (x[head].astype(np.float32) for x in (q, k, v, g))
        weights = np.exp(query @ key.T * WIDTH**-0.5) * (np.arange(keys) <= last_seen)
        weights /= weights.sum(1, keepdims=True)
        out[head], dv[head] = weights @ value, weights.T @ d_out
        d_scores = weights * (d_out @ value.T - (d_out * out[head]).sum(1, keepdims=True))
        dq[head], dk[head] = d_scores @ key * WIDTH**-0.5, d_scores.T @ query * WIDTH**-0.5
    if decoding:
        by_position = (x.reshape(batch, heads, decoding, -1).swapaxes(1, 2) for x in (q, out))
        new, right = (x.reshape(batch, decoding, -1, WIDTH) for x in by_position)
        offset = np.full(batch, keys - decoding, np.int32)
        return (new, k.swapaxes(1, 2), v.swapaxes(1, 2), offset), (right,)
    arguments, truth = ([x.swapaxes(1, 2) for x in xs] for xs in ((q, k, v, g), (out, dq, dk, dv)))
    return tuple(arguments), tuple(truth)


def rate(shape: Sequence[int], milliseconds: float, *, decoding: bool, both_passes: bool) -> float:
    """GB/s of keys and values when decoding, and else TFLOP/s.

    As in the FlashAttention papers, forward counts two products and backward five.
    """
    batch, keys, channels = shape
    if decoding:
        return 2 * 2 * batch * keys * channels / milliseconds / 1e6
    return (7 if both_passes else 2) * 2 * batch * keys**2 * channels / milliseconds / 1e9
