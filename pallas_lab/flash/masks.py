"""Which keys each query sees, as far as that is worked out before a kernel or without one.

A program owns 64 positions, of queries or of keys, and steps through the others. Nothing is
padded: the last block of 64 slides back to end at the edge. A **slot** numbers the rows of those
blocks end to end, so some positions have two slots. The second is masked, or it would count twice.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_lab.flash.arrays import Extents, Given
from pallas_lab.flash.cores import BLOCK, Index
from pallas_scan.shapes import round_up

Side = Literal["query", "key"]
OTHER: dict[Side, Side] = {"query": "key", "key": "query"}
FARTHEST = 2**29  # An offset or a window is cut to this, so that their sum fits in an int32.
_SIDES = ("left", "right")
# Up to so many ids, comparing each with all the others takes fewer launches than a sort.
_FEW = 512


class Span(NamedTuple):
    """The positions from `first` to before `stop`. None is no bound."""

    first: Index | None = None
    stop: Index | None = None

    def within(self, other: Span) -> Span:
        """The positions that are in both."""
        first = _tightest(jnp.maximum, self.first, other.first)
        return Span(first, _tightest(jnp.minimum, self.stop, other.stop))


def _tightest(
    choose: Callable[[Index, Index], Array], a: Index | None, b: Index | None
) -> Index | None:
    return b if a is None else a if b is None else choose(a, b)


@dataclasses.dataclass(frozen=True)
class Mask:
    """What is known while tracing. A query sees the keys from `back` before it to `ahead` after."""

    queries: int
    keys: int
    back: int | None
    ahead: int | None
    fold: int = 1  # How many consecutive rows of queries are heads at one position.
    row_multiple: int = 1

    @property
    def is_decoding(self) -> bool:
        """Whether the queries are too few to fill a block, so that memory is what limits speed."""
        return self.queries < BLOCK

    def real(self, side: Side) -> int:
        """The rows of the "query" or the "key" side that are not the kernels' own padding."""
        return self.keys if side == "key" else self.queries * self.fold

    def rows(self, side: Side) -> int:
        is_folded = side == "query" and self.is_decoding
        return round_up(max(self.real(side), BLOCK), BLOCK if is_folded else self.row_multiple)


def start(block: Array, length: int) -> Array:
    return jnp.minimum(BLOCK * block, length - BLOCK)


def repeats(length: int) -> tuple[int, int]:
    """The first position that only the last block has, and by how far that block has slid."""
    return (length - 1) // BLOCK * BLOCK, -length % BLOCK


def by_slot(array: Array) -> Array:
    """An array with a number for each position on its last axis, as one for each slot."""
    edge, slid = repeats(array.shape[-1])
    return jnp.concatenate([array[..., :edge], array[..., -BLOCK:]], -1) if slid else array


def by_position(array: Array, length: int) -> Array:
    edge, slid = repeats(length)
    return jnp.concatenate([array[..., :edge], array[..., edge + slid :]], -1) if slid else array


def _appearances(own: Array, other: Array) -> tuple[Array, Array, Array]:
    """For each own id: where it first appears among the others, where it ends, and how often."""
    if min(len(own), len(other)) <= _FEW:
        same, place = own[:, None] == other[None], jnp.arange(len(other), dtype=jnp.int32)[None]
        first = jnp.where(same, place, len(other)).min(1)
        return first, jnp.where(same, place + 1, 0).max(1), same.sum(1, jnp.int32)
    order = jnp.argsort(other, stable=True).astype(jnp.int32)
    low, high = (jnp.searchsorted(other[order], own, side, method="sort") for side in _SIDES)
    first = jnp.where(low < high, order[low], len(other))
    return first, jnp.where(low < high, order[high - 1] + 1, 0), high - low


