"""Launch the kernels, share out the work, and join the two passes."""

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

from pallas_lab.flash import kernels, masks, rows
from pallas_lab.flash.cores import BLOCK, Cores, Folded
from pallas_lab.flash.masks import Band, Mask
from pallas_lab.flash.mma import Mma
from pallas_scan.compat import Ref
from pallas_scan.hardware import AMPERE, device_for, is_traced
from pallas_scan.reverse_only import not_differentiable, reverse_only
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
    """All sequences share an array whose first axis has one entry."""
    return {name: ref.at[batch if ref.shape[0] > 1 else 0] for name, ref in refs.items()}


def _of_head(refs: dict[str, Ref], head: Any, key_head: Any) -> dict[str, Ref]:
    """Matrices are (length, heads, width), and a number for each query is in (heads, slots)."""
    matrices = dict.fromkeys(("q", "g", "out", "remainder", "dq"), head) | dict.fromkeys(
        ("k", "v", "dk", "dv"), key_head
    )
    per_query = ("most", "total", "saved", "d_total", "d_scale")
    return refs | {
        name: ref.at[head] if name in per_query else ref.at[:, matrices[name]]
        for name, ref in refs.items()
        if name in matrices or name in per_query
    }


def _launch_forward(plan: Plan, inputs: Arrays, *, precise: bool) -> Arrays:
    """Each result is (batch, queries, heads, ...).

    If `precise`, the "remainder" is what "out" lost when it was rounded to 16 bits.
    """
    q, k, mask, parts = inputs["q"], inputs["k"], plan.mask, plan.parts
    batch, length, heads = len(q), mask.rows("query"), q.shape[2] // mask.fold
    blocks, group, cores = pl.cdiv(length, BLOCK), heads // k.shape[2], plan.cores_for(q, kept=1)

    def body(program: list[Array], ins: Any, outs: Any, scratch: Any) -> None:
        b, h, part, i = program
        outs = {name: ref.at[:, part] for name, ref in outs.items()}
        refs: dict[str, Any] = _of_head(_of_sequence(ins | outs, b), h, lax.div(h, group))
        if mask.is_decoding:
            refs["q"] = Folded(refs["flat"], q.shape[1:], mask.fold, h)
        # Under a causal mask the last blocks take longest, so they start first.
        band = Band(cores, mask, refs, blocks - 1 - i, owns="query")
        kernels.forward(cores, band, refs, scratch, part, parts)

    per_query = _like(batch, parts, heads, BLOCK * blocks)
    out = _like(batch, parts, length, heads, q.shape[3], dtype=q.dtype)
    types = {"out": out, "most": per_query, "total": per_query} | (
        {"remainder": out} if precise else {}
    )
    inputs = {name: array for name, array in inputs.items() if name != "q"}
    inputs |= {"flat": q.reshape(batch, -1)} if mask.is_decoding else {"q": rows.folded(mask, q)}
    grid = (batch, heads, parts, blocks)
    results = _launch(cores, body, inputs, out_type=types, grid=grid, kernel_name="attention")
    if parts > 1:
        return _launch_join(plan, results | {"scale": inputs["scale"]})
    return {
        name: (rows.unfolded if array.ndim == 5 else rows.from_slots)(mask, array[:, 0])
        for name, array in results.items()
    }


def _launch_join(plan: Plan, parts: Arrays) -> Arrays:
    """XLA would take a launch for each of the maximum, the sums and the division."""
    (batch, _, _, groups, width), fold = parts["out"].shape, plan.mask.fold
    how: Any = {"dtype": parts["out"].dtype, "interpret": plan.interpret}
    cores, grid = Mma(width=width, kept=0, crowded=False, **how), (batch, plan.mask.queries)

    def body(program: list[Array], ins: Any, outs: Any, _: Any) -> None:
        b, position, group, head = program
        row, own = fold * position + head, _of_sequence(ins, b)
        for name in outs:
            is_number = name in ("most", "total")
            own[name] = own[name].at[:, group, row] if is_number else own[name].at[:, row, group]
        joined = {name: ref.at[b, position] for name, ref in outs.items()}
        kernels.join(cores, own, joined, fold * group + head)

    shape = (*grid, groups * fold)
    types = {name: _like(*shape) for name in ("most", "total")}
    types |= {
        n: _like(*shape, width, dtype=cores.dtype) for n in parts if n in ("out", "remainder")
    }
    options = {"out_type": types, "grid": (*grid, groups, fold), "kernel_name": "attention_join"}
    return _launch(cores, body, parts, **options)


