"""Which keys each query sees, and so which blocks a program visits and which it must mask.

A program owns 64 positions, of queries or of keys, and steps through the others. Nothing is
padded: the last block of 64 slides back to end at the edge. A **slot** numbers the rows of those
blocks end to end, so some positions have two slots. The second is masked, or it would count twice.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_lab.flash.cores import BLOCK, Cores, Folded, Real, Window
from pallas_scan.compat import Ref
from pallas_scan.shapes import round_up

OTHER = {"query": "key", "key": "query"}
FARTHEST = 2**29  # An offset or a window is cut to this, so that their sum fits in an int32.
_SIDES = ("left", "right")
_FEW = (
    512  # Up to so many ids, comparing each with all the others takes fewer launches than a sort.
)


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

    def real(self, side: str) -> int:
        """The rows of the "query" or the "key" side that are not the kernels' own padding."""
        return self.keys if side == "key" else self.queries * self.fold

    def rows(self, side: str) -> int:
        is_folded = side == "query" and self.is_decoding
        return round_up(max(self.real(side), BLOCK), BLOCK if is_folded else self.row_multiple)


def start(block: Any, length: int) -> Any:
    return jnp.minimum(BLOCK * block, length - BLOCK)


def _repeats(length: int) -> tuple[int, int]:
    """The first position that only the last block has, and by how far that block has slid."""
    return (length - 1) // BLOCK * BLOCK, -length % BLOCK


def by_slot(array: Array) -> Array:
    """An array with a number for each position on its last axis, as one for each slot."""
    edge, slid = _repeats(array.shape[-1])
    return jnp.concatenate([array[..., :edge], array[..., -BLOCK:]], -1) if slid else array


def by_position(array: Array, length: int) -> Array:
    edge, slid = _repeats(length)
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


def near(offset: Array) -> Array:
    return jnp.clip(offset, -FARTHEST, FARTHEST)


def _real_queries(mask: Mask, length: Array | None) -> Any:
    return mask.queries if length is None else jnp.clip(length, 0, mask.queries)


def key_span(mask: Mask, numbers: Mapping[str, Array]) -> tuple[Array | None, Any]:
    """The first key that a real query can reach, and the one after the last. None is no bound.

    `numbers` may hold the "offset", the "query_length" and the "key_length".
    """
    offset = near(numbers["offset"]) if "offset" in numbers else None
    first = None if offset is None or mask.back is None else offset - mask.back
    if mask.ahead is None:
        return first, numbers.get("key_length")
    reach = _real_queries(mask, numbers.get("query_length")) + mask.ahead
    reach = reach if offset is None else reach + offset
    if isinstance(reach, int) and reach >= mask.keys:
        return first, numbers.get("key_length")
    return first, _tightest(jnp.minimum, numbers.get("key_length"), reach)


def keys_in_use(mask: Mask, given: Mapping[str, Array]) -> Array:
    """(batch or 1, keys), and False at those that no real query sees.

    If a segment of queries is in several pieces, a key that only the gaps can reach counts as seen.
    """
    key = jnp.arange(mask.keys, dtype=jnp.int32)[None]
    # For each key, the queries that see it are those from `first` to before `stop`.
    first, stop = jnp.zeros_like(key), _real_queries(mask, given.get("query_length"))
    level = key - near(given["offset"]) if "offset" in given else key
    if mask.ahead is not None:
        first = jnp.maximum(first, level - mask.ahead)
    if mask.back is not None:
        stop = jnp.minimum(stop, level + mask.back + 1)
    if "key_segments" in given:
        starts, ends, _ = jax.vmap(_appearances)(given["key_segments"], given["query_segments"])
        first, stop = jnp.maximum(first, starts), jnp.minimum(stop, ends)
    return (first < stop) & (key < given.get("key_length", mask.keys))


def unbroken_run(flags: Array) -> Array:
    """For each row: where its True flags start and end, or an empty range if they have a gap."""
    place = jnp.arange(flags.shape[1], dtype=jnp.int32)[None]
    first, stop = jnp.where(flags, place, place.size).min(1), jnp.where(flags, place + 1, 0).max(1)
    return jnp.stack([first, jnp.where(stop - first == flags.sum(1, "int32"), stop, 0)], 1)


