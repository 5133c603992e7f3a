"""The one rule by which accesses race, in global and in shared memory alike.

Two accesses to a byte race if they come from different warps, one at least is a store, and no
barrier that both warps pass comes between them. Programs pass no barrier together. The one
exception is stores that all write the same value, as where a last block slides back.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from pallas_lab.compilers.emulator.threads import Threads
from pallas_scan.hardware import WARP, WARPGROUP

_NOBODY = 0  # Marks memory that nobody has touched, so warps and programs are numbered from 1.


@dataclasses.dataclass(frozen=True)
class Race:
    """The first access of an instruction that races, and a sentence with {} for the array."""

    access: int
    sentence: str


class _Accesses:
    """For each cell, two of the parties that have loaded it, or two of those that stored it.

    Two are enough: whoever comes next differs from at least one.
    """

    def __init__(self, cells: int) -> None:
        self._first, self._second, self._when = np.zeros((3, cells), "i4")

    def holds(self, cells: np.ndarray, since: np.ndarray) -> np.ndarray:
        return self._when[cells] > since

    def note(self, cells: np.ndarray, party: np.ndarray, since: np.ndarray, now: int) -> None:
        party, is_new = np.broadcast_to(party, cells.shape), ~self.holds(cells, since)
        self._first[cells[is_new]], self._second[cells[is_new]] = party[is_new], _NOBODY
        is_second = self._first[cells] != party
        self._second[cells[is_second]] = party[is_second]
        self._when[cells] = now

    def other(self, cells: np.ndarray, party: np.ndarray, since: np.ndarray) -> np.ndarray:
        """For each cell, another party that has made such an access since then, or nobody."""
        if not (holds := self.holds(cells, since)).any():
            return holds
        first = self._first[cells]
        return holds * np.where(first == party, self._second[cells], first)


class _Level:
    """The rule for one kind of party: programs, warpgroups or warps."""

    def __init__(self, kind: str, warps_each: int, cells: int, threads: Threads) -> None:
        self.kind, self._warps_each = kind, warps_each
        self._loads, self._stores = _Accesses(cells), _Accesses(cells)
        self._values_differ = np.zeros(cells, bool)
        # For each warp, when a barrier last put it in order with all the other parties.
        self.ordered_at = np.zeros(len(threads.barriers) * threads.warps, "i4")

    def _who(self, threads: Threads) -> tuple[np.ndarray, np.ndarray]:
        """Each active thread's party, as 1 + its first warp, and its last barrier."""
        party = 1 + threads.warp - threads.warp % threads.warps % self._warps_each
        return party[:, None], self.ordered_at[threads.warp, None]

    def _race(self, threads: Threads, others: np.ndarray, does: str, did: str) -> Race | None:
        if not others.any():
            return None
        access = int(others.any(1).argmax())
        warps = (int(threads.warp[access]), int(others[access].max()) - 1)
        programs = [threads.program_name(warp // threads.warps) for warp in warps]
        if self.kind == "program":
            facts = f"{programs[0]} {does} {{}} what {programs[1]} {did}"
            return Race(access, f"Programs run in no order, and {facts}")
        ours, theirs = (f"{self.kind} {w % threads.warps // self._warps_each}" for w in warps)
        facts = f"{ours} {does} {{}} what {theirs} {did}"
        return Race(access, f"In {programs[0]}, {facts}, with no barrier between")

    def load(self, threads: Threads, cells: np.ndarray, now: int) -> Race | None:
        party, since = self._who(threads)
        self._loads.note(cells, party, since, now)
        return self._race(threads, self._stores.other(cells, party, since), "loads from", "stored")

    def store(
        self,
        threads: Threads,
        cells: np.ndarray,
        changes: np.ndarray,
        clashes: np.ndarray,
        now: int,
    ) -> Race | None:
        party, since = self._who(threads)
        was_stored = self._stores.holds(cells, since)
        self._values_differ[cells[~was_stored]] = False
        self._values_differ[cells[clashes | (was_stored & changes)]] = True
        self._stores.note(cells, party, since, now)
        loaders = self._loads.other(cells, party, since)
        storers = self._stores.other(cells, party, since) * self._values_differ[cells]
        return self._race(threads, loaders, "overwrites in", "loaded") or self._race(
            threads, storers, "overwrites in", "stored"
        )


class Ledger:
    """Who has touched each cell of a memory. A cell is as large as the kernel's smallest access.

    An access is given as a row of the memory, when that is cut into rows of `size` bytes.
    """

    def __init__(self, threads: Threads, size: int, cell: int, *, is_global: bool) -> None:
        self._cell, self._now = cell, 1
        warps_each = {"program": threads.warps} if is_global else {}
        if threads.per_program > WARPGROUP:
            warps_each["warpgroup"] = WARPGROUP // WARP
        warps_each["warp"] = 1
        self._levels = [_Level(kind, n, size // cell, threads) for kind, n in warps_each.items()]

    def _cells(self, rows: np.ndarray, size: int) -> np.ndarray:
        return rows[:, None] * (size // self._cell) + np.arange(size // self._cell)

    def _first_race(self, note: Callable[[_Level], Race | None]) -> Race | None:
        return next(filter(None, map(note, self._levels)), None)

    def load(self, threads: Threads, rows: np.ndarray, size: int) -> Race | None:
        cells = self._cells(rows, size)
        return self._first_race(lambda level: level.load(threads, cells, self._now))

    def store(
        self, threads: Threads, rows: np.ndarray, changes: np.ndarray, clashes: np.ndarray
    ) -> Race | None:
        """`changes` marks the bytes that differ from what was there, and `clashes` those that
        another thread sets otherwise in this very instruction.
        """
        cells = self._cells(rows, changes.shape[1])
        changes, clashes = (x.reshape(*cells.shape, -1).any(2) for x in (changes, clashes))
        race = self._first_race(
            lambda level: level.store(threads, cells, changes, clashes, self._now)
        )
        if race or not clashes.any():
            return race
        access = int(clashes.any(1).argmax())
        winner = np.flatnonzero(rows == rows[access])[-1]
        a, b = threads.active[[access, winner]] % threads.per_program
        facts = f"threads {a} and {b} store different values to one place in {{}}"
        return Race(access, f"In {threads.name(access)}, {facts}")

    def barrier(self, threads: Threads, *, of_all: bool) -> None:
        """The active warps have met: all those of their programs, or those of a warpgroup."""
        for level in self._levels:
            if level.kind == "warp" or (level.kind == "warpgroup" and of_all):
                level.ordered_at[threads.warp] = self._now
        self._now += 1
