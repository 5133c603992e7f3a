"""What the kernels ask of a kind of tensor core. `mma.py` and `wgmma.py` each answer.

A matrix is a list of **pieces**, which lie side by side along a head's width. A **window** is some
rows of an array in global memory, with a `Real` that says which of them count.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.tree_util import register_dataclass

from pallas_lab.tensor_cores import gather, load, store
from pallas_scan.compat import Ref

BLOCK = 64  # The rows that a program owns: 16 for each of its four warps.

Layout: TypeAlias = Any  # How a value lies across the threads. Its class differs by version of JAX.
Index: TypeAlias = Array | int
Tiles: TypeAlias = Sequence[Sequence[Ref]]  # For each array, a tile for each of its pieces.
Kept: TypeAlias = Callable[[int], Array | Ref]  # From a piece's number to a left operand.
Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
State = TypeVar("State")
Weighed = TypeVar("Weighed")


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Scratch:
    """A program's shared memory."""

    passing: Ref = None  # One tile, through which a piece goes to change its layout.
    kept: Tiles = ()  # The program's own blocks, if they are not in registers.
    stream: Tiles = ()  # The blocks that it steps through.
    kept_arrived: Ref = None  # The TMA's barriers for those two.
    arrived: Ref = None


# A kernel gets its place in the grid, and then Refs in the structure of its inputs and its outputs.
Body: TypeAlias = Callable[[list[Array], Inputs, Outputs, Scratch], None]


@dataclasses.dataclass(frozen=True)
class Folded:
    """A few queries as they lie in memory, seen as rows that are a group's heads at each position.

    They are fewer than a block, and a Ref cannot be loaded past its end. So each is gathered.
    """

    flat: Ref  # One sequence's (positions, heads, width).
    shape: tuple[int, ...]
    fold: int
    group: Array
    top: Index = 0  # The first row of a block.

    def places(self, row: Array, column: Array) -> Array:
        """Where elements of the block are in `flat`. Rows past the end repeat the last."""
        (positions, heads, width), fold = self.shape, jnp.int32(self.fold)
        row = jnp.minimum(self.top + row, positions * self.fold - 1)
        head = self.group * self.fold + lax.rem(row, fold)
        return (lax.div(row, fold) * heads + head) * width + column


@dataclasses.dataclass(frozen=True)
class Real:
    """The rows of a window that count. The rest may hold anything, and are replaced by zeros.

    Masking a key's score is not enough, since a weight of zero times NaN is NaN. The positions from
    `first` to before `stop` are real, where None is no bound. With `flags`, so is any other row
    whose flag is not 0.
    """

    top: Array  # The position of the window's first row.
    first: Index | None = None
    stop: Index | None = None
    flags: Ref | None = None

    def may_lack(self, start: Array, count: int) -> Array:
        """Whether any of `count` positions from `start` on is outside the bounds."""
        tests = [] if self.first is None else [start < self.first]
        tests += [] if self.stop is None else [start + count > self.stop]
        return functools.reduce(operator.or_, tests)


