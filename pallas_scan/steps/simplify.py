"""Rewrite operations that move or combine elements into the few that `unpack.py` knows.

Those are slices, concatenations, reshapes, transposes, broadcasts, reductions, and whatever works
element by element. A rule takes an operation's inputs and parameters, and is ordinary JAX.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_scan import jaxprs
from pallas_scan.hardware import is_traced
from pallas_scan.indices import as_int32
from pallas_scan.steps.allowed import MAX_PARTS, SCATTERS, name_of

Mode = lax.GatherScatterMode


class TooLong(Exception):
    """A rule would have to spell out more than `MAX_PARTS` places."""


def _few(count: int) -> range:
    if count > MAX_PARTS:
        raise TooLong
    return range(count)


def _each(x: Any, axis: int) -> list[jax.Array]:
    return [lax.slice_in_dim(x, i, i + 1, axis=axis) for i in _few(x.shape[axis])]


def _split(x: Any, *, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    ends = itertools.accumulate(map(int, sizes), initial=0)
    return [lax.slice_in_dim(x, a, b, axis=axis) for a, b in itertools.pairwise(ends)]


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any) -> jax.Array:
    x = lax.slice(x, start_indices, limit_indices)
    for axis, stride in enumerate(strides or ()):
        if stride > 1 and x.shape[axis]:
            x = lax.concatenate(_each(x, axis)[::stride], axis)
    return x


def _rev(x: Any, *, dimensions: Sequence[int]) -> jax.Array:
    for axis in dimensions:
        x = lax.concatenate(_each(x, axis)[::-1], axis)
    return x


def _tile(x: Any, *, reps: Sequence[int]) -> jax.Array:
    for axis, n in enumerate(reps):
        x = lax.concatenate([x for _ in _few(n)], axis)
    return x


def _pad(x: Any, value: Any, *, padding_config: Sequence[Sequence[int]]) -> jax.Array:
    def filled(x: Any, axis: int, n: int) -> jax.Array:
        return lax.broadcast(value, (*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]))

    for axis, (before, after, between) in enumerate(padding_config):
        inside = [x]
        if between:
            inside = [y for row in _each(x, axis) for y in (row, filled(x, axis, between))][:-1]
        if before or after or between:
            x = lax.concatenate([filled(x, axis, before), *inside, filled(x, axis, after)], axis)
            x = lax.slice_in_dim(x, max(-before, 0), x.shape[axis] + min(after, 0), axis=axis)
    return x


def _running(combine: Callable[..., Any], x: Any, *, axis: int, reverse: bool) -> jax.Array:
    order = slice(None, None, -1 if reverse else 1)
    return lax.concatenate(list(itertools.accumulate(_each(x, axis)[order], combine))[order], axis)


def _arg(beats: Callable[..., Any], x: Any, *, axes: Sequence[int], index_dtype: Any) -> jax.Array:
    """The first place of the best value. A NaN beats every number."""
    best, *others = _each(x, axes[0])
    place = jnp.zeros(best.shape, index_dtype)
    for i, value in enumerate(others, 1):
        wins = beats(value, best) | ((value != value) & (best == best))
        best, place = lax.select(wins, value, best), jnp.where(wins, i, place)
    return lax.squeeze(place, axes)


def _dot(a: Any, b: Any, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Any:
    """Multiply over (batch axes, a's other axes, b's other axes, shared axes), and add up."""
    (a_shared, b_shared), (a_batch, b_batch) = dimension_numbers
    a_own = [axis for axis in range(a.ndim) if axis not in (*a_shared, *a_batch)]
    b_own = [axis for axis in range(b.ndim) if axis not in (*b_shared, *b_batch)]
    dtype = preferred_element_type or jnp.result_type(a, b)
    wide = jnp.promote_types(dtype, "float32") if jnp.issubdtype(dtype, jnp.floating) else dtype
    a = lax.transpose(a, (*a_batch, *a_own, *a_shared)).astype(wide)
    b = lax.transpose(b, (*b_batch, *b_own, *b_shared)).astype(wide)
    first, middle, last = itertools.accumulate(map(len, (a_batch, a_own, b_own)))
    products = lax.expand_dims(a, range(middle, last)) * lax.expand_dims(b, range(first, middle))
    return products.sum(range(last, products.ndim), dtype=wide).astype(dtype)


def _starts(
    indices: Sequence[Any], axes: Sequence[int], shape: Any, window: Any, *, clip: bool
) -> Iterator[tuple[list[int], Any]]:
    """Each place where a window may start, and whether the indices say that it does.

    Known indices leave only the places that they name. For the others, a kernel must try all.
    """
    held, options = [], []
    for index, axis in zip(indices, axes, strict=True):
        xp, last = jnp if is_traced(index) else np, shape[axis] - window[axis]
        index = as_int32(index)
        held.append(xp.clip(index, 0, last) if clip else index)
        named = range(last + 1) if xp is jnp else np.unique(held[-1]).tolist()
        options.append([i for i in named if 0 <= i <= last])
    _few(math.prod(map(len, options)))
    for places in itertools.product(*options):
        start = dict(zip(axes, places, strict=True))
        hit = functools.reduce(operator.and_, map(operator.eq, held, places), np.True_)
        if is_traced(hit) or hit.any():
            yield [start.get(axis, 0) for axis in range(len(shape))], hit


def _where(hit: Any, axes: Sequence[int], new: Any, old: Any) -> Any:
    """`hit` lies along these axes of the values."""
    if not is_traced(hit) and hit.all():
        return new
    return lax.select(_spread(hit, new.shape, axes), new, old)


def _spread(x: Any, shape: Sequence[int], axes: Sequence[int]) -> jax.Array:
    """`lax.broadcast_in_dim`, for axes in any order."""
    return lax.broadcast_in_dim(lax.transpose(x, np.argsort(axes).tolist()), shape, sorted(axes))


def _window(x: Any, start: Sequence[int], size: Sequence[int]) -> jax.Array:
    return lax.slice(x, start, list(map(operator.add, start, size)))


def _with_window(x: Any, start: Sequence[int], new: Any, axis: int = 0) -> Any:
    if axis == x.ndim:
        return new
    sizes = start[axis], new.shape[axis], x.shape[axis] - start[axis] - new.shape[axis]
    before, inside, after = _split(x, sizes=sizes, axis=axis)
    return lax.concatenate([before, _with_window(inside, start, new, axis + 1), after], axis)


def _dynamic_slice(x: Any, *indices: Any, slice_sizes: Sequence[int]) -> jax.Array:
    result = jnp.zeros(slice_sizes, x.dtype)
    for start, hit in _starts(indices, range(x.ndim), x.shape, slice_sizes, clip=True):
        result = _where(hit, (), _window(x, start, slice_sizes), result)
    return result


def _dynamic_update_slice(x: Any, new: Any, *indices: Any) -> jax.Array:
    for start, hit in _starts(indices, range(x.ndim), x.shape, new.shape, clip=True):
        x = _with_window(x, start, _where(hit, (), new, _window(x, start, new.shape)))
    return x


def _columns(indices: Any) -> list[Any]:
    if not is_traced(indices):
        return list(np.moveaxis(np.asarray(indices), -1, 0))
    return [lax.index_in_dim(indices, i, -1, keepdims=False) for i in range(indices.shape[-1])]


def _gather(
    x: Any, indices: Any, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, **params: Any
) -> jax.Array:
    numbers, batching = dimension_numbers, dimension_numbers.operand_batching_dims
    window = [x.shape[axis] if axis in batching else n for axis, n in enumerate(slice_sizes)]
    kept = [axis for axis in range(x.ndim) if axis not in numbers.collapsed_slice_dims]
    # The result's axes are the window's own, at `offset_dims`, and those of the indices.
    rank = len(numbers.offset_dims) + indices.ndim - 1
    of_indices = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    goes_to = dict(zip([a for a in kept if a not in batching], numbers.offset_dims, strict=True))
    sizes = {to: window[axis] for axis, to in goes_to.items()}
    sizes |= dict(zip(of_indices, indices.shape, strict=False))
    for axis, paired in zip(batching, numbers.start_indices_batching_dims, strict=True):
        goes_to[axis] = of_indices[paired]

    shape, fills = [sizes[axis] for axis in range(rank)], mode in (Mode.FILL_OR_DROP, Mode.ONE_HOT)
    result = jnp.full(shape, params["fill_value"] if mode == Mode.FILL_OR_DROP else 0, x.dtype)
    places = _starts(_columns(indices), numbers.start_index_map, x.shape, window, clip=not fills)
    for start, hit in places:
        found = lax.squeeze(_window(x, start, window), numbers.collapsed_slice_dims)
        found = _spread(found, shape, [goes_to[axis] for axis in kept])
        result = _where(hit, of_indices, found, result)
    return result


def _combined(old: Any, new: Any, *, update_jaxpr: Any, update_consts: Any, **_: Any) -> jax.Array:
    """What a scatter stores. Its function is for single numbers, and `.at[].set` has none."""
    if update_jaxpr is None:
        return new
    combine = functools.partial(jax.core.eval_jaxpr, jaxprs.opened(update_jaxpr)[0], update_consts)
    for _axis in old.shape:
        combine = jax.vmap(combine)
    return combine(old, new)[0]


def _scatter(x: Any, indices: Any, updates: Any, **params: Any) -> jax.Array:
    """One row of the indices at a time, in order."""
    numbers = params["dimension_numbers"]
    batching = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    lanes, rows = sorted(batching), [a for a in range(indices.ndim - 1) if a not in batching]
    of_indices = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    own = [a for a in range(x.ndim) if a not in (*numbers.inserted_window_dims, *batching.values())]
    goes_to = dict(zip(numbers.update_window_dims, own, strict=True))
    goes_to |= {of_indices[axis]: to for axis, to in batching.items()}
    sizes = {to: updates.shape[axis] for axis, to in goes_to.items()}
    window = [sizes.get(axis, 1) for axis in range(x.ndim)]

    def row_of(array: Any, axes: Sequence[int], row: Sequence[int]) -> Any:
        for axis, i in sorted(zip(axes, row, strict=True), reverse=True):
            take = functools.partial(lax.index_in_dim, keepdims=False)
            array = (take if is_traced(array) else np.take)(array, i, axis)
        return array

    _few(math.prod(indices.shape[axis] for axis in rows))
    axes, clip = numbers.scatter_dims_to_operand_dims, params["mode"] == Mode.CLIP
    for row in np.ndindex(*(indices.shape[axis] for axis in rows)):
        new = row_of(updates, [of_indices[axis] for axis in rows], row)
        new = _spread(new, window, [goes_to[axis] for axis in sorted(goes_to)])
        columns = _columns(row_of(indices, rows, row))
        for start, hit in _starts(columns, axes, x.shape, window, clip=clip):
            old = _window(x, start, window)
            combined = _combined(old, new, **params)
            x = _with_window(x, start, _where(hit, [batching[a] for a in lanes], combined, old))
    return x


_RUNNING: dict[str, Callable[..., Any]] = {
    "cumsum": lax.add,
    "cumprod": lax.mul,
    "cummax": lax.max,
    "cummin": lax.min,
    "cumlogsumexp": jnp.logaddexp,
}
_RULES: dict[str, Callable[..., Any]] = {
    "argmax": functools.partial(_arg, operator.gt),
    "argmin": functools.partial(_arg, operator.lt),
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "pad": _pad,
    "reshape": lambda x, *, new_sizes, dimensions, **_: lax.reshape(
        lax.transpose(x, dimensions or range(x.ndim)), new_sizes
    ),
    "rev": _rev,
    "slice": _slice,
    "split": _split,
    "stack": lambda *xs, axis: lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis),
    "tile": _tile,
    "unstack": lambda x, *, axis: [lax.squeeze(row, [axis]) for row in _each(x, axis)],
    **dict.fromkeys(SCATTERS, _scatter),
    **{name: functools.partial(_running, f) for name, f in _RUNNING.items()},
}


def rule_for(equation: Any) -> Callable[..., Any] | None:
    """The function of an operation's inputs that says it simply, if it needs one and has one."""
    rule = _RULES.get(name_of(equation))
    return rule and functools.partial(rule, **equation.params)
