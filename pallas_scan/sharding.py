"""Give each device its own shard of arrays whose types say how they are sharded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as jex
from jax import lax
from jax.interpreters import batching, mlir

from pallas_scan.compat import without_check_vma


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


def _varying(arrays: Any) -> frozenset[Any]:
    """Inside a `shard_map` that checks it: the mesh axes along which any of these arrays differ."""
    types = map(jax.typeof, jax.tree.leaves(arrays))
    return frozenset().union(*(aval.manual_axis_type.varying for aval in types))


def equally_varying(arrays: Any, others: Any) -> Any:
    """The arrays, marked as differing between devices wherever they or the others do."""
    axes = _varying((arrays, others))

    def marked(array: Any) -> Any:
        lacking = tuple(axes - _varying(array))
        return lax.pcast(array, lacking, to="varying") if lacking else array

    return jax.tree.map(marked, arrays)


# It changes only an array's type, to one that does not say where the array differs.
_unmark = jex.Primitive("unmark_varying")
_unmark.def_abstract_eval(lambda aval: aval.update(manual_axis_type=jax.sharding.ManualAxisType()))
_unmark.def_impl(lambda array: array)
mlir.register_lowering(_unmark, lambda _, node: [node])
batching.defvectorized(_unmark)


def unchecked(launch: Callable[..., Any]) -> Callable[..., Any]:
    """Let a kernel run inside such a `shard_map`, which cannot check it.

    The kernel gets unmarked arrays, and its results are marked as differing wherever those did.
    """

    def call(*args: Any) -> Any:
        unmarked = jax.tree.map(lambda a: _unmark.bind(a) if _varying(a) else a, args)
        with without_check_vma():
            results = launch(*unmarked)
        return equally_varying(results, args)

    return call
