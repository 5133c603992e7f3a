"""`plgpu.kernel` for any grid, also under `vmap`, where CUDA would refuse some."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import custom_batching, lax

from pallas_scan.compat import Ref, pallas_module
from pallas_scan.hardware import GRID_LIMITS
from pallas_scan.shapes import unravel


def cuda_grid(grid: Sequence[int]) -> tuple[int, int, int]:
    """(x, y, z) as JAX launches it: the last axis, the one before, and the product of the rest."""
    *rest, y, x = 1, 1, *grid
    return x, y, math.prod(rest)


def fits(grid: Sequence[int]) -> bool:
    return all(n <= most for n, most in zip(cuda_grid(grid), GRID_LIMITS, strict=True))


def _changing(tree: Any, chosen: Collection[int], change: Callable[[Any], Any]) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    changed = [change(x) if i in chosen else x for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, changed)


def kernel(
    body: Callable[..., None],
    *,
    out_type: Any,
    grid: Sequence[int],
    written: Collection[int] = (),
    **options: Any,
) -> Callable[..., Any]:
    """As `plgpu.kernel`, but `body` takes its program's place in the grid before its Refs.

    A grid that does not fit is launched as one long axis, where CUDA's cap is 2**31 - 1.
    `written` numbers the input arrays that it stores to. It gets a copy of those, not the caller's.
    """
    launched = tuple(grid) if fits(grid) else (math.prod(grid),)
    if not fits(launched):
        raise ValueError(f"A grid of {tuple(grid)} has more programs than CUDA can launch.")
    names = tuple(f"axis{axis}" for axis in range(len(launched)))

    def placed(*refs: Ref) -> None:
        program = [lax.axis_index(name) for name in names]
        body(program if fits(grid) else unravel(program[0], grid), *refs)

    @custom_batching.custom_vmap
    def launch(*args: Any) -> Any:
        plgpu = pallas_module("mosaic_gpu")
        call = plgpu.kernel(placed, out_type=out_type, grid=launched, grid_names=names, **options)
        return call(*_changing(args, written, jax.new_ref))

    @launch.def_vmap
    def _(size: int, batched: Sequence[Any], *args: Any) -> Any:
        """JAX's own rule would add an axis to the grid, whether or not it then fits."""
        # An operand that the kernel writes needs its own copy for each element of the batch.
        shared = [i for i in written if not jax.tree.leaves(batched)[i]]
        args = _changing(args, shared, lambda array: lax.broadcast(array, (size,)))
        batched = _changing(batched, shared, lambda _: True)
        every = jax.tree.map(lambda _: True, out_type)
        flags = (*batched, *(every if isinstance(every, list | tuple) else [every]))

        def one_member(program: list[jax.Array], *refs: Ref) -> None:
            def own(is_batched: bool, ref: Ref) -> Ref:
                return ref.at[program[0]] if is_batched else ref

            arrays, scratch = refs[: len(flags)], refs[len(flags) :]
            body(program[1:], *jax.tree.map(own, flags, arrays), *scratch)

        stacked = jax.tree.map(lambda a: jax.ShapeDtypeStruct((size, *a.shape), a.dtype), out_type)
        results = kernel(
            one_member, out_type=stacked, grid=(size, *grid), written=written, **options
        )(*args)
        return results, jax.tree.map(lambda _: True, results)

    return launch
