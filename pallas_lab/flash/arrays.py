"""The groups of arrays that attention's parts hand to each other.

Each group is a pytree. `T` is an array outside a kernel, a Ref inside one, and a shape in the
declaration of a kernel's results.
"""

from __future__ import annotations

import dataclasses
from typing import Generic, NamedTuple, TypeVar

from jax import Array
from jax.tree_util import register_dataclass

T = TypeVar("T")


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Extents(Generic[T]):
    """Where each sequence's queries start and where its two sides end, as columns of int32."""

    offset: T | None = None
    query_length: T | None = None
    key_length: T | None = None


class Ids(NamedTuple):
    """The segment id of each position, as (batch, length)."""

    query: Array
    key: Array


class Given(NamedTuple):
    """The caller's optional arrays. A mask that depends only on the key has become `segments`."""

    extents: Extents[Array]
    segments: Ids | None = None
    mask: Array | None = None
    bias: Array | None = None


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments(Generic[T]):
    """What a kernel reads of the segments. Ids and flags have one entry for each slot."""

    own_ids: T  # Of the side, queries or keys, of which a program owns a block.
    other_ids: T
    bounds: T  # `masks.segment_bounds` of each own block.
    keys_in_use: T  # 0 for a key that no query sees.
    keys_run: T  # `masks.unbroken_run` of those flags.


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Tables(Generic[T]):
    """All that a kernel needs in order to know which keys a query sees."""

    extents: Extents[T]
    segments: Segments[T] | None


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands(Generic[T]):
    """What attention can be differentiated by. The scale's shape is (1, 1)."""

    q: T
    k: T
    v: T
    scale: T


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Results(Generic[T]):
    """Of the forward pass. `kernels.py` defines `most` and `total`."""

    out: T
    most: T
    total: T
    remainder: T | None  # What `out` lost when it was rounded to 16 bits, if that is wanted.


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Upstream(Generic[T]):
    """What the backward kernels read besides the operands."""

    g: T  # The gradient of the output.
    saved: T  # Three numbers for each query, which `kernels.py` names.


@register_dataclass
@dataclasses.dataclass(frozen=True)
class QueryGradients(Generic[T]):
    dq: T
    d_total: T  # The sum of the gradients of each query's scores, as they were rounded.
    d_scale: T | None  # Each query's share of the scale's gradient, if that is wanted.


@register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyGradients(Generic[T]):
    dk: T
    dv: T
