"""Flash attention on the tensor cores, from the T4 on. Lesson 20 explains the idea.

`kernels.py` has the mathematics and `masks.py` what it skips, for the tensor cores of `mma.py` and
of `wgmma.py` alike. `passes.py` launches them, and `plain.py` is for where they cannot run.
"""

from __future__ import annotations

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from pallas_lab.flash import arguments, passes, plain, shards
from pallas_lab.flash.cores import BLOCK
from pallas_lab.flash.mma import Mma
from pallas_lab.flash.wgmma import Wgmma
from pallas_scan.backends import BACKENDS
from pallas_scan.compat import jax_is_before
from pallas_scan.dispatch import warn_once
from pallas_scan.hardware import AMPERE, DEVICES, Device, device_for

__all__ = ["attention"]

MAX_WIDTH = 256
_CORES = {"mma": Mma, "wgmma": Wgmma}
_PROGRAMS_PER_CORE = 2  # A core's registers hold two programs of these kernels.


def _why_no_kernel(query: Array) -> str | None:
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


def _default(query: Array, device: Device) -> str:
    """`wgmma` for whole blocks of queries. Fewer are bound by memory, and `mma` pads them less."""
    if not device.has_wgmma or query.shape[-3] < BLOCK or _why_no_kernel(query):
        return "mma"
    reason = _why_not_native("wgmma", device, query.dtype)
    if reason and not _why_not_native("mma", device, query.dtype):
        warn_once(f"flash.attention is using its `mma` kernels in place of `wgmma`: {reason}.")
    return "mma" if reason else "wgmma"


def _choose(implementation: Any, interpret: Any, query: Array, device: Device) -> tuple[str, bool]:
    """The implementation that runs, and whether it is interpreted."""
    if implementation not in (None, *_CORES, "xla"):
        raise ValueError(
            f"implementation must be 'mma', 'wgmma', 'xla' or None, got {implementation!r}."
        )
    if not isinstance(interpret, bool | None):
        raise TypeError(f"interpret must be True, False or None, got {interpret!r}.")
    if implementation == "xla":
        return "xla", False
    name = implementation or ("mma" if interpret else _default(query, device))
    reason, on_a_cpu = _why_no_kernel(query), device.kind == "cpu"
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


def attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    segment_ids: Any = None,
    implementation: Literal["mma", "wgmma", "xla"] | None = None,
    interpret: bool | None = None,
) -> Array:
    """What `jax.nn.dot_product_attention` returns, without ever storing the scores.

        out = attention(q, k, v, is_causal=True, segment_ids=documents)  # To train
        out = attention(q, cache_k, cache_v, key_value_seq_lengths=filled)  # To decode

    Sums are in float32. A query that sees no key gives zeros. The kernels have first derivatives
    in reverse mode, for the three arrays and the scale.

    Args:
        query: (batch, length, heads, width), or that without the batch axis.
        key, value: The same, with their own length, and a number of heads that divides query's.
        scale: What multiplies the scores. By default, one over the root of the width.
        is_causal: Query `i` sees no key after `i`.
        local_window_size: How many keys before and after its own position a query sees.
        query_seq_lengths, key_value_seq_lengths: Integers, (batch,). Later positions are padding,
            and what they hold reaches no result.
        segment_ids: Integers, (batch, length). A position sees only its own segment.
        implementation: "mma" for the tensor cores of a T4 or newer, "wgmma" for Hopper's, or
            "xla". A named one runs or says why not, and a CPU interprets it. None is "wgmma" on
            Hopper from 64 queries on, and else "mma". Where neither is native it is "xla", with
            one warning on an accelerator.
        interpret: True interprets a kernel on any device, and False insists on a native one.
    """
    arguments.check_arrays(query, key, value)
    device, has_batch = device_for(query, key, value), query.ndim == 4
    name, interpreted = _choose(implementation, interpret, query, device)
    q, k, v = (jnp.asarray(x if has_batch else x[None]) for x in (query, key, value))
    scale = arguments.checked_scale(scale, q.shape[3])
    mask = arguments.checked_mask(q.shape[1], k.shape[1], is_causal, local_window_size)
    given = {}
    for table, argument, lengths in (
        ("query_length", "query_seq_lengths", query_seq_lengths),
        ("key_length", "key_value_seq_lengths", key_value_seq_lengths),
    ):
        if lengths is not None:
            given[table] = arguments.checked_lengths(argument, lengths, len(q), has_batch)
    if segment_ids is not None:
        given["segments"] = arguments.checked_segments(segment_ids, len(q), mask, has_batch)

    programs = _PROGRAMS_PER_CORE * (device if device.kind == "gpu" else DEVICES["T4"]).cores

    def attend(arrays: Any, scale: Any, given: Any) -> Array:
        if name == "xla":
            return plain.attend(arrays, scale, mask, given)
        how: Any = {"cores": _CORES[name], "interpret": interpreted, "programs": programs}
        return passes.attend(arrays, scale, mask, given, **how)

    is_empty = not (q.size and k.size)
    out = jnp.zeros_like(q) if is_empty else shards.on_shards(attend, (q, k, v), scale, given)
    return out if has_batch else out[0]
