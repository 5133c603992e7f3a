"""Shared memory, with its banks and its swizzles."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pallas_lab.compilers.emulator.launch import Scratch
from pallas_lab.compilers.emulator.memory import ALIGNMENT, UNWRITTEN, Memory
from pallas_lab.compilers.emulator.order import Clocks, Engine, Party
from pallas_scan.hardware import WARP

SHARED_WINDOW = 1 << 56  # Where shared memory appears among generic addresses.
BANKS, _WORD = 32, 4
_ROUNDING = 2.0**-18


def _differ_by_rounding(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """After a sum across a warp, every lane stores the total, each with its own fma rounding.

    Small integers are subnormal when read as floats, so they never pass for that.
    """
    if ours.shape[1] % 4:
        return False
    differ = ours.view("u4") != theirs.view("u4")
    a, b = ours.view("f4")[differ], theirs.view("f4")[differ]
    normal = np.isfinite(a) & (abs(a) >= np.finfo("f4").tiny)
    return bool((normal & (abs(a - b) <= _ROUNDING * abs(a))).all())


def swizzled(address: np.ndarray, swizzle: int | np.ndarray) -> np.ndarray:
    """Where a byte of a tile lies. One rule serves the TMA and `wgmma`, for every swizzle."""
    return address ^ (address >> 7 & np.maximum(swizzle // 16 - 1, 0)) << 4


def conflicts(thread: np.ndarray, offset: np.ndarray, size: int) -> int:
    """The turns beyond the first that an access takes, added up over all warps.

    The banks serve 128 bytes at a turn, so a wide access goes 16 or 8 lanes at a time. Lanes that
    want the same word share a turn. Each access is aligned, so its first word speaks for it.
    """
    together = min(WARP, BANKS * _WORD // size)
    group = thread // together
    group, word = np.divmod(np.unique((group << 32) + offset // _WORD), 1 << 32)
    queues = np.bincount(group * BANKS + word % BANKS, minlength=(group[-1] + 1) * BANKS)
    return int((queues.reshape(-1, BANKS).max(1) - 1).clip(0).sum())


class SharedMemory(Memory):
    """Each program's own dynamic shared memory, the only kind that Pallas asks for."""

    def __init__(self, clocks: Clocks, size: int, cell: int, buffers: Sequence[Scratch]) -> None:
        self._size, self._stride = size, -(-size // ALIGNMENT) * ALIGNMENT
        self._bytes = np.full((clocks.threads.programs, self._stride), UNWRITTEN, "u1")
        super().__init__(clocks, self._bytes.size, cell, is_global=False)
        self._buffers = buffers
        self.tiles: dict[range, str] = {}  # For each place that the TMA has copied, the array.
        self.bank_conflicts = self.bytes_loaded = 0

    def name(self, address: int) -> str:
        offset, line = int(address) % 2**32, self._clocks.history[-1].source
        tile = next((f"a tile of {x}" for span, x in self.tiles.items() if offset in span), None)
        if not (buffers := [buffer for buffer in self._buffers if offset in buffer.span]):
            return tile or "shared memory"
        buffer = max(buffers, key=lambda buffer: line in buffer.lines)
        return f"`{buffer.name}` ({tile})" if tile and buffer.is_a_pipelines else f"`{buffer.name}`"

    def _find(self, party: Party, address: np.ndarray, size: int) -> np.ndarray:
        offset = address % 2**32
        self._forbid(offset + size > self._size, "an access is outside {}", party, address)
        misaligned = f"an access of {size} bytes is misaligned, in {{}}"
        self._forbid(offset % size > 0, misaligned, party, address)
        if party.engine in (Engine.WARP, Engine.COPY):
            lane = party.thread % self._threads.per_program % WARP
            self.bank_conflicts += conflicts(party.warp * WARP + lane, offset, size)
        return (party.program * self._stride + offset) // size

    _find_for_a_store = _find  # Loads and stores are checked alike here.

    def load(self, party: Party, address: np.ndarray, size: int) -> np.ndarray:
        rows = self._find(party, address, size)
        self._report(self._ledger.load(party, rows, size), address)
        self.bytes_loaded += len(rows) * size * (party.engine is Engine.WARP)
        return self._bytes.reshape(-1, size).take(rows, 0)

    def store(self, party: Party, address: np.ndarray, data: np.ndarray) -> None:
        size = data.shape[1]
        rows, memory = self._find(party, address, size), self._bytes.reshape(-1, size)
        changes = memory[rows] != data
        memory[rows] = data
        if (clashes := memory[rows] != data).any() and _differ_by_rounding(data, memory[rows]):
            clashes[:] = False
        self._report(self._ledger.store(party, rows, changes, clashes), address)
