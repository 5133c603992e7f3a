"""Execute one PTX kernel with NumPy, all the threads of the launch in step."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pallas_lab.compilers.emulator import arithmetic, warp
from pallas_lab.compilers.emulator.arithmetic import LOGIC, TYPES, U64, bits, width
from pallas_lab.compilers.emulator.errors import Fault, Unsupported
from pallas_lab.compilers.emulator.memory import (
    GlobalMemory,
    LocalMemory,
    StoresWhatItLoaded,
    address_of,
    addresses,
    unpacked,
)
from pallas_lab.compilers.emulator.parse import Instruction, elements, parse
from pallas_lab.compilers.emulator.shared import SHARED_WINDOW, SharedMemory
from pallas_lab.compilers.emulator.threads import Threads
from pallas_scan.hardware import GRID_LIMITS, SECTOR, WARP, Device

_MAX_THREADS = 1024
_JUMPS = ("bra", "ret", "exit")
_FENCES = ("fence", "membar", "griddepcontrol")  # They order nothing between warps by themselves.
# Features that the emulator lacks, by the PTX opcode or modifier that uses them.
_LACKING = {
    **dict.fromkeys(("bulk", "mbarrier", "tensormap"), "TMA and its barriers"),
    **dict.fromkeys(("atom", "red"), "atomics"),
    "wgmma": "wgmma",
    "const": "constant memory",
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """PTX, and how it is launched. Every parameter is a pointer."""

    ptx: str = dataclasses.field(repr=False)
    grid: tuple[int, ...] = (1, 1, 1)
    block: tuple[int, ...] = (1, 1, 1)
    shared_bytes: int = 0
    parameters: tuple[int, ...] | None = None  # The buffer behind each, if they are not in order.
    names: tuple[str, ...] = ()  # Of the buffers.
    scratch: Mapping[str, range] = dataclasses.field(default_factory=dict)  # In shared memory.


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The bytes that passed between one array and the cores."""

    moved: int  # In whole sectors, each time that a warp asks.
    needed: int  # Each byte that is loaded counts once, and so does each that is stored.


@dataclasses.dataclass(frozen=True)
class Launch:
    """What one launch did."""

    name: str
    instructions: int  # Each counts once, however many threads take it together.
    sectors: int  # The 32-byte pieces of global memory that it touched, warp by warp.
    bank_conflicts: int = 0  # Turns at shared memory beyond the fewest possible, over all warps.
    barriers: int = 0  # The most that one program passes.
    arrays: dict[str, Traffic] = dataclasses.field(default_factory=dict, hash=False)


def _smallest_access(instructions: Sequence[Instruction]) -> int:
    """In bytes. Races are tracked in cells of this size, which every access covers whole."""
    sizes = [16]  # A row of `ldmatrix`, and the widest access.
    for instruction in instructions:
        op, operands = instruction.op, instruction.operands
        if op in ("ld", "st") and not {"param", "local"} & set(instruction.modifiers):
            registers = elements(operands[0 if op == "ld" else 1])
            sizes.append(len(registers) * TYPES[instruction.types[-1]].itemsize)
        elif op == "cp" and len(operands) > 2 and "bulk" not in instruction.modifiers:
            sizes.append(int(operands[2], 0))
    return min(sizes)


