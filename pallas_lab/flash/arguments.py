"""Check what `attention` is given, so that an error names the argument."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_lab.flash.arrays import Ids
from pallas_lab.flash.masks import FARTHEST, Mask
from pallas_scan.hardware import is_traced
from pallas_scan.indices import as_int32
from pallas_scan.shapes import integer


def check_arrays(query: Array, key: Array, value: Array) -> None:
    for name, array in (("query", query), ("key", key), ("value", value)):
        if not (hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating)):
            found = getattr(array, "dtype", type(array).__name__)
            raise TypeError(f"{name} must be an array of floats, got {found}.")
        if array.dtype != query.dtype:
            raise TypeError(f"{name} must have query's dtype, {query.dtype}, got {array.dtype}.")
        if array.ndim not in (3, 4) or array.ndim != query.ndim:
            raise ValueError(
                f"{name} must be (batch, length, heads, width), or all three arrays must lack the "
                f"batch axis. Its shape is {array.shape}."
            )
    if value.shape != key.shape:
        raise ValueError(f"value must have key's shape, {key.shape}, got {value.shape}.")
    if (key.shape[:-3], key.shape[-1]) != (query.shape[:-3], query.shape[-1]):
        raise ValueError(
            f"key must have the batch and width of query, which is {query.shape}, got {key.shape}."
        )
    if not key.shape[-2] or query.shape[-2] % key.shape[-2]:
        raise ValueError(
            f"key's {key.shape[-2]} heads must divide query's {query.shape[-2]} into equal groups."
        )


def checked_scale(scale: Any, width: int) -> Array | float:
    """A Python number, unless it is traced."""
    if scale is None:
        return max(width, 1) ** -0.5
    if isinstance(scale, str) or np.ndim(scale) or np.iscomplexobj(scale):
        raise TypeError(f"scale must be one real number, got {scale!r}.")
    return jnp.asarray(scale, float) if is_traced(scale) else float(scale)


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{name} must be True or False (static under jit), got {flag!r}.")


def checked_mask(queries: int, keys: int, is_causal: bool, window: object) -> Mask:
    if window is None:
        return Mask(queries, keys, None, 0 if is_causal else None)
    sizes = window if isinstance(window, tuple | list) else (window, window)
    sizes = [integer("local_window_size", size) for size in sizes]
    if len(sizes) != 2 or min(sizes) < 0:
        raise ValueError(
            f"local_window_size must be one size or two, and not be negative, got {window}."
        )
    back, ahead = (min(size, FARTHEST) for size in sizes)
    return Mask(queries, keys, back, 0 if is_causal else ahead)


def _as_array(name: str, given: object) -> Any:
    try:
        return jnp.asarray(given) if is_traced(given) else np.asarray(given)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array: {error}") from None


def _integers(name: str, given: object, shape: tuple[int, ...], has_batch: bool) -> Array:
    """An array of this shape, whose first axis the caller may leave out if there is no batch."""
    array = _as_array(name, given)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}.")
    if array.shape != shape and (has_batch or array.shape != shape[1:]):
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}.")
    return array.reshape(shape)


def checked_lengths(name: str, given: object, batch: int, has_batch: bool) -> Array | None:
    """As a column of int32."""
    if given is None:
        return None
    return as_int32(_integers(name, given, (batch,), has_batch))[:, None]


def checked_offset(given: object, batch: int) -> Array | None:
    """As a column of int32, with one row if all sequences share it."""
    is_shared = _as_array("query_offset", given).ndim == 0
    return checked_lengths("query_offset", given, 1 if is_shared else batch, not is_shared)


def checked_segments(given: object, batch: int, mask: Mask, has_batch: bool) -> Ids | None:
    if given is None:
        return None
    rank = 2 if has_batch else 1  # A list of two rows is one array, for a batch of two.
    if isinstance(given, tuple | list) and len(given) == 2:
        first, second = (_as_array("segment_ids", ids) for ids in given)
        if first.ndim >= rank or first.shape != second.shape:
            return Ids(
                _integers("segment_ids[0]", first, (batch, mask.queries), has_batch),
                _integers("segment_ids[1]", second, (batch, mask.keys), has_batch),
            )
    if mask.queries != mask.keys:
        raise ValueError(
            f"segment_ids must be a pair, the ids of the {mask.queries} queries and those of the "
            f"{mask.keys} keys, since their lengths differ."
        )
    ids = _integers("segment_ids", given, (batch, mask.keys), has_batch)
    return Ids(ids, ids)


def as_segments(pair: Ids | None, real: Array | None, queries: int) -> Ids | None:
    """Ids in int32, under which no query sees a key that is not `real`. Either may be None."""
    if pair is None:
        if real is None:
            return None
        return Ids(jnp.ones((len(real), queries), np.int32), real.astype(np.int32))
    query_ids, key_ids = pair
    # Renumber them to free an id, or where a cast could make two of them equal.
    if real is not None or query_ids.dtype != key_ids.dtype or key_ids.dtype.itemsize > 4:
        xp: Any = jnp if is_traced((pair, real)) else np
        with jax.numpy_dtype_promotion("standard"):  # The two sides' dtypes may differ.
            known = xp.sort(xp.concatenate(pair, 1).ravel())
            query_ids, key_ids = (xp.searchsorted(known, ids) for ids in pair)
        key_ids = key_ids if real is None else xp.where(real, key_ids, -1)
    return Ids(query_ids.astype(np.int32), key_ids.astype(np.int32))


def checked_scores(name: str, given: object, shape: tuple[int, ...]) -> Array | None:
    """A "mask" or a "bias" with four axes, which broadcasts to the scores' shape."""
    if given is None:
        return None
    array = _as_array(name, given)
    is_real = any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer))
    if array.dtype != bool if name == "mask" else not is_real:
        wanted = "booleans, True where a key is seen" if name == "mask" else "real numbers"
        raise TypeError(f"{name} must hold {wanted}, got {array.dtype}.")
    sizes = (1,) * (4 - array.ndim) + array.shape
    if len(sizes) > 4 or any(n not in (1, size) for n, size in zip(sizes, shape, strict=True)):
        raise ValueError(
            f"{name} must broadcast to (batch, heads, queries, keys), which is {shape}, got "
            f"{array.shape}."
        )
    return array.reshape(sizes)
