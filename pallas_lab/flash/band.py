"""Which blocks a program visits, and which of those it must mask. `masks.py` defines a slot."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_lab.flash import masks
from pallas_lab.flash.arrays import Tables
from pallas_lab.flash.cores import BLOCK, Cores, Folded, Index, Real, Window
from pallas_lab.flash.masks import OTHER, Mask, Side, Span
from pallas_scan.compat import Ref


class Band:
    """Inside a kernel: the part of the mask that meets one program's block, in one sequence.

    The program **owns** a block of one side, queries or keys, and steps through the **others**.
    """

    def __init__(
        self, cores: Cores, mask: Mask, tables: Tables[Ref], block: Array, *, owns: Side
    ) -> None:
        self._cores, self._mask, self._segments, self._block = cores, mask, tables.segments, block
        self._owns, self._length = owns, mask.rows(OTHER[owns])
        self._top = masks.start(block, mask.rows(owns))
        extents = jax.tree.map(lambda ref: ref[0], tables.extents)
        self._offset, keys = masks.offset_of(extents), masks.key_span(mask, extents)
        queries = (
            None if extents.query_length is None else mask.fold * masks.real_queries(mask, extents)
        )
        key_stop = None if keys.stop is None else jnp.clip(keys.stop, 0, mask.keys)
        ends = {"query": self._end_of("query", queries), "key": self._end_of("key", key_stop)}
        self._own_end, self._end = ends[owns], ends[OTHER[owns]]
        # For each side, some positions that are all real.
        self._runs = {"query": Span(stop=ends["query"]), "key": Span(keys.first, ends["key"])}
        if self._segments:
            self._runs["key"] = Span(self._segments.keys_run[0], self._segments.keys_run[1])
        self._met_by_any, self._met_by_all = self._spans()

    def _end_of(self, side: Side, length: Index | None) -> Index | None:
        """Where a side's padding starts, the caller's or the kernels' own. None if it has none."""
        if length is None and self._mask.real(side) < self._mask.rows(side):
            return jnp.int32(self._mask.real(side))
        return length

    def _reach(self, own: Array) -> Span:
        """The others that the causal mask and the window let one of our own positions meet."""
        mask, offset = self._mask, self._offset
        back, ahead, fold = mask.back, mask.ahead, mask.fold
        if self._owns == "query":
            key = masks.moved(lax.div(own, jnp.int32(fold)) if fold > 1 else own, offset)
            first = None if back is None else key - back
            return Span(first, None if ahead is None else key + ahead + 1)

        def row(query: Array) -> Array:
            return fold * jnp.clip(query, 0, mask.queries) if fold > 1 else query

        query = own if offset is None else own - offset
        first = None if ahead is None else row(query - ahead)
        return Span(first, None if back is None else row(query + back + 1))

    def _spans(self) -> tuple[tuple[Index, Index], tuple[Index, Index]]:
        """The others that any of the block's positions meets, and those that all of them meet."""
        bottom, end = self._top + BLOCK - 1, self._end
        if self._own_end is not None:  # A block of nothing but padding meets none.
            bottom = jnp.minimum(bottom, self._own_end - 1)
            end = jnp.where(bottom < self._top, 0, self._length if end is None else end)
        of_top, of_bottom = self._reach(self._top), self._reach(bottom)
        by_any, by_all = Span(of_top.first, of_bottom.stop), Span(of_bottom.first, of_top.stop)
        if self._segments:
            bounds = self._segments.bounds
            by_any = by_any.within(Span(bounds[self._block, 0], bounds[self._block, 1]))
            by_all = by_all.within(Span(bounds[self._block, 2], bounds[self._block, 3]))

        def closed(span: Span) -> tuple[Index, Index]:
            first, stop = span.within(Span(stop=end))
            first = 0 if first is None else jnp.maximum(first, 0)
            return first, self._length if stop is None else jnp.minimum(stop, self._length)

        return closed(by_any), closed(by_all)

    def steps(self) -> tuple[Array, Array]:
        """The first step that is not wholly hidden, and the one after the last."""
        (low, high), (edge, slid) = self._met_by_any, masks.repeats(self._length)

        def step_of(position: Array) -> Array:
            slot = jnp.where(position < edge, position, position + slid)
            return lax.div(slot, jnp.int32(self._cores.step))

        first = step_of(jnp.int32(low))
        return first, jnp.where(low < high, step_of(jnp.int32(high) - 1) + 1, first)

    def _place(self, step: Array) -> tuple[Array, Array | None]:
        """A step's first position, and if the last block has slid, the first that is no repeat."""
        slot, (edge, slid) = self._cores.step * step, masks.repeats(self._length)
        if not slid:
            return slot, None
        return jnp.where(slot < edge, slot, slot - slid), jnp.where(slot < edge, 0, edge)

    def _real(self, side: Side, top: Array, slots: Callable[[Ref], Ref]) -> Real | None:
        """For a window that starts at position `top`."""
        first, stop = self._runs[side]
        if side == "key" and self._segments:
            return Real(top, first, stop, slots(self._segments.keys_in_use))
        return None if first is None and stop is None else Real(top, first, stop)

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
        cores, (low, high), (left, fresh) = self._cores, self._met_by_all, self._place(step)
        if isinstance(low, int) and isinstance(high, int) and self._length % BLOCK == 0:
            return scores

        def masked(scores: Array) -> Array:
            first, stop = self._reach(self._top + cores.iota(scores.shape, 0))
            other = left + cores.iota(scores.shape, 1)
            tests = [other >= bound for bound in (fresh, first) if bound is not None]
            tests += [other < bound for bound in (self._end, stop) if bound is not None]
            if ids := self._segments:
                down = cores.load_spread(self.own_slots(ids.own_ids), scores.shape, 0)
                across = cores.load_spread(self.other_slots(ids.other_ids, step), scores.shape, 1)
                tests.append(down == across)
            if not tests:  # Only this block's own rows are padding.
                return scores
            return jnp.where(functools.reduce(operator.and_, tests), scores, -jnp.inf)

        low = low if fresh is None else jnp.maximum(low, fresh)
        is_whole = (left >= low) & (left + cores.step <= high)
        return lax.cond(is_whole, lambda scores: scores, masked, scores)
