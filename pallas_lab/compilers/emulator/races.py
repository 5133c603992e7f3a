"""The one rule by which accesses race, for threads, copies and products, in every memory.

Two accesses to a byte race if one at least is a store, and neither happens before the other, as
`order.py` tells. A copy or a product lasts from its start to its wait. Nothing orders one program
with another. There are two exceptions: two atomics, and two stores of the same value, as where a
last block slides back. The TMA and `wgmma` also need a proxy fence after a thread's access.
"""

from __future__ import annotations

import dataclasses
import enum

import numpy as np

from pallas_lab.compilers.emulator.order import Clocks, Engine, Party
from pallas_scan.hardware import WARP, WARPGROUP

_NOBODY = 0  # Marks memory that no program has touched, so there they are numbered from 1.
_MACHINES = {
    Engine.WGMMA: "a `wgmma`",
    **dict.fromkeys((Engine.TMA_IN, Engine.TMA_READ, Engine.TMA_WRITE), "the TMA"),
}
_WAITS = {
    Engine.WGMMA: "A `wgmma` has finished only after a `wgmma_wait` that covers it.",
    Engine.TMA_READ: "That copy has finished only after a `wait_smem_to_gmem` that covers it.",
    Engine.TMA_WRITE: "Call `wait_smem_to_gmem` first, without `wait_read_only`.",
}
_LATE = "uses {} before the wait for the copy that is filling it"
_FENCE_SHARED = (
    "Put `plgpu.commit_smem()` between them. In a pipeline, that is at the end of the step."
)
_FENCE_GLOBAL = (
    "`plgpu.commit_smem()` fences only shared memory. Make both accesses with threads, or both "
    "with the TMA, or put the instruction `fence.proxy.async.global` and a barrier between them."
)
_ATOMICS_ONLY = (
    "An atomic is safe only against other atomics. Set the starting values before the launch, as "
    "with `jax.new_ref`, and read the totals after it. Within one program a barrier is enough."
)


class _Access(enum.Enum):
    """A kind of access, with the words for it in a message."""

    LOAD = "loads from", "loads from", "loaded", "reading"
    STORE = "overwrites in", "overwrites", "stored", "writing"
    ATOMIC = "updates atomically in", "updates", "updated atomically", "updating"

    def __init__(self, does_in: str, does: str, did: str, doing: str) -> None:
        self.does_in, self.does, self.did, self.doing = does_in, does, did, doing


_LOAD, _STORE, _ATOMIC = _Access


@dataclasses.dataclass(frozen=True)
class Race:
    """The first access of an instruction that races, and a sentence with {} for the array."""

    access: int
    sentence: str
    advice: str = ""


class _Programs:
    """For each cell, two of the programs that have loaded it, or two of those that stored it.

    Two are enough: whoever comes next differs from at least one.
    """

    def __init__(self, cells: int) -> None:
        self.first, self._second = np.zeros((2, cells), "i4")
        self._is_empty = True

    def note(self, cells: np.ndarray, program: np.ndarray) -> None:
        number, is_new = np.broadcast_to(1 + program[:, None], cells.shape), self.first[cells] == 0
        self.first[cells[is_new]], self._is_empty = number[is_new], False
        is_second = self.first[cells] != number
        self._second[cells[is_second]] = number[is_second]

    def other(self, cells: np.ndarray, program: np.ndarray) -> np.ndarray:
        """For each cell, another program that has made such an access, or nobody."""
        if self._is_empty:
            return np.full((1, 1), _NOBODY)
        first = self.first[cells]
        return np.where(first == 1 + program[:, None], self._second[cells], first)


class _BetweenPrograms:
    def __init__(self, clocks: Clocks, cells: int) -> None:
        self._name = clocks.threads.program_name
        self._loads, self._stores, self._atomics = (_Programs(cells) for _ in range(3))
        self._values_differ = np.zeros(cells, bool)

    def _race(self, party: Party, others: np.ndarray, now: _Access, before: _Access) -> Race | None:
        if not others.any():
            return None
        access = int(others.any(1).argmax())
        ours, theirs = self._name(party.program[access]), self._name(others[access].max() - 1)
        what = f"{ours} {now.does_in} {{}} what {theirs} {before.did}"
        advice = _ATOMICS_ONLY if _ATOMIC in (now, before) else ""
        return Race(access, f"Programs run in no order, and {what}", advice)

    def load(self, party: Party, cells: np.ndarray) -> Race | None:
        self._loads.note(cells, party.program)
        storers, updaters = (x.other(cells, party.program) for x in (self._stores, self._atomics))
        return self._race(party, storers, _LOAD, _STORE) or self._race(
            party, updaters, _LOAD, _ATOMIC
        )

    def update(self, party: Party, cells: np.ndarray) -> Race | None:
        self._atomics.note(cells, party.program)
        loaders, storers = (x.other(cells, party.program) for x in (self._loads, self._stores))
        return self._race(party, storers, _ATOMIC, _STORE) or self._race(
            party, loaders, _ATOMIC, _LOAD
        )

    def meets_another_atomic(self, party: Party, cells: np.ndarray) -> bool:
        return bool(self._atomics.other(cells, party.program).any())

    def store(
        self, party: Party, cells: np.ndarray, changes: np.ndarray, clashes: np.ndarray
    ) -> Race | None:
        was_stored = self._stores.first[cells] != _NOBODY
        self._values_differ[cells[clashes | (was_stored & changes)]] = True
        self._stores.note(cells, party.program)
        loaders = self._loads.other(cells, party.program)
        storers = self._stores.other(cells, party.program) * self._values_differ[cells]
        return (
            self._race(party, loaders, _STORE, _LOAD)
            or self._race(party, storers, _STORE, _STORE)
            or self._race(party, self._atomics.other(cells, party.program), _STORE, _ATOMIC)
        )


