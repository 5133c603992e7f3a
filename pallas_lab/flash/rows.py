"""Between the caller's arrays and the kernels' rows, which are folded, padded and put in slots."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from pallas_lab.flash import masks
from pallas_lab.flash.masks import OTHER, Mask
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


def tables(mask: Mask, given: Mapping[str, Array], owns: str) -> dict[str, Array]:
    """What `Band` reads, in a kernel whose programs own a block of queries or one of keys."""
    found = dict(given)
    if "key_segments" in given:
        ids = {"query": jnp.repeat(given["query_segments"], mask.fold, 1)}
        ids["key"] = given["key_segments"]
        for side in ids:
            ids[side] = jnp.pad(ids[side], [(0, 0), (0, mask.rows(side) - mask.real(side))], "edge")
            found[f"{side}_segments"] = masks.by_slot(ids[side])
        bounds = jax.vmap(masks.segment_bounds)(ids[owns], ids[OTHER[owns]])
        found[f"{owns}_bounds"] = bounds.astype(jnp.int32)
        in_use = masks.keys_in_use(mask, given)
        in_use = pad_to(in_use, (len(in_use), mask.rows("key")))
        found["keys_in_use"] = masks.by_slot(in_use).astype(jnp.int32)
        found["keys_run"] = masks.unbroken_run(in_use)
    return found
