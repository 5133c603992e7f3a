"""Read the text of a PTX kernel into instructions and labels."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import linecache
import re
from pathlib import Path

from pallas_lab.compilers.emulator.arithmetic import TYPES
from pallas_lab.compilers.emulator.errors import Unsupported


@dataclasses.dataclass(frozen=True)
class Instruction:
    """`@%p1 add.rn.f32 %r3, %r1, %r2` has a guard, an op, two modifiers and three operands."""

    guard: str | None
    op: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    text: str
    source: tuple[str, int] = ("", 0)  # The file and the line that it was compiled from.
    target: int = 0  # For a branch, the number of the instruction that it goes to.

    @property
    def place(self) -> str:
        """Its line of Python where the compiler has kept that, and else its own text."""
        file, number = self.source
        ptx = self.text if len(self.text) <= 80 else ".".join((self.op, *self.modifiers))
        if not (line := linecache.getline(file, number).strip()):
            return f"`{ptx}`"
        is_a_cell = linecache.cache[file][1:2] == (None,)  # It has no time of modification.
        where = f"line {number}" if is_a_cell else f"{Path(file).name}, line {number}"
        return f"{where}, `{line}`"

    @functools.cached_property
    def registers(self) -> tuple[list[str], list[str]]:
        """Those that it writes, and those that it reads. An address is always read."""
        named = [re.findall(r"%\w+", operand) for operand in self.operands]
        written = named.pop(0) if named and not self.operands[0].startswith("[") else []
        return written, [register for operand in named for register in operand]

    @functools.cached_property
    def types(self) -> list[str]:
        return [modifier for modifier in self.modifiers if modifier in TYPES]


@dataclasses.dataclass(frozen=True)
class Code:
    name: str
    instructions: tuple[Instruction, ...]
    shared_symbols: tuple[str, ...]  # Names for the start of dynamic shared memory.
    maps_symbols: tuple[str, ...]  # The parameter that holds the tensor maps, if there is one.
    local_symbols: dict[str, int]  # The name and the size of each thread's own memory, if any.
    tables: dict[str, bytes]  # Constants, such as the digits of pi that `sin` needs.


def elements(operand: str) -> list[str]:
    """The registers of a vector such as `{%r1,%r2}`, or the one register that is given."""
    return operand.strip("{}").split(",")


def _instruction(text: str, source: tuple[str, int]) -> Instruction:
    found = re.match(r"(?s)(?:@(!?\S+)\s+)?([\w.:]+)\s*(.*)", text)
    if found is None:
        raise Unsupported(f"cannot parse `{text}`")
    guard, opcode, rest = found.groups()
    op, *modifiers = (part.split("::")[0] for part in opcode.split("."))
    operands = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*", rest)
    unspaced = tuple(re.sub(r"\s", "", operand) for operand in operands)
    return Instruction(guard, op, tuple(modifiers), unspaced, " ".join(text.split()), source)


@functools.lru_cache(maxsize=64)
def parse(ptx: str) -> Code:
    """The one kernel in a PTX file."""
    entries = list(re.finditer(r"\.entry ([\w$]+)", ptx))
    if len(entries) != 1:
        raise Unsupported(f"the PTX holds {len(entries)} kernels, not one")
    body = re.sub(r"//.*", "", ptx[entries[0].start() :])
    body = re.sub(r"(?m)^\s*(\.loc\s+\d+ \d+).*$", r"\1;", body)
    files, source = dict(re.findall(r'\.file\s+(\d+) "(.*?)"', ptx)), ("", 0)
    body = re.split(r"(?m)^\s*\.(?:section|file)\b", body[body.index("{") :])[0]
    instructions: list[Instruction] = []
    # Inline PTX declares its labels anew in each pair of braces. A scope lists the open pairs.
    labels: dict[tuple[tuple[int, ...], str], int] = {}
    scope: tuple[int, ...] = ()
    scopes, pairs = [], itertools.count()
    for text in body.split(";"):
        while mark := re.match(r"\s*(?:([{}])|([\w$]+):(?!:))", text):
            if mark[2]:
                labels[scope, mark[2]] = len(instructions)
            else:
                scope = (*scope, next(pairs)) if mark[1] == "{" else scope[:-1]
            text = text[mark.end() :]
        text = text.strip()
        if place := re.match(r"\.loc\s+(\d+) (\d+)", text):
            source = files.get(place[1], ""), int(place[2])
        elif text and not text.startswith("."):
            instructions.append(_instruction(text, source))
            scopes.append(scope)
    for i, (instruction, scope) in enumerate(zip(instructions, scopes, strict=True)):
        if instruction.op == "bra":
            around = (
                (scope[:depth], instruction.operands[0]) for depth in range(len(scope), 0, -1)
            )
            target = next(labels[label] for label in around if label in labels)
            instructions[i] = dataclasses.replace(instruction, target=target)
    # LLVM declares Mosaic GPU's dynamic shared memory as one byte, or as an array of no size.
    symbols = re.findall(r"\.shared \.align \d+ \.b8 ([\w$]+)(?:\[\])?;", ptx)
    maps = re.findall(r"\.param \.align \d+ \.b8 ([\w$]+)\[", ptx)
    local = {name: int(n) for name, n in re.findall(r"\.local .*\.b8\s+(\w+)\[(\d+)\]", ptx)}
    tables = {
        name: bytes(map(int, values.split(","))).ljust(int(n), b"\0")
        for name, n, values in re.findall(r"\.global .*\.b8 (\w+)\[(\d+)\] = {(.*)}", ptx)
    }
    return Code(entries[0][1], tuple(instructions), tuple(symbols), tuple(maps), local, tables)