class _Machine:
    def __init__(self, kernel: Kernel, buffers: Sequence[np.ndarray], watched: set[int]) -> None:
        self.code = code = parse(kernel.ptx)
        self.names = kernel.names or [f"array {i}" for i in range(len(buffers))]
        tables = [np.frombuffer(table, "u1") for table in code.tables.values()]
        symbols = dict.fromkeys((*code.shared_symbols, *code.local_symbols), 0)
        symbols |= {name: address_of(i) for i, name in enumerate(code.tables, len(buffers))}
        self.threads = Threads(kernel.grid, kernel.block, symbols)
        cell = _smallest_access(code.instructions)
        self.memory = GlobalMemory(
            self.threads, [*buffers, *tables], [*self.names, *code.tables], cell, watched
        )
        self.shared = SharedMemory(self.threads, kernel.shared_bytes, cell, kernel.scratch)
        self.local = LocalMemory(self.threads.count, sum(code.local_symbols.values()))
        self.parameters = kernel.parameters or range(len(buffers))
        self.rules: dict[str, Callable[[Instruction], None]] = {
            **dict.fromkeys(arithmetic.OPS, self.calculate),
            **dict.fromkeys(_FENCES, lambda instruction: None),
            **dict.fromkeys(("bar", "barrier"), self.barrier),
            "madc": self.multiply_with_carry,
            "ld": self.load,
            "st": self.store,
            "cp": self.copy,
            "mov": self.move,
            "cvt": self.convert,
            "cvta": self.convert_address,
            "selp": self.select,
            "setp": self.compare,
            "trap": self.trap,
            "elect": functools.partial(warp.elect, self.threads),
            "shfl": functools.partial(warp.shuffle, self.threads),
            "mma": functools.partial(warp.multiply_matrices, self.threads),
            "ldmatrix": functools.partial(warp.load_matrices, self.threads, shared=self.shared),
            "stmatrix": functools.partial(warp.store_matrices, self.threads, shared=self.shared),
        }

    def inputs(self, instruction: Instruction) -> list[np.ndarray]:
        return [self.threads.read(operand) for operand in instruction.operands[1:]]

    def space(self, instruction: Instruction, address: np.ndarray) -> Any:
        if "local" in instruction.modifiers:
            return self.local
        if "global" in instruction.modifiers:
            return self.memory
        in_shared = "shared" in instruction.modifiers or (address >= SHARED_WINDOW).all()
        return self.shared if in_shared else self.memory

    def load(self, instruction: Instruction) -> None:
        registers, source = elements(instruction.operands[0]), instruction.operands[1]
        if "param" in instruction.modifiers:
            buffer = self.parameters[int(source.strip("[]").rpartition("_")[2])]
            self.threads.write(registers[0], address_of(buffer))
            return
        dtype, address = TYPES[instruction.types[-1]], addresses(self.threads, source)
        size = len(registers) * dtype.itemsize
        data = self.space(instruction, address).load(self.threads, address, size)
        columns = data.view(dtype if dtype.kind == "i" else f"u{dtype.itemsize}").T
        for register, column in zip(registers, columns, strict=True):
            self.threads.write(register, arithmetic.extended(column))

    def store(self, instruction: Instruction) -> None:
        address = addresses(self.threads, instruction.operands[0])
        unit = f"u{TYPES[instruction.types[-1]].itemsize}"
        columns = [self.threads.read(r).astype(unit) for r in elements(instruction.operands[1])]
        data = np.stack(columns, 1).view("u1")
        self.space(instruction, address).store(self.threads, address, data)

    def copy(self, instruction: Instruction) -> None:
        """`cp.async` from global to shared memory, and the instructions that wait for it."""
        kind = instruction.modifiers[1]
        if kind in ("commit_group", "wait_all"):
            self.shared.commit(self.threads)
        if kind in ("wait_group", "wait_all"):
            self.shared.wait(self.threads, int((*instruction.operands, "0")[0], 0))
        if len(instruction.operands) < 2:
            return
        threads, (target, source, count, *optional) = self.threads, instruction.operands
        size, everyone = int(count, 0), threads.active
        wanted = np.full(len(everyone), size)
        if optional and optional[0].startswith("%p"):  # A predicate that says to read nothing.
            wanted[threads.read(optional[0]) == 1] = 0
        elif optional:
            wanted = threads.read(optional[0])
        if not np.isin(wanted, (0, size)).all():
            raise Unsupported("a partial cp.async")
        data, threads.active = np.zeros((len(everyone), size), "u1"), everyone[wanted > 0]
        if len(threads.active):
            data[wanted > 0] = self.memory.load(threads, addresses(threads, source), size)
        threads.active = everyone
        self.shared.start_copy(threads, addresses(threads, target), data)

    def barrier(self, instruction: Instruction) -> None:
        threads, (_, *count) = self.threads, instruction.operands
        if "arrive" in instruction.modifiers or "cluster" in instruction.modifiers:
            raise Unsupported("this form of barrier")
        size = int(threads.read(count[0])[0]) if count else threads.per_program
        if "warp" not in instruction.modifiers and (size > WARP or not count):
            for memory in (self.shared, self.memory):
                memory.ledger.barrier(threads, of_all=size == threads.per_program)
            threads.barriers[threads.program] += 1

    def multiply_with_carry(self, instruction: Instruction) -> None:
        """`mad.lo.cc.u32` and `madc.hi.u32`, with which `sin` reduces a large angle."""
        if instruction.types != ["u32"]:
            raise Unsupported(f"this form of {instruction.op}")
        a, b, c = (bits(raw, "u32") for raw in self.inputs(instruction))
        total = bits(a * b >> U64(32 * ("hi" in instruction.modifiers)), "u32") + c
        if instruction.op == "madc":
            total += self.threads.read("%carry")
        if "cc" in instruction.modifiers:
            self.threads.write("%carry", total >> U64(32))
        self.threads.write(instruction.operands[0], bits(total, "u32"))

    def move(self, instruction: Instruction) -> None:
        """Copy a register, pack several into one, or unpack one into several."""
        kind, (targets, sources) = instruction.types[-1], map(elements, instruction.operands)
        size = 1 if kind == "pred" else width(kind)
        whole, part = np.zeros(len(self.threads.active), U64), size // len(sources)
        for i, source in enumerate(sources):
            whole |= (self.threads.read(source) & U64(2**part - 1)) << U64(i * part)
        part = size // len(targets)
        for i, target in enumerate(targets):
            self.threads.write(target, whole >> U64(i * part) & U64(2**part - 1))

    def convert(self, instruction: Instruction) -> None:
        if len(instruction.types) != 2:
            raise Unsupported("this form of cvt")
        to, source = instruction.types
        result = arithmetic.convert(instruction.modifiers, to, source, self.inputs(instruction))
        self.threads.write(instruction.operands[0], result)

    def convert_address(self, instruction: Instruction) -> None:
        (address,) = self.inputs(instruction)
        if "shared" in instruction.modifiers:
            window = 0 if "to" in instruction.modifiers else SHARED_WINDOW
            address = bits(address, "b32") + U64(window)
        self.threads.write(instruction.operands[0], address)

    def select(self, instruction: Instruction) -> None:
        yes, no, condition = self.inputs(instruction)
        self.threads.write(instruction.operands[0], np.where(condition, yes, no))

    def compare(self, instruction: Instruction) -> None:
        """Of two results, the second is for a pair's high halves, or else the opposite."""
        (how, combine, *_), kind = instruction.modifiers, instruction.types[-1]
        a, b, *other = self.inputs(instruction)
        first = arithmetic.compare(how, kind.removesuffix("x2"), a, b)
        second = ~first
        if kind.endswith("x2"):
            second = arithmetic.compare(how, kind[:-2], a >> U64(16), b >> U64(16))
        registers = instruction.operands[0].split("|")
        for register, holds in zip(registers, (first, second), strict=False):
            result = LOGIC[combine](holds.astype(U64), other[0]) if other else holds
            self.threads.write(register, result)

    def calculate(self, instruction: Instruction) -> None:
        op, modifiers = instruction.op, instruction.modifiers
        if op == "mad" and "cc" in modifiers:
            return self.multiply_with_carry(instruction)
        inputs = self.inputs(instruction)
        match instruction.types:
            case [kind]:
                pass
            case ["f32" as kind, "f16" | "bf16" as half]:  # Blackwell's mixed-precision form.
                inputs[:-1] = [arithmetic.convert((), kind, half, [raw]) for raw in inputs[:-1]]
            case _:
                raise Unsupported(f"this form of {op}")
        result = arithmetic.calculate(op, modifiers, kind, inputs)
        self.threads.write(instruction.operands[0], result)

    def trap(self, instruction: Instruction) -> None:
        raise Fault(f"In {self.threads.name(0)}, the kernel traps")

    def refuse_what_is_lacking(self) -> None:
        for instruction in self.code.instructions:
            for word in _LACKING.keys() & {instruction.op, *instruction.modifiers}:
                raise Unsupported(f"the emulator lacks {_LACKING[word]}, at `{instruction.text}`")

    def step(self, instruction: Instruction) -> None:
        try:
            if instruction.op not in self.rules:
                raise Unsupported(f"the instruction {instruction.op}")
            self.rules[instruction.op](instruction)
        except Fault as fault:
            raise Fault(f"{fault}, at {instruction.place}.") from None
        except Unsupported as lack:
            raise Unsupported(f"the emulator lacks {lack}, at `{instruction.text}`") from None

    def run(self, most: float) -> int:
        """Always advance the threads that are furthest behind, so that branches meet again."""
        threads, end, executed = self.threads, len(self.code.instructions), 0
        counters = np.zeros(threads.count, "i4")
        while (now := counters.min()) < end:
            instruction, here = self.code.instructions[now], counters == now
            counters += here
            threads.active = np.flatnonzero(here)
            if instruction.guard:
                threads.active = threads.active[threads.read(instruction.guard) & U64(1) == 1]
            if not len(threads.active):
                continue
            executed += 1
            if executed > most:
                raise Unsupported(f"the launch takes more than {most:,.0f} instructions")
            if instruction.op == "bra":
                counters[threads.active] = self.code.labels[instruction.operands[0]]
            elif instruction.op in _JUMPS:
                counters[threads.active] = end
            else:
                self.step(instruction)
        return executed


