"""The two kinds of barrier, which block threads and carry what their warps know."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from pallas_lab.compilers.emulator.errors import Fault, Unsupported
from pallas_lab.compilers.emulator.memory import addresses, first
from pallas_lab.compilers.emulator.order import Clocks, Engine
from pallas_lab.compilers.emulator.parse import Instruction
from pallas_lab.compilers.emulator.threads import BLOCKED
from pallas_scan.hardware import WARP, WARPGROUP

_IDS = 16  # The named barriers of one program.
_NOWHERE = -1
_OVERRUN = (
    "A barrier tells apart only this round and the last. So whoever waits on it must have waited "
    "for one round before anything can complete the next."
)


def _once_for_each_warp(warp: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(warp, prepend=-1))


class NamedBarriers:
    """`bar.sync` and `bar.arrive`: a barrier opens when as many threads as it names have come."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks, self._threads = clocks, clocks.threads
        count = _IDS * clocks.threads.programs
        self._arrived = np.zeros(count, "i8")
        self._news = np.zeros((count, len(clocks.engines)), "i4")
        self._waiting_at = np.full(clocks.threads.count, _NOWHERE)
        self.passed = np.zeros(clocks.threads.programs, "i4")  # By each program's first warp.

    def execute(self, instruction: Instruction) -> None:
        threads, (name, *count) = self._threads, instruction.operands
        if "warp" in instruction.modifiers:
            return
        size = int(threads.read(count[0])[0]) if count else threads.per_program
        which = _IDS * threads.program + threads.read(name).astype("i8") % _IDS
        # More may take this instruction than the barrier holds, so they come a few at a time.
        turn = threads.active % threads.per_program // (WARP if size % WARPGROUP else WARPGROUP)
        for now in np.flatnonzero(np.bincount(turn)):
            self._arrive(threads.active[turn == now], which[turn == now], size, instruction)
        if size > WARP or not count:
            self.passed[threads.program[turn == 0]] += 1

    def _arrive(self, who: np.ndarray, which: np.ndarray, size: int, how: Instruction) -> None:
        threads, clocks, warp = self._threads, self._clocks, self._threads.warps_of(who)
        each = _once_for_each_warp(warp)
        np.maximum.at(self._news, which[each], clocks.release(warp[each]))
        self._arrived += np.bincount(which, minlength=len(self._arrived))
        if "arrive" not in how.modifiers:
            self._waiting_at[who] = which
            threads.counters[who] += BLOCKED - 1
        is_open = np.zeros(len(self._arrived) + 1, bool)  # The last stands for `_NOWHERE`.
        is_open[which] = self._arrived[which] >= size
        freed = np.flatnonzero(is_open[self._waiting_at])
        leaders = freed[_once_for_each_warp(threads.warps_of(freed))]
        clocks.acquire(threads.warps_of(leaders), self._news[self._waiting_at[leaders]])
        threads.counters[freed] -= BLOCKED - 1
        self._waiting_at[freed] = _NOWHERE
        self._arrived[is_open[:-1]] = self._news[is_open[:-1]] = 0


