"""Global and local memory, which refuse an access that a GPU would trap on or get wrong."""

from __future__ import annotations

import abc
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from pallas_lab.compilers.emulator.atomics import Atomic
from pallas_lab.compilers.emulator.errors import Fault
from pallas_lab.compilers.emulator.order import Clocks, Party
from pallas_lab.compilers.emulator.races import Ledger, Race
from pallas_lab.compilers.emulator.threads import Threads
from pallas_scan.hardware import SECTOR

UNWRITTEN = 0xFF  # In every byte, this is a NaN of any float type.
ALIGNMENT = 256
_APART = 1 << 40  # Arrays lie so far apart that an address tells which one was meant.


class StoresWhatItLoaded(Exception):
    """A store has come to an array whose loads were not watched, so the launch must start again."""

    def __init__(self, array: int) -> None:
        self.array = array


def unwritten(like: Any) -> np.ndarray:
    """An output of this shape and dtype, as a kernel finds it."""
    raw = np.full(like.size * like.dtype.itemsize, UNWRITTEN, "u1")
    return raw.view(like.dtype).reshape(like.shape)


def _shifts(dtype: Any) -> np.ndarray:
    """Where in a byte each of its elements starts, for a dtype such as int4."""
    return np.arange(0, 8, jax.dtypes.itemsize_bits(dtype)).astype("u1")


def packed(array: np.ndarray) -> np.ndarray:
    """An array's bytes on a GPU. NumPy gives a whole byte even to an element of four bits."""
    raw, shifts = np.frombuffer(array.tobytes(), "u1"), _shifts(array.dtype)
    if len(shifts) == 1:
        return raw
    elements = np.pad(raw & 2 ** shifts[1] - 1, (0, -len(raw) % len(shifts)))
    return (elements.reshape(-1, len(shifts)) << shifts).sum(1, "u1")


def unpacked(raw: np.ndarray, like: np.ndarray) -> np.ndarray:
    if len(shifts := _shifts(like.dtype)) > 1:
        raw = (raw[:, None] >> shifts & 2 ** shifts[1] - 1).ravel()[: like.size]
    return raw.view(like.dtype).reshape(like.shape)


def first(faulty: np.ndarray) -> int | None:
    """The first access that has a faulty byte, if any has."""
    return int(faulty.reshape(len(faulty), -1).any(1).argmax()) if faulty.any() else None


def address_of(array: int) -> int:
    return _APART * (array + 1)


def addresses(threads: Threads, operand: str) -> np.ndarray:
    """Where an operand such as `[%rd1+16]` points, in each active thread."""
    base, _, offset = operand.strip("[]").partition("+")
    return threads.read(base).astype("i8") + int(offset or "0", 0)


class Memory(abc.ABC):
    """What global and shared memory have in common: a ledger of accesses, and names for faults."""

    _bytes: np.ndarray

    def __init__(self, clocks: Clocks, size: int, cell: int, *, is_global: bool) -> None:
        self._clocks, self._threads = clocks, clocks.threads
        self._ledger = Ledger(clocks, size, cell, is_global=is_global)
        self.unordered_sums: dict[str, None] = {}

    @abc.abstractmethod
    def name(self, address: int) -> str:
        """What the kernel calls the buffer at this address."""

    @abc.abstractmethod
    def _find_for_a_store(self, party: Party, address: np.ndarray, size: int) -> np.ndarray:
        """Check each access, and give its index into memory that is cut into rows of `size`."""

    def _forbid(self, faulty: np.ndarray, what: str, party: Party, address: np.ndarray) -> None:
        if (i := first(faulty)) is not None:
            program = self._threads.program_name(party.program[i])
            raise Fault(f"In {program}, {what.format(self.name(address[i]))}")

    def _report(self, race: Race | None, address: np.ndarray) -> None:
        if race:
            sentence = race.sentence.format(self.name(address[race.access]))
            self._clocks.note(Fault(sentence, race.advice))

    def update(
        self, party: Party, address: np.ndarray, data: np.ndarray, atomic: Atomic
    ) -> np.ndarray:
        size = data.shape[1]
        rows = self._find_for_a_store(party, address, size)
        if atomic.rounds and self._ledger.order_is_open(party, rows, size):
            self.unordered_sums[self.name(address[0]).replace("`", "")] = None
        self._report(self._ledger.update(party, rows, size), address)
        return atomic.apply(self._bytes.reshape(-1, size), rows, data)