def check_limits(kernel: Kernel, device: Device) -> None:
    """Raise `Fault` for a launch that the device's driver would refuse."""
    if kernel.shared_bytes > device.local_bytes:
        raise Fault(f"{device.name} cannot give {kernel.shared_bytes:,} bytes of shared memory")
    if any(n > most for n, most in zip(kernel.grid, GRID_LIMITS, strict=True)):
        raise Fault(f"{device.name} cannot launch a grid of {kernel.grid}")
    if math.prod(kernel.block) > _MAX_THREADS:
        raise Fault(f"{device.name} cannot launch {math.prod(kernel.block):,} threads a program")


def execute(
    kernel: Kernel,
    buffers: Sequence[np.ndarray],
    device: Device,
    *,
    most_instructions: float = math.inf,
) -> tuple[list[np.ndarray], Launch]:
    """Launch a kernel on copies of the buffers, and return them as it leaves them.

    Raises:
        Fault: The device would refuse the launch, trap, or give an undefined result.
        Unsupported: The emulator lacks an instruction, or `most_instructions` were not enough.
    """
    check_limits(kernel, device)
    watched: set[int] = set()
    while True:
        machine = _Machine(kernel, buffers, watched)
        machine.refuse_what_is_lacking()
        try:
            with np.errstate(all="ignore"):
                executed = machine.run(most_instructions)
            break
        except StoresWhatItLoaded as found:
            watched.add(found.array)
    after = [unpacked(machine.memory.contents(i), buffer) for i, buffer in enumerate(buffers)]
    sectors = machine.memory.sectors[: len(buffers)].tolist()
    arrays = {
        name: Traffic(SECTOR * sectors[number], machine.memory.needed(number))
        for number, name in enumerate(machine.names)
        if sectors[number]
    }
    waits = machine.shared.bank_conflicts, int(machine.threads.barriers.max())
    return after, Launch(machine.code.name, executed, sum(sectors), *waits, arrays)
