"""Between the caller's arrays and the kernels' rows, which are folded, padded and put in slots."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from pallas_lab.flash import masks
from pallas_lab.flash.arrays import Given, Segments, Tables
from pallas_lab.flash.masks import Mask, Side
from pallas_scan.shapes import pad_to


def padded(array: Array, rows: int, width: int) -> Array:
    shape = (len(array), rows, array.shape[2], width)
    return array if array.shape == shape else pad_to(array, shape)


def folded(mask: Mask, array: Array) -> Array:
    """(batch, queries, heads, width), with `mask.fold` heads as consecutive rows."""
    batch, queries, heads, width = array.shape
    by_group = array.reshape(batch, queries, heads // mask.fold, mask.fold, width).swapaxes(2, 3)
    return padded(by_group.reshape(batch, mask.real("query"), -1, width), mask.rows("query"), width)


def unfolded(mask: Mask, array: Array) -> Array:
    batch, _, groups, width = array.shape
    by_group = array[:, : mask.real("query")].reshape(batch, mask.queries, mask.fold, groups, width)
    return by_group.swapaxes(2, 3).reshape(batch, mask.queries, -1, width)


def to_slots(mask: Mask, numbers: Array) -> Array:
    """(batch, queries, heads), as the kernels' (batch, heads, slots)."""
    return masks.by_slot(folded(mask, numbers[..., None])[..., 0].swapaxes(1, 2))


def from_slots(mask: Mask, numbers: Array) -> Array:
    by_row = masks.by_position(numbers, mask.rows("query")).swapaxes(1, 2)
    return unfolded(mask, by_row[..., None])[..., 0]


def tables(mask: Mask, given: Given, owns: Side) -> Tables[Array]:
    """What `Band` reads, in a kernel whose programs own a block of queries or one of keys."""
    if not given.segments:
        return Tables(given.extents, None)

    def to_the_last_row(ids: Array, side: Side) -> Array:
        return jnp.pad(ids, [(0, 0), (0, mask.rows(side) - mask.real(side))], "edge")

    queries = to_the_last_row(jnp.repeat(given.segments.query, mask.fold, 1), "query")
    keys = to_the_last_row(given.segments.key, "key")
    own, other = (queries, keys) if owns == "query" else (keys, queries)
    in_use = pad_to(masks.keys_in_use(mask, given), keys.shape)
    segments = Segments(
        own_ids=masks.by_slot(own),
        other_ids=masks.by_slot(other),
        bounds=jax.vmap(masks.segment_bounds)(own, other).astype(jnp.int32),
        keys_in_use=masks.by_slot(in_use).astype(jnp.int32),
        keys_run=masks.unbroken_run(in_use),
    )
    return Tables(given.extents, segments)
