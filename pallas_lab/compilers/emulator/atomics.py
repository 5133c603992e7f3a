"""Atomics, which combine a value with what is in memory, with no other access in between."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from pallas_lab.compilers.emulator import arithmetic
from pallas_lab.compilers.emulator.errors import Unsupported

_OPERATIONS = {"add", "min", "max", "and", "or", "xor"}


@dataclasses.dataclass(frozen=True)
class Atomic:
    operation: str
    kind: str  # A PTX type, such as "f32".

    @classmethod
    def of(cls, modifiers: Sequence[str], kind: str) -> Atomic:
        for operation in _OPERATIONS.intersection(modifiers):
            return cls(operation, kind)
        raise Unsupported("this atomic operation")

    @property
    def rounds(self) -> bool:
        """Whether the result depends on the order in which several of them happen."""
        return self.operation == "add" and arithmetic.is_float(self.kind)

    def _combine(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        unit = f"u{arithmetic.TYPES[self.kind].itemsize}"
        raws = [data.view(unit).astype(arithmetic.U64) for data in (old, new)]
        return arithmetic.calculate(self.operation, (), self.kind, raws).astype(unit).view("u1")

    def apply(self, memory: np.ndarray, rows: np.ndarray, data: np.ndarray) -> np.ndarray:
        """Update these rows of bytes, and return what each access found in its row.

        Accesses to one row take turns, in the order of their threads.
        """
        found, queue = np.empty_like(data), np.argsort(rows, kind="stable")
        _, heads, lengths = np.unique(rows[queue], return_index=True, return_counts=True)
        while len(heads):
            now = queue[heads]
            found[now] = memory[rows[now]]
            memory[rows[now]] = self._combine(found[now], data[now])
            heads, lengths = heads[lengths > 1] + 1, lengths[lengths > 1] - 1
        return found
