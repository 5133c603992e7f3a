"""Launch each kernel: its grid, the shapes of its results, and each program's part of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_lab.flash import kernels, rows
from pallas_lab.flash.arrays import (
    KeyGradients,
    Operands,
    QueryGradients,
    Results,
    Tables,
    Upstream,
)
from pallas_lab.flash.band import Band
from pallas_lab.flash.cores import BLOCK, Body, Cores, Folded, Inputs, Outputs, Scratch
from pallas_lab.flash.masks import Mask
from pallas_lab.flash.mma import Mma
from pallas_scan.compat import Ref
from pallas_scan.hardware import AMPERE, device_for
from pallas_scan.reverse_only import not_differentiable
from pallas_scan.sharding import unchecked

_Refs = TypeVar("_Refs")
_ForBackward = tuple[Operands[Ref], Upstream[Ref], Tables[Ref]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """All that is settled before the kernels are traced."""

    cores: type[Cores]
    interpret: bool
    mask: Mask
    parts: int  # The programs that share the keys of one block of queries.
    learns_scale: bool

    def cores_for(self, q: Array, *, kept: int, crowded: bool = False) -> Cores:
        return self.cores(
            dtype=q.dtype, width=q.shape[-1], kept=kept, crowded=crowded, interpret=self.interpret
        )


def _like(*shape: int, dtype: DTypeLike = jnp.float32) -> Ref:
    """The shape of a result, which stands where the kernel will have a Ref."""
    return jax.ShapeDtypeStruct(shape, dtype)


def _launcher(
    cores: Cores, body: Body[Inputs, Outputs], out_type: Outputs, grid: tuple[int, ...], name: str
) -> Callable[[Inputs], Outputs]:
    return not_differentiable(unchecked(cores.launch(body, out_type, grid, name)))


def _of_sequence(refs: _Refs, batch: Array) -> _Refs:
    """All sequences share an array whose first axis has one entry."""
    return jax.tree.map(lambda ref: ref.at[batch if ref.shape[0] > 1 else 0], refs)


def _of_heads(ins: Operands[Ref], q: Ref | Folded, key_head: Array) -> Operands[Ref]:
    """With these queries, and one head of the keys and values, which are (length, heads, width)."""
    return Operands(q, ins.k.at[:, key_head], ins.v.at[:, key_head], ins.scale)


def _each(
    results: Results[Ref], matrix: Callable[[Ref], Ref], numbers: Callable[[Ref], Ref]
) -> Results[Ref]:
    """With one function applied to the matrices, and one to the numbers for each query."""
    out, remainder = jax.tree.map(matrix, (results.out, results.remainder))
    return Results(out, numbers(results.most), numbers(results.total), remainder)


def forward(
    plan: Plan, operands: Operands[Array], tables: Tables[Array], *, precise: bool
) -> Results[Array]:
    """Each result is (batch, queries, heads, ...). Only if `precise` is there a remainder."""
    q, k, mask, parts = operands.q, operands.k, plan.mask, plan.parts
    batch, length, heads = len(q), mask.rows("query"), q.shape[2] // mask.fold
    blocks, group, cores = pl.cdiv(length, BLOCK), heads // k.shape[2], plan.cores_for(q, kept=1)

    def body(
        program: list[Array],
        refs: tuple[Operands[Ref], Tables[Ref]],
        outs: Results[Ref],
        scratch: Scratch,
    ) -> None:
        b, h, part, i = program
        ins, tables = _of_sequence(refs, b)
        queries = Folded(ins.q, q.shape[1:], mask.fold, h) if mask.is_decoding else ins.q.at[:, h]
        ins = _of_heads(ins, queries, lax.div(h, group))
        outs = _each(_of_sequence(outs, b), lambda x: x.at[part, :, h], lambda x: x.at[part, h])
        # Under a causal mask the last blocks take longest, so they start first.
        band = Band(cores, mask, tables, blocks - 1 - i, owns="query")
        kernels.forward(cores, band, ins, outs, scratch, part, parts)

    per_query = _like(batch, parts, heads, BLOCK * blocks)
    out = _like(batch, parts, length, heads, q.shape[3], dtype=q.dtype)
    types = Results(out, per_query, per_query, out if precise else None)
    laid_out = q.reshape(batch, -1) if mask.is_decoding else rows.folded(mask, q)
    launch = _launcher(cores, body, types, (batch, heads, parts, blocks), "attention")
    results = launch((dataclasses.replace(operands, q=laid_out), tables))
    if parts > 1:
        return _join(plan, operands.scale, results)
    return _each(
        results, lambda x: rows.unfolded(mask, x[:, 0]), lambda x: rows.from_slots(mask, x[:, 0])
    )


def _join(plan: Plan, scale: Array, parts: Results[Array]) -> Results[Array]:
    """XLA would take a launch for each of the maximum, the sums and the division."""
    (batch, _, _, groups, width), fold, dtype = parts.out.shape, plan.mask.fold, parts.out.dtype
    cores = Mma(dtype=dtype, width=width, kept=0, crowded=False, interpret=plan.interpret)

    def body(
        program: list[Array], refs: tuple[Ref, Results[Ref]], outs: Results[Ref], _: Scratch
    ) -> None:
        b, position, group, head = program
        row, (scale, parts) = fold * position + head, _of_sequence(refs, b)
        own = _each(parts, lambda x: x.at[:, row, group], lambda x: x.at[:, group, row])
        joined = jax.tree.map(lambda ref: ref.at[b, position], outs)
        kernels.join(cores, scale, own, joined, fold * group + head)

    shape = (batch, plan.mask.queries, groups * fold)
    types = _each(parts, lambda _: _like(*shape, width, dtype=dtype), lambda _: _like(*shape))
    grid = (batch, plan.mask.queries, groups, fold)
    return _launcher(cores, body, types, grid, "attention_join")((scale, parts))


def queries_gradient(
    plan: Plan, operands: Operands[Array], upstream: Upstream[Array], tables: Tables[Array]
) -> QueryGradients[Array]:
    q, k = operands.q, operands.k
    (batch, length, heads, _), cores = q.shape, plan.cores_for(q, kept=2)
    blocks = pl.cdiv(length, BLOCK)

    def body(
        program: list[Array], refs: _ForBackward, outs: QueryGradients[Ref], scratch: Scratch
    ) -> None:
        b, h, i = program
        (ins, above, tables), outs = _of_sequence((refs, outs), b)
        ins = _of_heads(ins, ins.q.at[:, h], lax.div(h, heads // k.shape[2]))
        above = Upstream(above.g.at[:, h], above.saved.at[h])
        sums = jax.tree.map(lambda ref: ref.at[h], (outs.d_total, outs.d_scale))
        outs = QueryGradients(outs.dq.at[:, h], *sums)
        band = Band(cores, plan.mask, tables, blocks - 1 - i, owns="query")
        kernels.queries_gradient(cores, band, ins, above, outs, scratch)

    dq, per_query = _like(*q.shape, dtype=q.dtype), _like(batch, heads, BLOCK * blocks)
    types = QueryGradients(dq, per_query, per_query if plan.learns_scale else None)
    launch = _launcher(cores, body, types, (batch, heads, blocks), "attention_dq")
    return launch((operands, upstream, tables))


def keys_gradient(
    plan: Plan, operands: Operands[Array], upstream: Upstream[Array], tables: Tables[Array]
) -> KeyGradients[Array]:
    q, k = operands.q, operands.k
    # Segment ids take registers, and so does a T4's product, which is two instructions.
    crowded = tables.segments is not None or device_for().capability < AMPERE
    (batch, length, heads, _), cores = k.shape, plan.cores_for(q, kept=2, crowded=crowded)
    group = q.shape[2] // heads

    def body(
        program: list[Array], refs: _ForBackward, outs: KeyGradients[Ref], scratch: Scratch
    ) -> None:
        b, h, j = program
        (ins, above, tables), outs = _of_sequence((refs, outs), b)
        sharing = pl.ds(group * h, group)  # The heads of queries that use these keys.
        ins = _of_heads(ins, ins.q.at[:, sharing], h)
        above = Upstream(above.g.at[:, sharing], above.saved.at[sharing])
        outs = KeyGradients(outs.dk.at[:, h], outs.dv.at[:, h])
        band = Band(cores, plan.mask, tables, j, owns="key")
        kernels.keys_gradient(cores, band, ins, above, outs, scratch)

    like_keys, grid = _like(*k.shape, dtype=k.dtype), (batch, heads, pl.cdiv(length, BLOCK))
    launch = _launcher(cores, body, KeyGradients(like_keys, like_keys), grid, "attention_dk_dv")
    return launch((operands, upstream, tables))