def _launch_queries(plan: Plan, inputs: Arrays) -> Arrays:
    q, k = inputs["q"], inputs["k"]
    (batch, length, heads, _), cores = q.shape, plan.cores_for(q, kept=2)
    blocks = pl.cdiv(length, BLOCK)

    def body(program: list[Array], ins: Any, outs: Any, scratch: Any) -> None:
        b, h, i = program
        refs = _of_head(_of_sequence(ins | outs, b), h, lax.div(h, heads // k.shape[2]))
        band = Band(cores, plan.mask, refs, blocks - 1 - i, owns="query")
        kernels.queries_gradient(cores, band, refs, scratch)

    types = {"dq": _like(*q.shape, dtype=q.dtype), "d_total": _like(batch, heads, BLOCK * blocks)}
    if plan.learns_scale:
        types["d_scale"] = types["d_total"]
    grid = (batch, heads, blocks)
    return _launch(cores, body, inputs, out_type=types, grid=grid, kernel_name="attention_dq")


def _launch_keys(plan: Plan, inputs: Arrays) -> Arrays:
    q, k = inputs["q"], inputs["k"]
    # Segment ids take registers, and so does a T4's product, which is two instructions.
    crowded = "key_segments" in inputs or device_for().capability < AMPERE
    (batch, length, heads, _), cores = k.shape, plan.cores_for(q, kept=2, crowded=crowded)
    group = q.shape[2] // heads

    def body(program: list[Array], ins: Any, outs: Any, scratch: Any) -> None:
        b, h, j = program
        refs = _of_head(_of_sequence(ins | outs, b), pl.ds(group * h, group), h)
        kernels.keys_gradient(cores, Band(cores, plan.mask, refs, j, owns="key"), refs, scratch)

    types = dict.fromkeys(("dk", "dv"), _like(*k.shape, dtype=k.dtype))
    grid = (batch, heads, pl.cdiv(length, BLOCK))
    return _launch(cores, body, inputs, out_type=types, grid=grid, kernel_name="attention_dk_dv")


def _forward(plan: Plan, arrays: Arrays, given: Arrays, *, precise: bool = True) -> Any:
    with jax.enable_x64(False):
        if plan.learns_scale:
            arrays = arrays | {"scale": jnp.maximum(arrays["scale"], _LEAST_SCALE)}
        inputs, scale = arrays | rows.tables(plan.mask, given, "query"), arrays["scale"]
        results = _launch_forward(plan, inputs, precise=precise)
        if "query_length" in given:  # The kernel takes padding for a query of zeros.
            is_real = jnp.arange(plan.mask.queries)[None] < given["query_length"]
            results["total"] = jnp.where(is_real[..., None], results["total"], 0)
        residual = masks.log_sum_exp(scale.reshape(()) * results["most"], results["total"])
    return (results["out"], residual), (arrays, given, results)


def _shared_by_keys(mask: Mask, k: Array, given: Arrays) -> Array:
    """The middle of each column of keys, but never so far out that a key is nearer to zero."""
    in_use, k = masks.keys_in_use(mask, given)[..., None, None], k[:, : mask.keys]
    low = jnp.where(in_use, k, jnp.inf).min(1, keepdims=True).astype(jnp.float32)
    high = jnp.where(in_use, k, -jnp.inf).max(1, keepdims=True).astype(jnp.float32)
    middle = jnp.clip((low + high) / 2, 2 * jnp.minimum(high, 0), 2 * jnp.maximum(low, 0))
    return jnp.where(jnp.isfinite(middle), middle, 0)


def _backward(plan: Plan, saved: Any, cotangents: tuple[Array, Array]) -> Any:
    (arrays, given, results), (g, g_residual), mask = saved, cotangents, plan.mask
    with jax.enable_x64(False):
        most, sees = masks.finite(results["most"]), results["total"] != 0
        # Raising a score takes weight from the rest of its row, in proportion to FlashAttention's
        # delta, the row sum of `g * out`. It is subtracted from `g @ v.T`, and if the values share
        # an offset the two nearly cancel. So it needs more of `out` than 16 bits.
        out = results["out"].astype(jnp.float32) + results["remainder"].astype(jnp.float32)
        delta = (g.astype(jnp.float32) * out).sum(-1)
        # The residual's slope by a score is that score's weight, so it only shifts delta.
        delta, g_residual = (jnp.where(sees, x, 0) for x in (delta - g_residual, g_residual))
        log_total = jnp.log2(jnp.where(results["total"] == 0, 1, results["total"]))
        inputs = arrays | {
            "q": rows.folded(mask, arrays["q"]),
            "g": rows.folded(mask, g),
            "saved": jnp.stack([rows.to_slots(mask, x) for x in (most, log_total, delta)], axis=2),
        }
        found = _launch_queries(plan, inputs | rows.tables(mask, given, "query"))
        found |= _launch_keys(plan, inputs | rows.tables(mask, given, "key"))
        # The gradients of a row's scores add up to the residual's, so an offset that the keys
        # share should cancel in `dq`. Rounded to 16 bits they add up to a little more or less, and
        # `dq` is out by that excess times the offset.
        dq, excess = rows.unfolded(mask, found["dq"]), rows.from_slots(mask, found["d_total"])
        excess = arrays["scale"].reshape(()) * jnp.where(sees, excess - g_residual, 0)
        shared = _shared_by_keys(mask, arrays["k"], given)
        error = excess[..., None] * shared.repeat(dq.shape[2] // shared.shape[2], 2)
        dq = (dq.astype(jnp.float32) - error).astype(dq.dtype)
        gradients = {"q": dq, "k": found["dk"], "v": found["dv"]}
        d_scale = None
        if plan.learns_scale:  # The kernel's share is from the scores less their maximum.
            shares = rows.from_slots(mask, found["d_scale"]) + g_residual * most
            d_scale = jnp.where(sees, shares, 0).sum().reshape(1, 1)
    return gradients | {"scale": d_scale}, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(plan: Plan, arrays: Arrays, given: Arrays) -> tuple[Array, Array]:
    """`arrays` holds "q", "k", "v" and "scale"."""
    return _forward(plan, arrays, given, precise=False)[0]


_attention.defvjp(_forward, _backward)


def attend(
    arrays: tuple[Array, Array, Array],
    scale: Any,
    mask: Mask,
    given: Arrays,
    *,
    cores: Any,
    interpret: bool,
    programs: int,
) -> tuple[Array, Array]:
    """The output and the residual. `programs` is how many it takes to fill the card."""
    q, k, v = arrays
    (batch, queries, heads, width), (keys, key_heads) = q.shape, k.shape[1:3]
    # The kernels take a row's maximum before they scale it, so a negative sign moves to q.
    if learns_scale := is_traced(scale):
        sign = jnp.where(scale < 0, -1, 1)
        q, scale = q * sign.astype(q.dtype), (sign * scale).astype(jnp.float32).reshape(1, 1)
    else:
        q, scale = -q if scale < 0 else q, np.full((1, 1), max(abs(scale), _LEAST_SCALE), "float32")

    mask, parts = dataclasses.replace(mask, row_multiple=cores.row_multiple), 1
    if mask.is_decoding:  # The heads of a group become rows of one block, and read their keys once.
        mask = dataclasses.replace(mask, fold=heads // key_heads)
        wanted = pl.cdiv(programs, batch * key_heads * pl.cdiv(mask.rows("query"), BLOCK))
        parts = max(min(wanted, keys // _LEAST_SHARE), 1)

    plan = Plan(cores=cores, interpret=interpret, mask=mask, parts=parts, learns_scale=learns_scale)
    k, v = (rows.padded(array, mask.rows("key"), cores.padded(width)) for array in (k, v))
    named = {"q": rows.padded(q, queries, cores.padded(width)), "k": k, "v": v, "scale": scale}
    out, residual = _attention(plan, reverse_only(equally_varying(named, given)), given)
    return out[..., :width], residual
