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

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_lab.flash.cores import BLOCK, Cores
from pallas_scan.compat import Ref


@dataclasses.dataclass(frozen=True)
class Mask:
    """What is known while tracing. A query sees the keys from `back` before it to `ahead` after."""

    queries: int  # Rows of the array, of which the last may be padding.
    keys: int
    back: int | None
    ahead: int | None
    fold: int = 1  # How many consecutive rows of queries are heads at one position.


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


def segment_bounds(ids: Array) -> Array:
    """For each block of one sequence: the range that any of its positions sees, and that all do.

    The first is from the first to the last appearance of its ids, so it is tight where each
    segment is in one piece. The second is the run of equal ids that the whole block lies in.
    """
    place, order = jnp.arange(len(ids)), jnp.argsort(ids, stable=True)
    first = order[jnp.searchsorted(ids[order], ids, side="left", method="sort")]
    last = order[jnp.searchsorted(ids[order], ids, side="right", method="sort") - 1]
    run_start = lax.cummax(jnp.where(ids != jnp.roll(ids, 1), place, 0))
    run_stop = lax.cummin(jnp.where(ids != jnp.roll(ids, -1), place + 1, len(ids)), reverse=True)
    first, last, run_start, run_stop = (
        by_slot(x).reshape(-1, BLOCK) for x in (first, last, run_start, run_stop)
    )
    return jnp.stack([first.min(1), last.max(1) + 1, run_start.max(1), run_stop.min(1)], 1)


class Band:
    """Inside a kernel: the part of the mask that meets one program's block.

    `refs` may hold this sequence's "query_length" and "key_length", and its "segments" by slot
    with their "segment_bounds".
    """

    def __init__(
        self, cores: Cores, mask: Mask, refs: Mapping[str, Ref], block: Array, *, owns: str
    ) -> None:
        self._cores, self._mask, self._refs, self._block = cores, mask, refs, block
        self._owns_keys, other = owns == "key", "query" if owns == "key" else "key"
        lengths = {"query": mask.queries, "key": mask.keys}
        self._length, self._top = lengths[other], start(block, lengths[owns])
        # The lengths of the queries and the keys without their padding, or None if there is none.
        self._own_end, self._end = (
            refs[f"{name}_length"][0] if f"{name}_length" in refs else None
            for name in (owns, other)
        )
        self._any, self._all = self._ranges()

    def _reach(self, own: Any) -> tuple[Any, Any]:
        """The first of the others that a position meets, and the one after the last, if bounded."""
        back, ahead, fold = self._mask.back, self._mask.ahead, self._mask.fold
        if self._owns_keys:
            low = None if ahead is None else (own - ahead) * fold
            return low, None if back is None else (own + back + 1) * fold
        own = lax.div(own, jnp.int32(fold)) if fold > 1 else own
        return None if back is None else own - back, None if ahead is None else own + ahead + 1

    def _ranges(self) -> list[tuple[Any, Any]]:
        """The others that any of the block's positions meets, and those that all of them meet."""
        bottom, end = self._top + BLOCK - 1, self._end
        if self._own_end is not None:
            bottom = jnp.minimum(bottom, self._own_end - 1)
            end = jnp.where(bottom < self._top, 0, self._length if end is None else end)
        (top_low, top_high), (bottom_low, bottom_high) = self._reach(self._top), self._reach(bottom)
        table = self._refs.get("segment_bounds")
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

    def own(self, ref: Ref) -> tuple[Ref, Any]:
        """This block of an array, and how many of its rows are real. None stands for all."""
        real = None if self._own_end is None else self._own_end - self._top
        return ref.at[pl.ds(self._top, BLOCK)], real

    def other(self, ref: Ref, step: Array) -> tuple[Ref, Any]:
        left, _ = self._place(step)
        real = None if self._end is None else self._end - left
        return ref.at[pl.ds(left, self._cores.step)], real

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
            if (ids := self._refs.get("segments")) is not None:
                down = cores.load_spread(self.own_slots(ids), scores.shape, 0)
                tests.append(
                    down == cores.load_spread(self.other_slots(ids, step), scores.shape, 1)
                )
            return jnp.where(functools.reduce(operator.and_, tests), scores, -jnp.inf)

        is_whole = (left >= jnp.maximum(low, fresh)) & (left + cores.step <= high)
        return lax.cond(is_whole, lambda scores: scores, masked, scores)


def _tightest(choose: Callable[..., Any], *bounds: Any) -> Any:
    return functools.reduce(choose, [bound for bound in bounds if bound is not None])


def finite(most: Array) -> Array:
    """What to subtract from a query's scores, also while all of them are hidden."""
    return jnp.where(most == -jnp.inf, 0.0, most)


def visible(mask: Mask, given: Mapping[str, Array], query: Array) -> Array:
    """Outside a kernel: the keys that one query sees, as booleans of (batch or 1, keys)."""
    key = jnp.arange(mask.keys)[None]
    seen = jnp.ones(key.shape, bool)
    if mask.back is not None:
        seen &= key >= query - mask.back
    if mask.ahead is not None:
        seen &= key <= query + mask.ahead
    for name, position in (("query_length", query), ("key_length", key)):
        if name in given:
            seen &= position < given[name][:, None]
    if "segments" in given:
        ids = jnp.asarray(given["segments"])
        seen &= ids == ids[:, query, None]
    return seen
