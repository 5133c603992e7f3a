"""What one call of a compiled function launches on a GPU, read from XLA's dumps."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pallas_lab.compilers.machine_code import MachineCode, sizes_in_thunk

_MOSAIC_SUFFIX = "_mosaic_gpu_kernel"
# Mosaic GPU dumps a kernel only the first time that a process compiles it.
_dumped_before: dict[str, tuple[MachineCode, ...]] = {}


@dataclasses.dataclass(frozen=True)
class Scheduled:
    """One kernel or copy. `code` is empty for a library's, and has several if they share a name."""

    name: str
    times: int  # In one call. A loop whose length depends on data counts as one turn.
    code: tuple[MachineCode, ...]


def _text(folder: Path, ending: str) -> str:
    return "".join(path.read_text() for path in folder.glob(f"*{ending}"))


def _found(pattern: str, text: str, otherwise: str = "") -> str:
    match = re.search(pattern, text)
    return match[1] if match else otherwise


def schedule(folder: Path, hlo: str, kernels: Sequence[MachineCode]) -> list[Scheduled]:
    """XLA calls each step of its schedule a thunk, and indents the body of a loop."""
    instructions = dict(re.findall(r"(?m)^ *(?:ROOT )?%(\S+) = (.*)", hlo))
    described = re.findall(r'annotation: "(.*)"\s*thunk_id: (\d+)', _text(folder, "metadata.txt"))
    sources = {int(number): instructions.get(name, "") for name, number in described}
    loops: dict[int, int] = {}  # The turns of each loop that we are in, by its indentation.
    launches, in_a_test = [], False
    for line in _text(folder, "thunk_sequence.txt").splitlines():
        if line.strip() in ("condition:", "body:"):  # A counted loop skips its test.
            in_a_test = line.strip() == "condition:"
        if in_a_test or not (thunk := re.match(r"( *)(\d+): k(\w+)", line)):
            continue
        depth, source, kind = len(thunk[1]), sources.get(int(thunk[2]), ""), thunk[3]
        loops = {outer: turns for outer, turns in loops.items() if outer < depth}
        times = math.prod(loops.values())
        if kind == "While":
            loops[depth] = int(_found(r'"known_trip_count":{"n":"(\d+)"', source, "1"))
        elif 'custom_call_target="mosaic_gpu' in source:
            name = _found(r'op_name="[^"]*?([^/"]*)/(?:mpmd_map|core_map|pallas_call)"', source)
            name = re.sub(r"^(?:\w+\()+|\)+$", "", name)  # As in "transpose(jvp(name))".
            named = tuple(code for code in kernels if code.name == name + _MOSAIC_SUFFIX)
            body = source.partition("backend_config=")[2]
            code = _dumped_before[body] = _dumped_before.get(body) or named
            launches.append(Scheduled(name or "a Pallas kernel", times, code))
        elif re.fullmatch(r"\w*Kernel|CustomCall|Copy|\w*Gemm|\w*Matmul", kind):
            name = _found(r"kernel=(\w+)", line, kind)
            sizes: dict[str, Any] = sizes_in_thunk(line)  # Launches may share their code.
            code = tuple(dataclasses.replace(k, **sizes) for k in kernels if k.name == name)
            launches.append(Scheduled(name, times, code))
    return launches
