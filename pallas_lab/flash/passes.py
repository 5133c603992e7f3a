"""Launch the kernels: shape the arrays for them, share out the work, and join the two passes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_lab.flash import kernels, masks
from pallas_lab.flash.cores import BLOCK, Cores
from pallas_lab.flash.masks import Band, Mask
from pallas_scan.compat import Ref
from pallas_scan.hardware import AMPERE, device_for, is_traced
from pallas_scan.reverse_only import explained, not_differentiable, reverse_only
from pallas_scan.shapes import pad_to, round_up
from pallas_scan.sharding import equally_varying, unchecked

Arrays = dict[str, Array]
# Keys for each program. With fewer, merging the results would cost more than the split saves.
_LEAST_SHARE = 256
_LEAST_SCALE = 1e-30  # A masked score is -inf, and a scale of exactly zero would make it NaN.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """All that is settled before the kernels are traced."""

    cores: Callable[..., Cores]
    interpret: bool
    mask: Mask
    parts: int  # The programs that share the keys of one block of queries.
    learns_scale: bool

    def cores_for(self, q: Array, *, kept: int, crowded: bool = False) -> Cores:
        sizes = {"width": q.shape[-1], "kept": kept, "crowded": crowded}
        return self.cores(dtype=q.dtype, interpret=self.interpret, **sizes)


def _like(*shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _launch(cores: Cores, body: Callable[..., None], inputs: Arrays, **options: Any) -> Arrays:
    return not_differentiable(unchecked(cores.launch(body, **options)))(inputs)


def _of_sequence(refs: dict[str, Ref], batch: Array) -> dict[str, Ref]:
    return {name: ref if name == "scale" else ref.at[batch] for name, ref in refs.items()}


def _of_head(refs: dict[str, Ref], head: Any, key_head: Any) -> dict[str, Ref]:
    """Matrices are (length, heads, width), and a number for each query is in (heads, slots)."""
    matrices = dict.fromkeys(("q", "g", "out", "remainder", "dq"), head) | dict.fromkeys(
        ("k", "v", "dk", "dv"), key_head
    )
    per_query = ("most", "total", "saved", "d_scale")
    return refs | {
        name: ref.at[head] if name in per_query else ref.at[:, matrices[name]]
        for name, ref in refs.items()
        if name in matrices or name in per_query
    }


def _launch_forward(plan: Plan, inputs: Arrays, *, precise: bool) -> Arrays:
    """Each result has an axis after the batch, for the parts.

    If `precise`, the "remainder" is what "out" lost when it was rounded to 16 bits.
    """
    q, k, parts = inputs["q"], inputs["k"], plan.parts
    (batch, length, heads, _), cores = q.shape, plan.cores_for(q, kept=1)
    blocks, group = pl.cdiv(length, BLOCK), heads // k.shape[2]

    def body(program: list[Array], ins: Any, outs: Any, scratch: Any) -> None:
        b, h, part, i = program
        outs = {name: ref.at[:, part] for name, ref in outs.items()}
        refs = _of_head(_of_sequence(ins | outs, b), h, lax.div(h, group))
        # Under a causal mask the last blocks take longest, so they start first.
        band = Band(cores, plan.mask, refs, blocks - 1 - i, owns="query")
        kernels.forward(cores, band, refs, scratch, part, parts)

    per_query = _like(batch, parts, heads, BLOCK * blocks)
    out = _like(batch, parts, *q.shape[1:], dtype=q.dtype)
    types = {"out": out, "most": per_query, "total": per_query} | (
        {"remainder": out} if precise else {}
    )
    grid = (batch, heads, parts, blocks)
    return _launch(cores, body, inputs, out_type=types, grid=grid, kernel_name="attention")


def _joined(results: Arrays, scale: Array) -> Arrays:
    """The results over all the keys, from those of each part."""
    out, most, total = (results[name] for name in ("out", "most", "total"))
    if out.shape[1] == 1:
        return {name: array[:, 0] for name, array in results.items()}
    top = most.max(1, keepdims=True)
    totals = total * jnp.exp(scale[0] * (most - masks.finite(top)))
    total = totals.sum(1, keepdims=True)
    shares = (totals / jnp.where(total == 0, 1, total)).swapaxes(2, 3)[..., None]
    mixed = (shares * _unrounded(results)).sum(1)
    rounded = lax.reduce_precision(mixed, 8, jnp.finfo(out.dtype).nmant)  # XLA may drop a cast.
    found = {"out": rounded.astype(out.dtype), "remainder": mixed - rounded}
    return found | {"most": top[:, 0], "total": total[:, 0]}


def _unrounded(results: Arrays) -> Array:
    return results["out"].astype(jnp.float32) + results.get("remainder", 0)


def _launch_queries(plan: Plan, inputs: Arrays) -> Arrays:
    q, k = inputs["q"], inputs["k"]
    (batch, length, heads, _), cores = q.shape, plan.cores_for(q, kept=2)
    blocks = pl.cdiv(length, BLOCK)

    def body(program: list[Array], ins: Any, outs: Any, scratch: Any) -> None:
        b, h, i = program
        refs = _of_head(_of_sequence(ins | outs, b), h, lax.div(h, heads // k.shape[2]))
        band = Band(cores, plan.mask, refs, blocks - 1 - i, owns="query")
        kernels.queries_gradient(cores, band, refs, scratch)

    types = {"dq": _like(*q.shape, dtype=q.dtype)}
    if plan.learns_scale:
        types["d_scale"] = _like(batch, heads, BLOCK * blocks)
    grid = (batch, heads, blocks)
    return _launch(cores, body, inputs, out_type=types, grid=grid, kernel_name="attention_dq")


def _launch_keys(plan: Plan, inputs: Arrays) -> Arrays:
    q, k = inputs["q"], inputs["k"]
    # Segment ids take registers, and so does a T4's product, which is two instructions.
    crowded = "segments" in inputs or device_for().capability < AMPERE
    (batch, length, heads, _), cores = k.shape, plan.cores_for(q, kept=2, crowded=crowded)
    group = q.shape[2] // heads

    def body(program: list[Array], ins: Any, outs: Any, scratch: Any) -> None:
        b, h, j = program
        refs = _of_head(_of_sequence(ins | outs, b), pl.ds(group * h, group), h)
        kernels.keys_gradient(cores, Band(cores, plan.mask, refs, j, owns="key"), refs, scratch)

    types = dict.fromkeys(("dk", "dv"), _like(*k.shape, dtype=k.dtype))
    grid = (batch, heads, pl.cdiv(length, BLOCK))
    return _launch(cores, body, inputs, out_type=types, grid=grid, kernel_name="attention_dk_dv")


def _forward(plan: Plan, arrays: Arrays, tables: Arrays, *, precise: bool = True) -> Any:
    with jax.enable_x64(False):
        inputs = arrays | tables
        if plan.learns_scale:
            inputs["scale"] = jnp.maximum(inputs["scale"], _LEAST_SCALE)
        results = _joined(_launch_forward(plan, inputs, precise=precise), inputs["scale"])
    return results["out"], (inputs, results)


def _backward(plan: Plan, saved: Any, g: Array) -> Any:
    inputs, results = saved
    queries, most, total = g.shape[1], results["most"], results["total"]
    with jax.enable_x64(False):
        # Raising a score takes weight from the rest of its row, in proportion to FlashAttention's
        # delta, the row sum of `g * out`. It is subtracted from `g @ v.T`, and if the values share
        # an offset the two nearly cancel. So it needs more of `out` than 16 bits.
        delta = (g.astype(jnp.float32) * _unrounded(results)).sum(-1).swapaxes(1, 2)
        if "query_length" in inputs:
            is_real = jnp.arange(queries)[None, None] < inputs["query_length"][..., None]
            delta = jnp.where(is_real, delta, 0)
        log_total = jnp.log2(jnp.where(total == 0, 1, total))
        per_query = jnp.stack([masks.finite(most), log_total, masks.by_slot(delta)], axis=2)
        inputs = inputs | {"g": g, "saved": per_query}
        found = _launch_queries(plan, inputs) | _launch_keys(plan, inputs)
        gradients = {name: found[f"d{name}"] for name in "qkv"} | {"scale": None}
        if plan.learns_scale:
            gradients["scale"] = masks.by_position(found["d_scale"], queries).sum().reshape(1)
    return gradients, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(plan: Plan, arrays: Arrays, tables: Arrays) -> Array:
    """`arrays` holds "q", "k", "v" and "scale"."""
    return _forward(plan, arrays, tables, precise=False)[0]


_attention.defvjp(_forward, _backward)


def _padded(array: Array, rows: int, width: int) -> Array:
    shape = (len(array), rows, array.shape[2], width)
    return array if array.shape == shape else pad_to(array, shape)


def _tables(given: Arrays, mask: Mask, batch: int, real: dict[str, int]) -> Arrays:
    """What `Band` reads for each sequence. An array that was padded always has a length."""
    tables: dict[str, Any] = {}
    for name, rows, fold in (
        ("query_length", mask.queries, mask.fold),
        ("key_length", mask.keys, 1),
    ):
        if name in given:
            tables[name] = fold * jnp.clip(given[name], 0, real[name])[:, None]
        elif fold * real[name] < rows:
            tables[name] = np.full((batch, 1), fold * real[name], np.int32)
    if "segments" in given:
        ids = jnp.pad(given["segments"], [(0, 0), (0, mask.keys - real["key_length"])], "edge")
        tables["segments"] = masks.by_slot(ids)
        tables["segment_bounds"] = jax.vmap(masks.segment_bounds)(ids).astype(jnp.int32)
    return tables


def attend(
    arrays: tuple[Array, Array, Array],
    scale: Any,
    mask: Mask,
    given: Arrays,
    *,
    cores: Any,
    interpret: bool,
    programs: int,
) -> Array:
    """Attention on checked arguments. `programs` is how many it takes to fill the card."""
    q, k, v = arrays
    (batch, queries, heads, width), (keys, key_heads) = q.shape, k.shape[1:3]
    # The kernels take a row's maximum before they scale it, so a negative sign moves to q.
    if learns_scale := is_traced(scale):
        sign = jnp.where(scale < 0, -1, 1)
        q, scale = q * sign.astype(q.dtype), (sign * scale).astype(jnp.float32).reshape(1)
    else:
        q, scale = -q if scale < 0 else q, np.array([max(abs(scale), _LEAST_SCALE)], np.float32)

    # To decode, the heads of a group become rows of one block, so that their keys are read once.
    is_decoding = queries < BLOCK and "segments" not in given
    fold = heads // key_heads if is_decoding else 1
    by_group = (batch, queries, heads // fold, fold, width)
    q = q.reshape(by_group).swapaxes(2, 3).reshape(batch, queries * fold, heads // fold, width)
    rows = round_up(q.shape[1], BLOCK if queries < BLOCK else cores.row_multiple)
    parts = 1
    if is_decoding:
        wanted = pl.cdiv(programs, batch * key_heads * rows // BLOCK)
        parts = max(min(wanted, keys // _LEAST_SHARE), 1)

    key_rows = round_up(max(keys, BLOCK), cores.row_multiple)
    mask = dataclasses.replace(mask, queries=rows, keys=key_rows, fold=fold)
    plan = Plan(cores=cores, interpret=interpret, mask=mask, parts=parts, learns_scale=learns_scale)
    tables = _tables(given, mask, batch, {"query_length": queries, "key_length": keys})
    k, v = (_padded(array, mask.keys, cores.padded(width)) for array in (k, v))
    named = {"q": _padded(q, rows, cores.padded(width)), "k": k, "v": v, "scale": scale}
    with explained():
        out = _attention(plan, reverse_only(equally_varying(named, tables)), tables)
    out = out[:, : queries * fold, :, :width].reshape(batch, queries, fold, heads // fold, width)
    return out.swapaxes(2, 3).reshape(batch, queries, heads, width)
