"""Faults in who touches what: out_of_bounds, overhang, gap and race."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pallas_lab.analysis.boxes import Boxes, Cover, region, volume
from pallas_lab.analysis.footprint import Access, Footprint, in_array
from pallas_lab.analysis.launches import Call, CannotTell, Operand
from pallas_lab.diagnosis.findings import Finding, unanalysed
from pallas_lab.diagnosis.mistakes import readers_line
from pallas_scan import jaxprs

_OVERHANG = {
    "triton": "Before JAX 0.12, Triton then touches the next row or another array. Pad the array "
    "to whole blocks, or pass `mask=` to `pltriton.load` (with `other=`) and `pltriton.store`.",
    "mosaic_gpu": "Mosaic GPU has no masks, so pad the array to whole blocks.",
}

_CLASHES = (
    "They differ on a parallel grid axis, so two cores may hold it at once. Mark that axis "
    '`"arbitrary"` in `dimension_semantics`, or give each its own block.',
    "Other blocks come between them, and a TPU does not reload an output block that it has left. "
    "Put the axis that you accumulate over last in the grid.",
)


def name_programs(call: Call, programs: Sequence[int] | np.ndarray) -> str:
    if not call.grid:
        return "the only program"
    distinct = np.unique(programs)
    names = [call.label(program) for program in distinct[:3]]
    if len(distinct) == 1:
        return f"program {names[0]}"
    last = f"{len(distinct) - 3:,} more" if len(distinct) > 3 else names.pop()
    return f"programs {', '.join(names)} and {last}"


def _overlap_is_harmless(call: Call, footprint: Footprint) -> bool:
    """Whether programs that overlap provably write equal values, as `indrnn`'s last block does.

    They do if the body is pointwise, never reads an output, and works on one window of
    the last axis, and perhaps the first, at positions on the other axes that its position
    in the output fixes.
    """
    if call.has_blocks or not footprint.pointwise or footprint.opaque:
        return False
    inputs = [i for i, operand in enumerate(call.operands) if not operand.is_output]
    if call.aliases or any(a.reads and a.operand not in inputs for a in footprint.accesses):
        return False
    count = len(call.programs)
    live = [access for access in footprint.accesses if len(access.local)]
    if any((np.bincount(a.local.program) != len(a.local) // count).any() for a in live):
        return False
    if any(len(a.local) % count or not a.local.low.shape[1] for a in live):
        return False
    spans = [np.stack([a.local.low, a.local.high], -1) for a in live]
    spans = [span.reshape(count, -1, *span.shape[1:]) for span in spans]  # Program, turn, axis, end
    ends = [-1, 0] if min(span.shape[2] for span in spans) > 1 else [-1]
    agreed = [i for i in ends if all((s[:, :, i] == spans[0][:, :1, i]).all() for s in spans)]
    if -1 not in agreed:
        return False
    window = spans[0][:, 0, agreed].reshape(count, -1)
    everything = np.hstack([np.delete(span, agreed, 2).reshape(count, -1) for span in spans])
    _, family = np.unique(everything, axis=0, return_inverse=True)
    if len(np.unique(np.c_[family, window], axis=0)) < count:
        return False  # Two programs do the very same work, which nobody intends.
    # Programs of one family differ in their window alone. Different families must not meet.
    for index, operand in enumerate(call.operands):
        writes = [a for a in live if a.operand == index and a.writes]
        boxes = in_array(writes, call.starts(operand))
        if Cover(Boxes(family[boxes.program], boxes.low, boxes.high), operand.shape).shared.any():
            return False
    return True


def tpu_clashes(call: Call, blocks: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of rows that share a block across a parallel axis, and pairs that come back to one.

    Any other sharing is a TPU's way to accumulate.
    """
    _, which = np.unique(blocks.low, axis=0, return_inverse=True)
    order = np.argsort(which, kind="stable")
    pairs = np.c_[order[:-1], order[1:]][which[order][1:] == which[order][:-1]]
    ids = call.programs[blocks.program][:, call.parallel_axes]
    across = (ids[pairs[:, 0]] != ids[pairs[:, 1]]).any(axis=1)
    return pairs[across], pairs[~across & (pairs[:, 1] - pairs[:, 0] > 1)]


