"""One interpreted program, which XLA compiles to loops over the arrays where they lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_scan.backends import storage
from pallas_scan.compat import Ref, jax_is_before, small_loops_are_quadratic
from pallas_scan.plan import Backend, Config, Plan
from pallas_scan.shapes import unravel, without
from pallas_scan.sweep import Arrays, Refs, Sweep, run_program, slid

_ROWS = 8  # Each row is a stream through memory, and a CPU prefetches only so many.
_LEAST_STEP = 256  # Elements. With fewer, a step of a loop that is not small is mostly overhead.


def _ends(shape: Sequence[int], time_axis: int) -> tuple[int, int]:
    """The sizes of the first and last axes, which are the two that are cut. Time counts as 1."""
    return math.prod(shape[:time_axis][:1]), math.prod(shape[time_axis + 1 :][-1:])


def _divisor(n: int, at_most: int) -> int:
    return next(d for d in range(min(n, at_most), 0, -1) if n % d == 0)


def _blocks(plan: Plan, shape: Sequence[int], itemsize: int) -> Config:
    """A few whole rows at a time. They work in place, so the sizes must divide the axes."""
    first, last = _ends(shape, plan.time_axis)
    # One row is one pass straight through memory. That is the fastest, unless the row is too
    # short to hide a step's latency, or XLA is older and pays dearly for each turn of a loop.
    alone = math.prod(shape[plan.time_axis + 1 :]) >= 16 and not jax_is_before(0, 12)
    rows = plan.config.rows or (1 if alone else _ROWS)
    rows = _divisor(first, rows)
    if small_loops_are_quadratic() and not plan.config.rows:  # `_write` makes every loop large.
        row = math.prod(without(shape, plan.time_axis)) // first
        enough = (n for n in range(rows, first) if first % n == 0 and n * row >= _LEAST_STEP)
        rows = next(enough, first)
    return Config(rows=rows, lanes=_divisor(last, plan.config.lanes or last))


def _write(ref: Ref, at: Any, value: jax.Array) -> None:
    ref[at] = value
    if small_loops_are_quadratic():
        # A barrier does no work, but XLA counts the whole array as moved. So the loop is not small.
        ref[...] = lax.optimization_barrier(ref[...])


@storage.bfloat16_as_bits
def _launch(plan: Plan, sweep: Sweep, arrays: Arrays) -> Arrays:
    """XLA fills an output before a loop writes it. Filling it with the input instead
    costs no more, and nothing if the input is finished with. The loop then runs in place.
    """
    outputs, shape, axis = plan.outputs(sweep, arrays), plan.shape, plan.time_axis
    source, target = next(iter(sweep.reads), ""), next(iter(sweep.writes), "")
    in_place = sweep.in_place and (outputs[target].dtype, shape) == (
        arrays[source].dtype,
        arrays[source].shape,
    )
    block, ends = plan.sizes("rows", "lanes"), _ends(shape, axis)
    grid = list(map(pl.cdiv, ends, block))
    state = [
        block[0] if i == 0 else block[1] if i == len(shape) - 1 else n
        for i, n in enumerate(shape)
        if i != axis
    ]

    def read(ref: Ref, at: Any) -> jax.Array:
        """All of an axis of size 1, which may stand for a longer one."""
        places = zip(at, ref.shape, strict=True)
        return ref[
            tuple(slice(None) if n == 1 and isinstance(i, pl.Slice) else i for i, n in places)
        ]

    def spread(value: Any) -> jax.Array:
        return jnp.broadcast_to(value, state)

    def kernel(refs: Refs, outs: Refs) -> None:
        # JAX 0.10 would copy a Ref that nested loops read, so read from values.
        refs = {name: ref[...] for name, ref in refs.items()}
        if in_place:
            refs[source] = outs[target]

        @pl.loop(jnp.int32(0), jnp.int32(math.prod(grid)))
        def _(number: jax.Array) -> None:
            first, last = map(slid, unravel(number, grid), block, ends)
            before = [slice(None) if i else first for i in range(axis)]
            after = [slice(None) if i else last for i in reversed(range(len(shape) - axis - 1))]

            def index(*t: Any) -> tuple[Any, ...]:
                return *before, *t, *after

            access: Any = {"index": index, "read": read, "write": _write, "spread": spread}
            run_program(sweep, refs, outs, steps=shape[axis], ahead=0, **access)

    aliases = {sorted(arrays).index(source): sorted(outputs).index(target)} if in_place else {}
    return pl.pallas_call(
        kernel, outputs, input_output_aliases=aliases, interpret=True, name=f"{sweep.name}_cpu"
    )(arrays)


BACKEND = Backend(
    name="cpu",
    title="the interpreter",
    launch=_launch,
    fields=("rows", "lanes", "chunks"),
    blocks=_blocks,
    search={"rows": (1, 2, 8, 32), "lanes": (16, 64, 256, 1024)},
)
