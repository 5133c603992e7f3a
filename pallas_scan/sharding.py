"""Give each device its own shard of arrays whose types say how they are sharded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax


def spec_of(array: Any) -> tuple[Any, ...]:
    """For each axis, the mesh axis that cuts it. All None unless the mesh is explicit."""
    return tuple(jax.typeof(array).sharding.spec)


def mesh_of(arrays: Any) -> Any:
    """The explicit mesh that some of a pytree lies on, or None."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if mesh.explicit_axes and mesh.size > 1), None)


def check_time(spec: Sequence[Any], time_axis: int) -> None:
    if spec[time_axis] is not None:
        raise ValueError(
            f"The time axis is sharded over {spec[time_axis]!r}, and each step needs the one "
            "before it. Shard the batch or the channels."
        )


def per_shard(f: Callable[..., Any], args: Sequence[Any], in_specs: Any, out_specs: Any) -> Any:
    """`jax.shard_map`, for arguments that may first need cutting as `in_specs` says."""
    mesh = mesh_of(args)

    def cut(array: Any, spec: Any) -> Any:
        return jax.sharding.reshard(array, jax.NamedSharding(mesh, spec))

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            f,
            in_specs=tuple(in_specs),
            out_specs=out_specs,
            check_vma=False,  # JAX cannot see through a kernel to check it.
        )(*jax.tree.map(cut, tuple(args), tuple(in_specs)))