def segment_bounds(own: Array, other: Array) -> Array:
    """For each block of one sequence: the range that any of its positions sees, and that all do.

    Both are tight where each segment is in one piece.
    """
    first, stop, count = (by_slot(x).reshape(-1, BLOCK) for x in _appearances(own, other))
    unbroken = jnp.where(stop - first == count, stop, 0)
    return jnp.stack([first.min(1), stop.max(1), first.max(1), unbroken.min(1)], 1)


def offset_of(extents: Extents[Array]) -> Array | None:
    return None if extents.offset is None else jnp.clip(extents.offset, -FARTHEST, FARTHEST)


def moved(position: Index, offset: Array | None) -> Index:
    return position if offset is None else position + offset


def real_queries(mask: Mask, extents: Extents[Array]) -> Index:
    length = extents.query_length
    return mask.queries if length is None else jnp.clip(length, 0, mask.queries)


def key_span(mask: Mask, extents: Extents[Array]) -> Span:
    """The real keys that some real query can reach. A bound that cannot matter is None."""
    offset = offset_of(extents)
    first = None if offset is None or mask.back is None else offset - mask.back
    stop = None if mask.ahead is None else moved(real_queries(mask, extents) + mask.ahead, offset)
    if isinstance(stop, int) and stop >= mask.keys:
        stop = None
    return Span(first, stop).within(Span(stop=extents.key_length))


def keys_in_use(mask: Mask, given: Given) -> Array:
    """(batch or 1, keys), and False at those that no real query sees. It ignores `given.mask`.

    If a segment of queries is in several pieces, a key that only the gaps can reach counts as seen.
    """
    key, extents = jnp.arange(mask.keys, dtype=jnp.int32)[None], given.extents
    offset = offset_of(extents)
    level = key if offset is None else key - offset  # The query that is at each key's position.
    # For each key, the queries that see it are those from `first` to before `stop`.
    first, stop = jnp.zeros_like(key), real_queries(mask, extents)
    if mask.ahead is not None:
        first = jnp.maximum(first, level - mask.ahead)
    if mask.back is not None:
        stop = jnp.minimum(stop, level + mask.back + 1)
    if given.segments:
        starts, ends, _ = jax.vmap(_appearances)(given.segments.key, given.segments.query)
        first, stop = jnp.maximum(first, starts), jnp.minimum(stop, ends)
    is_seen = first < stop
    return is_seen if extents.key_length is None else is_seen & (key < extents.key_length)


def unbroken_run(flags: Array) -> Array:
    """For each row: where its True flags start and end, or an empty range if they have a gap."""
    place = jnp.arange(flags.shape[1], dtype=jnp.int32)[None]
    first, stop = jnp.where(flags, place, place.size).min(1), jnp.where(flags, place + 1, 0).max(1)
    return jnp.stack([first, jnp.where(stop - first == flags.sum(1, "int32"), stop, 0)], 1)


def finite(most: Array) -> Array:
    """What to subtract from a query's scores, also while all of them are hidden."""
    return jnp.where(most == -jnp.inf, 0.0, most)


def log_sum_exp(most: Array, total: Array) -> Array:
    """Where a query sees nothing it is JAX's large negative number, which merges without a NaN."""
    lowest = -0.7 * float(jnp.finfo(jnp.float32).max)
    return jnp.where(total == 0, lowest, finite(most) + jnp.log(jnp.where(total == 0, 1, total)))


def visible(mask: Mask, given: Given, query: Array) -> Array:
    """Outside a kernel: the keys that one query sees, as booleans of (batch or 1, keys)."""
    key, extents = jnp.arange(mask.keys, dtype=jnp.int32)[None], given.extents
    seen, at = jnp.ones(key.shape, bool), moved(query, offset_of(extents))
    if mask.back is not None:
        seen &= key >= at - mask.back
    if mask.ahead is not None:
        seen &= key <= at + mask.ahead
    for position, length in ((query, extents.query_length), (key, extents.key_length)):
        if length is not None:
            seen &= position < length
    if given.segments:
        seen &= given.segments.key == given.segments.query[:, query, None]
    return seen
