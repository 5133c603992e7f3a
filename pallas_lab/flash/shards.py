"""On a mesh, give each device its own sequences and heads, which never meet."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from pallas_lab.flash.arrays import Given
from pallas_scan import sharding
from pallas_scan.hardware import is_traced

Attend = Callable[[Sequence[Array], Array | float, Given], tuple[Array, Array]]


def on_shards(
    attend: Attend, arrays: Sequence[Array], scale: Array | float, given: Given
) -> tuple[Array, Array]:
    """`attend(arrays, scale, given)`, with the batch and the heads cut as the query's are."""
    if not (mesh := sharding.mesh_of((arrays, given))):
        return attend(arrays, scale, given)
    batch, _, heads, _ = sharding.spec_of(arrays[0])
    spec, key_heads = jax.P(batch, None, heads), arrays[1].shape[2]
    # Where devices share a head of keys, each gets a copy of it.
    devices = math.prod(mesh.shape[axis] for axis in jax.tree.leaves(heads))
    copies = math.lcm(key_heads, devices) // key_heads

    def repeated(array: Array) -> Array:
        whole = jax.sharding.reshard(array, jax.NamedSharding(mesh, jax.P(batch)))
        return jnp.repeat(whole, copies, 2)

    def one_shard(
        arrays: Sequence[Array], traced: Array | None, given: Given
    ) -> tuple[Array, Array]:
        return attend(arrays, scale if traced is None else traced, given)

    def cut(array: Array) -> jax.P:
        """An axis of one entry is shared. Only a mask or a bias has an axis for the heads."""
        by_head = array.ndim == 4 and array.shape[1] > 1
        return jax.P(batch if len(array) > 1 else None, heads if by_head else None)

    (q, k, v), traced = arrays, scale if is_traced(scale) else None
    arrays = (q, repeated(k), repeated(v)) if copies > 1 else (q, k, v)
    specs = (spec,) * 3, None if traced is None else jax.P(), jax.tree.map(cut, given)
    return sharding.per_shard(one_shard, (arrays, traced, given), specs, (spec, spec))
