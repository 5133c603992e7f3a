"""Add up many values over a GPU program's 128 lanes at once, by a transposition in shared memory.

A reduction of each would take two barriers apiece. Here 32 values share two. Each is stored as
four rows of 32 lanes, and each thread then adds up one row. XLA adds the four, and the programs.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_scan.compat import Ref, barrier
from pallas_scan.hardware import WARP, WARPGROUP

_ROWS = WARPGROUP // WARP  # Each value to be summed takes one row of the tile for each warp.
_AT_ONCE = WARPGROUP // _ROWS
TILE = (WARPGROUP, WARP + 1)  # The spare column spreads each of the others over all the banks.


def output(leading: Sequence[int], programs: int, count: int) -> jax.ShapeDtypeStruct:
    """For `count` values, from so many programs along the lanes."""
    size = programs * pl.cdiv(count, _AT_ONCE) * WARPGROUP
    return jax.ShapeDtypeStruct((*leading, size), jnp.float32)


def write(
    ref: Ref, program: jax.Array, values: Sequence[jax.Array], tile: Ref, *, interpret: bool
) -> None:
    """`ref` is one row of the output, and each value is one row of 128."""
    rounds = pl.cdiv(len(values), _AT_ONCE)
    for n in range(rounds):
        for k, value in enumerate(values[_AT_ONCE * n :][:_AT_ONCE]):
            tile[pl.ds(_ROWS * k, _ROWS), :WARP] = value.astype(jnp.float32).reshape(_ROWS, WARP)
        barrier(interpret=interpret)
        total = sum((tile[:, column] for column in range(1, WARP)), tile[:, 0])
        barrier(interpret=interpret)
        ref[:, pl.ds(WARPGROUP * (rounds * program + n), WARPGROUP)] = total.reshape(1, WARPGROUP)


def finish(partial: jax.Array, programs: int) -> list[jax.Array]:
    """The sums, each with a last axis of size 1. Any beyond the count are meaningless."""
    totals = partial.reshape(*partial.shape[:-1], programs, -1, _ROWS).sum((-3, -1))
    return jnp.split(totals, totals.shape[-1], -1)
