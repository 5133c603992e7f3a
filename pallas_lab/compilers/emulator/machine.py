"""Execute one PTX kernel with NumPy, with all the threads that are at one instruction in step."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pallas_lab.compilers.emulator import arithmetic, warp, wgmma
from pallas_lab.compilers.emulator.arithmetic import LOGIC, TYPES, U64, bits, width
from pallas_lab.compilers.emulator.atomics import Atomic
from pallas_lab.compilers.emulator.barriers import Mbarriers, NamedBarriers
from pallas_lab.compilers.emulator.copies import MAPS, Copies, piece_of
from pallas_lab.compilers.emulator.errors import Fault, TooLong, Unsupported
from pallas_lab.compilers.emulator.launch import Kernel, Launch, Traffic
from pallas_lab.compilers.emulator.memory import (
    GlobalMemory,
    LocalMemory,
    StoresWhatItLoaded,
    address_of,
    addresses,
    unpacked,
)
from pallas_lab.compilers.emulator.order import Clocks, Engine
from pallas_lab.compilers.emulator.parse import Instruction, elements, parse
from pallas_lab.compilers.emulator.registers import RegisterPool
from pallas_lab.compilers.emulator.shared import SHARED_WINDOW, SharedMemory
from pallas_lab.compilers.emulator.threads import BLOCKED, Threads
from pallas_scan.hardware import GRID_LIMITS, SECTOR, WARPGROUP, Device

_MAX_THREADS = 1024
# These only make things quicker, or order nothing between warps by themselves.
_IGNORED = ("griddepcontrol", "membar", "prefetch")
# Features that the emulator lacks, by a pattern in the PTX opcode that uses them.
_LACKING = {
    r"^(atom|red)\..*\b(cas|acquire|release|acq_rel)\b": "semaphores and locks",
    r"^(barrier\.cluster|mapa|red\.async)\b|multicast": "clusters",
    r"^(bar|barrier)\.(cta\.)?red|^vote\.": "votes, as in `plgpu.barrier_test`",
    r"^tcgen05": "the B200's tensor cores and tensor memory (`tcgen05`)",
    r"^tensormap": "tensor maps that a kernel changes",
    r"\.const\.": "constant memory",
}


@functools.cache
def _lack_of(opcode: str) -> str | None:
    return next((name for pattern, name in _LACKING.items() if re.search(pattern, opcode)), None)


def _refuse_what_is_lacking(instructions: Sequence[Instruction]) -> None:
    for instruction in instructions:
        if lack := _lack_of(".".join((instruction.op, *instruction.modifiers))):
            raise Unsupported(f"the emulator lacks {lack}, at `{instruction.text}`")


def _smallest_access(kernel: Kernel, instructions: Sequence[Instruction]) -> int:
    """In bytes. Races are tracked in cells of this size, which every access covers whole."""
    sizes = [16, *map(piece_of, kernel.maps)]  # 16 is a row of `ldmatrix`, and the widest access.
    for instruction in instructions:
        op, operands = instruction.op, instruction.operands
        if op in ("ld", "st", "atom", "red") and not {"param", "local"} & {*instruction.modifiers}:
            registers = elements(operands[0 if op in ("ld", "atom") else 1])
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
        symbols |= dict.fromkeys(code.maps_symbols, MAPS)
        self.threads = Threads(kernel.grid, kernel.block, symbols)
        self.clocks = clocks = Clocks(self.threads, code.instructions)
        cell = _smallest_access(kernel, code.instructions)
        self.memory = GlobalMemory(
            clocks, [*buffers, *tables], [*self.names, *code.tables], cell, watched
        )
        self.shared = SharedMemory(clocks, kernel.shared_bytes, cell, kernel.scratch)
        self.local = LocalMemory(self.threads, sum(code.local_symbols.values()))
        self.barriers, self.mbarriers = NamedBarriers(clocks), Mbarriers(clocks)
        self.copies = Copies(clocks, self.memory, self.shared, self.mbarriers, kernel.maps)
        self.pool = RegisterPool(self.threads, kernel.registers)
        self.accumulators = wgmma.Accumulators(clocks) if Engine.WGMMA in clocks.engines else None
        self.parameters = kernel.parameters or range(len(buffers))
        self.rules: dict[str, Callable[[Instruction], None]] = {
            **dict.fromkeys(arithmetic.OPS, self.calculate),
            **dict.fromkeys(_IGNORED, lambda instruction: None),
            **dict.fromkeys(("bar", "barrier"), self.barriers.execute),
            **dict.fromkeys(("bra", "ret", "exit"), self.jump),
            "mbarrier": self.mbarriers.execute,
            "fence": clocks.fence,
            "wgmma": functools.partial(wgmma.execute, clocks, self.shared),
            "madc": self.multiply_with_carry,
            "ld": self.load,
            "st": self.store,
            **dict.fromkeys(("atom", "red"), self.update),
            "setmaxnreg": self.pool.execute,
            "cp": self.copies.execute,
            "mov": self.move,
            "cvt": self.convert,
            "cvta": self.convert_address,
            "selp": self.select,
            "setp": self.compare,
            "trap": self.trap,
            "elect": functools.partial(warp.elect, self.threads),
            "shfl": functools.partial(warp.shuffle, self.threads),
            "mma": functools.partial(warp.multiply_matrices, self.threads),
            "ldmatrix": functools.partial(warp.load_matrices, clocks, self.shared),
            "stmatrix": functools.partial(warp.store_matrices, clocks, self.shared),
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
        data = self.space(instruction, address).load(self.clocks.party(), address, size)
        self.unpack(data, registers, dtype)

    def unpack(self, data: np.ndarray, registers: Sequence[str], dtype: np.dtype[Any]) -> None:
        columns = data.view(dtype if dtype.kind == "i" else f"u{dtype.itemsize}").T
        for register, column in zip(registers, columns, strict=True):
            self.threads.write(register, arithmetic.extended(column))

    def pack(self, operand: str, kind: str) -> np.ndarray:
        """The bytes of a register, or of a vector of them, with a row for each active thread."""
        unit = f"u{TYPES[kind].itemsize}"
        columns = [self.threads.read(register).astype(unit) for register in elements(operand)]
        return np.stack(columns, 1).view("u1")

    def store(self, instruction: Instruction) -> None:
        address = addresses(self.threads, instruction.operands[0])
        data = self.pack(instruction.operands[1], instruction.types[-1])
        self.space(instruction, address).store(self.clocks.party(), address, data)

    def update(self, instruction: Instruction) -> None:
        """`red` is an atomic, and `atom` is one that also returns the old value."""
        kind, (*results, place, value) = instruction.types[-1], instruction.operands
        address, atomic = addresses(self.threads, place), Atomic.of(instruction.modifiers, kind)
        memory = self.space(instruction, address)
        old = memory.update(self.clocks.party(), address, self.pack(value, kind), atomic)
        for result in results:
            self.unpack(old, elements(result), TYPES[kind])

    def jump(self, instruction: Instruction) -> None:
        target = instruction.target if instruction.op == "bra" else len(self.code.instructions)
        self.threads.counters[self.threads.active] = target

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

    def step(self, instruction: Instruction) -> None:
        try:
            if instruction.op not in self.rules:
                raise Unsupported(f"the instruction {instruction.op}")
            if self.accumulators:
                self.accumulators.follow(instruction)
            self.rules[instruction.op](instruction)
        except Fault as fault:
            raise fault.at(instruction.place) from None
        except Unsupported as lack:
            raise Unsupported(f"the emulator lacks {lack}, at `{instruction.text}`") from None

    def deadlock(self) -> Fault:
        """Say where each warpgroup of the first program that is stuck waits."""
        threads = self.threads
        counters = threads.counters.reshape(threads.programs, -1)
        program, states = int((counters >= BLOCKED).any(1).argmax()), []
        for first in range(0, threads.per_program, WARPGROUP):
            own = counters[program, first : first + WARPGROUP]
            waits = (self.code.instructions[n] for n in np.unique(own[own >= BLOCKED] - BLOCKED))
            places = " and ".join(dict.fromkeys(wait.place for wait in waits))
            state = f"waits at {places}" if places else "has ended"
            states.append(f"warpgroup {first // WARPGROUP} {state}")
        return Fault(
            f"Deadlock in {threads.program_name(program)}: {'; '.join(states)}. Nothing is left to "
            "arrive there. Count the arrivals and the copies of a round against `num_arrivals`."
        )

    def run(self, most: float) -> int:
        """Always advance the threads that are furthest behind, so that branches meet again."""
        threads, history, end = self.threads, self.clocks.history, len(self.code.instructions)
        while (now := threads.counters.min()) < end:
            instruction, here = self.code.instructions[now], threads.counters == now
            threads.counters += here
            threads.active = np.flatnonzero(here)
            if instruction.guard:
                threads.active = threads.active[threads.read(instruction.guard) & U64(1) == 1]
            if not len(threads.active):
                continue
            history.append(instruction)
            if len(history) > most:
                raise TooLong(f"the launch takes more than {most:,.0f} instructions")
            self.step(instruction)
        if (threads.counters >= BLOCKED).any():
            raise self.pool.shortage() or self.deadlock()
        return len(history)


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
        Fault: The device would refuse the launch, trap, hang, or give an undefined result. If the
            launch could go on to its end, the fault's `run` is what would have been returned.
        Unsupported: The emulator lacks an instruction, or `most_instructions` were not enough.
    """
    check_limits(kernel, device)
    _refuse_what_is_lacking(parse(kernel.ptx).instructions)
    watched: set[int] = set()
    while True:
        machine = _Machine(kernel, buffers, watched)
        try:
            with np.errstate(all="ignore"):
                executed = machine.run(most_instructions)
            break
        except StoresWhatItLoaded as found:
            watched.add(found.array)
        except (Fault, Unsupported) as stop:
            raise machine.clocks.fault or stop from None
    after = [unpacked(machine.memory.contents(i), buffer) for i, buffer in enumerate(buffers)]
    sectors = machine.memory.sectors[: len(buffers)].tolist()
    arrays = {
        name: Traffic(SECTOR * sectors[number], machine.memory.needed(number))
        for number, name in enumerate(machine.names)
        if sectors[number]
    }
    launch = Launch(
        name=machine.code.name,
        instructions=executed,
        sectors=sum(sectors),
        bank_conflicts=machine.shared.bank_conflicts,
        barriers=int(machine.barriers.passed.max()),
        arrays=arrays,
        shared_bytes_loaded=machine.shared.bytes_loaded,
        copies_in_flight=machine.mbarriers.copies_in_flight,
        times_empty=machine.mbarriers.times_empty,
        unordered_sums=[*machine.memory.unordered_sums, *machine.shared.unordered_sums],
    )
    if fault := machine.clocks.fault or machine.copies.left_running():
        fault.run = after, launch
        raise fault
    return after, launch
