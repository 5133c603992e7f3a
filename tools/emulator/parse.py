"""Read the text of a PTX kernel into instructions and labels."""

from __future__ import annotations

import dataclasses
import functools
import re

from tools.emulator.arithmetic import TYPES
from tools.emulator.errors import Unsupported


@dataclasses.dataclass(frozen=True)
class Instruction:
    """`@%p1 add.rn.f32 %r3, %r1, %r2` has a guard, an op, two modifiers and three operands."""

    guard: str | None
    op: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    text: str

    @functools.cached_property
    def types(self) -> list[str]:
        return [modifier for modifier in self.modifiers if modifier in TYPES]


@dataclasses.dataclass(frozen=True)
class Code:
    name: str
    instructions: tuple[Instruction, ...]
    labels: dict[str, int]
    shared_symbols: tuple[str, ...]  # Names for the start of dynamic shared memory.


def elements(operand: str) -> list[str]:
    """The registers of a vector such as `{%r1,%r2}`, or the one register that is given."""
    return operand.strip("{}").split(",")


def _instruction(text: str) -> Instruction:
    found = re.match(r"(?s)(?:@(!?\S+)\s+)?([\w.:]+)\s*(.*)", text)
    if found is None:
        raise Unsupported(f"cannot parse `{text}`")
    guard, opcode, rest = found.groups()
    op, *modifiers = (part.split("::")[0] for part in opcode.split("."))
    operands = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*", rest)
    unspaced = tuple(re.sub(r"\s", "", operand) for operand in operands)
    return Instruction(guard, op, tuple(modifiers), unspaced, " ".join(text.split()))


@functools.lru_cache(maxsize=64)
def parse(ptx: str) -> Code:
    """The one kernel in a PTX file."""
    entries = list(re.finditer(r"\.entry ([\w$]+)", ptx))
    if len(entries) != 1:
        raise Unsupported(f"the PTX holds {len(entries)} kernels, not one")
    body = re.sub(r"//.*|(?m:^\s*\.loc\s.*$)", "", ptx[entries[0].start() :])
    body = re.split(r"(?m)^\s*\.(?:section|file)\b", body[body.index("{") :])[0]
    instructions: list[Instruction] = []
    labels = {}
    for text in body.split(";"):
        while label := re.match(r"[\s{}]*([\w$]+):(?!:)", text):
            labels[label[1]], text = len(instructions), text[label.end() :]
        text = text.lstrip("{} \t\n").strip()
        if text and not text.startswith("."):
            instructions.append(_instruction(text))
    # LLVM declares Mosaic GPU's dynamic memory as one byte, and Triton's as an open array.
    symbols = re.findall(r"\.shared \.align \d+ \.b8 ([\w$]+)(?:\[\])?;", ptx)
    return Code(entries[0][1], tuple(instructions), labels, tuple(symbols))
