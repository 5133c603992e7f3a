"""Hopper's tensor cores, whose `wgmma` instruction reads tiles that the TMA has copied.

Each array that is stepped through has a ring of two tiles: one is multiplied while the next fills.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_lab.flash.cores import (
    BLOCK,
    Body,
    Cores,
    Folded,
    Inputs,
    Kept,
    Layout,
    Outputs,
    Scratch,
    State,
    Tiles,
    Weighed,
    Window,
)
from pallas_scan.blockspecs import grids
from pallas_scan.compat import Ref, gpu_interpreter

_RING = 2


class Wgmma(Cores):
    row_multiple = 8  # The TMA sees an array in tiles of 8 rows, and a copy starts at a tile.

    @staticmethod
    def padded(width: int) -> int:
        return width + -width % 64

    @property
    def piece(self) -> int:
        return 64 if self.width % 128 else 128

    @property
    def step(self) -> int:
        return BLOCK

    @property
    def layout(self) -> Layout:
        return plgpu.Layout.WGMMA

    def launch(
        self, body: Body[Inputs, Outputs], out_type: Outputs, grid: tuple[int, ...], name: str
    ) -> Callable[[Inputs], Outputs]:
        scratch = Scratch(
            passing=self.tiles(BLOCK)[0],
            kept=[self.tiles(BLOCK)] * self.kept,
            stream=[self.tiles(_RING, self.step)] * 2,
            kept_arrived=plgpu.Barrier(num_arrivals=self.kept * self.count),
            arrived=plgpu.Barrier(num_arrivals=2 * self.count, num_barriers=_RING),
        )
        params = plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True
        )
        return grids.kernel(
            body,
            out_type=out_type,
            grid=grid,
            kernel_name=name,
            scratch_types=[scratch],
            compiler_params=params,
            interpret=gpu_interpreter() if self.interpret else False,
        )

    def _start_copies(self, windows: Sequence[Window], tiles: Tiles, barrier: Ref) -> None:
        for (ref, _), own_tiles in zip(windows, tiles, strict=True):
            for piece, tile in zip(self.pieces(ref), own_tiles, strict=True):
                plgpu.copy_gmem_to_smem(piece, tile, barrier)

    def _wait(self, windows: Sequence[Window], tiles: Tiles, barrier: Ref) -> None:
        """The TMA knows no lengths, so rows that are not real are cleared once they are here."""
        plgpu.barrier_wait(barrier)

        @self.when_in_doubt(windows[0])  # The windows are the same rows of their arrays.
        def _() -> None:
            self.clear(tiles, windows[0].real, self.layout)
            plgpu.commit_smem()

    def keep(self, scratch: Scratch, windows: Sequence[Window]) -> list[Kept]:
        rows, real = windows[0]
        if isinstance(rows, Folded):
            for i, tile in enumerate(scratch.kept[0]):
                tile[...] = self.cleared(self.load_piece(rows, i, self.layout), real)
            plgpu.commit_smem()
        else:
            self._start_copies(windows, scratch.kept, scratch.kept_arrived)
            self._wait(windows, scratch.kept, scratch.kept_arrived)
        return [tiles.__getitem__ for tiles in scratch.kept]

    def stream(
        self,
        scratch: Scratch,
        span: tuple[Array, Array],
        windows: Callable[[Array], Sequence[Window]],
        weigh: Callable[[Array, Tiles], Weighed],
        add: Callable[[Weighed, Tiles, State], State],
        state: State,
    ) -> State:
        first, stop = span

        def place(j: Array) -> tuple[Tiles, Ref]:
            turn = lax.rem(j, jnp.int32(_RING))
            tiles = [[ring.at[turn] for ring in rings] for rings in scratch.stream]
            return tiles, scratch.arrived.at[turn]

        def fetch(j: Array) -> None:
            # A copy starts with a barrier, and each warp has waited for its last product by then.
            pl.when(j < stop)(lambda: self._start_copies(windows(j), *place(j)))

        def turn(j: Array, state: State) -> State:
            fetch(j + 1)
            tiles, barrier = place(j)
            self._wait(windows(j), tiles, barrier)
            return add(weigh(j, tiles), tiles, state)

        fetch(first)
        return lax.fori_loop(first, stop, turn, state)

    def times_transposed(self, kept: Kept, tiles: Sequence[Ref]) -> Array:
        def product(total_ref: Ref) -> Array:
            for i, tile in enumerate(tiles):
                plgpu.wgmma(total_ref, kept(i), tile.transpose((1, 0)))
            return total_ref[...]  # Reading an accumulator waits for its products.

        return pl.run_scoped(product, plgpu.ACC((BLOCK, self.step), jnp.float32))

    def _add_product(self, total: Array, a: Array, tile: Ref) -> Array:
        if not self.interpret:
            return pl.run_state(lambda ref: plgpu.wgmma(ref, a, tile))(plgpu.ACC.init(total))

        def product(ref: Ref) -> Array:  # The interpreter has no `run_state`.
            plgpu.wgmma(ref, a, tile)
            return total + ref[...]

        rows, columns = total.shape
        return pl.run_scoped(product, plgpu.ACC((rows, columns), jnp.float32))

    def add_product(self, totals: Sequence[Array], a: Array, tiles: Sequence[Ref]) -> list[Array]:
        a = a.astype(self.dtype)
        return [self._add_product(t, a, tile) for t, tile in zip(totals, tiles, strict=True)]

    def _store(self, scratch: Scratch, ref: Ref, value: Array) -> None:
        scratch.passing[...] = value
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(scratch.passing, ref)
        plgpu.wait_smem_to_gmem(0)
