"""What the emulator is given for a launch, and what it reports of one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """What the TMA is told of an array. The sizes and the strides count elements."""

    buffer: int
    offset: int  # In bytes, from the start of that buffer.
    itemsize: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]  # What one copy moves.
    swizzle: int  # In bytes, or 0.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """PTX, and how it is launched. Every parameter is a pointer, but for a last one of maps."""

    ptx: str = dataclasses.field(repr=False)
    grid: tuple[int, ...] = (1, 1, 1)
    block: tuple[int, ...] = (1, 1, 1)
    shared_bytes: int = 0
    parameters: tuple[int, ...] | None = None  # The buffer behind each, if they are not in order.
    names: tuple[str, ...] = ()  # Of the buffers.
    scratch: Mapping[str, range] = dataclasses.field(default_factory=dict)  # In shared memory.
    maps: tuple[TensorMap, ...] = ()


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The bytes that passed between one array and the cores."""

    moved: int  # In whole sectors, each time that a warp or the TMA asks.
    needed: int  # Each byte that is loaded counts once, and so does each that is stored.


@dataclasses.dataclass(frozen=True)
class Launch:
    """What one launch did."""

    name: str
    instructions: int  # Each counts once, however many threads take it together.
    sectors: int  # The 32-byte pieces of global memory that it touched, warp by warp.
    bank_conflicts: int = 0  # Turns at shared memory beyond the fewest possible, over all warps.
    barriers: int = 0  # The most that one program passes.
    arrays: dict[str, Traffic] = dataclasses.field(default_factory=dict, hash=False)
    shared_bytes_loaded: int = 0  # From shared memory into registers, over all threads.
    copies_in_flight: int = 0  # The most that a program has asked the TMA for and not awaited.
    times_empty: int = 0  # How often a program started such a copy with no other on its way.
