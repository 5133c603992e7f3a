"""Follow undefined values through every program, in order, to where they reach a result."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_lab.diagnosis.analysis.boxes import volume
from pallas_lab.diagnosis.analysis.footprint import Footprint
from pallas_lab.diagnosis.analysis.launches import Call, CannotTell, Operand, cpu
from pallas_lab.diagnosis.analysis.shadow import DATA, KNOWN, MARK, MAYBE, Cause, Memory, Shadow

MAX_ELEMENTS = 2**29  # Of all the blocks of all the programs, and of all that they touch.


@dataclasses.dataclass(frozen=True)
class Leak:
    """Undefined values from `source` that reach an output, or with None an index or condition."""

    cause: Cause
    source: int | None  # In `Footprint.refs`.
    output: Operand | None = None
    count: int = 0
    first: tuple[int, ...] = ()


class _Run:
    """The marks of every array and scratch buffer, as the programs take their turns."""

    def __init__(self, call: Call, footprint: Footprint, on_tpu: bool) -> None:
        self.call, self.footprint, self.on_tpu = call, footprint, on_tpu
        self.legend: list[tuple[Cause, int | None]] = [("maybe", None)]
        self.starts = [call.starts(operand) for operand in call.operands]

    def mark(self, source: int, cause: Cause) -> int:
        if (cause, source) not in self.legend:
            self.legend.append((cause, source))
        if MAYBE + len(self.legend) > np.iinfo(MARK).max:
            raise CannotTell("it has too many Refs")
        return MAYBE + self.legend.index((cause, source))

    def leak(self, mark: int, *reaches: Any) -> Leak:
        return Leak(*self.legend[mark - MAYBE], *reaches)

    def _before(self, index: int) -> jax.Array:
        """An array's marks at the start, with room for the blocks that hang over its edge."""
        operand = self.call.operands[index]
        # A TPU never loads an output's block, whatever its array holds.
        loaded = index in self.call.aliases and not (self.on_tpu and operand.is_copied)
        inside = self.mark(index, "unwritten") if operand.is_output and not loaded else DATA
        reach = self.starts[index].max(axis=0) + operand.block
        over = [(0, max(int(r) - n, 0), 0) for r, n in zip(reach, operand.shape, strict=True)]
        # On a GPU, reading past the edge is reported as overhang instead.
        outside = self.mark(index, "padding") if self.on_tpu else DATA
        return lax.pad(jnp.full(operand.shape, inside, MARK), jnp.asarray(outside, MARK), over)

    def _memory(self, index: int, marks: Any) -> Memory:
        ref, accesses = self.footprint.refs[index], self.footprint.of(index)
        multiplied = ref.memory_space == "smem" and any(
            a.primitive == "wgmma_ref" for a in accesses
        )
        return Memory(
            marks,
            functools.partial(self.mark, index),
            buffer=ref.stages,
            rotates=ref.stages == "output" and not self.on_tpu,
            readers=jax.new_ref(jnp.zeros(marks.shape, jnp.int32)) if multiplied else None,
        )

    def _blank(self, index: int) -> int:
        """An accumulator starts as zeros. What another warpgroup may fill is not followed."""
        space = self.footprint.refs[index].memory_space
        filled = space == "regs" or (space == "smem" and self.call.threads_cooperate)
        return DATA if filled else self.mark(index, "unwritten")

    def _fresh(self, variable: Any) -> Memory:
        index = self.footprint.scoped[variable]
        if not (ref := self.footprint.refs[index]).holds_numbers:
            return Memory()
        return self._memory(index, jax.new_ref(jnp.full(ref.shape, self._blank(index), MARK)))

    def _changes(self, keys: np.ndarray) -> np.ndarray:
        """For each program, whether the next one has another key."""
        return np.r_[(keys[1:] != keys[:-1]).any(axis=1), True]

    def all_programs(self) -> tuple[list[jax.Array], jax.Array]:
        call = self.call
        numbered = list(enumerate(call.scratch, len(call.operands)))
        buffers = {i: scratch for i, scratch in numbered if scratch.holds_numbers}
        handed_over = [self.mark(i, "parallel") for i in buffers]
        stale = {i: self.mark(i, "overwritten") for i in call.aliases.values()}
        blank = [self._blank(i) for i in buffers]
        tables = call.tables or [None] * call.first_ref

        def program(state: Any, mine: Any) -> Any:
            (arrays, scratch, worst), (ids, starts, leaves_core, leaves_block) = state, mine
            arrays = list(arrays)
            blocks = [
                jax.new_ref(lax.dynamic_slice(a, tuple(at), o.block).reshape(o.ref_shape))
                for a, at, o in zip(arrays, starts, call.operands, strict=True)
            ]
            kept = [jax.new_ref(marks) for marks in scratch]
            own = iter(kept)
            refs = [
                *(Memory(table=table) for table in tables),
                *(self._memory(i, block) for i, block in enumerate(blocks)),
                *(self._memory(i, next(own)) if i in buffers else Memory() for i, _ in numbered),
            ]
            shadow = Shadow(call, ids, self._fresh)
            shadow.run(call.body, refs)
            for i, (block, at, operand) in enumerate(
                zip(blocks, starts, call.operands, strict=True)
            ):
                if not operand.is_a_result:
                    continue
                arrays[i] = lax.dynamic_update_slice(
                    arrays[i], block[...].reshape(operand.block), tuple(at)
                )
                if self.on_tpu and i in call.aliases and operand.is_copied:
                    source = call.aliases[i]  # The block goes back to the memory of this input.
                    there = lax.dynamic_slice(arrays[source], tuple(at), operand.block)
                    there = jnp.where(leaves_block[i], stale[source], there).astype(MARK)
                    arrays[source] = lax.dynamic_update_slice(arrays[source], there, tuple(at))
            scratch = [ref[...] for ref in kept]
            for i, marks in enumerate(scratch):
                gone = (
                    jnp.where(marks == blank[i], marks, handed_over[i]) if self.on_tpu else blank[i]
                )
                scratch[i] = jnp.where(leaves_core | (not self.on_tpu), gone, marks).astype(MARK)
            worst = jnp.maximum(worst, jnp.stack([shadow.steering[...], shadow.spoiled[...]]))
            return (arrays, scratch, worst), None

        start = (
            [self._before(i) for i in range(len(call.operands))],
            [
                jnp.full(s.shape, mark, MARK)
                for s, mark in zip(buffers.values(), blank, strict=True)
            ],
            jnp.full(2, KNOWN, MARK),
        )
        each = (
            call.programs,
            [starts.astype(np.int32) for starts in self.starts],
            self._changes(call.programs[:, call.parallel_axes]),
            [self._changes(starts) for starts in self.starts],
        )
        (arrays, _, worst), _ = lax.scan(program, start, each)
        return [a for a, o in zip(arrays, call.operands, strict=True) if o.is_a_result], worst

    def visited(self, index: int) -> np.ndarray:
        """The elements of an array that lie in some program's block."""
        operand = self.call.operands[index]
        seen = np.zeros(operand.shape, bool)
        for start in np.unique(self.starts[index], axis=0):
            seen[tuple(map(slice, start, start + operand.block))] = True
        return seen


