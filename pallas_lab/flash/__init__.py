"""Flash attention on the tensor cores, from the T4 on. Lesson 20 explains the idea.

`kernels.py` has the mathematics and `masks.py` what it skips, for the tensor cores of `mma.py` and
of `wgmma.py` alike. `passes.py` launches them on `rows.py`'s arrays, and `plain.py` is for
where they cannot run.
"""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_lab.flash import arguments, masks, passes, plain, shards
from pallas_lab.flash.mma import Mma
from pallas_lab.flash.wgmma import Wgmma
from pallas_scan.backends import BACKENDS
from pallas_scan.compat import jax_is_before
from pallas_scan.dispatch import warn_once
from pallas_scan.hardware import AMPERE, DEVICES, Device, device_for, is_traced
from pallas_scan.reverse_only import explained

__all__ = ["attention"]

MAX_WIDTH = 256
_CORES = {"mma": Mma, "wgmma": Wgmma}
_PROGRAMS_PER_CORE = 2  # A core's registers hold two programs of these kernels.


def _why_no_kernel(query: Array, given: dict[str, Array]) -> str | None:
    if "bias" in given:
        return "the kernels take no bias"
    if "mask" in given:
        return f"the kernels take a mask of (batch, 1, 1, keys), and this is {given['mask'].shape}"
    if query.dtype not in (jnp.float16, jnp.bfloat16):
        return f"the kernels take float16 or bfloat16, and query is {query.dtype}"
    if query.shape[-1] > MAX_WIDTH:
        return f"the kernels take heads of up to {MAX_WIDTH}, and query's are {query.shape[-1]}"
    return None


def _why_not_native(implementation: str, device: Device, dtype: Any) -> str | None:
    if device.platform != "cuda":
        return f"the kernels do not run on {device.name}"
    if obstacle := BACKENDS["mosaic_gpu"].refusal(device):
        return obstacle
    if jax_is_before(0, 11):
        return "the kernels need JAX 0.11 or newer, and so Python 3.12 or newer"
    if implementation == "wgmma" and not device.has_wgmma:
        return f"only Hopper has `wgmma`, and this is a {device.name}"
    if dtype != jnp.float16 and device.capability < AMPERE:
        return f"the tensor cores of a {device.name} take only float16, and query is {dtype}"
    family = f"{__name__}.trial_cases:{implementation}_attention_kernels"
    return BACKENDS["mosaic_gpu"].why_not_native(device, family)


def _default(query: Array, band: masks.Mask, device: Device) -> str:
    """`wgmma` on Hopper, except for decoding's few queries, which `mma` pads less."""
    if not device.has_wgmma or band.is_decoding:
        return "mma"
    reason = _why_not_native("wgmma", device, query.dtype)
    if reason and not _why_not_native("mma", device, query.dtype):
        warn_once(f"flash.attention is using its `mma` kernels in place of `wgmma`: {reason}.")
    return "mma" if reason else "wgmma"


def _choose(
    implementation: Any,
    interpret: Any,
    query: Array,
    band: masks.Mask,
    given: dict[str, Array],
    device: Device,
) -> tuple[str, bool]:
    """The implementation that runs, and whether it is interpreted."""
    if implementation not in (None, *_CORES, "xla"):
        raise ValueError(
            f"implementation must be 'mma', 'wgmma', 'xla' or None, got {implementation!r}."
        )
    if not isinstance(interpret, bool | None):
        raise TypeError(f"interpret must be True, False or None, got {interpret!r}.")
    if implementation == "xla":
        return "xla", False
    reason, on_a_cpu = _why_no_kernel(query, given), device.kind == "cpu"
    name = implementation or ("mma" if interpret or reason else _default(query, band, device))
    interpreted = interpret or (interpret is None and on_a_cpu and implementation is not None)
    if not interpreted:
        reason = reason or _why_not_native(name, device, query.dtype)
    elif name == "wgmma" and jax_is_before(0, 12, 2):
        reason = reason or "only JAX 0.12.2 and newer can interpret it"
    if not reason:
        return name, interpreted
    if implementation or interpret is False:
        raise ValueError(f"implementation={name!r} cannot run here: {reason}. Use 'xla'.")
    if not on_a_cpu:
        warn_once(f"flash.attention is using XLA's attention in place of a kernel: {reason}.")
    return "xla", False


