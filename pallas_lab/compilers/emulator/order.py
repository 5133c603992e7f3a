"""What is known to have happened before what, inside each program.

An **agent** is a warp, or something that works on its own for one, such as its products or the
copies that one mbarrier counts. Time is the number of instructions that the emulator has executed.
Each warp has a vector clock: for every agent, the time up to which that agent's accesses are known
to be over. A warp learns this only by synchronising, so it does not depend on the order of play.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence

import numpy as np

from pallas_lab.compilers.emulator.errors import Fault
from pallas_lab.compilers.emulator.parse import Instruction
from pallas_lab.compilers.emulator.threads import Threads

_ALWAYS = np.iinfo("i4").max


class Engine(enum.Enum):
    """The kinds of agent. Each has one agent for every warp, but `TMA_IN` has one per mbarrier."""

    WARP = enum.auto()
    FENCED_SHARED = enum.auto()  # A warp's accesses, as far as the TMA and `wgmma` know of them,
    FENCED_GLOBAL = enum.auto()  # which takes a proxy fence for that kind of memory.
    COPY = enum.auto()  # `cp.async`, from Ampere on.
    WGMMA = enum.auto()
    TMA_IN = enum.auto()
    TMA_READ = enum.auto()  # A copy to global memory has read its tile,
    TMA_WRITE = enum.auto()  # and some time later it has written it.

    @property
    def uses_the_async_proxy(self) -> bool:
        """Threads reach memory by another path, and a barrier does not order the two paths."""
        return self in (Engine.WGMMA, Engine.TMA_IN, Engine.TMA_READ, Engine.TMA_WRITE)


@dataclasses.dataclass(frozen=True)
class Party:
    """Who makes the accesses of one instruction. Each array has an entry for every access."""

    engine: Engine
    thread: np.ndarray  # The one that asked for it.
    warp: np.ndarray  # Numbered through the whole launch.
    program: np.ndarray
    agent: np.ndarray

    def __getitem__(self, which: np.ndarray | slice) -> Party:
        arrays = self.thread, self.warp, self.program, self.agent
        return Party(self.engine, *(array[which] for array in arrays))


def _engines(instruction: Instruction) -> list[Engine]:
    if instruction.op == "wgmma":
        return [Engine.WGMMA, Engine.FENCED_SHARED]
    if instruction.op == "cp" and "bulk" in instruction.modifiers:
        return [Engine.TMA_READ, Engine.TMA_WRITE, Engine.FENCED_SHARED, Engine.FENCED_GLOBAL]
    return [Engine.COPY] if instruction.op == "cp" else []


class Clocks:
    def __init__(self, threads: Threads, code: Sequence[Instruction]) -> None:
        self.threads, self.history = threads, list[Instruction]()
        self.fault: Fault | None = None
        engines = dict.fromkeys([Engine.WARP, *(e for line in code for e in _engines(line))])
        mbarriers = sum(line.op == "mbarrier" and "init" in line.modifiers for line in code)
        self.engines = [e for e in engines for _ in range(threads.warps)]
        self.engines += [Engine.TMA_IN] * mbarriers
        self.known = np.zeros((threads.programs * threads.warps, len(self.engines)), "i4")
        every = np.arange(len(self.known))
        self.known[every, every % threads.warps] = _ALWAYS  # A warp's own accesses are in order.
        # For each warp's groups of copies or products, when the latest few were committed.
        depth = 1 + max((_groups_left(line) for line in code), default=0)
        self._commits = {engine: np.zeros((len(every), depth), "i4") for engine in engines}

    @property
    def now(self) -> int:
        return len(self.history)

    def note(self, fault: Fault) -> None:
        """Keep the first fault that does not stop the run. Later ones may only follow from it."""
        self.fault = self.fault or fault.at(self.history[-1].place)

    def agents(self, engine: Engine) -> np.ndarray:
        return np.flatnonzero([kind is engine for kind in self.engines])

    def agent(self, engine: Engine, warps: np.ndarray) -> np.ndarray:
        return self.engines.index(engine) + warps % self.threads.warps

    def party(self, engine: Engine = Engine.WARP, agent: np.ndarray | None = None) -> Party:
        """The active threads, with one access each."""
        threads, warp = self.threads, self.threads.warp
        agent = self.agent(engine, warp) if agent is None else agent
        return Party(engine, threads.active, warp, threads.program, agent)

    def release(self, warps: np.ndarray) -> np.ndarray:
        """What these warps can tell another at a barrier."""
        return np.minimum(self.known[warps], self.now)

    def acquire(self, warps: np.ndarray, news: np.ndarray) -> None:
        self.known[warps] = np.maximum(self.known[warps], news)

    def fence(self, instruction: Instruction) -> None:
        """`fence.proxy.async` shows the TMA and `wgmma` every access that the warp knows of.

        It covers the one kind of memory that it names, or both if it names none.
        """
        if "async" not in instruction.modifiers:
            return
        warps = self.threads.active_warps
        for fenced, other in ((Engine.FENCED_SHARED, "global"), (Engine.FENCED_GLOBAL, "shared")):
            if fenced in self.engines and other not in instruction.modifiers:
                accesses = self.release(warps)[:, : self.threads.warps]
                self.known[warps[:, None], self.agents(fenced)] = accesses

    def groups(self, instruction: Instruction, *engines: Engine) -> None:
        """Close a group of asynchronous operations, or wait for all but the latest few groups."""
        warps = self.threads.active_warps
        for engine in engines:
            commits = self._commits[engine]
            if {"commit_group", "wait_all"} & set(instruction.modifiers):
                commits[warps, 1:], commits[warps, 0] = commits[warps, :-1], self.now
            if "commit_group" not in instruction.modifiers:
                own = warps, self.agent(engine, warps)
                over = commits[warps, _groups_left(instruction)]
                self.known[own] = np.maximum(self.known[own], over)


def _groups_left(instruction: Instruction) -> int:
    return int(instruction.operands[0], 0) if "wait_group" in instruction.modifiers else 0