def leaks(call: Call, footprint: Footprint, *, on_tpu: bool) -> list[Leak]:
    """What is undefined in a kernel's results. Its blocks and indices must be in bounds."""
    sizes = (math.prod(operand.block) for operand in (*call.operands, *call.scratch))
    touched = sum(volume(access.local) for access in footprint.accesses)
    if max(len(call.programs) * sum(sizes), touched) > MAX_ELEMENTS:
        raise CannotTell(f"its programs hold over {MAX_ELEMENTS:,} elements; try smaller arrays")
    run = _Run(call, footprint, on_tpu)
    with jax.default_device(cpu()):
        # Run once: compile fast.
        quickly = {"xla_backend_optimization_level": 1} if cpu() else None
        results, worst = jax.device_get(jax.jit(run.all_programs).lower().compile(quickly)())
    found = [run.leak(mark) for mark in worst if mark >= MAYBE]
    outputs = [i for i, operand in enumerate(call.operands) if operand.is_a_result]
    for index, marks in zip(outputs, results, strict=True):
        operand = call.operands[index]
        marks = marks[tuple(map(slice, operand.shape))]
        if marks.max(initial=KNOWN) < MAYBE:
            continue
        marks = np.where(run.visited(index), marks, DATA)
        for mark in np.unique(marks[marks >= MAYBE]):
            where = marks == mark
            first = tuple(map(int, np.unravel_index(where.argmax(), where.shape)))
            found.append(run.leak(mark, operand, int(where.sum()), first))
    return found
