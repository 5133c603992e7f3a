"""Flash attention on the tensor cores, from the T4 on. Lesson 20 explains the idea.

`kernels.py` has the mathematics and `band.py` what it skips, for the tensor cores of `mma.py` and
of `wgmma.py` alike. `launches.py` runs the kernels on `rows.py`'s arrays, `passes.py` joins them
into one differentiable function, and `plain.py` is for where they cannot run.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_lab.flash import arguments, masks, passes, plain, shards
from pallas_lab.flash.arrays import Extents, Given
from pallas_lab.flash.cores import Cores
from pallas_lab.flash.mma import Mma
from pallas_lab.flash.wgmma import Wgmma
from pallas_scan.backends import BACKENDS
from pallas_scan.compat import jax_is_before
from pallas_scan.dispatch import warn_once
from pallas_scan.hardware import AMPERE, DEVICES, Device, device_for
from pallas_scan.reverse_only import explained

__all__ = ["attention"]

Integers = ArrayLike | Sequence[int]
MAX_WIDTH = 256
_CORES: dict[str, type[Cores]] = {"mma": Mma, "wgmma": Wgmma}
_PROGRAMS_PER_CORE = 2  # A core's registers hold two programs of these kernels.


def _why_no_kernel(query: Array, given: Given) -> str | None:
    if given.bias is not None:
        return "the kernels take no bias"
    if given.mask is not None:
        return f"the kernels take a mask of (batch, 1, 1, keys), and this is {given.mask.shape}"
    if query.dtype not in (jnp.float16, jnp.bfloat16):
        return f"the kernels take float16 or bfloat16, and query is {query.dtype}"
    if query.shape[-1] > MAX_WIDTH:
        return f"the kernels take heads of up to {MAX_WIDTH}, and query's are {query.shape[-1]}"
    return None


def _why_not_native(implementation: str, device: Device, dtype: np.dtype) -> str | None:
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


def _default(query: Array, mask: masks.Mask, device: Device) -> str:
    """`wgmma` on Hopper, except for decoding's few queries, which `mma` pads less."""
    if not device.has_wgmma or mask.is_decoding:
        return "mma"
    reason = _why_not_native("wgmma", device, query.dtype)
    if reason and not _why_not_native("mma", device, query.dtype):
        warn_once(f"flash.attention is using its `mma` kernels in place of `wgmma`: {reason}.")
    return "mma" if reason else "wgmma"


def _choose(
    implementation: str | None,
    interpret: bool | None,
    query: Array,
    mask: masks.Mask,
    given: Given,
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
    name = implementation or ("mma" if interpret or reason else _default(query, mask, device))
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
    scale: float  # Unless it is traced.


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _attend(
    call: _Call, arrays: Sequence[Array], traced_scale: Array | None, given: Given
) -> tuple[Array, Array]:
    attend = functools.partial(plain.attend, mask=call.mask)
    if call.implementation != "xla":
        attend = functools.partial(
            passes.attend,
            mask=call.mask,
            cores=_CORES[call.implementation],
            interpret=call.interpret,
            programs=call.programs,
        )
    scale = call.scale if traced_scale is None else traced_scale
    return shards.on_shards(attend, arrays, scale, given)


def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    query_seq_lengths: Integers | None = None,
    key_value_seq_lengths: Integers | None = None,
    query_offset: Integers | None = None,
    segment_ids: Integers | Sequence[Integers] | None = None,
    return_residual: bool = False,
    implementation: Literal["mma", "wgmma", "xla"] | None = None,
    interpret: bool | None = None,
) -> Any:
    """What `jax.nn.dot_product_attention` returns, without storing the matrix of scores.

    Sums are in float32. A query that sees no key gives zeros. A key that is hidden from every real
    query may hold anything, even NaN, and so may its value. The kernels have first derivatives in
    reverse mode, for the three arrays and the scale.

    Args:
        query: (batch, length, heads, width), or that without the batch axis.
        key: The same, with its own length. Its number of heads must divide query's, as in
            grouped-query attention (GQA).
        value: With key's shape.
        bias: Added to the scaled scores. It broadcasts to (batch, heads, queries, keys), and makes
            the call fall back to XLA's attention.
        mask: Booleans that broadcast likewise, True where a key is seen. The kernels take the shape
            (batch, 1, 1, keys). Any other shape falls back to XLA's attention.
        scale: What multiplies the scores. By default, 1 / sqrt(width). It may be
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
            "xla". A named kernel runs, or raises an error that says why not. A CPU interprets it.
            None chooses "wgmma" on Hopper for 64 queries or more, and otherwise "mma". Where
            neither can run natively it chooses "xla", and on an accelerator it warns once.
        interpret: True interprets a kernel on any device, and False insists on a native one.
    """
    arguments.check_arrays(query, key, value)
    arguments.check_flags(is_causal=is_causal, return_residual=return_residual)
    device, has_batch = device_for(query, key, value), query.ndim == 4
    q, k, v = (jnp.asarray(x if has_batch else x[None]) for x in (query, key, value))
    (batch, queries, heads, width), keys = q.shape, k.shape[1]
    scale = arguments.checked_scale(scale, width)
    pattern = arguments.checked_mask(queries, keys, is_causal, local_window_size)
    extents = Extents(
        query_length=arguments.checked_lengths(
            "query_seq_lengths", query_seq_lengths, batch, has_batch
        ),
        key_length=arguments.checked_lengths(
            "key_value_seq_lengths", key_value_seq_lengths, batch, has_batch
        ),
        offset=arguments.checked_offset(query_offset, batch),
    )
    added = arguments.checked_scores("bias", bias, (batch, heads, queries, keys))
    allowed = arguments.checked_scores("mask", mask, (batch, heads, queries, keys))
    real = None
    if allowed is not None and allowed.shape[1:3] == (1, 1):
        real, allowed = allowed[:, 0, 0] & np.ones((batch, keys), bool), None
    ids = arguments.checked_segments(segment_ids, batch, pattern, has_batch)
    given = Given(extents, arguments.as_segments(ids, real, queries), allowed, added)

    name, interpreted = _choose(implementation, interpret, query, pattern, given, device)
    programs = _PROGRAMS_PER_CORE * (device if device.kind == "gpu" else DEVICES["T4"]).cores
    fixed_scale, traced_scale = (scale, None) if isinstance(scale, float) else (1.0, scale)
    if q.size and k.size:
        with explained():
            call = _Call(name, interpreted, programs, pattern, fixed_scale)
            results = _attend(call, (q, k, v), traced_scale, given)
    else:
        nothing = jnp.zeros(q.shape[:3], jnp.float32)
        results = jnp.zeros_like(q), masks.log_sum_exp(nothing, nothing)
    out, residual = (x if has_batch else x[0] for x in results)
    return (out, residual) if return_residual else out