class Band:
    """Inside a kernel: the part of the mask that meets one program's block.

    `refs` may hold this sequence's "offset", and for the "query" and the "key" side its "_length",
    its "_segments" by slot, and their "_bounds". With segments come "keys_in_use", a flag for each
    slot, and "keys_run", which is their `unbroken_run`.
    """

    def __init__(
        self, cores: Cores, mask: Mask, refs: Mapping[str, Ref], block: Array, *, owns: str
    ) -> None:
        self._cores, self._mask, self._refs, self._block = cores, mask, refs, block
        self._owns, self._length = owns, mask.rows(OTHER[owns])
        self._top = start(block, mask.rows(owns))
        numbers = {n: refs[n][0] for n in ("offset", "query_length", "key_length") if n in refs}
        self._offset = near(numbers["offset"]) if "offset" in numbers else None
        first_key, key_stop = key_span(mask, numbers)
        ends = {"query": self._end_of("query", numbers.get("query_length"))}
        ends["key"] = self._end_of("key", key_stop)
        self._own_end, self._end = ends[owns], ends[OTHER[owns]]
        # For each side, a range of positions that are all real.
        self._runs = {"query": (None, ends["query"]), "key": (first_key, ends["key"])}
        if "keys_run" in refs:
            self._runs["key"] = refs["keys_run"][0], refs["keys_run"][1]
        self._any, self._all = self._ranges()

    def _end_of(self, side: str, length: Any) -> Array | None:
        """The rows without their padding, or None if there is none."""
        mask = self._mask
        if side == "query" and length is not None:
            return mask.fold * _real_queries(mask, length)
        if length is not None:
            return jnp.clip(length, 0, mask.keys)
        return jnp.int32(mask.real(side)) if mask.real(side) < mask.rows(side) else None

    def _reach(self, own: Any) -> tuple[Any, Any]:
        """The first of the others that a position meets, and the one after the last, if bounded."""
        mask, offset = self._mask, self._offset
        back, ahead, fold = mask.back, mask.ahead, mask.fold
        if self._owns == "query":
            own = lax.div(own, jnp.int32(fold)) if fold > 1 else own
            own = own if offset is None else own + offset
            return None if back is None else own - back, None if ahead is None else own + ahead + 1

        def row(query: Any) -> Any:
            return fold * jnp.clip(query, 0, mask.queries) if fold > 1 else query

        own = own if offset is None else own - offset
        low = None if ahead is None else row(own - ahead)
        return low, None if back is None else row(own + back + 1)

    def _ranges(self) -> list[tuple[Any, Any]]:
        """The others that any of the block's positions meets, and those that all of them meet."""
        bottom, end = self._top + BLOCK - 1, self._end
        if self._own_end is not None:
            bottom = jnp.minimum(bottom, self._own_end - 1)
            end = jnp.where(bottom < self._top, 0, self._length if end is None else end)
        (top_low, top_high), (bottom_low, bottom_high) = self._reach(self._top), self._reach(bottom)
        table = self._refs.get(f"{self._owns}_bounds")
        bounds = [None if table is None else table[self._block, i] for i in range(4)]
        return [
            (
                _tightest(jnp.maximum, 0, low, first),
                _tightest(jnp.minimum, self._length, end, high, stop),
            )
            for low, high, first, stop in (
                (top_low, bottom_high, *bounds[:2]),
                (bottom_low, top_high, *bounds[2:]),
            )
        ]

    def steps(self) -> tuple[Array, Array]:
        """The first step that is not wholly hidden, and the one after the last."""
        (low, high), (edge, slid), size = self._any, _repeats(self._length), self._cores.step

        def step_of(position: Array) -> Array:
            return lax.div(jnp.where(position < edge, position, position + slid), jnp.int32(size))

        first = step_of(jnp.int32(low))
        return first, jnp.where(low < high, step_of(jnp.int32(high) - 1) + 1, first)

    def _place(self, step: Array) -> tuple[Array, Array]:
        """A step's first position, and the first that its block does not repeat."""
        slot, (edge, slid) = self._cores.step * step, _repeats(self._length)
        return jnp.where(slot < edge, slot, slot - slid), jnp.where(slot < edge, 0, edge)

    def _real(self, side: str, top: Array, slots: Callable[[Ref], Ref]) -> Real | None:
        """For a window that starts at position `top`."""
        first, stop = (None if bound is None else bound - top for bound in self._runs[side])
        if side == "key" and "keys_in_use" in self._refs:
            return Real(first, stop, slots(self._refs["keys_in_use"]))
        return None if first is None and stop is None else Real(first, stop)

    def own(self, ref: Ref | Folded) -> Window:
        """This program's block of an array."""
        real = self._real(self._owns, self._top, self.own_slots)
        if isinstance(ref, Folded):
            return Window(dataclasses.replace(ref, top=self._top), real)
        return Window(ref.at[pl.ds(self._top, BLOCK)], real)

    def other(self, ref: Ref, step: Array) -> Window:
        """One step's rows of an array on the other side."""
        left, _ = self._place(step)
        real = self._real(OTHER[self._owns], left, lambda flags: self.other_slots(flags, step))
        return Window(ref.at[pl.ds(left, self._cores.step)], real)

    def own_slots(self, ref: Ref) -> Ref:
        return ref.at[pl.ds(BLOCK * self._block, BLOCK)]

    def other_slots(self, ref: Ref, step: Array) -> Ref:
        return ref.at[pl.ds(self._cores.step * step, self._cores.step)]

    def hide(self, scores: Array, step: Array) -> Array:
        """Scores with -inf where they are masked. A step that is wholly seen skips this work."""
        cores, (low, high), (left, fresh) = self._cores, self._all, self._place(step)
        if isinstance(low, int) and isinstance(high, int) and self._length % BLOCK == 0:
            return scores

        def masked(scores: Array) -> Array:
            first, stop = self._reach(self._top + cores.iota(scores.shape, 0))
            other = left + cores.iota(scores.shape, 1)
            tests = [other >= bound for bound in (fresh, first) if bound is not None]
            tests += [other < bound for bound in (self._end, stop) if bound is not None]
            if "key_segments" in self._refs:
                mine, theirs = (
                    self._refs[f"{s}_segments"] for s in (self._owns, OTHER[self._owns])
                )
                down = cores.load_spread(self.own_slots(mine), scores.shape, 0)
                across = cores.load_spread(self.other_slots(theirs, step), scores.shape, 1)
                tests.append(down == across)
            return jnp.where(functools.reduce(operator.and_, tests), scores, -jnp.inf)

        is_whole = (left >= jnp.maximum(low, fresh)) & (left + cores.step <= high)
        return lax.cond(is_whole, lambda scores: scores, masked, scores)


