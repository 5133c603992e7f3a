"""One program per block of rows and lanes, with no masks.

A block at the edge slides back and overlaps its neighbour. The two write equal values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_scan.backends import lane_sums, storage
from pallas_scan.blockspecs import sliced
from pallas_scan.compat import Ref, jax_is_before, pallas_module
from pallas_scan.hardware import AMPERE, DEVICES, HOPPER, LATENCY_NS, SECTOR, WARPGROUP, Device
from pallas_scan.plan import Backend, Config, Plan, require
from pallas_scan.shapes import fold, pad_to, unravel, with_axis, without
from pallas_scan.steps.portable import EXTREMES, portable
from pallas_scan.sweep import Arrays, Refs, Sweep, run_program, slid

MAX_SCALARS = 64  # Each is unrolled, and holds a register in every thread.


def _refusal(device: Device) -> str | None:
    if device.capability < DEVICES["T4"].capability:
        return f"Mosaic GPU needs a T4 or newer GPU, and {device.name} is older"
    if device.capability < HOPPER and jax_is_before(0, 11):
        return (
            f"Mosaic GPU needs JAX 0.11 or newer on {device.name}, not {jax.__version__}, and so "
            "Python 3.12 or newer"
        )
    return None


def _lacks(device: Device) -> tuple[str, ...]:
    return (
        *("ceil", "cosh", "erfc", "expm1", "floor", "is_finite", "log1p", "pow", "sinh", "tan"),
        *(*EXTREMES, "select_n"),
        *(("log2", "one_minus_square", "sqrt") if jax_is_before(0, 11, 2) else ()),
        *(("reduce_max", "reduce_min") if device.capability < AMPERE else ()),
    )


def _pallas_call(device: Device, kernel: Any, *args: Any, **options: Any) -> Callable[..., Any]:
    return sliced.pallas_call(device, portable(kernel, _lacks(device)), *args, **options)


def _loads_ahead(plan: Plan, folded: Sequence[int], itemsize: int) -> int:
    """Enough loads in flight to keep the memory bus full. Lesson 08 derives this rule."""
    rows, steps, lanes = folded
    card = plan.device if plan.device.kind == "gpu" else DEVICES["H100"]
    to_fill_the_bus = card.gigabytes_per_second * LATENCY_NS / (rows * lanes * itemsize)
    # A long step needs registers of its own, and gives a load longer to arrive.
    affordable = 32 if plan.operations <= 24 else 16 if plan.operations <= 64 else 8
    if plan.operations > 256:  # Each step ahead is one more copy of it to compile.
        affordable = 1
    return min(8 if steps < 256 else 16 if to_fill_the_bus <= 16 else 32, affordable)


def _blocks(plan: Plan, shape: Sequence[int], itemsize: int) -> Config:
    """One 32-bit word for each thread: a float32, or two numbers of 16 bits if rows are even."""
    folded = _, _, lanes = fold(shape, plan.time_axis)
    asked, widest = plan.config, pl.next_power_of_2(lanes // 2 + 1)
    elements = WARPGROUP * (
        2 if itemsize == 2 and lanes % 2 == 0 and not plan.one_per_thread else 1
    )
    width = asked.lanes or min(max(elements // (asked.rows or 1), 1), widest)
    height = asked.rows or max(elements // width, 1)
    ahead = asked.ahead or _loads_ahead(plan, folded, itemsize)
    for field, value in (("lanes", asked.lanes or 1), ("rows", asked.rows or 1)):
        require(value == pl.next_power_of_2(value), field, value, "be a power of two on a GPU")
    size, both = height * width, "rows * config.lanes"
    require(size in (WARPGROUP, 2 * WARPGROUP), both, size, "be 128 or 256 on Mosaic GPU")
    # A load of two elements must not cross the end of a row.
    aligned = size == WARPGROUP or (lanes % 2 == 0 and width > 1)
    require(aligned, both, size, f"be 128 on Mosaic GPU with blocks {width} of {lanes} wide")
    return Config(rows=height, lanes=width, ahead=ahead)


def stacked(sweep: Sweep, arrays: Arrays) -> Arrays:
    """The arrays, with those of a bundle that have one shape in a stack, named as "a+b+c"."""
    bundle_of = {name: bundle for bundle in sweep.bundles for name in bundle}
    groups: dict[Any, list[str]] = {}
    for name, array in arrays.items():
        groups.setdefault((bundle_of.get(name, name), array.shape), []).append(name)
    return {
        "+".join(names): jnp.stack([arrays[n] for n in names]) if names[1:] else arrays[names[0]]
        for names in groups.values()
    }


def _unstacked(stacks: Refs) -> Refs:
    """Inside the kernel, a Ref for each of the arrays that `stacked` was given."""
    return {
        name: ref.at[i] if "+" in names else ref
        for names, ref in stacks.items()
        for i, name in enumerate(names.split("+"))
    }


def _launch_padded(plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    """For arrays smaller than one block, which have nothing to slide back along."""
    rows, steps, lanes = plan.shape
    height, width = map(max, plan.sizes("rows", "lanes"), (rows, lanes))
    padded = {
        name: pad_to(
            jnp.broadcast_to(a, (rows, *a.shape[1:-1], lanes)), (height, *a.shape[1:-1], width)
        )
        for name, a in arrays.items()
    }
    results = _launch(plan.replace(shape=(height, steps, width)), sweep, padded)
    return {name: a[:rows, ..., :lanes] for name, a in results.items()}


@storage.widened(bool="int8")
def _launch(plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    plgpu = pallas_module("mosaic_gpu")
    axis, state = plan.time_axis, without(plan.shape, plan.time_axis)
    (rows, *middle, lanes), (height, width, ahead) = state, plan.sizes("rows", "lanes", "ahead")
    if rows < height or lanes < width:
        return _launch_padded(plan, sweep, arrays)
    grid = (pl.cdiv(rows, height), *middle, pl.cdiv(lanes, width))

    def read(ref: Ref, at: Any) -> jax.Array:
        """An axis of size 1 stands for a longer one."""
        first, *inner, _ = (0 if n == 1 else i for i, n in zip(at, ref.shape, strict=True))
        return ref[first if ref.shape[0] > 1 else pl.ds(0, 1), *inner, at[-1]]

    def spread(value: Any) -> jax.Array:
        """A loop's carry must be dealt out to the threads alike at every turn, as a load is."""
        value = jnp.broadcast_to(value, (height, width))
        layout = plgpu.Layout.WG_STRIDED(value.shape, vec_size=value.size // WARPGROUP)
        return value if plan.interpret else plgpu.layout_cast(value, layout)

    def kernel(stacks: Refs, outs: Refs, stretches: Any, *tile: Ref) -> None:
        program = pl.program_id(0) if plan.interpret else lax.axis_index("program")
        down, *inner, across = unravel(program, grid)
        first, last = slid(down, height, rows), slid(across, width, lanes)

        def index(*t: Any) -> tuple[Any, ...]:
            place = first, *inner, last
            return with_axis(place, axis, *t) if t else place

        def write_sums(t: Any, values: list[jax.Array]) -> None:
            if lanes % width:  # A lane that the block has slid back over must not count twice.
                lane = spread(lax.broadcasted_iota(jnp.int32, (1, width), 1))
                values = [jnp.where(last.start + lane >= width * across, x, 0) for x in values]
            ref = outs["sums"].at[index(t)[:-1]]
            lane_sums.write(ref, across, values, *tile, interpret=plan.interpret)

        run_program(
            sweep,
            _unstacked(stacks),
            outs,
            steps=plan.shape[axis],
            ahead=ahead,
            index=index,
            read=read,
            spread=spread,
            scalars={name for name, array in arrays.items() if array.shape[-1] < lanes},
            write_sums=write_sums,
            stretch={
                name: ref.at[program, i]
                for names, ref in stretches.items()
                for i, name in enumerate(names)
            },
        )

    outputs = {n: like for n, like in plan.outputs(sweep, arrays).items() if n not in sweep.sums}
    if sweep.sums:
        outputs["sums"] = lane_sums.output(plan.shape[:-1], grid[-1], len(sweep.sums))
    # Scratch memory in global memory, since a stretch of a large state outgrows shared memory.
    # States of one dtype share an array, so that one address in registers serves them all.
    stretches = {}
    for dtype in dict.fromkeys(arrays[name].dtype for name in sweep.replayed):
        names = [name for name in sweep.replayed if arrays[name].dtype == dtype]
        stretch = (math.prod(grid), len(names), sweep.every, height, width)
        stretches[tuple(names)] = jax.ShapeDtypeStruct(stretch, dtype)
    out, programs, name = (outputs, stretches), (math.prod(grid),), f"{sweep.name}_mosaic_gpu"
    scratch = [plgpu.SMEM(lane_sums.TILE, jnp.float32)] if sweep.sums else []
    if plan.interpret:  # The plain interpreter is far quicker, and `jax.checkpoint` takes it.
        call = pl.pallas_call(
            kernel, out, grid=programs, scratch_shapes=scratch, interpret=True, name=name
        )
    else:
        call = plgpu.kernel(
            kernel,
            out_type=out,
            grid=programs,  # One axis, since CUDA caps the others.
            grid_names=("program",),
            scratch_types=scratch,
            # Only the sums pass between threads, and they have barriers of their own.
            compiler_params=plgpu.CompilerParams(
                unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
            ),
            kernel_name=name,
        )
    results, _ = call(stacked(sweep, arrays))
    if sweep.sums:
        results |= zip(sweep.sums, lane_sums.finish(results.pop("sums"), grid[-1]), strict=False)
    return results


def _under_a_sector(lanes: int, itemsize: int) -> bool:
    return lanes * itemsize < SECTOR


def _why_not_block(shape: Sequence[int], dtype: Any, block: Sequence[int], axis: int) -> str | None:
    rows, _, lanes = fold(block, axis)
    if (size := rows * lanes) % WARPGROUP and size > MAX_SCALARS:
        return (
            f"Mosaic GPU takes a multiple of {WARPGROUP} elements at once, or up to "
            f"{MAX_SCALARS} one by one, not {size}"
        )
    return None


BACKEND = Backend(
    name="mosaic_gpu",
    title="Mosaic GPU",
    launch=_launch,
    fields=("rows", "lanes", "ahead", "chunks"),
    blocks=_blocks,
    search={"ahead": (4, 8, 16, 32, 64), "lanes": (16, 128, 256)},
    module="mosaic_gpu",
    platform="cuda",
    refusal=_refusal,
    lacks=_lacks,
    broadcasts=True,
    saves_memory=True,
    too_narrow=_under_a_sector,
    pallas_call=_pallas_call,
    why_not_block=_why_not_block,
    vector_multiple=WARPGROUP,
)
