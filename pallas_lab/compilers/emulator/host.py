"""Find a kernel's tensor maps, by running the host's code that fills them in.

That code is LLVM with no branches. It works out each map's sizes and strides on the stack, and
passes them to `mosaic_gpu_init_tma_desc`.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

from pallas_lab.compilers.emulator.errors import Unsupported
from pallas_lab.compilers.emulator.launch import TensorMap

_APART, _STACK = 1 << 40, 1 << 60  # Made-up addresses: buffer `i` starts at `(i + 1) * _APART`.
_BYTES = {"i8": 1, "i16": 2, "half": 2, "bfloat": 2, "i32": 4, "float": 4}  # Any other type has 8.
# PTX types, by Mosaic GPU's numbers for them.
_KINDS = {1: "u8", 2: "u16", 3: "u32", 4: "u64", 5: "f16", 6: "f32", 7: "bf16", 9: "s32", 10: "s64"}
_ARITHMETIC = {"add": operator.add, "mul": operator.mul, "sub": operator.sub}


class _Host:
    def __init__(self, table: str, buffers: Sequence[int]) -> None:
        self._values: dict[str, Any] = {table: 0}
        self._memory = {8 * i: _APART * (1 + buffer) for i, buffer in enumerate(buffers)}
        self.maps: dict[int, TensorMap] = {}

    def _value(self, word: str) -> Any:
        """A number, or for a struct a dict of its fields."""
        return int(word) if word.lstrip("-").isdigit() else self._values.get(word, {})

    def _fill_a_map(self, arguments: list[int]) -> None:
        where, base, kind, rank, sizes_at, strides_at, swizzle, box_at = arguments
        if kind not in _KINDS:
            raise Unsupported("the emulator lacks copies by the TMA of numbers under 8 bits")
        sizes, strides, box = (
            tuple(self._memory[at + 8 * i] for i in range(rank))
            for at in (sizes_at, strides_at, box_at)
        )
        buffer, offset = divmod(base - _APART, _APART)
        self.maps[where] = TensorMap(buffer, offset, _KINDS[kind], sizes, strides, box, swizzle)

    def execute(self, number: int, line: str) -> None:
        if not (found := re.match(r"\s*(?:(%\d+) = )?(\w+) (.*)", line)):
            return
        name, op, rest = found.groups()
        parts = re.sub(r"\{.*?\}|\[.*?\]|, align \d+|\)$| to \w+$", " ", rest).split(",")
        words = [part.split()[-1] for part in parts if part.split()]
        given = list(map(self._value, words))
        result: Any = None
        if op == "alloca":
            result = _STACK + (number << 16)
        elif op == "insertvalue":
            result = given[0] | {tuple(words[2:]): given[1]}
        elif op == "extractvalue":
            result = given[0].get(tuple(words[1:]))
        elif op == "getelementptr":
            base = next(i for i, word in enumerate(words) if word.startswith("%"))
            result = given[base] + _BYTES.get(words[0], 8) * sum(given[base + 1 :])
        elif op in _ARITHMETIC:
            result = _ARITHMETIC[op](*given)
        elif op in ("ptrtoint", "inttoptr"):
            result = given[0]
        elif op == "load":
            result = self._memory.get(given[-1])
        elif op == "store":
            self._memory[given[1]] = given[0]
        elif "@mosaic_gpu_init_tma_desc" in rest:
            self._fill_a_map(given)
        self._values[name] = result


def tensor_maps(host: str, buffers: Sequence[int]) -> tuple[TensorMap, ...]:
    """In the order in which the kernel gets them. `buffers` numbers each of the host's arrays."""
    if "call void @mosaic_gpu_init_tma_desc" not in host:
        return ()
    table, body = re.findall(r"(?s)define void @\w+\([^\n]*ptr (%\d)\) {(.*?)\n}", host)[0]
    machine = _Host(table, buffers)
    for number, line in enumerate(body.splitlines()):
        if len(machine.maps) < host.count("call void @mosaic_gpu_init_tma_desc"):
            machine.execute(number, line)
    return tuple(tensor for _, tensor in sorted(machine.maps.items()))
