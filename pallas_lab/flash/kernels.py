"""The kernels of flash attention, for either kind of tensor core.

A query's weights are `exp2(rate * (scores - most)) / total`: `most` is the running maximum of its
scores, `total` the softmax's denominator, and `rate` the scale times log2(e). The maximum is
subtracted before scaling, and kept apart from the total. Otherwise a huge score's rounding error
would outweigh its distance from the maximum, and the weights would not add up to one.

Each kernel gets Refs for one sequence and one head of keys. In `keys_gradient` those of the
queries keep an axis for the heads that share these keys.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array, lax

from pallas_lab.flash.arrays import KeyGradients, Operands, QueryGradients, Results, Upstream
from pallas_lab.flash.band import Band
from pallas_lab.flash.cores import BLOCK, Cores, Scratch, Tiles, Window
from pallas_lab.flash.masks import finite
from pallas_scan.compat import Ref

Pieces = list[Array]  # A matrix in registers.
LOG2E = math.log2(math.e)
# The rows of `Upstream.saved`. Keeping the three in one array takes fewer registers.
MOST, LOG_TOTAL, DELTA = range(3)
_PARTS_AT_ONCE = 8  # So many are loaded together, to wait for memory once.
_MOST_COLUMNS = 128  # Of dk and dv at once. Their accumulators then take half of the registers.


def row_max(x: Array) -> Array:
    """In integers, as in lesson 18, since a T4 lacks the maximum that JAX wants for floats."""

    def flip(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)

    largest = flip(lax.bitcast_convert_type(x, jnp.int32)).max(axis=1)
    return lax.bitcast_convert_type(flip(largest), jnp.float32)


def forward(
    cores: Cores,
    band: Band,
    ins: Operands[Ref],
    outs: Results[Ref],
    scratch: Scratch,
    part: Array,
    parts: int,
) -> None:
    """A block of queries against one of `parts` equal shares of the keys that it sees."""
    (q,), rate = cores.keep(scratch, [band.own(ins.q)]), LOG2E * ins.scale[0]

    def windows(j: Array) -> list[Window]:
        return [band.other(ins.k, j), band.other(ins.v, j)]

    def score(j: Array, tiles: Tiles) -> Array:
        return band.hide(cores.times_transposed(q, tiles[0]), j)

    def absorb(
        scores: Array, tiles: Tiles, state: tuple[Array, Array, Pieces]
    ) -> tuple[Array, Array, Pieces]:
        (_, v), (most, total, mixed) = tiles, state
        top = row_max(scores)
        top = jnp.where(top > most, top, most)
        shrink = jnp.exp2(rate * (most - finite(top)))
        weights = jnp.exp2(rate * (scores - cores.spread(finite(top), scores.shape)))
        # The total adds up the very weights that are multiplied, so that if the values share an
        # offset, it comes out exactly.
        weights = weights.astype(cores.dtype)
        total = shrink * total + weights.astype(jnp.float32).sum(axis=1)
        mixed = [cores.spread(shrink, piece.shape) * piece for piece in mixed]
        return top, total, cores.add_product(mixed, weights, v)

    first, stop = band.steps()
    if parts > 1:
        share = lax.div(stop - first + parts - 1, jnp.int32(parts))
        first, stop = first + part * share, jnp.minimum(first + (part + 1) * share, stop)
    state = cores.per_row(-math.inf), cores.per_row(0), [cores.zeros(cores.piece)] * cores.count
    most, total, mixed = cores.stream(scratch, (first, stop), windows, score, absorb, state)
    band.own_slots(outs.most)[...], band.own_slots(outs.total)[...] = most, total
    share = 1 / jnp.where(total == 0, 1.0, total)  # A query that sees nothing gives zeros.
    mixed = [cores.spread(share, piece.shape) * piece for piece in mixed]
    cores.put(scratch, band.own(outs.out), mixed)
    if outs.remainder is not None:
        lost = [piece - piece.astype(cores.dtype).astype(jnp.float32) for piece in mixed]
        cores.put(scratch, band.own(outs.remainder), lost)


def join(cores: Cores, scale: Ref, parts: Results[Ref], joined: Results[Ref], head: Array) -> None:
    """The result for one head of one query over all its keys, from those of `forward`'s parts."""
    count, rate = parts.most.shape[0], LOG2E * scale[0]
    at_once = min(count, _PARTS_AT_ONCE)
    layout = cores.layout.reduce(1 if cores.width % BLOCK == 0 else 0)

    def absorb(turn: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        most, total, mixed = state
        for part in (at_once * turn + n for n in range(at_once)):
            at = jnp.minimum(part, count - 1)
            own, weight = parts.most[at], jnp.where(part < count, parts.total[at], 0.0)
            rows = (ref.at[at] for ref in (parts.out, parts.remainder) if ref is not None)
            value = sum(cores.load(row, layout).astype(jnp.float32) for row in rows)
            top = jnp.where(own > most, own, most)
            shrink, grow = (jnp.exp2(rate * (x - finite(top))) for x in (most, own))
            most, total = top, shrink * total + grow * weight
            mixed = shrink * mixed + grow * weight * value
        return most, total, mixed

    state = jnp.float32(-math.inf), jnp.float32(0), cores.cast(jnp.zeros(cores.width), layout)
    most, total, mixed = lax.fori_loop(0, -(-count // at_once), absorb, state)
    joined.most[head], joined.total[head] = most, total
    mixed /= jnp.where(total == 0, 1.0, total)
    cores.store(joined.out.at[head], out := mixed.astype(cores.dtype))
    if joined.remainder is not None:
        lost = mixed - out.astype(jnp.float32)
        cores.store(joined.remainder.at[head], lost.astype(cores.dtype))


def queries_gradient(
    cores: Cores,
    band: Band,
    ins: Operands[Ref],
    upstream: Upstream[Ref],
    outs: QueryGradients[Ref],
    scratch: Scratch,
) -> None:
    """`dq` for a block of queries, and for each one, a sum or two along its row of scores."""
    q, g = cores.keep(scratch, [band.own(ins.q), band.own(upstream.g)])
    scale, shape = ins.scale[0], (BLOCK, cores.step)
    most, log_total, delta = (
        cores.load_spread(band.own_slots(upstream.saved.at[n]), shape, 0)
        for n in (MOST, LOG_TOTAL, DELTA)
    )

    def windows(j: Array) -> list[Window]:
        return [band.other(ins.k, j), band.other(ins.v, j)]

    def weigh(j: Array, tiles: Tiles) -> tuple[Array, list[Array]]:
        k, v = tiles
        scores = cores.times_transposed(q, k) - most
        weights = jnp.exp2(LOG2E * scale * band.hide(scores, j) - log_total)
        d_scores = weights * (cores.times_transposed(g, v) - delta)
        rounded = d_scores.astype(cores.dtype)
        terms = [rounded.astype(jnp.float32)]
        if outs.d_scale is not None:
            terms.append(d_scores * scores)
        return rounded, [x.sum(axis=1) for x in terms]

    def add_keys(
        weighed: tuple[Array, list[Array]], tiles: Tiles, state: tuple[Pieces, list[Array]]
    ) -> tuple[Pieces, list[Array]]:
        (d_scores, more), (k, _), (dq, sums) = weighed, tiles, state
        return cores.add_product(dq, d_scores, k), [a + b for a, b in zip(sums, more, strict=True)]

    sum_refs = [ref for ref in (outs.d_total, outs.d_scale) if ref is not None]
    state = [cores.zeros(cores.piece)] * cores.count, [cores.per_row(0) for _ in sum_refs]
    dq, sums = cores.stream(scratch, band.steps(), windows, weigh, add_keys, state)
    cores.put(scratch, band.own(outs.dq), [scale * piece for piece in dq])
    for ref, total in zip(sum_refs, sums, strict=True):
        band.own_slots(ref)[...] = total


def keys_gradient(
    cores: Cores,
    band: Band,
    ins: Operands[Ref],
    upstream: Upstream[Ref],
    outs: KeyGradients[Ref],
    scratch: Scratch,
) -> None:
    """`dk` and `dv` for a block of keys. Every matrix of scores is transposed here."""
    # A key that is not real spoils only its own row of each result, and `put` clears that row.
    k, v = cores.keep(scratch, [Window(band.own(ref).rows) for ref in (ins.k, ins.v)])
    scale, shape, group = ins.scale[0], (BLOCK, cores.step), upstream.saved.shape[0]

    def for_pieces(chosen: range) -> None:
        def add_queries(
            weighed: tuple[Array, Array], tiles: Tiles, totals: tuple[Pieces, Pieces]
        ) -> tuple[Pieces, Pieces]:
            (weights, d_scores), (dk, dv) = weighed, totals
            q, g = ([pieces[n] for n in chosen] for pieces in tiles)
            return cores.add_product(dk, d_scores, q), cores.add_product(dv, weights, g)

        def add_head(head: Array, totals: tuple[Pieces, Pieces]) -> tuple[Pieces, Pieces]:
            def windows(i: Array) -> list[Window]:
                return [band.other(ref.at[:, head], i) for ref in (ins.q, upstream.g)]

            def per_query(which: int, i: Array) -> Array:
                return cores.load_spread(
                    band.other_slots(upstream.saved.at[head, which], i), shape, 1
                )

            def weigh(i: Array, tiles: Tiles) -> tuple[Array, Array]:
                q, g = tiles
                scores = band.hide(cores.times_transposed(k, q), i) - per_query(MOST, i)
                weights = jnp.exp2(LOG2E * scale * scores - per_query(LOG_TOTAL, i))
                d_scores = weights * (cores.times_transposed(v, g) - per_query(DELTA, i))
                return weights.astype(cores.dtype), d_scores.astype(cores.dtype)

            return cores.stream(scratch, band.steps(), windows, weigh, add_queries, totals)

        zeros = [cores.zeros(cores.piece)] * len(chosen)
        dk, dv = lax.fori_loop(0, group, add_head, (zeros, zeros))
        cores.put(scratch, band.own(outs.dk), [scale * piece for piece in dk], chosen.start)
        cores.put(scratch, band.own(outs.dv), dv, chosen.start)

    at_once = _MOST_COLUMNS // cores.piece
    for first in range(0, cores.count, at_once):
        for_pieces(range(first, min(first + at_once, cores.count)))