def _why_astray(operand: Operand, starts: np.ndarray) -> str:
    """The likeliest mistake in an index map that leaves its array."""
    axis = int(((starts < 0) | (starts >= operand.shape)).any(axis=0).argmax())
    size, length = operand.block[axis], operand.shape[axis]
    indices, blocks = starts[:, axis] // size, -(-length // size)
    if size > 1 and not (indices % size).any():
        return (
            "An index map returns block indices, which Pallas multiplies by the block shape: "
            "return `i`, not `i * size`."
        )
    if blocks == 1:
        return f"Axis {axis} of that array holds only one block, so the map must return 0 there."
    return (
        f"Axis {axis} of that array holds blocks 0 to {blocks - 1}, and the map returns "
        f"{indices.min()} to {indices.max()}. Check the map, and keep the grid to "
        "`pl.cdiv(length, size)`."
    )


def _where_the_map_is(operand: Operand) -> str:
    if operand.mapping is None:
        return ""
    source = jaxprs.opened(operand.mapping.index_map_jaxpr)[0].debug_info
    line = readers_line(source.func_filename, source.func_lineno)
    return f" The map is on {line}." if line else ""


class Examination:
    """The checks on one operand or scratch buffer. With no footprint, only blocks are judged."""

    def __init__(self, call: Call, index: int, footprint: Footprint | None) -> None:
        self.call, self.index, self.footprint = call, index, footprint
        self.operand = (footprint.refs if footprint else call.operands)[index]
        self.name = f"`{self.operand.name}`"
        self.starts = call.starts(self.operand)
        self.blocks = Boxes(
            np.arange(len(self.starts)), self.starts, self.starts + self.operand.block
        )
        self.astray = self.blocks.miss(self.operand.shape)
        self.accesses = [a for a in footprint.accesses if a.operand == index] if footprint else []
        self.certain = [access for access in self.accesses if access.certain]
        self.writes_known = footprint is not None and index not in footprint.opaque_writes

    def _who(self, programs: np.ndarray) -> str:
        return name_programs(self.call, programs)

    def _touched(self, accesses: Sequence[Access]) -> Boxes:
        return in_array(accesses, self.starts)

    def out_of_bounds(self) -> Iterator[Finding]:
        shape, block = self.operand.shape, self.operand.block
        if len(astray := self.blocks[self.astray]):
            yield Finding(
                "out_of_bounds",
                f"The index map of {self.name} sends {self._who(astray.program)} outside its "
                f"array of shape {shape}, starting with `{astray.region(0)}`. "
                f"{_why_astray(self.operand, self.starts)}{_where_the_map_is(self.operand)}",
            )
        for access in self.certain:
            if len(bad := access.local[access.local.leave(block)]):
                kept = ~np.array(self.operand.squeezed, bool)
                where = Boxes(bad.program, bad.low[:, kept], bad.high[:, kept]).region(0)
                yield Finding(
                    "out_of_bounds",
                    f"The kernel {'writes' if access.writes else 'reads'} "
                    f"`{self.operand.name}{where}`, but that Ref has shape "
                    f"{self.operand.ref_shape} ({self._who(bad.program)}). A computed index does "
                    "not wrap or clamp on a device. Keep it in range, carry the previous step in "
                    "the loop, or guard the access with `pl.when`.",
                )
                return

    def overhang(self, backend: str) -> Iterator[Finding]:
        in_block = [a for a in self.certain if not a.local.leave(self.operand.block).any()]
        touched = self._touched(in_block)
        if len(bad := touched[touched.leave(self.operand.shape) & ~self.astray[touched.program]]):
            yield Finding(
                "overhang",
                f"The blocks of {self.name} hang over the edge of its array of shape "
                f"{self.operand.shape}, and no mask stops {self._who(bad.program)} from going "
                f"there, as in `{bad.region(0)}`. {_OVERHANG[backend]}",
            )

    def gap(self) -> Iterator[Finding]:
        if not self.operand.is_output or self.index in self.call.aliases:
            return
        shape = self.operand.shape
        written = self._touched([a for a in self.accesses if a.writes])
        cover = Cover(written if self.writes_known else self.blocks, shape)
        if len(holes := cover.cells(cover.count == 0)):
            holders = self.blocks.program[self.blocks.contain(holes.low[0])]
            fix = (
                f"It lies in the Ref of {self._who(holders)}, so check the indices and "
                "conditions of the stores, and that the grid is large enough."
                if len(holders)
                else "No program's block covers it. Size the grid with `pl.cdiv`, not `//`, "
                "and check that the index map reaches every block."
            )
            yield Finding(
                "gap",
                f"Nothing writes {volume(holes):,} of the {math.prod(shape):,} elements of "
                f"{self.name}, such as `{holes.region(0)}`, so they hold whatever was in "
                f"memory. {fix}",
            )

    def _read_through_alias(self) -> list[Boxes]:
        """An input and an output in `input_output_aliases` are one memory."""
        if self.index not in self.call.aliases:
            return []
        twin = Examination(self.call, self.call.aliases[self.index], self.footprint)
        return [twin._touched(twin.certain)]

    def gpu_race(self) -> Iterator[Finding]:
        if self.footprint is None or all(a.atomic for a in self.certain):
            return
        writes = self._touched([a for a in self.certain if a.writes])
        if not len(writes):
            return
        touched = Boxes.join(
            [self._touched(self.certain), *self._read_through_alias()], len(self.operand.shape)
        )
        cover = Cover(touched, self.operand.shape, writes)
        contested = cover.shared & (Cover(writes, self.operand.shape, touched).count > 0)
        if not contested.any() or _overlap_is_harmless(self.call, self.footprint):
            return
        cells = cover.cells(contested)
        writers, users = (np.unique(b.program[b.contain(cells.low[0])]) for b in (writes, touched))
        clash = f"is written by {self._who(writers)}"
        if len(writers) == 1:
            clash += f" and read by {self._who(np.setdiff1d(users, writers))}"
            if self.index in self.call.aliases:
                clash += ", since `input_output_aliases` makes it one memory with an input"
        yield Finding(
            "race",
            f"Programs meet at {volume(cells):,} elements of {self.name}. The first, "
            f"`{region(cells.low[0], cells.low[0] + 1)}`, {clash}. A GPU runs programs at once, "
            "in no order. Give each program its own part of the output, and do sums and other "
            "chains in a loop inside one program.",
        )

    def tpu_race(self) -> Iterator[Finding]:
        if not self.operand.is_output or self.operand.memory_space in ("any", "hbm"):
            return
        blocks = self.blocks[~self.astray]
        for pairs, why in zip(tpu_clashes(self.call, blocks), _CLASHES, strict=True):
            if len(pairs):
                where = f"In {self.name}, the block `{blocks.region(pairs[0, 0])}`"
                yield Finding(
                    "race", f"{where} goes to {self._who(blocks.program[pairs[0]])}. {why}"
                )

    def doubts(self) -> Iterator[Finding]:
        unsure = [access for access in self.accesses if not access.certain]
        if self.footprint and self.index in self.footprint.opaque:
            yield unanalysed(self.name, self.footprint.opaque[self.index])
        elif self._touched(unsure).leave(self.operand.shape).any() or any(
            a.writes or self.operand.is_output or a.local.leave(self.operand.block).any()
            for a in unsure
        ):
            yield unanalysed(self.name, "data decides whether some of it is touched")


def examine(call: Call, footprint: Footprint | None, backend: str) -> Iterator[tuple[str, Finding]]:
    """Each fault, with the name of the Ref that has it."""
    for index, ref in enumerate(footprint.refs if footprint else call.operands):
        found: list[Finding] = []
        try:
            exam = Examination(call, index, footprint)
            found += (*exam.out_of_bounds(), *exam.gap())
            if backend == "mosaic_tpu":
                found += exam.tpu_race()
            elif index < len(call.operands):  # On a GPU, each program has its own scratch memory.
                found += (*exam.overhang(backend), *exam.gpu_race())
            found += exam.doubts()
        except CannotTell as reason:
            found.append(unanalysed(f"`{ref.name}`", reason))
        yield from ((ref.name, finding) for finding in found)
