"""The registers of every thread in a launch, and which threads take the present instruction."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pallas_lab.compilers.emulator.arithmetic import U64
from pallas_lab.compilers.emulator.errors import Unsupported
from pallas_scan.hardware import WARP

# A thread that waits has this plus the instruction that it waits at, which is past the end.
BLOCKED = 2**30


class Threads:
    def __init__(
        self, grid: Sequence[int], block: Sequence[int], symbols: Mapping[str, int]
    ) -> None:
        self.grid, self.per_program = tuple(grid), math.prod(block)
        self.count, self.warps = math.prod(grid) * self.per_program, -(-self.per_program // WARP)
        self.programs = math.prod(grid)
        self.counters = np.zeros(self.count, "i4")  # Each thread's next instruction.
        self.active = np.arange(self.count)
        self._program, within = np.divmod(self.active, math.prod(block))
        self._warp = self._program * self.warps + within // WARP
        self._registers = {"%laneid": (within % WARP).astype(U64)}
        self._registers |= {name: np.full(self.count, at, U64) for name, at in symbols.items()}
        for name, index, sizes in (("tid", within, block), ("ctaid", self._program, grid)):
            places = np.unravel_index(index, sizes, order="F")
            for axis, place, size in zip("xyz", places, sizes, strict=True):
                self._registers[f"%{name}.{axis}"] = place.astype(U64)
                self._registers[f"%n{name}.{axis}"] = np.full(self.count, size, U64)

    def _of_active(self, values: np.ndarray) -> np.ndarray:
        return values if len(self.active) == self.count else values[self.active]

    @property
    def program(self) -> np.ndarray:
        return self._of_active(self._program)

    @property
    def warp(self) -> np.ndarray:
        return self._of_active(self._warp)

    @property
    def active_warps(self) -> np.ndarray:
        warp = self.warp
        return warp[np.flatnonzero(np.diff(warp, prepend=-1))]

    def warps_of(self, threads: np.ndarray) -> np.ndarray:
        return self._warp[threads]

    @property
    def lane(self) -> np.ndarray:
        return self.read("%laneid").astype("i8")

    def name(self, access: int) -> str:
        """The program of one active thread."""
        return self.program_name(self.program[access])

    def program_name(self, program: int) -> str:
        """By its place in CUDA's grid, slowest axis first."""
        place = np.unravel_index(program, self.grid[::-1])
        long = [str(i) for i, n in zip(place, self.grid[::-1], strict=True) if n > 1]
        return f"program ({', '.join(long)})" if long[1:] else f"program {long[0] if long else 0}"

    def read(self, operand: str) -> np.ndarray:
        """The bits of a register or a constant, in each active thread."""
        if operand in self._registers:
            return self._of_active(self._registers[operand])
        if operand.startswith("!"):
            return self.read(operand[1:]) ^ U64(1)
        if re.match("0[fd]", operand):
            number = int(operand[2:], 16)
        elif re.fullmatch(r"-?(\d+|0[xX][\da-fA-F]+)U?", operand):
            number = int(operand.rstrip("U"), 0)
        elif re.fullmatch(r"%(r|rd|rs|p|f|fd)\d+|_", operand):
            number = 0  # LLVM leaves a register unset where its value cannot matter.
        else:
            raise Unsupported(f"the operand {operand}")
        return np.full(len(self.active), number % 2**64, U64)

    def write(self, register: str, raw: Any) -> None:
        """What was read earlier does not change, since the register gets a new array."""
        if len(self.active) == self.count:
            values = np.empty(self.count, U64)
            values[:] = raw
        else:
            values = self._registers.get(register, np.zeros(self.count, U64)).copy()
            values[self.active] = raw
        self._registers[register] = values
