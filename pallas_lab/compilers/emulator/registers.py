"""`setmaxnreg`, with which the warpgroups of a program hand registers to each other.

A program keeps the registers that it was launched with. A warpgroup that lowers its count puts
the rest in a pool, and one that raises its count waits until the pool has enough.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pallas_lab.compilers.emulator.errors import Fault
from pallas_lab.compilers.emulator.parse import Instruction
from pallas_lab.compilers.emulator.threads import BLOCKED, Threads
from pallas_scan.hardware import WARPGROUP


def _sum(counts: Sequence[int]) -> str:
    return f"{' + '.join(map(str, counts))} = {sum(counts)}"


class RegisterPool:
    """Every count here is of the registers of one thread."""

    def __init__(self, threads: Threads, at_launch: int) -> None:
        self._threads, self._at_launch = threads, at_launch
        self._held = np.full((threads.programs, -(-threads.per_program // WARPGROUP)), at_launch)
        self._size = int(self._held[0].sum())
        self._wanted: dict[tuple[int, int], Instruction] = {}  # By each warpgroup that waits.

    def _counters(self, program: int, warpgroup: int) -> np.ndarray:
        first = WARPGROUP * warpgroup
        by_program = self._threads.counters.reshape(self._threads.programs, -1)
        return by_program[program, first : first + WARPGROUP]

    def execute(self, instruction: Instruction) -> None:
        threads, count = self._threads, int(instruction.operands[0], 0)
        program, within = np.divmod(threads.active, threads.per_program)
        for group in map(tuple, np.unique(np.c_[program, within // WARPGROUP], axis=0).tolist()):
            held, raises = self._held[group], "inc" in instruction.modifiers
            if count != held and raises != (count > held):
                asked, meant = ("increase", "decrease") if raises else ("decrease", "increase")
                raise Fault(
                    f"In {threads.program_name(group[0])}, warpgroup {group[1]} has {held} "
                    f"registers for each thread, and asks to {asked} that to {count}",
                    f'Give `set_max_registers` `action="{meant}"`.',
                )
            self._wanted[group] = instruction
            self._counters(*group)[:] += BLOCKED - 1
        self._grant()

    def _grant(self) -> None:
        """Let each warpgroup go on if the pool allows it. Those that ask for least go first."""
        counts = {group: int(asks.operands[0], 0) for group, asks in self._wanted.items()}
        for group in sorted(counts, key=lambda group: counts[group] - self._held[group]):
            if self._held[group[0]].sum() - self._held[group] + counts[group] <= self._size:
                self._held[group] = counts[group]
                self._counters(*group)[:] -= BLOCKED - 1
                del self._wanted[group]

    def shortage(self) -> Fault | None:
        """When no thread can go on: the fault, if a warpgroup is still waiting for registers."""
        if not self._wanted:
            return None
        (program, warpgroup), instruction = min(self._wanted.items())
        counts = self._held[program].tolist()
        for (other, group), asks in self._wanted.items():
            if other == program:
                counts[group] = int(asks.operands[0], 0)
        return Fault(
            f"Deadlock in {self._threads.program_name(program)}: warpgroup {warpgroup} waits for "
            f"ever for {counts[warpgroup]} registers for each thread",
            f"The warpgroups want {_sum(counts)}, and their pool is what they were launched with, "
            f"{_sum([self._at_launch] * len(counts))}. Ask `set_max_registers` for fewer, or have "
            "another warpgroup give up more first. `emit_pipeline_warp_specialized` works out the "
            "counts from `memory_registers`, and 40 suits two compute warpgroups.",
        ).at(instruction.place)
