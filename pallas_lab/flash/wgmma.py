"""Hopper's tensor cores, whose `wgmma` instruction reads tiles that the TMA has copied.

Each array that is stepped through has a ring of two tiles: one is multiplied while the next fills.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_lab.flash.cores import BLOCK, Cores, Folded, Window
from pallas_scan.blockspecs import grids
from pallas_scan.compat import Ref, gpu_interpreter

_RING = 2


class Wgmma(Cores):
    row_multiple = 8  # The TMA sees an array in tiles of 8 rows, and a copy starts at a tile.

    @staticmethod
    def padded(width: int) -> int:
        """The nearest width of a head that the kernels take."""
        return width + -width % 64

    @property
    def piece(self) -> int:
        return 64 if self.width % 128 else 128

    @property
    def step(self) -> int:
        return BLOCK

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WGMMA

    def launch(self, body: Callable[..., None], **options: Any) -> Callable[..., Any]:
        scratch = {
            "passing": self.tiles(BLOCK)[0],
            "kept": [self.tiles(BLOCK)] * self.kept,
            "stream": [self.tiles(_RING, self.step)] * 2,
            "kept arrived": plgpu.Barrier(num_arrivals=self.kept * self.count),
            "arrived": plgpu.Barrier(num_arrivals=2 * self.count, num_barriers=_RING),
        }
        params = plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True
        )
        if self.interpret:
            options["interpret"] = gpu_interpreter()
        return grids.kernel(body, scratch_types=[scratch], compiler_params=params, **options)

    def _start_copies(self, windows: Sequence[Window], tiles: Any, barrier: Any) -> None:
        for (ref, _), own_tiles in zip(windows, tiles, strict=True):
            for piece, tile in zip(self.pieces(ref), own_tiles, strict=True):
                plgpu.copy_gmem_to_smem(piece, tile, barrier)

    def _wait(self, windows: Sequence[Window], tiles: Any, barrier: Any) -> None:
        """The TMA knows no lengths, so rows that are not real are cleared once they are here."""
        plgpu.barrier_wait(barrier)

        @self.when_in_doubt(windows[0])  # The windows are the same rows of their arrays.
        def _() -> None:
            self.clear(tiles, windows[0].real, self.layout)
            plgpu.commit_smem()

    def keep(self, scratch: Any, windows: Sequence[Window]) -> list[Any]:
        rows, real = windows[0]
        if isinstance(rows, Folded):
            for i, tile in enumerate(scratch["kept"][0]):
                tile[...] = self.cleared(self.load_piece(rows, i, self.layout), real)
            plgpu.commit_smem()
            return scratch["kept"]
        self._start_copies(windows, scratch["kept"], scratch["kept arrived"])
        self._wait(windows, scratch["kept"], scratch["kept arrived"])
        return scratch["kept"]

    def stream(
        self,
        scratch: Any,
        span: tuple[Array, Array],
        windows: Callable[[Array], Sequence[Window]],
        weigh: Callable[..., Any],
        add: Callable[..., Any],
        state: Any,
    ) -> Any:
        first, stop = span

        def place(j: Array) -> tuple[Any, Any]:
            turn = lax.rem(j, jnp.int32(_RING))
            tiles = [[ring.at[turn] for ring in rings] for rings in scratch["stream"]]
            return tiles, scratch["arrived"].at[turn]

        def fetch(j: Array) -> None:
            # A copy starts with a barrier, and each warp has waited for its last product by then.
            pl.when(j < stop)(lambda: self._start_copies(windows(j), *place(j)))

        def turn(j: Array, state: Any) -> Any:
            fetch(j + 1)
            tiles, barrier = place(j)
            self._wait(windows(j), tiles, barrier)
            return add(weigh(j, tiles), tiles, state)

        fetch(first)
        return lax.fori_loop(first, stop, turn, state)

    def times_transposed(self, kept: Any, tiles: Sequence[Ref]) -> Array:
        def product(total_ref: Ref) -> Array:
            for a, b in zip(kept, tiles, strict=True):
                plgpu.wgmma(total_ref, a, b.transpose((1, 0)))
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

    def _store(self, scratch: Any, ref: Ref, value: Array) -> None:
        scratch["passing"][...] = value
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(scratch["passing"], ref)
        plgpu.wait_smem_to_gmem(0)
