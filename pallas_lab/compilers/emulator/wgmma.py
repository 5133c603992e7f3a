"""Hopper's product, in which each warp of a warpgroup works out 16 of the 64 rows."""

from __future__ import annotations

import numpy as np

from pallas_lab.compilers.emulator.arithmetic import TYPES, bits, typed
from pallas_lab.compilers.emulator.errors import Fault, Unsupported
from pallas_lab.compilers.emulator.order import Clocks, Engine, Party
from pallas_lab.compilers.emulator.parse import Instruction, elements
from pallas_lab.compilers.emulator.shared import SharedMemory, swizzled
from pallas_scan.hardware import WARP, WARPGROUP

_DEPTH, _ROWS = 16, 16  # Of one warp's part of one instruction.
_TOGETHER = 8  # Numbers of 16 bits that lie side by side, whatever the swizzle.
_SWIZZLES = np.array([16, 128, 64, 32])  # By the top two bits of a descriptor. 16 stands for none.


def _places(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each of a lane's numbers. It has 2 × 2 of each 16 × 8."""
    lane, i = np.ogrid[:WARP, :count]
    return lane // 4 + i // 2 % 2 * 8, i // 4 * 8 + lane % 4 * 2 + i % 2


def _tiles(
    shared: SharedMemory, party: Party, descriptor: np.ndarray, rows: np.ndarray, transposed: bool
) -> np.ndarray:
    """For each warp, the bits of these rows of a matrix, as (rows, 16).

    A descriptor holds a start, the bytes from one swizzled tile to the next along the contiguous
    axis, those from one group of eight to the next along the other axis, and the swizzle.
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = _SWIZZLES[descriptor >> 62 & 3]
    along, across = np.arange(0, _DEPTH, _TOGETHER)[None, None], rows[:, :, None]
    if transposed:
        along, across = rows[:, None, ::_TOGETHER], np.arange(_DEPTH)[None, :, None]
        if (swizzle == _SWIZZLES[0]).any():
            raise Unsupported("a transposed operand of wgmma that has no swizzle")
    address = start + across // 8 * stride + across % 8 * swizzle
    address = swizzled(address + 2 * along // swizzle * leading + 2 * along % swizzle, swizzle)
    each = party[np.arange(len(address)).repeat(address[0].size)]
    numbers = shared.load(each, address.ravel(), 2 * _TOGETHER).view("u2")
    numbers = numbers.reshape(*address.shape[:2], -1)
    return numbers.swapaxes(1, 2) if transposed else numbers


class Accumulators:
    """The registers that a `wgmma` adds to. They hold its result only after the wait for it."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._started: dict[str, np.ndarray] = {}  # For each warp, when that product started.

    def _set(self, registers: list[str], warps: np.ndarray, when: np.ndarray | int) -> None:
        for register in registers:
            if register not in self._started:
                self._started[register] = np.zeros(len(self._clocks.known), "i4")
            self._started[register][warps] = when

    def follow(self, instruction: Instruction) -> None:
        """LLVM moves accumulators from one name to another, and `ptxas` removes those moves."""
        clocks, (written, read) = self._clocks, instruction.registers
        multiplies = instruction.op == "wgmma" and "mma_async" in instruction.modifiers
        if not multiplies and self._started.keys().isdisjoint((*written, *read)):
            return
        warps = clocks.threads.active_warps
        sources = [self._started[r][warps] for r in read if r in self._started]
        started = np.max(sources, axis=0) if sources else 0
        if instruction.op == "mov":
            self._set(written, warps, started)
            return
        if multiplies:
            self._set(written, warps, clocks.now)
        else:
            self._set([r for r in written if r in self._started], warps, 0)
        running = started > clocks.known[warps, clocks.agent(Engine.WGMMA, warps)]
        if running.any():
            program = clocks.threads.program_name(warps[running][0] // clocks.threads.warps)
            product = clocks.history[np.max(started * running) - 1].place
            what = f"In {program}, an accumulator is read while its `wgmma` may still be running"
            advice = (
                f"That product is at {product}. Read the accumulator with `acc_ref[...]`, which "
                "waits, or first call a `plgpu.wgmma_wait` that covers the product."
            )
            clocks.note(Fault(what, advice))


def execute(clocks: Clocks, shared: SharedMemory, instruction: Instruction) -> None:
    threads, form = clocks.threads, instruction.modifiers[0]
    if form in ("commit_group", "wait_group"):
        clocks.groups(instruction, Engine.WGMMA)
    if form != "mma_async":
        return
    if instruction.types not in (["f32", kind, kind] for kind in ("f16", "bf16")):
        raise Unsupported("wgmma on other types than float16 and bfloat16, with sums in float32")
    totals, left, right, keeps, *options = instruction.operands
    signs, flips = options[:2], [flip == "1" for flip in options[2:]]
    party, results = clocks.party(Engine.WGMMA)[::WARP], elements(totals)

    def descriptor(operand: str) -> np.ndarray:
        return threads.read(operand)[::WARP, None, None].view("i8")

    if left.startswith("{"):
        pairs = np.stack([threads.read(register).astype("u4") for register in elements(left)], 1)
        a = np.zeros((len(party.warp), _ROWS, _DEPTH), "u2")
        a[:, *_places(8)] = pairs.view("u2").reshape(-1, WARP, 8)
    else:
        first = party.thread % threads.per_program % WARPGROUP // WARP * _ROWS
        a = _tiles(shared, party, descriptor(left), first[:, None] + np.arange(_ROWS), flips[0])
    b = _tiles(shared, party, descriptor(right), np.arange(2 * len(results))[None], flips[-1])
    a, b = (x.view(TYPES[instruction.types[1]]).astype("f8") for x in (a, b))
    product = (int(signs[0]) * int(signs[1]) * a @ b.swapaxes(1, 2))[:, *_places(len(results))]
    before = typed(np.stack([threads.read(register) for register in results]), "f32")
    kept = np.where(threads.read(keeps) == 1, before, 0)
    for register, raw in zip(
        results, bits(kept + product.reshape(-1, len(results)).T, "f32"), strict=True
    ):
        threads.write(register, raw)
