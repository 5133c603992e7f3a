"""Asynchronous copies: each thread's own from Ampere on, and the TMA's from Hopper on."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pallas_lab.compilers.emulator.atomics import Atomic
from pallas_lab.compilers.emulator.barriers import Mbarriers
from pallas_lab.compilers.emulator.errors import Fault, Unsupported
from pallas_lab.compilers.emulator.launch import TensorMap
from pallas_lab.compilers.emulator.memory import GlobalMemory, address_of, addresses, first
from pallas_lab.compilers.emulator.order import Clocks, Engine, Party
from pallas_lab.compilers.emulator.parse import Instruction
from pallas_lab.compilers.emulator.shared import SharedMemory, swizzled

MAPS, MAP_BYTES = 1 << 59, 128  # Where the kernel finds its tensor maps, and the size of each.
_PIECE = 16  # The TMA moves multiples of so many bytes.
_TILE_ALIGNMENT = 128  # In shared memory, for a copy through a tensor map.


def piece_of(tensor: TensorMap) -> int:
    """The bytes that are wholly inside an array or wholly outside."""
    return math.gcd(_PIECE, tensor.sizes[-1] * tensor.itemsize)


def _pieces(tensor: TensorMap, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For a box at each corner, each piece's address and whether it is inside the array."""
    together = piece_of(tensor) // tensor.itemsize
    steps = np.indices((*tensor.box[:-1], tensor.box[-1] // together)).reshape(len(tensor.box), -1)
    steps[-1] *= together
    index = corners[:, None] + steps.T
    address = address_of(tensor.buffer) + tensor.offset + index @ tensor.strides * tensor.itemsize
    return address, ((index >= 0) & (index < tensor.sizes)).all(2)


class _Alike(NamedTuple):
    """Those of one instruction's copies that have the same shape, cut into pieces."""

    own: np.ndarray  # Which of the active threads ask for them.
    address: np.ndarray  # In global memory, of each piece of each copy.
    inside: np.ndarray  # Whether that piece is inside its array.
    piece: int  # In bytes.
    swizzle: int = 0
    kind: str | None = None  # The PTX type of an element, if a tensor map says it.


class Copies:
    def __init__(
        self,
        clocks: Clocks,
        memory: GlobalMemory,
        shared: SharedMemory,
        barriers: Mbarriers,
        maps: Sequence[TensorMap],
    ) -> None:
        self._clocks, self._threads, self._maps = clocks, clocks.threads, maps
        self._memory, self._shared, self._barriers = memory, shared, barriers
        # When each agent of each program last started a copy that uses shared memory.
        self._started = np.zeros((clocks.threads.programs, len(clocks.engines)), "i4")

    def execute(self, instruction: Instruction) -> None:
        modifiers = set(instruction.modifiers)
        if modifiers & {"commit_group", "wait_group", "wait_all"}:
            engines = [Engine.TMA_READ, Engine.TMA_WRITE][: 1 if "read" in modifiers else 2]
            self._clocks.groups(instruction, *(engines if "bulk" in modifiers else [Engine.COPY]))
        elif "bulk" not in modifiers:
            self._by_threads(instruction)
        elif "prefetch" not in modifiers:
            self._by_the_tma(instruction)

    def _by_threads(self, instruction: Instruction) -> None:
        if "mbarrier" in instruction.modifiers:
            raise Unsupported("a cp.async that arrives at a barrier")
        threads, (target, source, count, *optional) = self._threads, instruction.operands
        size, party = int(count, 0), self._clocks.party(Engine.COPY)
        wanted = np.full(len(threads.active), size)
        if optional and optional[0].startswith("%p"):  # A predicate that says to read nothing.
            wanted[threads.read(optional[0]) == 1] = 0
        elif optional:
            wanted = threads.read(optional[0])
        if not np.isin(wanted, (0, size)).all():
            raise Unsupported("a partial cp.async")
        data = self._fetch(party, addresses(threads, source), wanted > 0, size)
        self._shared.store(party, addresses(threads, target), data)

    def _fetch(
        self, party: Party, address: np.ndarray, inside: np.ndarray, size: int
    ) -> np.ndarray:
        data = np.zeros((len(address), size), "u1")
        if inside.any():
            data[inside] = self._memory.load(party[inside], address[inside], size)
        return data

    def _boxes(self, maps: np.ndarray, corner: Sequence[str]) -> Iterator[_Alike]:
        """Copies through a tensor map. The corner's axes are given from the last to the first."""
        axes = [self._threads.read(x).astype("u4").view("i4") for x in corner[::-1]]
        corners, numbers = np.stack(axes, 1), (maps - MAPS) // MAP_BYTES
        for number in np.unique(numbers):
            own, tensor = numbers == number, self._maps[number]
            pieces = _pieces(tensor, corners[own])
            yield _Alike(own, *pieces, piece_of(tensor), tensor.swizzle, tensor.kind)

    def _runs(self, starts: np.ndarray, count: str) -> Iterator[_Alike]:
        """Copies of so many bytes in a row."""
        lengths = self._threads.read(count).astype("i8")
        for length in np.unique(lengths):
            own = lengths == length
            address = starts[own, None] + np.arange(0, length, _PIECE)
            yield _Alike(own, address, np.ones(address.shape, bool), _PIECE)

    def _by_the_tma(self, instruction: Instruction) -> None:
        threads, modifiers, operands = self._threads, instruction.modifiers, instruction.operands
        if "global" not in modifiers or re.search("im2col|gather|scatter", instruction.text):
            raise Unsupported("this form of the TMA")
        fetches = modifiers.index("shared") < modifiers.index("global")
        destination, source = operands[:2]
        in_shared, in_global = (destination, source) if fetches else (source, destination)
        pointer, *corner = re.sub(r"[\[\]{}]", "", in_global).split(",")
        tiles, far = addresses(threads, in_shared) % 2**32, addresses(threads, pointer)
        barrier = self._barriers.find(operands[2 if corner else 3]) if fetches else None
        party = self._clocks.party(Engine.TMA_READ)
        if barrier is not None:
            party = self._clocks.party(Engine.TMA_IN, self._barriers.agent(barrier))
        self._started[party.program, party.agent] = self._clocks.now
        sizes = np.zeros(len(tiles), "i8")
        groups = self._boxes(far, corner) if corner else self._runs(far, operands[2])
        for own, address, inside, piece, swizzle, kind in groups:
            sizes[own] = address.shape[1] * piece
            near = tiles[own, None] + piece * np.arange(address.shape[1])
            span, array = range(near[0, 0], near[0, -1] + piece), self._memory.name(address[0, 0])
            self._shared.tiles[span] = array
            if corner:
                self._check_alignment(party[own], tiles[own])
            near = swizzled(near, swizzle)
            each = party[np.flatnonzero(own).repeat(address.shape[1])]
            adds = "reduce" in modifiers
            atomic = Atomic.of(modifiers, kind or instruction.types[-1]) if adds else None
            self._move(each, near.ravel(), address.ravel(), inside.ravel(), piece, atomic)
        if barrier is not None:
            self._barriers.count_a_copy(barrier, sizes)

    def _check_alignment(self, party: Party, tiles: np.ndarray) -> None:
        if (i := first(tiles % _TILE_ALIGNMENT > 0)) is not None:
            program, name = (
                self._threads.program_name(party.program[i]),
                self._shared.name(tiles[i]),
            )
            what = (
                f"In {program}, the TMA is given a misaligned address in {name}: it is "
                f"{tiles[i] % _TILE_ALIGNMENT} bytes past a multiple of {_TILE_ALIGNMENT}"
            )
            advice = (
                f"Make each slot or block a multiple of {_TILE_ALIGNMENT} bytes, by padding it if "
                "need be. Or load a block this small with threads, by indexing its Ref."
            )
            self._clocks.note(Fault(what, advice))

    def _move(
        self,
        party: Party,
        near: np.ndarray,
        far: np.ndarray,
        inside: np.ndarray,
        size: int,
        atomic: Atomic | None,
    ) -> None:
        """Past the edge of an array, the TMA fetches zeros and stores nothing."""
        if party.engine is Engine.TMA_IN:
            self._shared.store(party, near, self._fetch(party, far, inside, size))
            return
        data, agent = self._shared.load(party, near, size), self._clocks.agent
        writer = dataclasses.replace(
            party, engine=Engine.TMA_WRITE, agent=agent(Engine.TMA_WRITE, party.warp)
        )
        if inside.any() and atomic:
            self._memory.update(writer[inside], far[inside], data[inside], atomic)
        elif inside.any():
            self._memory.store(writer[inside], far[inside], data[inside])

    def left_running(self) -> Fault | None:
        """A program's shared memory goes to the next program as soon as it ends."""
        threads, clocks = self._threads, self._clocks
        known = clocks.known.reshape(threads.programs, threads.warps, -1).max(1)
        for program, agent in np.argwhere(self._started > known)[:1]:
            is_in = clocks.engines[agent] is Engine.TMA_IN
            wait = (
                "`plgpu.barrier_wait` on its barrier" if is_in else "`plgpu.wait_smem_to_gmem(0)`"
            )
            return Fault(
                f"{threads.program_name(program).capitalize()} may end before its copy does, the "
                f"one at {clocks.history[self._started[program, agent] - 1].place}. It needs a "
                f"{wait}."
            )
        return None