class _Times:
    """When each agent last made an access of one kind to each cell, or 0 if it never has."""

    def __init__(self, cells: int) -> None:
        self._of_agent: dict[int, np.ndarray] = {}
        self._cells = cells

    def of(self, agent: int) -> np.ndarray:
        if agent not in self._of_agent:
            self._of_agent[agent] = np.zeros(self._cells, "i4")
        return self._of_agent[agent]

    def note(self, party: Party, cells: np.ndarray, now: int) -> None:
        for agent in np.flatnonzero(np.bincount(party.agent)):
            self.of(int(agent))[cells[party.agent == agent]] = now

    def at(self, cells: np.ndarray) -> dict[int, np.ndarray]:
        return {agent: times.take(cells) for agent, times in self._of_agent.items()}


@dataclasses.dataclass(frozen=True)
class _Earlier:
    """An access that is not known to be over, and the one of this instruction that meets it."""

    agent: int
    time: int
    access: int


class _WithinAProgram:
    def __init__(self, clocks: Clocks, cells: int, *, is_shared: bool) -> None:
        self._clocks, self._is_shared = clocks, is_shared
        # A store of the value that is there races only with the `_replaced` ones, of other values.
        self._loads, self._stores, self._replaced = (_Times(cells) for _ in range(3))
        self._atomics = _Times(cells)

    def _unordered(
        self, party: Party, times: dict[int, np.ndarray], shift: int = 0
    ) -> _Earlier | None:
        found = []
        for agent, when in times.items():
            is_open = when > self._clocks.known[party.warp, agent + shift, None]
            if is_open.any():
                access = int(is_open.any(1).argmax())
                found.append(_Earlier(agent, int(when[access].max()), access))
        return min(found, key=lambda earlier: earlier.access, default=None)

    def _race(self, party: Party, earlier: _Earlier, what: str, advice: str = "") -> Race:
        program = self._clocks.threads.program_name(party.program[earlier.access])
        other = f"The other access is at {self._clocks.history[earlier.time - 1].place}."
        return Race(earlier.access, f"In {program}, {what}", f"{other} {advice}".strip())

    def _describe(self, party: Party, earlier: _Earlier, now: _Access, before: _Access) -> Race:
        clocks, warps = self._clocks, self._clocks.threads.warps
        engine, warp = clocks.engines[earlier.agent], int(party.warp[earlier.access])
        pair, size = (warp % warps, earlier.agent % warps), WARPGROUP // WARP
        apart = (
            engine is Engine.TMA_IN
            or party.engine in _MACHINES
            or len({w // size for w in pair}) > 1
        )
        ours, theirs = (f"warpgroup {w // size}" if apart else f"warp {w}" for w in pair)
        ours, first = _MACHINES.get(party.engine, ours), warp - warp % warps
        was_awaited = clocks.known[first + pair[1], earlier.agent] >= earlier.time
        if engine is Engine.TMA_IN or (engine is Engine.COPY and not was_awaited):
            if before is _STORE:
                return self._race(party, earlier, f"{ours} {_LATE}")
            theirs = "the TMA"
        if party.engine is Engine.TMA_IN and (now, before) == (_STORE, _LOAD):
            reader = f"{_MACHINES[engine]} of {theirs}" if engine in _MACHINES else theirs
            what = f"the TMA refills {{}} too soon, while {reader} may still be reading it"
            wait = "" if was_awaited else _WAITS[engine]
            return self._race(party, earlier, what, wait or "The refill must wait for its readers.")
        if engine in _WAITS and not was_awaited:
            busy = f"{_MACHINES[engine]} may still be {before.doing} it"
            what = f"{ours} {now.does} {{}} too soon, while {busy}"
            return self._race(party, earlier, what, _WAITS[engine])
        what = f"{ours} {now.does_in} {{}} what {theirs} {before.did}, with no barrier between"
        return self._race(party, earlier, what, _ATOMICS_ONLY if _ATOMIC in (now, before) else "")

    def _unfenced(
        self, party: Party, times: dict[int, np.ndarray], now: _Access, before: _Access
    ) -> Race | None:
        """An access by threads that comes before the TMA's or a `wgmma`'s, with no fence."""
        if not party.engine.uses_the_async_proxy:
            return None
        clocks = self._clocks
        fenced = Engine.FENCED_SHARED if self._is_shared else Engine.FENCED_GLOBAL
        by_threads = {agent: when for agent, when in times.items() if agent < clocks.threads.warps}
        if not (earlier := self._unordered(party, by_threads, clocks.engines.index(fenced))):
            return None
        does = "reads" if now is _LOAD else "refills" if self._is_shared else now.does
        did = {_LOAD: "loaded from", _STORE: "stored to", _ATOMIC: "updated"}[before]
        what = f"{_MACHINES[party.engine]} {does} {{}} after threads {did} it"
        advice = _FENCE_SHARED if self._is_shared else _FENCE_GLOBAL
        return self._race(party, earlier, f"{what}, with no proxy fence between", advice)

    def _against(
        self, party: Party, times: dict[int, np.ndarray], now: _Access, before: _Access
    ) -> Race | None:
        if earlier := self._unordered(party, times):
            return self._describe(party, earlier, now, before)
        return self._unfenced(party, times, now, before)

    def load(self, party: Party, cells: np.ndarray) -> Race | None:
        self._loads.note(party, cells, self._clocks.now)
        return self._against(party, self._stores.at(cells), _LOAD, _STORE) or self._against(
            party, self._atomics.at(cells), _LOAD, _ATOMIC
        )

    def update(self, party: Party, cells: np.ndarray) -> Race | None:
        self._atomics.note(party, cells, self._clocks.now)
        return self._against(party, self._stores.at(cells), _ATOMIC, _STORE) or self._against(
            party, self._loads.at(cells), _ATOMIC, _LOAD
        )

    def meets_another_atomic(self, party: Party, cells: np.ndarray) -> bool:
        return self._unordered(party, self._atomics.at(cells)) is not None

    def store(self, party: Party, cells: np.ndarray, changes: np.ndarray) -> Race | None:
        loads, stores = self._loads.at(cells), self._stores.at(cells)
        if earlier := self._unordered(party, loads):
            was_filled = any(when[earlier.access].any() for when in stores.values())
            if party.engine is Engine.TMA_IN and self._is_shared and not was_filled:
                reader = _MACHINES.get(self._clocks.engines[earlier.agent], "a warp")
                return self._race(party, earlier, f"{reader} {_LATE}")
            return self._describe(party, earlier, _STORE, _LOAD)
        for agent, when in stores.items():
            if (is_replaced := changes & (when > 0)).any():
                self._replaced.of(agent)[cells[is_replaced]] = when[is_replaced]
        if earlier := self._unordered(party, self._replaced.at(cells)):
            return self._describe(party, earlier, _STORE, _STORE)
        self._stores.note(party, cells, self._clocks.now)
        return (
            self._against(party, self._atomics.at(cells), _STORE, _ATOMIC)
            or self._unfenced(party, stores, _STORE, _STORE)
            or self._unfenced(party, loads, _STORE, _LOAD)
        )


class Ledger:
    """Who has touched each cell of a memory. A cell is as large as the kernel's smallest access.

    An access is given as a row of the memory, when that is cut into rows of `size` bytes.
    """

    def __init__(self, clocks: Clocks, size: int, cell: int, *, is_global: bool) -> None:
        self._threads, self._cell = clocks.threads, cell
        self._between = _BetweenPrograms(clocks, size // cell) if is_global else None
        self._within = _WithinAProgram(clocks, size // cell, is_shared=not is_global)

    def _cells(self, rows: np.ndarray, size: int) -> np.ndarray:
        return rows[:, None] * (size // self._cell) + np.arange(size // self._cell)

    def load(self, party: Party, rows: np.ndarray, size: int) -> Race | None:
        cells = self._cells(rows, size)
        race = self._between.load(party, cells) if self._between else None
        return race or self._within.load(party, cells)

    def update(self, party: Party, rows: np.ndarray, size: int) -> Race | None:
        cells = self._cells(rows, size)
        race = self._between.update(party, cells) if self._between else None
        return race or self._within.update(party, cells)

    def order_is_open(self, party: Party, rows: np.ndarray, size: int) -> bool:
        """Whether these atomics could come before, or after, another one on the same element."""
        cells = self._cells(rows, size)
        views = [view for view in (self._between, self._within) if view is not None]
        return len(np.unique(rows)) < len(rows) or any(
            view.meets_another_atomic(party, cells) for view in views
        )

    def store(
        self, party: Party, rows: np.ndarray, changes: np.ndarray, clashes: np.ndarray
    ) -> Race | None:
        """`changes` marks the bytes that differ from what was there, and `clashes` those that
        another thread sets otherwise in this very instruction.
        """
        cells = self._cells(rows, changes.shape[1])
        changes, clashes = (x.reshape(*cells.shape, -1).any(2) for x in (changes, clashes))
        race = self._between.store(party, cells, changes, clashes) if self._between else None
        if (race := race or self._within.store(party, cells, changes)) or not clashes.any():
            return race
        access, threads = int(clashes.any(1).argmax()), self._threads
        winner = np.flatnonzero(rows == rows[access])[-1]
        a, b = party.thread[[access, winner]] % threads.per_program
        facts = f"threads {a} and {b} store different values to one place in {{}}"
        return Race(access, f"In {threads.program_name(party.program[access])}, {facts}")
