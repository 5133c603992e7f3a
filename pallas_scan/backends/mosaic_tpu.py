"""Tiles of time in order, with the state carried between them in scratch memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_scan import storage
from pallas_scan.backends import tiling
from pallas_scan.compat import pallas_module
from pallas_scan.hardware import LANES, SUBLANES, TPU_TILE, VMEM_BUDGET
from pallas_scan.plan import Backend, Config, Plan, given, require
from pallas_scan.shapes import fold, round_up
from pallas_scan.sweep import Arrays, Refs, Sweep, run_program

_UNITS = {"rows": SUBLANES, "steps": SUBLANES, "lanes": LANES}


def _blocks(plan: Plan, shape: Sequence[int], itemsize: int) -> Config:
    """Four vectors of state, so that their steps overlap, and tiles of about 1 MiB."""
    (rows, steps, lanes), asked = fold(shape, plan.time_axis), plan.config
    for field, unit in _UNITS.items():
        value = given(asked).get(field, unit)
        require(value % unit == 0, field, value, f"be a multiple of {unit} on a TPU")
    height = min(asked.rows or SUBLANES, rows)
    width = min(asked.lanes or 4 * LANES, lanes)
    step_bytes = 4 * height * round_up(width, LANES)
    length = min(asked.steps or round_up(pl.cdiv(2**20, step_bytes), SUBLANES), steps)
    # A backward pass needs the most: three sequences, each held twice, and its states.
    needed = 6 * step_bytes * round_up(length, SUBLANES) + 16 * step_bytes
    if needed > VMEM_BUDGET:
        raise ValueError(
            f"config asks for tiles of {(height, length, width)}, which take "
            f"{needed / 2**20:.0f} MiB of a TPU's {VMEM_BUDGET // 2**20}. "
            "Lower config.rows, config.steps or config.lanes."
        )
    return Config(
        rows=round_up(height, SUBLANES),
        steps=round_up(length, SUBLANES),
        lanes=round_up(width, LANES),
        ahead=asked.ahead or SUBLANES,
    )


@storage.float16_as_float32
def _launch(plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    pltpu = pallas_module("tpu")
    shape, outputs = sweep.shape(arrays), sweep.outputs(arrays)
    tile = tuple(map(min, plan.sizes("rows", "steps", "lanes"), shape))
    grid = tuple(pl.cdiv(shape[axis], tile[axis]) for axis in (0, 2, 1))
    # Single rows can be addressed only in 32-bit memory, so narrower tiles go through scratch.
    staged = [name for name, a in (arrays | outputs).items() if a.dtype == jnp.bfloat16]
    scratch = {name: pltpu.VMEM(tile, jnp.float32) for name in staged}
    scratch |= {name: pltpu.VMEM(tile[::2], jnp.float32) for name in sweep.carries}

    def place(i: Any) -> Any:
        return grid[2] - 1 - i if sweep.reverse else i

    def index(*t: Any) -> tuple[Any, ...]:
        return slice(None), *t

    def kernel(refs: Refs, outs: Refs, local: Refs) -> None:
        start = place(pl.program_id(2)) * tile[1]

        def step(t: Any, **values: jax.Array) -> Arrays:
            new = sweep.step(start + t, **values)
            if shape[1] % tile[1]:  # Steps in a ragged tile's padding must leave no trace.
                new |= {
                    n: jnp.where(start + t < shape[1], new[n], values[n]) for n in sweep.carries
                }
            return new

        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            for name in sweep.carries:
                local[name][...] = refs[name][...]

        for name in (name for name in staged if name in refs):
            local[name][...] = refs[name][...].astype(jnp.float32)
        run_program(
            sweep.replace(step=step, returns=sweep.carries),
            {name: local.get(name, ref) for name, ref in refs.items()},
            outs | local,
            steps=tile[1],
            ahead=plan.sizes("ahead")[0],
            index=index,
        )
        for name in (name for name in outs if name in local):
            outs[name][...] = local[name][...].astype(outs[name].dtype)

    specs = functools.partial(
        tiling.specs,
        sequence=pl.BlockSpec(tile, lambda i, j, time: (i, place(time), j)),
        state=pl.BlockSpec(tile[::2], lambda i, j, time: (i, j)),
    )
    return pl.pallas_call(
        kernel,
        out_shape=outputs,
        grid=grid,
        in_specs=[specs(arrays)],
        out_specs=specs(outputs),
        scratch_shapes=[scratch],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=plan.interpret,
        name=f"{sweep.name}_mosaic_tpu",
    )(arrays)


def _under_a_vector(lanes: int, itemsize: int) -> bool:
    return lanes < LANES


def _why_not_block(shape: Sequence[int], dtype: Any, block: Sequence[int], axis: int) -> str | None:
    if dtype != jnp.float32 or axis == len(shape) - 1:
        return "a TPU reads single steps only from float32 rows, with time not the last axis"
    if any(b % t and b != n for b, n, t in zip(block[-2:], shape[-2:], TPU_TILE, strict=True)):
        return f"a TPU block ends in multiples of {TPU_TILE} or whole axes, not {tuple(block[-2:])}"

    def size(block: Sequence[int]) -> int:
        return 4 * math.prod([*block[:-2], *map(round_up, block[-2:], TPU_TILE)])

    # Two sequences and two states have two buffers each, and a step holds a few states more.
    state = [1 if i == axis else n for i, n in enumerate(block)]
    if 4 * size(block) + 8 * size(state) > VMEM_BUDGET:
        return f"blocks of {tuple(block)} do not fit a TPU's on-chip memory"
    return None


BACKEND = Backend(
    name="mosaic_tpu",
    title="Mosaic TPU",
    launch=_launch,
    fields=("rows", "lanes", "ahead", "steps"),
    blocks=_blocks,
    search={"steps": (32, 64, 128, 512), "lanes": (128, 256, 512, 1024)},
    module="tpu",
    platforms=("tpu",),
    too_narrow=_under_a_vector,
    why_not_block=_why_not_block,
)
