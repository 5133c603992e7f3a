"""Global and shared memory, which refuse an access that a GPU would trap on or get wrong."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pallas_scan.hardware import SECTOR
from tools.emulator.errors import Fault
from tools.emulator.threads import Threads

UNWRITTEN = 0xFF  # In every byte, this is a NaN of any float type.
SHARED_WINDOW = 1 << 50  # Where shared memory appears among generic addresses.
_GLOBAL_BASE = 1 << 40
_GAP = 1 << 16  # Between arrays, so that running off one does not land in the next.
_ALIGNMENT = 256
_NOBODY, _SEVERAL = -1, -2
_ROUNDING = 2.0**-18


def unwritten(like: Any) -> np.ndarray:
    """An output of this shape and dtype, as a kernel finds it."""
    raw = np.full(like.size * like.dtype.itemsize, UNWRITTEN, "u1")
    return raw.view(like.dtype).reshape(like.shape)


def _rows(address: np.ndarray, size: int) -> np.ndarray:
    """Each access as an index into memory that is cut into rows of `size` bytes."""
    if (address & (size - 1)).any():
        raise Fault(f"an access of {size} bytes is misaligned")
    return address // size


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


def _by_others(owners: np.ndarray, threads: Threads, rows: np.ndarray, size: int) -> np.ndarray:
    """Which bytes of each access have an owner that is not the thread's own program."""
    owner = owners.reshape(-1, size).take(rows, 0)
    return (owner != _NOBODY) & (owner != threads.program[:, None])


class GlobalMemory:
    """The launch's arrays. It counts sectors, and knows which program wrote each byte.

    In the arrays that are `results`, it also knows which program read each byte.
    """

    def __init__(self, buffers: Sequence[np.ndarray], results: Collection[int]) -> None:
        sizes = np.array([buffer.nbytes for buffer in buffers], "i8")
        edges = _GAP + np.cumsum([0, *(-(-sizes // _ALIGNMENT) * _ALIGNMENT + _GAP)])
        self._starts, self._ends = edges[:-1], edges[:-1] + sizes
        self._bytes = np.zeros(edges[-1], "u1")
        self._writer = np.full(edges[-1], _NOBODY, "i4")
        self._reader = np.full(edges[-1], _NOBODY, "i4")
        self._written, self._read = np.zeros((2, len(buffers)), bool)
        self._is_result = np.isin(range(len(buffers)), list(results))
        for number, buffer in enumerate(buffers):
            self.contents(number)[:] = np.frombuffer(buffer.tobytes(), "u1")
        self.sectors = 0

    def address_of(self, number: int) -> int:
        return _GLOBAL_BASE + int(self._starts[number])

    def contents(self, number: int) -> np.ndarray:
        return self._bytes[self._starts[number] : self._ends[number]]

    def _find(
        self, threads: Threads, address: np.ndarray, size: int, access: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """The row and the array of each access."""
        offset = address - _GLOBAL_BASE
        rows, array = _rows(offset, size), np.searchsorted(self._starts, offset, "right") - 1
        if ((array < 0) | (offset + size > self._ends[array])).any():
            raise Fault(f"a {access} is outside every array")
        touched = np.sort((threads.warp << 40) + offset // SECTOR, kind="stable")
        self.sectors += 1 + int(np.count_nonzero(np.diff(touched)))
        return rows, array

    def _note_readers(self, threads: Threads, rows: np.ndarray, size: int) -> None:
        reader, mine = self._reader.reshape(-1, size), threads.program[:, None]
        shared = _by_others(self._reader, threads, rows, size)
        reader[rows] = mine
        accesses, places = np.nonzero(shared | (reader.take(rows, 0) != mine))
        reader[rows[accesses], places] = _SEVERAL

    def load(self, threads: Threads, address: np.ndarray, size: int) -> np.ndarray:
        rows, array = self._find(threads, address, size, "load")
        if self._written[array].any() and _by_others(self._writer, threads, rows, size).any():
            raise Fault("a program reads what another has written")
        if self._is_result[array].any():
            self._read[array] = True
            self._note_readers(threads, rows, size)
        return self._bytes.reshape(-1, size).take(rows, 0)

    def store(self, threads: Threads, address: np.ndarray, data: np.ndarray) -> None:
        """Programs and threads may overlap only where they store equal values."""
        size = data.shape[1]
        rows, array = self._find(threads, address, size, "store")
        memory = self._bytes.reshape(-1, size)
        changes = memory.take(rows, 0) != data
        if (changes & _by_others(self._writer, threads, rows, size)).any():
            raise Fault("programs store different values to one place")
        if (
            self._read[array].any()
            and (changes & _by_others(self._reader, threads, rows, size)).any()
        ):
            raise Fault("a program changes what another has read")
        memory[rows], self._written[array] = data, True
        self._writer.reshape(-1, size)[rows] = threads.program[:, None]
        if (memory.take(rows, 0) != data).any():
            raise Fault("threads store different values to one place")


class SharedMemory:
    """Each program's own dynamic shared memory, the only kind that Pallas asks for."""

    def __init__(self, programs: int, size: int) -> None:
        self._size, self._stride = size, -(-size // _ALIGNMENT) * _ALIGNMENT
        self._bytes = np.full(programs * self._stride, UNWRITTEN, "u1")

    def _find(self, threads: Threads, address: np.ndarray, size: int) -> np.ndarray:
        offset = address % 2**32
        if (offset + size > self._size).any():
            raise Fault("an access is outside shared memory")
        return _rows(threads.program * self._stride + offset, size)

    def load(self, threads: Threads, address: np.ndarray, size: int) -> np.ndarray:
        return self._bytes.reshape(-1, size).take(self._find(threads, address, size), 0)

    def store(self, threads: Threads, address: np.ndarray, data: np.ndarray) -> None:
        size = data.shape[1]
        memory, rows = self._bytes.reshape(-1, size), self._find(threads, address, size)
        memory[rows] = data
        kept = memory.take(rows, 0)
        if (kept != data).any() and not _differ_by_rounding(data, kept):
            raise Fault("threads store different values to one place")


def addresses(threads: Threads, operand: str) -> np.ndarray:
    """Where an operand such as `[%rd1+16]` points, in each active thread."""
    base, _, offset = operand.strip("[]").partition("+")
    return threads.read(base).astype("i8") + int(offset or "0", 0)