class Window(NamedTuple):
    rows: Ref  # Or `Folded`.
    real: Real | None = None  # None if all are.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cores(abc.ABC):
    """For one kernel, whose program keeps a block of `kept` arrays and steps through two more.

    One that keeps none gets no tiles.
    """

    dtype: np.dtype
    width: int
    kept: int
    crowded: bool  # True if the accumulators of dk and dv leave few registers free.
    interpret: bool
    row_multiple: ClassVar[int] = 1  # What the length of a sequence must be a multiple of.

    @staticmethod
    @abc.abstractmethod
    def padded(width: int) -> int:
        """The nearest width of a head that the kernels take."""

    @property
    @abc.abstractmethod
    def piece(self) -> int:
        """The columns of a piece."""

    @property
    @abc.abstractmethod
    def step(self) -> int:
        """The rows that one step of the loop takes. It divides `BLOCK`."""

    @property
    @abc.abstractmethod
    def layout(self) -> Layout:
        """That of an accumulator."""

    @abc.abstractmethod
    def launch(
        self, body: Body[Inputs, Outputs], out_type: Outputs, grid: tuple[int, ...], name: str
    ) -> Callable[[Inputs], Outputs]:
        """As `grids.kernel`. The body's last argument is the scratch memory for these methods."""

    @abc.abstractmethod
    def keep(self, scratch: Scratch, windows: Sequence[Window]) -> list[Kept]:
        """Fetch the program's own blocks, as left operands for `times_transposed`."""

    @abc.abstractmethod
    def stream(
        self,
        scratch: Scratch,
        span: tuple[Array, Array],
        windows: Callable[[Array], Sequence[Window]],
        weigh: Callable[[Array, Tiles], Weighed],
        add: Callable[[Weighed, Tiles, State], State],
        state: State,
    ) -> State:
        """Loop over `state = add(weigh(j, tiles), tiles, state)`, and fetch a step ahead."""

    @abc.abstractmethod
    def times_transposed(self, kept: Kept, tiles: Sequence[Ref]) -> Array:
        """`kept @ tiles.T`, in float32."""

    @abc.abstractmethod
    def add_product(self, totals: Sequence[Array], a: Array, tiles: Sequence[Ref]) -> list[Array]:
        """`totals + a @ tiles`. `a` is an accumulator, and does not leave the registers."""

    @abc.abstractmethod
    def _store(self, scratch: Scratch, ref: Ref, value: Array) -> None:
        """One piece, by way of shared memory, so that the store is coalesced."""

    def put(
        self, scratch: Scratch, window: Window, values: Sequence[Array], first: int = 0
    ) -> None:
        """Store pieces from the `first` on, with zeros in the rows that are not real."""
        ref, real = window
        for part, value in zip(self.pieces(ref)[first:], values, strict=False):
            self._store(scratch, part, self.cleared(value, real).astype(self.dtype))

    @property
    def count(self) -> int:
        return self.width // self.piece

    def pieces(self, ref: Ref) -> list[Ref]:
        return [ref.at[:, pl.ds(left, self.piece)] for left in range(0, self.width, self.piece)]

    def tiles(self, *shape: int) -> list[Ref]:
        """A swizzled tile in shared memory for each piece."""
        columns = min(self.piece, 64)
        swizzled = plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(2 * columns)  # type: ignore[abstract]
        transforms = swizzled if self.has_layouts else ()
        return [plgpu.SMEM((*shape, self.piece), self.dtype, transforms=transforms)] * self.count

    @property
    def has_layouts(self) -> bool:
        """False in an interpreter that knows none."""
        return True

    def cast(self, value: Array, layout: Layout = None) -> Array:
        return plgpu.layout_cast(value, layout or self.layout) if self.has_layouts else value

    def load(self, ref: Ref, layout: Layout, *, optimized: bool = False) -> Array:
        return load(ref, layout, optimized=optimized) if self.has_layouts else ref[...]

    def store(self, ref: Ref, value: Array) -> None:
        if self.has_layouts:
            store(ref, value)
        else:
            ref[...] = value

    def load_piece(self, rows: Ref | Folded, number: int, layout: Layout) -> Array:
        if not isinstance(rows, Folded):
            return self.load(self.pieces(rows)[number], layout)
        row, column = (self.iota((BLOCK, self.piece), axis, layout) for axis in (0, 1))
        places = rows.places(row, number * self.piece + column)
        return rows.flat[...][places] if self.interpret else gather(rows.flat, places, layout)

    def zeros(self, columns: int) -> Array:
        return self.cast(jnp.zeros((BLOCK, columns), jnp.float32))

    def per_row(self, value: float) -> Array:
        return self.cast(jnp.full(BLOCK, value, jnp.float32), self.layout.reduce(1))

    def iota(self, shape: tuple[int, ...], axis: int, layout: Layout = None) -> Array:
        return self.cast(lax.broadcasted_iota(jnp.int32, shape, axis), layout)

    def cleared(self, value: Array, real: Real | None, layout: Layout = None) -> Array:
        """With zeros in the rows that are not real."""
        if real is None:
            return value
        if real.flags is None:
            is_void = real.may_lack(real.top + self.iota(value.shape, 0, layout), 1)
        else:
            flags = self.load(real.flags, (layout or self.layout).reduce(1))
            is_void = self.cast(lax.broadcast_in_dim(flags, value.shape, (0,)), layout) == 0
        return jnp.where(is_void, jnp.zeros((), value.dtype), value)

    def when_in_doubt(self, window: Window) -> Callable[[Callable[[], None]], object]:
        """A decorator like `pl.when`, for the work that a window of real rows can skip."""
        if window.real is None:
            return lambda _: None
        return pl.when(window.real.may_lack(window.real.top, window.rows.shape[0]))

    def clear(self, tiles: Tiles, real: Real | None, layout: Layout) -> None:
        """Zero the rows that are not real in each array's tiles. A thread stores what it loaded."""
        for tile in itertools.chain(*tiles):
            tile[...] = self.cleared(self.load(tile, layout, optimized=True), real, layout)

    def spread(self, numbers: Array, shape: tuple[int, ...], axis: int = 0) -> Array:
        """A matrix with one of the numbers in each row, or with `axis=1` in each column."""
        return self.cast(lax.broadcast_in_dim(numbers, shape, (axis,)))

    def load_spread(self, ref: Ref, shape: tuple[int, ...], axis: int) -> Array:
        return self.spread(self.load(ref, self.layout.reduce(1 - axis)), shape, axis)
