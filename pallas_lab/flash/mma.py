"""The tensor cores from the T4 on, whose `mma` instruction takes its operands from registers.

A T4 has no asynchronous copy, so the next block waits in registers while this one is multiplied.
Mosaic GPU would put two barriers round every store to a tile. We place our own, two for each step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_lab import tensor_cores
from pallas_lab.flash.cores import (
    BLOCK,
    Body,
    Cores,
    Folded,
    Inputs,
    Kept,
    Layout,
    Outputs,
    Real,
    Scratch,
    State,
    Tiles,
    Weighed,
    Window,
)
from pallas_scan.blockspecs import grids
from pallas_scan.compat import Ref, barrier

_IN_REGISTERS = 128  # The most columns of its own blocks that a program holds in registers.
_FOR_TILES = 62 * 1024  # A T4's shared memory, less what Mosaic GPU keeps for reductions.
_Held = list[list[Array]]  # For each array, the next step's pieces, in registers.


def _add_in_order(total: Array, a: Array, b: Array) -> Array:
    """`total + a @ b` for the interpreter, with the terms added from first to last.

    The backward pass works the scores out again as `k @ q.T`, and needs the very same numbers. A
    CPU's own product chooses its order by the shapes, and a huge score then rounds differently.
    """
    return lax.fori_loop(0, len(b), lambda i, total: total + jnp.outer(a[:, i], b[i]), total)


class Mma(Cores):
    @staticmethod
    def padded(width: int) -> int:
        return width + -width % (16 if width <= 128 else 64)

    @property
    def _is_tight(self) -> bool:
        """Whether the dk and dv accumulators leave registers for only 16 rows at a time."""
        return self.crowded and self.width == 128

    @property
    def piece(self) -> int:
        return self.width if self._is_tight else math.gcd(self.width, 64)

    @property
    def step(self) -> int:
        """Less than a block where registers are short, if every thread still loads 16 bytes."""
        if self._is_tight:
            return BLOCK // 4
        return BLOCK if self.kept * self.width <= 64 or self.piece == 16 else BLOCK // 2

    @property
    def layout(self) -> Layout:
        return self._layout("ACC")

    @property
    def has_layouts(self) -> bool:
        return not self.interpret

    def _layout(self, name: str) -> Layout:
        return tensor_cores.layout(name, self.dtype)

    def _chunks(self, rows: int) -> Layout:
        """16 bytes to a thread, which suits global memory and a swizzled tile alike."""
        swizzle = 2 * min(self.piece, 64)
        return plgpu.Layout.SMEM_GMEM_COPY((rows, self.piece), self.dtype, swizzle=swizzle)

    def launch(
        self, body: Body[Inputs, Outputs], out_type: Outputs, grid: tuple[int, ...], name: str
    ) -> Callable[[Inputs], Outputs]:
        numbers = BLOCK * self.piece + (BLOCK * self.kept + 2 * self.step) * self.width
        in_tiles = self.kept * self.width > _IN_REGISTERS and 2 * numbers <= _FOR_TILES
        scratch: Ref = Scratch()
        if self.kept:
            scratch = Scratch(
                passing=self.tiles(BLOCK)[0],
                kept=[self.tiles(BLOCK)] * (self.kept if in_tiles else 0),
                stream=[self.tiles(self.step)] * 2,
            )
        if self.interpret:  # The plain interpreter is far quicker, and `jax.checkpoint` takes it.

            def kernel(*refs: Ref) -> None:
                body([pl.program_id(axis) for axis in range(len(grid))], *refs)

            return pl.pallas_call(
                kernel, out_type, grid=grid, scratch_shapes=[scratch], interpret=True
            )
        params = plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=True,
            unsafe_no_auto_barriers=True,
        )
        return grids.kernel(
            body,
            out_type=out_type,
            grid=grid,
            kernel_name=name,
            scratch_types=[scratch],
            compiler_params=params,
        )

    def _barrier(self) -> None:
        barrier(interpret=self.interpret)

    def _fetch(self, window: Window) -> list[Array]:
        rows = window.rows
        layout = self._chunks(BLOCK if isinstance(rows, Folded) else rows.shape[0])
        return [self.load_piece(rows, i, layout) for i in range(self.count)]

    def _fill(self, tiles: Sequence[Ref], values: Sequence[Array], real: Real | None) -> None:
        for tile, value in zip(tiles, values, strict=True):
            tile[...] = self.cleared(value, real, self._chunks(len(value)))

    def keep(self, scratch: Scratch, windows: Sequence[Window]) -> list[Kept]:
        left, passing = self._layout("LHS"), scratch.passing

        def in_registers(window: Window) -> Kept:
            held = []
            for value in self._fetch(window):
                self._fill([passing], [value], window.real)
                self._barrier()
                held.append(self.load(passing, left, optimized=True))
                self._barrier()
            return held.__getitem__

        def in_tiles(window: Window, tiles: Sequence[Ref]) -> Kept:
            self._fill(tiles, self._fetch(window), window.real)  # `stream` starts with a barrier.
            return lambda i: self.load(tiles[i], left, optimized=True)

        def where_it_lies(window: Window) -> Kept:
            ref, real = window
            return lambda i: self.cleared(self.load_piece(ref, i, left), real, left)

        if scratch.kept:
            return list(map(in_tiles, windows, scratch.kept))
        return list(
            map(in_registers if self.kept * self.width <= _IN_REGISTERS else where_it_lies, windows)
        )

    def stream(
        self,
        scratch: Scratch,
        span: tuple[Array, Array],
        windows: Callable[[Array], Sequence[Window]],
        weigh: Callable[[Array, Tiles], Weighed],
        add: Callable[[Weighed, Tiles, State], State],
        state: State,
    ) -> State:
        (first, stop), tiles = span, scratch.stream
        # With wide heads, the next block has no room in the registers until the scores are gone.
        fetches_early = self.kept * self.width <= _IN_REGISTERS
        chunks = self._chunks(self.step)
        zeros = self.cast(jnp.zeros((self.step, self.piece), self.dtype), chunks)
        blank = [[zeros] * self.count] * len(tiles)

        def fetch(j: Array) -> _Held:
            return lax.cond(j < stop, lambda: list(map(self._fetch, windows(j))), lambda: blank)

        def turn(j: Array, carry: tuple[_Held, State]) -> tuple[_Held, State]:
            held, state = carry
            self._barrier()  # Every warp has finished with the tiles.
            for own_tiles, values in zip(tiles, held, strict=True):
                self._fill(own_tiles, values, None)
            window, *_ = windows(j)  # They are the same rows of their arrays.
            self.when_in_doubt(window)(lambda: self.clear(tiles, window.real, chunks))
            if fetches_early:
                held = fetch(j + 1)
            self._barrier()
            weighed = weigh(j, tiles)
            if not fetches_early:
                held = fetch(j + 1)
            return held, add(weighed, tiles, state)

        return lax.fori_loop(first, stop, turn, (fetch(first), state))[1]

    def _product(self, total: Array, a: Array, tile: Ref, *, transposed: bool = False) -> Array:
        if self.interpret:
            a, b = (x.astype(jnp.float32) for x in (a, tile[...]))
            return _add_in_order(total, a, b.T if transposed else b)
        b = tensor_cores.load(tile, self._layout("RHS"), transposed=transposed)
        return tensor_cores.mma(total, a, b)

    def times_transposed(self, kept: Kept, tiles: Sequence[Ref]) -> Array:
        total = self.zeros(self.step)
        for i, tile in enumerate(tiles):
            total = self._product(total, kept(i), tile, transposed=True)
        return total

    def add_product(self, totals: Sequence[Array], a: Array, tiles: Sequence[Ref]) -> list[Array]:
        a = a.astype(self.dtype)
        a = a if self.interpret else tensor_cores.as_left(a)
        return [self._product(total, a, tile) for total, tile in zip(totals, tiles, strict=True)]

    def _store(self, scratch: Scratch, ref: Ref, value: Array) -> None:
        if self.interpret:
            ref[...] = value
            return
        scratch.passing[...] = value
        self._barrier()
        tensor_cores.store(ref, self.load(scratch.passing, self._chunks(BLOCK)))
        self._barrier()
