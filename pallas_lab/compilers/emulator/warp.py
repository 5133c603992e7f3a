"""The instructions in which the 32 threads of a warp work together."""

from __future__ import annotations

import numpy as np

from pallas_lab.compilers.emulator.arithmetic import TF32_MASK, U64, bits, typed
from pallas_lab.compilers.emulator.errors import Unsupported
from pallas_lab.compilers.emulator.memory import addresses
from pallas_lab.compilers.emulator.order import Clocks
from pallas_lab.compilers.emulator.parse import Instruction, elements
from pallas_lab.compilers.emulator.shared import SharedMemory
from pallas_lab.compilers.emulator.threads import Threads
from pallas_scan.hardware import WARP


def elect(threads: Threads, instruction: Instruction) -> None:
    leader, chosen = instruction.operands[0].split("|")
    threads.write(leader, 0)
    threads.write(chosen, threads.lane == 0)


def shuffle(threads: Threads, instruction: Instruction) -> None:
    """Each lane takes another's value, or keeps its own if that lane is past its segment."""
    results, value, distance, bounds = instruction.operands[:4]
    lane, mode = threads.lane, instruction.modifiers[1]
    by, packed = threads.read(distance).astype("i8") % WARP, threads.read(bounds).astype("i8")
    segment = packed >> 8 & 31
    first = lane & segment
    limit = first | packed & 31 & ~segment
    sources = {"bfly": lane ^ by, "idx": first | by & ~segment, "down": lane + by, "up": lane - by}
    inside = sources[mode] >= limit if mode == "up" else sources[mode] <= limit
    offered = np.zeros(threads.count, U64)
    offered[threads.active] = threads.read(value)
    taken = offered[threads.active - lane + np.where(inside, sources[mode], lane)]
    for register, raw in zip(results.split("|"), (taken, inside), strict=False):
        threads.write(register, raw)


def multiply_matrices(threads: Threads, instruction: Instruction) -> None:
    """`mma.sync`, m16n8k8 or m16n8k16: each warp holds its matrices in fragments."""
    out, kind, *_ = instruction.types or ["", ""]
    known_shape = {"m16n8k8", "m16n8k16"} & set(instruction.modifiers)
    if out != "f32" or kind not in ("f16", "bf16", "tf32") or not known_shape:
        raise Unsupported("this form of mma")
    results, lefts, rights, addends = map(elements, instruction.operands)
    packed = 1 if kind == "tf32" else 2  # Numbers in a register.
    group, place = np.divmod(np.arange(WARP), 4)

    def fragment(register: str, half: int) -> np.ndarray:
        raw = threads.read(register)
        raw = raw & TF32_MASK if kind == "tf32" else raw >> U64(16 * half)
        return typed(raw, kind).astype("f8").reshape(-1, WARP)

    warps = len(threads.active) // WARP
    a, b = np.zeros((warps, 16, 16)), np.zeros((warps, 16, 8))
    for half in range(packed):
        for i, register in enumerate(lefts):
            column = packed * (place + 4 * (i // 2)) + half
            a[:, group + 8 * (i % 2), column] = fragment(register, half)
        for i, register in enumerate(rights):
            b[:, packed * (place + 4 * i) + half, group] = fragment(register, half)
    product, before = a @ b, [typed(threads.read(register), "f32") for register in addends]
    for i, register in enumerate(results):
        mine = product[:, group + 8 * (i // 2), 2 * place + i % 2].ravel()
        threads.write(register, bits(mine + before[i], "f32"))


def load_matrices(clocks: Clocks, shared: SharedMemory, instruction: Instruction) -> None:
    """`ldmatrix`: eight lanes give the rows of each 8 × 8 tile, and every lane gets a pair."""
    threads, registers = clocks.threads, elements(instruction.operands[0])
    gives = threads.lane < 8 * len(registers)
    rows = shared.load(
        clocks.party()[gives], addresses(threads, instruction.operands[1])[gives], 16
    )
    tiles = rows.view("u2").reshape(-1, len(registers), 8, 8)
    if "trans" in instruction.modifiers:
        tiles = np.ascontiguousarray(tiles.swapaxes(2, 3))
    for i, register in enumerate(registers):
        threads.write(register, tiles.view("u4")[:, i].ravel())


def store_matrices(clocks: Clocks, shared: SharedMemory, instruction: Instruction) -> None:
    """`stmatrix`, from Hopper on: the reverse of `ldmatrix`."""
    threads, registers = clocks.threads, elements(instruction.operands[1])
    pairs = [threads.read(register).astype("u4").reshape(-1, WARP) for register in registers]
    tiles = np.stack(pairs, 1).view("u2").reshape(-1, 8, 8)
    if "trans" in instruction.modifiers:
        tiles = np.ascontiguousarray(tiles.swapaxes(1, 2))
    gives, rows = threads.lane < 8 * len(registers), tiles.view("u1").reshape(-1, 16)
    shared.store(clocks.party()[gives], addresses(threads, instruction.operands[0])[gives], rows)