class _Call(NamedTuple):
    """All that is known before tracing. An eager call is compiled once for each of these."""

    implementation: str
    interpret: bool
    programs: int  # How many it takes to fill the card.
    mask: masks.Mask
    scale: float | None  # None if it is traced.


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _attend(
    call: _Call, arrays: tuple[Array, ...], traced_scale: Array | None, given: dict[str, Array]
) -> tuple[Array, Array]:
    def on_one_device(arrays: Any, scale: Any, given: Any) -> tuple[Array, Array]:
        if call.implementation == "xla":
            return plain.attend(arrays, scale, call.mask, given)
        cores = _CORES[call.implementation]
        how: Any = {"cores": cores, "interpret": call.interpret, "programs": call.programs}
        return passes.attend(arrays, scale, call.mask, given, **how)

    scale = call.scale if traced_scale is None else traced_scale
    return shards.on_shards(on_one_device, arrays, scale, given)


def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    query_offset: Any = None,
    segment_ids: Any = None,
    return_residual: bool = False,
    implementation: Literal["mma", "wgmma", "xla"] | None = None,
    interpret: bool | None = None,
) -> Any:
    """What `jax.nn.dot_product_attention` returns, without ever storing the scores.

    Sums are in float32. A query that sees no key gives zeros. A key that is hidden from every real
    query may hold anything, even NaN, and so may its value. The kernels have first derivatives in
    reverse mode, for the three arrays and the scale.

    Args:
        query: (batch, length, heads, width), or that without the batch axis.
        key: The same, with its own length, and a number of heads that divides query's.
        value: With key's shape.
        bias: Added to the scaled scores. It broadcasts to (batch, heads, queries, keys), and takes
            XLA's attention.
        mask: Booleans that broadcast likewise, True where a key is seen. One of
            (batch, 1, 1, keys) stays in the kernels, and any other takes XLA's attention.
        scale: What multiplies the scores. By default, one over the root of the width. It may be
            traced.
        is_causal: A query sees no key after its own position.
        local_window_size: How many keys before and after its own position a query sees: one
            number, or a pair.
        query_seq_lengths: Integers, (batch,). Later queries are padding, and give zeros.
        key_value_seq_lengths: Integers, (batch,). Later keys are padding.
        query_offset: One integer, or (batch,), which may be traced. For `is_causal` and the
            window, query `i` is at key `i + query_offset`. By default it is at key `i`.
        segment_ids: Integers, (batch, length), or a pair of such arrays, the queries' and the
            keys'. A query sees only the keys that have its id.
        return_residual: Also return the log of each query's softmax denominator, as
            (batch, length, heads) in float32. It has a gradient.
        implementation: "mma" for the tensor cores of a T4 or newer, "wgmma" for Hopper's, or
            "xla". A named one runs or says why not, and a CPU interprets it. None is "wgmma" on
            Hopper from 64 queries on, and else "mma". Where neither is native it is "xla", with
            one warning on an accelerator.
        interpret: True interprets a kernel on any device, and False insists on a native one.
    """
    arguments.check_arrays(query, key, value)
    arguments.check_flags(is_causal=is_causal, return_residual=return_residual)
    device, has_batch = device_for(query, key, value), query.ndim == 4
    q, k, v = (jnp.asarray(x if has_batch else x[None]) for x in (query, key, value))
    (batch, queries, heads, width), keys = q.shape, k.shape[1]
    scale = arguments.checked_scale(scale, width)
    band = arguments.checked_band(queries, keys, is_causal, local_window_size)
    given, real, pair = {}, None, None
    for table, argument, lengths in (
        ("query_length", "query_seq_lengths", query_seq_lengths),
        ("key_length", "key_value_seq_lengths", key_value_seq_lengths),
    ):
        if lengths is not None:
            given[table] = arguments.checked_lengths(argument, lengths, batch, has_batch)
    if query_offset is not None:
        given["offset"] = arguments.checked_offset(query_offset, batch)
    for argument, array in (("bias", bias), ("mask", mask)):
        if array is not None:
            given[argument] = arguments.checked_scores(
                argument, array, (batch, heads, queries, keys)
            )
    if mask is not None and given["mask"].shape[1:3] == (1, 1):
        real = given.pop("mask")[:, 0, 0] & np.ones((batch, keys), bool)
    if segment_ids is not None:
        pair = arguments.checked_segments(segment_ids, batch, band, has_batch)
    if pair or real is not None:
        given |= arguments.as_segments(pair, real, queries)

    name, interpreted = _choose(implementation, interpret, query, band, given, device)
    programs = _PROGRAMS_PER_CORE * (device if device.kind == "gpu" else DEVICES["T4"]).cores
    fixed_scale, traced_scale = (None, scale) if is_traced(scale) else (scale, None)
    if q.size and k.size:
        with explained():
            call = _Call(name, bool(interpreted), programs, band, fixed_scale)
            results = _attend(call, (q, k, v), traced_scale, given)
    else:
        nothing = jnp.zeros(q.shape[:3], jnp.float32)
        results = jnp.zeros_like(q), masks.log_sum_exp(nothing, nothing)
    out, residual = (x if has_batch else x[0] for x in results)
    return (out, residual) if return_residual else out
