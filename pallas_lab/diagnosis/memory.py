"""Faults in who touches what: out_of_bounds, overhang, gap and race."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from pallas_lab.diagnosis.analysis.boxes import Boxes, Cover, region, volume
from pallas_lab.diagnosis.analysis.footprint import Access, Footprint, in_array
from pallas_lab.diagnosis.analysis.launches import Call, CannotTell, Operand
from pallas_lab.diagnosis.analysis.touches import COPIES
from pallas_lab.diagnosis.findings import Finding, unanalysed
from pallas_lab.diagnosis.mistakes import why_never_stored
from pallas_lab.diagnosis.overlaps import is_harmless
from pallas_lab.diagnosis.source import readers_line
from pallas_scan import jaxprs

_OVERHANG = "A GPU can then touch the next row or another array, so pad the array to whole blocks."

_INDEX_IN_RANGE = "A device does not wrap or clamp an index, so keep it in range."
_IN_A_LOOP = " A loop can carry the previous step. Or guard the access with `pl.when`."
_SLIDE = " Slide the last block back to end at the edge, with `jnp.minimum`, or pad the array."
_COPY_IN_RANGE = "This copy must lie inside its array, so pad the array to whole blocks."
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


def _why_astray(shape: Sequence[int], block: Sequence[int], starts: np.ndarray) -> str:
    """The likeliest mistake in an index map that leaves its array."""
    axis = int(((starts < 0) | (starts >= shape)).any(axis=0).argmax())
    size, length = int(block[axis]), shape[axis]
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


def _the_kernel_does(access: Access) -> str:
    subject = f"On {access.line}, the kernel" if access.line else "The kernel"
    return f"{subject} {'writes' if access.writes else 'reads'}"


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
        self.accesses = footprint.of(index) if footprint else []
        self.certain = [access for access in self.accesses if access.certain]
        self.writes_known = footprint is not None and index not in footprint.opaque_writes

    def _who(self, programs: np.ndarray) -> str:
        return name_programs(self.call, programs)

    def _touched(self, accesses: Sequence[Access]) -> Boxes:
        return in_array(accesses, self.starts)

    def _is_written_by(self, programs: np.ndarray) -> bool:
        """Whether these programs, given as a mask, write all of this output between them."""
        written = self._touched([access for access in self.accesses if access.writes])
        return bool(Cover(written[programs[written.program]], self.operand.shape).count.all())

    def _blame_the_grid(self, astray: np.ndarray) -> str | None:
        """Advice, if the programs that stray are just the last ones along the grid's axes."""
        call = self.call
        is_sound = ~np.isin(np.arange(len(call.programs)), astray)
        fits = tuple(map(int, call.programs[is_sound].max(axis=0, initial=-1) + 1))
        if not is_sound.any() or math.prod(fits) != is_sound.sum():
            return None
        outputs = (i for i, operand in enumerate(call.operands) if operand.is_output)
        if all(Examination(call, i, self.footprint)._is_written_by(is_sound) for i in outputs):
            return f"The grid {call.grid} is too large: a grid of {fits} writes the whole result."
        return (
            f"Only the first {fits} programs of the grid {call.grid} stay in range, so check the "
            f"grid as well as the index. {_INDEX_IN_RANGE}"
        )

    def out_of_bounds(self) -> Iterator[Finding]:
        shape, block = self.operand.shape, self.operand.block
        if len(astray := self.blocks[self.astray]):
            yield Finding(
                "out_of_bounds",
                f"The index map of {self.name} sends {self._who(astray.program)} outside its "
                f"array of shape {shape}, starting with `{astray.region(0)}`. "
                f"{_why_astray(shape, block, self.starts)}{_where_the_map_is(self.operand)}",
            )
        steps = Boxes.join([a.local for a in self.certain if a.pipelined], len(shape))
        if len(astray := steps[steps.miss(block)]):
            size = (steps.high - steps.low).max(axis=0)
            yield Finding(
                "out_of_bounds",
                f"The index map of a pipeline takes `{self.operand.name}{astray.region(0)}`, which "
                f"is outside its shape {block} ({self._who(astray.program)}). "
                f"{_why_astray(block, size, steps.low)}",
            )
            return
        for access in self.certain:
            local = access.local
            wholly = ((local.high <= 0) | (local.low >= block)).any(axis=1)
            if len(bad := local[wholly if access.clips else local.leave(block)]):
                kept = ~np.array(self.operand.squeezed, bool)
                where = Boxes(bad.program, bad.low[:, kept], bad.high[:, kept]).region(0)
                before_start = (local.low < 0).any()
                fix = _INDEX_IN_RANGE
                if not wholly.any() and not before_start:  # It only hangs over the end.
                    fix = _COPY_IN_RANGE if access.primitive in COPIES else fix + _SLIDE
                elif before_start and access.reads and self.call.primitives & {"scan", "while"}:
                    fix += _IN_A_LOOP
                who = f" ({self._who(bad.program)})" if self.call.grid else ""
                if wholly.any() and not before_start:
                    fix = self._blame_the_grid(bad.program) or fix
                yield Finding(
                    "out_of_bounds",
                    f"{_the_kernel_does(access)} `{self.operand.name}{where}`, but that Ref has "
                    f"shape {self.operand.ref_shape}{who}. {fix}",
                )
                return
            if len(bad := local[access.strays]):
                yield Finding(
                    "out_of_bounds",
                    f"{_the_kernel_does(access)} `{self.operand.name}{bad.region(0)}` "
                    f"({self._who(bad.program)}) through a `.at[...]` of it that does not reach "
                    f"so far. {_INDEX_IN_RANGE}",
                )
                return

    def overhang(self) -> Iterator[Finding]:
        in_block = [a for a in self.certain if not a.local.leave(self.operand.block).any()]
        touched = self._touched(in_block)
        if len(bad := touched[touched.leave(self.operand.shape) & ~self.astray[touched.program]]):
            sizes, fix = list(zip(self.operand.shape, self.operand.block, strict=True)), _OVERHANG
            if thin := [axis for axis, (n, block) in enumerate(sizes) if n == 1 < block]:
                fix = f"Axis {thin[0]} of that array has size 1, so its block must too."
            yield Finding(
                "overhang",
                f"The blocks of {self.name} hang over the edge of its array of shape "
                f"{self.operand.shape}, and no mask stops {self._who(bad.program)} from going "
                f"there, as in `{bad.region(0)}`. {fix}",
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
            if self.writes_known and not any(access.writes for access in self.accesses):
                is_shared = self.operand.is_whole and len(self.call.programs) > 1
                fix = why_never_stored(self.call.body, self.operand.name, is_shared=is_shared)
            elif not self.call.grid and not self.call.primitives & {*COPIES}:
                fix = "Every element needs a store, so check the indices of yours."
            elif any(access.pipelined for access in self.accesses):
                fix = (
                    "No step of a pipeline covers it. Size its grid and the kernel's with "
                    "`pl.cdiv`, not `//`, and check that the index map reaches every block."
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

    def _meeting(self, actor: np.ndarray, sheet: np.ndarray | None = None) -> str | None:
        """Where programs meet at an element that one of them writes, in words.

        Programs with the same `actor` take turns. Those on different sheets have their own copy.
        """
        if self.footprint is None or all(a.atomic for a in self.certain):
            return None
        shape = self.operand.shape
        writes = self._touched([a for a in self.certain if a.writes])
        if not len(writes):
            return None
        touched = Boxes.join([self._touched(self.certain), *self._read_through_alias()], len(shape))
        plain = self._touched([a for a in self.certain if not a.atomic])
        writes, touched, plain = (
            dataclasses.replace(b, program=actor[b.program]) for b in (writes, touched, plain)
        )
        if sheet is not None:
            shape = (sheet.max() + 1, *shape)
            writes, touched, plain = (
                Boxes(
                    b.program, np.c_[sheet[b.program], b.low], np.c_[sheet[b.program] + 1, b.high]
                )
                for b in (writes, touched, plain)
            )
        cover = Cover(touched, shape, writes, plain)
        contested = cover.shared & (Cover(writes, shape, touched, plain).count > 0)
        if any(access.atomic for access in self.certain):  # Atomics do not race with each other.
            contested &= Cover(plain, shape, touched, writes).count > 0
        if not contested.any():
            return None
        cells = cover.cells(contested)
        writers, users = (np.unique(b.program[b.contain(cells.low[0])]) for b in (writes, touched))
        clash = f"is written by {self._who(writers)}"
        if len(writers) == 1:
            clash += f" and read by {self._who(np.setdiff1d(users, writers))}"
            if self.index in self.call.aliases:
                clash += ", since `input_output_aliases` makes it one memory with an input"
        first = cells.low[0, sheet is not None :]
        return (
            f"More than one program touches {volume(cells):,} elements of {self.name}. The first, "
            f"`{region(first, first + 1)}`, {clash}."
        )

    def _race(self, meeting: str | None, fix: str) -> Iterator[Finding]:
        if meeting and "semaphore_wait" in self.call.primitives:
            yield unanalysed(self.name, "programs share it, and may take turns by a semaphore")
        elif meeting:
            yield Finding("race", f"{meeting} {fix}")

    def _only_slides(self) -> bool:
        """Whether nothing loads this output, and programs meet only where a block slid back."""
        if self.index in self.call.aliases or any(a.reads for a in self.accesses):
            return False
        boxes, shape = self._touched(self.certain), self.operand.shape
        size = boxes.high - boxes.low
        back = np.where(boxes.high == shape, -boxes.low % np.maximum(size, 1), 0)
        unslid = Boxes(boxes.program, boxes.low + back, boxes.high)
        return not Cover(unslid, shape).shared.any()

    def gpu_race(self) -> Iterator[Finding]:
        call = self.call
        actor = np.arange(len(call.programs))
        if call.threads_cooperate:  # Count them as one. `_waits` reports them as unanalysed.
            actor -= actor % call.threads
        meeting = self._meeting(actor)
        if not (meeting and self.footprint) or is_harmless(call, self.footprint):
            return
        if self._only_slides():
            why = "its last block slides back, which is harmless only if both store equal values"
            yield unanalysed(self.name, why)
        else:
            yield from self._race(
                meeting,
                "A GPU runs programs at once, in no order. Give each program its own part of the "
                "output, and do sums and other chains in a loop inside one program. To add to a "
                "shared total, use `plgpu.atomic_add`, and no plain load or store of it.",
            )

    def warpgroup_race(self) -> Iterator[Finding]:
        call = self.call
        if self.operand.memory_space == "smem" and call.threads > 1 and not call.threads_cooperate:
            actor = np.arange(len(call.programs))
            yield from self._race(
                self._meeting(actor, actor // call.threads),
                "The warpgroups of a block share its memory, and run at once. Give each its own "
                "part, or let them take turns at a `plgpu.Barrier`.",
            )

    def tpu_race(self) -> Iterator[Finding]:
        is_local = self.index >= len(self.call.operands) or self.operand.is_copied
        if is_local and not self.operand.is_output:
            return
        clashes = list(self._block_clashes()) if self.operand.is_copied else []
        yield from clashes
        # Comparing blocks misses a race if the kernel copies by hand, or the output aliases an
        # input.
        if not clashes and (not self.operand.is_copied or self.index in self.call.aliases):
            cores = self.call.programs[:, self.call.parallel_axes]
            _, first, which = np.unique(cores, axis=0, return_index=True, return_inverse=True)
            yield from self._race(
                self._meeting(first[which]),
                "They may run on two cores at once. Give each its own part, or mark the axis that "
                'they differ on `"arbitrary"` in `dimension_semantics`.',
            )

    def _block_clashes(self) -> Iterator[Finding]:
        blocks = self.blocks[~self.astray]
        for pairs, why in zip(tpu_clashes(self.call, blocks), _CLASHES, strict=True):
            if len(pairs) and self.index in self.call.discarded:
                yield unanalysed(self.name, "it is an output that programs share as scratch memory")
            elif len(pairs):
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


def _stored_twice(footprint: Footprint) -> str | None:
    """The name of a Ref in which the stores of one program overlap."""
    for index, ref in enumerate(footprint.refs):
        stores = Boxes.join([a.local for a in footprint.of(index) if a.writes], len(ref.shape))
        pieces = stores.merged()  # Most overlaps vanish here, and so does most of the work.
        if volume(pieces) < volume(stores):
            return ref.name
        for program in np.flatnonzero(np.bincount(pieces.program) > 1):
            if Cover(pieces[pieces.program == program], ref.block).count.max() > 1:
                return ref.name
    return None


def _waits(call: Call, footprint: Footprint) -> Iterator[Finding]:
    """`emit_pipeline` waits for its own copies. Nothing here follows any other waiting."""
    accesses = footprint.accesses
    multiplied = {a.operand for a in accesses if a.primitive == "wgmma_ref" and not a.writes}
    loaded = {a.operand for a in accesses if a.reads} & {a.operand for a in accesses if a.writes}
    unsafe = getattr(call.equation.params["compiler_params"], "unsafe_no_auto_barriers", False)
    if loaded and unsafe:
        why = "the kernel loads it and stores it with the barriers off, so its threads may race"
        yield unanalysed(f"`{footprint.refs[min(loaded)].name}`", why)
    elif unsafe and (twice := _stored_twice(footprint)):
        why = "a program stores to it twice with the barriers off, so its threads may race"
        yield unanalysed(f"`{twice}`", why)
    elif call.threads_cooperate:
        why = "barriers between warpgroups are not followed"
        yield unanalysed(f"what the warpgroups of `{call.name}` hand to each other", why)
    elif any(a.primitive in COPIES and not a.pipelined for a in accesses):
        why = "only where they go is followed"
        yield unanalysed(f"whether `{call.name}` waits for the copies that it makes by hand", why)
    elif any(a.operand in multiplied and a.writes and not a.pipelined for a in accesses):
        why = "`plgpu.commit_smem` is not followed"
        yield unanalysed(f"whether `wgmma` sees what `{call.name}` stores to shared memory", why)


def examine(
    call: Call, footprint: Footprint | None, on_tpu: bool
) -> Iterator[tuple[int | None, Finding]]:
    """Each fault, with the number of the Ref that has it."""
    for index, ref in enumerate(footprint.refs if footprint else call.operands):
        found: list[Finding] = []
        try:
            exam = Examination(call, index, footprint)
            found += (*exam.out_of_bounds(), *exam.gap())
            if on_tpu:
                found += exam.tpu_race()
            elif index < len(call.operands):
                found += (*exam.overhang(), *exam.gpu_race())
            else:
                found += exam.warpgroup_race()
            found += exam.doubts()
        except CannotTell as reason:
            found.append(unanalysed(f"`{ref.name}`", reason))
        yield from ((index, finding) for finding in found)
    if footprint:
        yield from ((None, doubt) for doubt in _waits(call, footprint))