class Mbarriers:
    """Barriers in shared memory, which count arrivals and the TMA's bytes, round after round.

    One is known by its index, which counts through all the programs. A warp waits for a round by
    its parity, so nothing but the kernel's own order keeps a round from being missed.
    """

    def __init__(self, clocks: Clocks) -> None:
        self._clocks, self._threads = clocks, clocks.threads
        self._agents, self._slots = clocks.agents(Engine.TMA_IN), dict[int, int]()
        count = clocks.threads.programs * len(self._agents)
        self._expected, self._pending, self._bytes, self._round = np.zeros((4, count), "i8")
        self._completed = np.zeros((2, count), "i4")  # When the last round was, and the one before.
        self._gathered, self._news = np.zeros((2, count, len(clocks.engines)), "i4")
        self._waited = np.zeros((count, clocks.threads.warps), "i4")  # When each warp last did.
        self._parked = np.zeros(clocks.threads.count, bool)
        self._copies, self._last_copy = np.zeros((2, count), "i4")  # In the latest round with any.
        self.copies_in_flight = self.times_empty = 0

    def _forbid(self, faulty: np.ndarray, index: np.ndarray, what: str, advice: str = "") -> None:
        if (i := first(faulty)) is not None:
            program = self._threads.program_name(index[i] // len(self._agents))
            self._clocks.note(Fault(f"In {program}, {what}", advice))

    def find(self, operand: str, *, is_new: bool = False) -> np.ndarray:
        """The index of the barrier that each active thread points at."""
        places, which = np.unique(addresses(self._threads, operand) % 2**32, return_inverse=True)
        for place in places.tolist():
            if place not in self._slots and not is_new:
                raise Fault(f"In {self._threads.name(0)}, a barrier is used that was never set up")
            if self._slots.setdefault(place, len(self._slots)) == len(self._agents):
                raise Unsupported("barriers that are set up in a loop")
        slots = np.array([self._slots[place] for place in places.tolist()])
        return self._threads.program * len(self._agents) + slots[which]

    def agent(self, index: np.ndarray) -> np.ndarray:
        return self._agents[index % len(self._agents)]

    def _knows(self, index: np.ndarray, rounds_ago: np.ndarray | int) -> np.ndarray:
        """Whether each active thread knows that the last round is over, or the one before."""
        known = self._clocks.known[self._threads.warp, self.agent(index)]
        return known >= self._completed[rounds_ago, index]

    def execute(self, instruction: Instruction) -> None:
        kind, operands = instruction.modifiers[0], instruction.operands
        at = next(i for i, operand in enumerate(operands) if operand.startswith("["))
        index = self.find(operands[at], is_new=kind == "init")
        number = (self._threads.read((*operands, "1")[at + 1]) % 2**32).astype("i8")
        if kind == "init":
            self._expected[index] = self._pending[index] = number
            self._bytes[index] = self._round[index] = self._completed[:, index] = 0
        elif kind in ("try_wait", "test_wait") and "parity" in instruction.modifiers:
            self._wait(index, number, operands[0])
        elif kind == "arrive" and "expect_tx" in instruction.modifiers:
            self._count(index, arrivals=1, more_bytes=number)
        elif kind == "arrive":
            self._count(index, arrivals=number, more_bytes=0)
        elif kind != "inval":
            raise Unsupported("this form of mbarrier")

    def _wait(self, index: np.ndarray, parity: np.ndarray, result: str) -> None:
        """Threads that must wait are parked, and take this instruction again after any round."""
        threads, is_over = self._threads, self._round[index] % 2 != parity
        missed = "a barrier is overrun: it may complete a second round before this wait"
        self._forbid(~self._knows(index, is_over.astype(int)), index, missed, _OVERRUN)
        threads.write(result, is_over)
        waiting, warp, index = threads.active[~is_over], threads.warp[is_over], index[is_over]
        self._parked[waiting] = True
        threads.counters[waiting] += BLOCKED - 1
        each = _once_for_each_warp(warp)
        self._clocks.acquire(warp[each], self._news[index[each]])
        self._waited[index[each], warp[each] % threads.warps] = self._clocks.now

    def count_a_copy(self, index: np.ndarray, size: np.ndarray) -> None:
        """Each active thread has started a copy of so many bytes, which lands at once."""
        mine = (index - index % len(self._agents))[:, None] + np.arange(len(self._agents))
        is_flying = self._clocks.known[self._threads.warp][:, self._agents] < self._last_copy[mine]
        flying = (is_flying * self._copies[mine]).sum(1)
        self.copies_in_flight = max(self.copies_in_flight, int(flying.max()) + 1)
        self.times_empty += int((flying == 0).sum())
        self._copies[index] = 1 + self._copies[index] * (
            self._last_copy[index] > self._completed[0, index]
        )
        self._last_copy[index] = self._clocks.now
        self._count(index, arrivals=0, more_bytes=-size)

    def _count(self, index: np.ndarray, *, arrivals: ArrayLike, more_bytes: ArrayLike) -> None:
        threads, clocks = self._threads, self._clocks
        early = "a barrier is overrun: this arrival may come before its last round was waited for"
        self._forbid(~self._knows(index, 0), index, early, _OVERRUN)
        np.subtract.at(self._pending, index, arrivals)
        np.add.at(self._bytes, index, more_bytes)
        too_many = "a barrier is overrun: it gets more arrivals than it counts"
        self._forbid(self._pending[index] < 0, index, too_many, "Check its `num_arrivals`.")
        each = _once_for_each_warp(threads.warp)
        np.maximum.at(self._gathered, index[each], clocks.release(threads.warp[each]))
        self._complete(np.unique(index[(self._pending[index] == 0) & (self._bytes[index] == 0)]))

    def _complete(self, index: np.ndarray) -> None:
        threads, now = self._threads, self._clocks.now
        is_late = self._waited[index] > self._gathered[index, : threads.warps]
        missed = "a barrier is overrun: this may complete a round before a wait for the last one"
        self._forbid(is_late, index, missed, _OVERRUN)
        self._gathered[index, self.agent(index)] = now
        self._news[index] = self._gathered[index]
        self._completed[1, index], self._completed[0, index] = self._completed[0, index], now
        self._round[index] += 1
        self._pending[index] = self._expected[index]
        parked = np.flatnonzero(self._parked)
        freed = parked[np.isin(parked // threads.per_program, index // len(self._agents))]
        self._parked[freed] = False
        threads.counters[freed] -= BLOCKED
