"""Follow undefined values through every program, in order, to where they reach a result."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_lab.analysis.launches import Call, CannotTell, Operand, cpu, whole
from pallas_lab.analysis.shadow import DATA, KNOWN, MARK, MAYBE, Memory, Shadow

MAX_ELEMENTS = 2**29  # Of all the blocks of all the programs.
Cause = Literal["unwritten", "padding", "masked", "parallel", "overwritten", "maybe"]


@dataclasses.dataclass(frozen=True)
class Leak:
    """Undefined values from `source` that reach an output, or with None an index or condition."""

    cause: Cause
    source: Operand | None
    output: Operand | None
    count: int = 0
    first: tuple[int, ...] = ()


class _Run:
    """The marks of every array and scratch buffer, as the programs take their turns."""

    def __init__(self, call: Call, on_tpu: bool) -> None:
        self.call, self.on_tpu = call, on_tpu
        self.legend: list[tuple[Cause, Operand | None]] = [("maybe", None)]
        self.starts = [call.starts(operand) for operand in call.operands]

    def mark(self, cause: Cause, source: Operand) -> int:
        self.legend.append((cause, source))
        if MAYBE + len(self.legend) > np.iinfo(MARK).max:
            raise CannotTell("it has too many Refs")
        return MAYBE + len(self.legend) - 1

    def _before(self, index: int) -> jax.Array:
        """An array's marks at the start, with room for the blocks that hang over its edge."""
        operand = self.call.operands[index]
        # A TPU never loads an output's block, whatever its array holds.
        loaded = index in self.call.aliases and not (self.on_tpu and operand.is_copied)
        inside = self.mark("unwritten", operand) if operand.is_output and not loaded else DATA
        reach = self.starts[index].max(axis=0) + operand.block
        over = [(0, max(int(r) - n, 0), 0) for r, n in zip(reach, operand.shape, strict=True)]
        outside = self.mark("padding", operand) if self.on_tpu else DATA  # A GPU's is overhang.
        return lax.pad(jnp.full(operand.shape, inside, MARK), jnp.asarray(outside, MARK), over)

    def _fresh(self, variable: Any) -> Memory:
        scratch = whole("scratch", False, variable)
        if not scratch.holds_numbers:
            return Memory()
        return Memory(jax.new_ref(jnp.full(scratch.shape, self.mark("unwritten", scratch), MARK)))

    def _changes(self, keys: np.ndarray) -> np.ndarray:
        """For each program, whether the next one has another key."""
        return np.r_[(keys[1:] != keys[:-1]).any(axis=1), True]

    def all_programs(self) -> tuple[list[jax.Array], jax.Array]:
        call = self.call
        buffers = [s for s in call.scratch if s.holds_numbers]
        handed_over = [self.mark("parallel", s) for s in buffers]
        stale = {i: self.mark("overwritten", call.operands[i]) for i in call.aliases.values()}
        masked = [self.mark("masked", operand) for operand in call.operands]
        blank = [self.mark("unwritten", s) for s in buffers]
        tables = call.tables or [None] * call.first_ref

        def program(state: Any, mine: Any) -> Any:
            (arrays, scratch, steering), (ids, starts, leaves_core, leaves_block) = state, mine
            arrays = list(arrays)
            blocks = [
                jax.new_ref(lax.dynamic_slice(a, tuple(at), o.block).reshape(o.ref_shape))
                for a, at, o in zip(arrays, starts, call.operands, strict=True)
            ]
            kept = [jax.new_ref(marks) for marks in scratch]
            own = iter(kept)
            refs = [
                *(Memory(table=table) for table in tables),
                *map(Memory, blocks, masked),
                *(Memory(next(own)) if s.holds_numbers else Memory() for s in call.scratch),
            ]
            shadow = Shadow(call, ids, self._fresh)
            shadow.run(call.body, refs)
            for i, (block, at, operand) in enumerate(
                zip(blocks, starts, call.operands, strict=True)
            ):
                if not operand.is_output:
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
            return (arrays, scratch, jnp.maximum(steering, shadow.steering[...])), None

        start = (
            [self._before(i) for i in range(len(call.operands))],
            [jnp.full(s.shape, mark, MARK) for s, mark in zip(buffers, blank, strict=True)],
            jnp.asarray(KNOWN, MARK),
        )
        each = (
            call.programs,
            [starts.astype(np.int32) for starts in self.starts],
            self._changes(call.programs[:, call.parallel_axes]),
            [self._changes(starts) for starts in self.starts],
        )
        (arrays, _, steering), _ = lax.scan(program, start, each)
        return [a for a, o in zip(arrays, call.operands, strict=True) if o.is_output], steering

    def visited(self, index: int) -> np.ndarray:
        """The elements of an array that lie in some program's block."""
        operand = self.call.operands[index]
        seen = np.zeros(operand.shape, bool)
        for start in np.unique(self.starts[index], axis=0):
            seen[tuple(map(slice, start, start + operand.block))] = True
        return seen


def leaks(call: Call, *, on_tpu: bool) -> list[Leak]:
    """What is undefined in a kernel's results. Its blocks and indices must be in bounds."""
    sizes = (math.prod(operand.block) for operand in (*call.operands, *call.scratch))
    if len(call.programs) * sum(sizes) > MAX_ELEMENTS:
        raise CannotTell(f"its programs hold over {MAX_ELEMENTS:,} elements; try smaller arrays")
    run = _Run(call, on_tpu)
    with jax.default_device(cpu()):
        quickly = {"xla_backend_optimization_level": 1} if cpu() else None  # It runs once.
        results, steering = jax.device_get(jax.jit(run.all_programs).lower().compile(quickly)())
    found = [Leak(*run.legend[steering - MAYBE], None)] if steering >= MAYBE else []
    outputs = [i for i, operand in enumerate(call.operands) if operand.is_output]
    for index, marks in zip(outputs, results, strict=True):
        operand = call.operands[index]
        marks = marks[tuple(map(slice, operand.shape))]
        if marks.max(initial=KNOWN) < MAYBE:
            continue
        marks = np.where(run.visited(index), marks, DATA)
        for mark in np.unique(marks[marks >= MAYBE]):
            where = marks == mark
            first = tuple(map(int, np.unravel_index(where.argmax(), where.shape)))
            found.append(Leak(*run.legend[mark - MAYBE], operand, int(where.sum()), first))
    return found