def _tightest(choose: Callable[..., Any], *bounds: Any) -> Any:
    return functools.reduce(choose, [bound for bound in bounds if bound is not None])


def finite(most: Array) -> Array:
    """What to subtract from a query's scores, also while all of them are hidden."""
    return jnp.where(most == -jnp.inf, 0.0, most)


def log_sum_exp(most: Array, total: Array) -> Array:
    """Where a query sees nothing it is JAX's large negative number, which merges without a NaN."""
    lowest = -0.7 * float(jnp.finfo(jnp.float32).max)
    return jnp.where(total == 0, lowest, finite(most) + jnp.log(jnp.where(total == 0, 1, total)))


def visible(mask: Mask, given: Mapping[str, Array], query: Array) -> Array:
    """Outside a kernel: the keys that one query sees, as booleans of (batch or 1, keys)."""
    key = jnp.arange(mask.keys, dtype=jnp.int32)[None]
    seen = jnp.ones(key.shape, bool)
    at = query + (near(given["offset"]) if "offset" in given else 0)
    if mask.back is not None:
        seen &= key >= at - mask.back
    if mask.ahead is not None:
        seen &= key <= at + mask.ahead
    for name, position in (("query_length", query), ("key_length", key)):
        if name in given:
            seen &= position < given[name]
    if "key_segments" in given:
        seen &= given["key_segments"] == jnp.asarray(given["query_segments"])[:, query, None]
    return seen