class GlobalMemory(Memory):
    """The launch's arrays. It counts sectors, and finds races.

    Most arrays are only loaded, and cannot race. So loads go in the ledger only for an array that
    has been stored to, or that is among the `watched`.
    """

    def __init__(
        self,
        clocks: Clocks,
        buffers: Sequence[np.ndarray],
        names: Sequence[str],
        cell: int,
        watched: Collection[int],
    ) -> None:
        buffers = list(map(packed, buffers))
        sizes = np.array([buffer.nbytes for buffer in buffers], "i8")
        edges = np.cumsum([0, *(-(-sizes // ALIGNMENT) * ALIGNMENT)])
        self._starts, self._ends, self._names = edges[:-1], edges[:-1] + sizes, names
        self._bytes = np.zeros(edges[-1], "u1")
        self._loaded, self._stored = np.zeros((2, edges[-1]), bool)
        self._is_watched = np.isin(range(len(buffers)), list(watched))
        super().__init__(clocks, edges[-1], cell, is_global=True)
        for number, buffer in enumerate(buffers):
            self.contents(number)[:] = buffer
        self.sectors = np.zeros(len(buffers), "i8")

    def contents(self, number: int) -> np.ndarray:
        return self._bytes[self._starts[number] : self._ends[number]]

    def needed(self, number: int) -> int:
        """An array's distinct bytes that were loaded, and those that were stored."""
        span = slice(self._starts[number], self._ends[number])
        return int(self._loaded[span].sum() + self._stored[span].sum())

    def name(self, address: int) -> str:
        return f"`{self._names[int(self._array(np.array(address)))]}`"

    def _array(self, address: np.ndarray) -> np.ndarray:
        return ((address + _APART // 2) // _APART - 1).clip(0, len(self._starts) - 1)

    def _find(
        self, party: Party, address: np.ndarray, size: int, access: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each access as an index into memory that is cut into rows of `size`, and its array."""
        array = self._array(address)
        offset = self._starts[array] + address - _APART * (array + 1)
        misaligned = f"an access of {size} bytes is misaligned, in {{}}"
        self._forbid(offset % size > 0, misaligned, party, address)
        outside = (offset < self._starts[array]) | (offset + size > self._ends[array])
        self._forbid(outside, f"a {access} is outside {{}}", party, address)
        _, distinct = np.unique((party.warp << 40) + offset // SECTOR, return_index=True)
        self.sectors += np.bincount(array[distinct], minlength=len(self.sectors))
        return offset // size, array

    def load(self, party: Party, address: np.ndarray, size: int) -> np.ndarray:
        rows, array = self._find(party, address, size, "load")
        if self._is_watched[array].any():
            self._report(self._ledger.load(party, rows, size), address)
        self._loaded.reshape(-1, size)[rows] = True
        return self._bytes.reshape(-1, size).take(rows, 0)

    def _find_for_a_store(self, party: Party, address: np.ndarray, size: int) -> np.ndarray:
        rows, array = self._find(party, address, size, "store")
        for number in np.unique(array[~self._is_watched[array]]):
            if self.needed(number):
                raise StoresWhatItLoaded(number)
            self._is_watched[number] = True
        self._stored.reshape(-1, size)[rows] = True
        return rows

    def store(self, party: Party, address: np.ndarray, data: np.ndarray) -> None:
        size = data.shape[1]
        rows, memory = self._find_for_a_store(party, address, size), self._bytes.reshape(-1, size)
        changes = memory[rows] != data
        memory[rows] = data
        self._report(self._ledger.store(party, rows, changes, memory[rows] != data), address)


class LocalMemory:
    """A few bytes that each thread has to itself."""

    def __init__(self, threads: Threads, size: int) -> None:
        self._threads, self._bytes = threads, np.full((threads.count, size), UNWRITTEN, "u1")

    def _find(self, party: Party, address: np.ndarray, size: int) -> Any:
        if (i := first((address < 0) | (address + size > self._bytes.shape[1]))) is not None:
            raise Fault(f"In {self._threads.name(i)}, an access is outside local memory")
        return party.thread[:, None], address[:, None] + np.arange(size)

    def load(self, party: Party, address: np.ndarray, size: int) -> np.ndarray:
        return self._bytes[self._find(party, address, size)]

    def store(self, party: Party, address: np.ndarray, data: np.ndarray) -> None:
        self._bytes[self._find(party, address, data.shape[1])] = data
