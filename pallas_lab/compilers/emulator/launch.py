"""What the emulator is given for a launch, and what it reports of one."""

from __future__ import annotations

import dataclasses

from pallas_lab.compilers.emulator.arithmetic import TYPES


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """What the TMA is told of an array. The sizes and the strides count elements."""

    buffer: int
    offset: int  # In bytes, from the start of that buffer.
    kind: str  # The PTX type of an element, such as "f16".
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]  # What one copy moves.
    swizzle: int  # In bytes, or 0.

    @property
    def itemsize(self) -> int:
        return TYPES[self.kind].itemsize


@dataclasses.dataclass(frozen=True)
class Scratch:
    """A buffer in shared memory. One that has gone out of scope leaves its bytes to the next."""

    name: str
    span: range
    lines: frozenset[tuple[str, int]] = frozenset()  # The files and lines that use it.
    is_a_pipelines: bool = False


@dataclasses.dataclass(frozen=True)
class Kernel:
    """PTX, and how it is launched. Every parameter is a pointer, but for a last one of maps."""

    ptx: str = dataclasses.field(repr=False)
    grid: tuple[int, ...] = (1, 1, 1)
    block: tuple[int, ...] = (1, 1, 1)
    shared_bytes: int = 0
    parameters: tuple[int, ...] | None = None  # The buffer behind each, if they are not in order.
    names: tuple[str, ...] = ()  # Of the buffers.
    scratch: tuple[Scratch, ...] = ()
    maps: tuple[TensorMap, ...] = ()
    registers: int = 0  # Of each thread at the launch. Only `setmaxnreg` needs to know.


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The bytes that passed between one array in global memory and the SMs.

    Attributes:
        moved: The bytes in the 32-byte sectors that were asked for, each time that a warp or the
            TMA asked.
        needed: The distinct bytes that were loaded, plus the distinct bytes that were stored.
    """

    moved: int
    needed: int


@dataclasses.dataclass(frozen=True)
class Launch:
    """What one launch of a kernel did.

    Attributes:
        name: The kernel's name.
        instructions: PTX instructions executed. Each counts once, however many threads took it.
        sectors: The 32-byte pieces of global memory that were touched, counted warp by warp.
        bank_conflicts: Trips to shared memory beyond the fewest possible, over all warps.
        barriers: The most barriers that one program passed.
        arrays: The `Traffic` of each array, under the kernel's name for it.
        shared_bytes_loaded: Bytes loaded from shared memory into registers, over all threads.
        copies_in_flight: The most TMA copies that one program had started and not yet awaited.
        times_empty: How often a program started a TMA copy with no other on its way.
        unordered_sums: The buffers that got atomic sums of floats in no fixed order. A GPU may
            round those sums differently on each run.
    """

    name: str
    instructions: int
    sectors: int
    bank_conflicts: int = 0
    barriers: int = 0
    arrays: dict[str, Traffic] = dataclasses.field(default_factory=dict, hash=False)
    shared_bytes_loaded: int = 0
    copies_in_flight: int = 0
    times_empty: int = 0
    unordered_sums: list[str] = dataclasses.field(default_factory=list, hash=False)
