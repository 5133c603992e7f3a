"""Assemble a GPU kernel's PTX with NVIDIA's tools, and read what they made of it."""

from __future__ import annotations

import collections
import dataclasses
import importlib.util
import math
import re
import subprocess
import sys
from pathlib import Path

from pallas_scan.hardware import Device

# The call in Mosaic GPU's host code: the first name is JAX 0.12's, and the second is older.
MOSAIC_LAUNCH = r"call \w+ @mosaic_gpu_(?:build_kernel_spec|launch_kernel)\(.*"


@dataclasses.dataclass(frozen=True)
class MachineCode:
    """One GPU kernel, as NVIDIA's assembler built it."""

    name: str
    registers: int
    spilled_bytes: int
    sass: str
    shared_bytes: int = 0  # For each program.
    programs: int = 0
    threads: int = 0  # In each program.

    @property
    def instructions(self) -> dict[str, int]:
        """How often each instruction is written. A tensor core's keep their shape: HMMA.16816."""
        found = re.findall(r"\*/\s+(?:@\S+ )?(\w*MMA\.\d\w+|[A-Z]\w+)", self.sass)
        return dict(sorted(collections.Counter(found).items()))

    @property
    def loop(self) -> list[str]:
        """The instructions of the longest loop, or all of them if there is none."""
        lines = [line.strip() for line in self.sass.splitlines()]
        loops = [
            lines[lines.index(f"{jump[1]}:") : end]
            for end, line in enumerate(lines)
            if (jump := re.search(r"BRA.*`\((\.L_\w+)\)", line))
        ]
        longest = max(loops, key=len, default=[])
        return longest if any("LDG" in line for line in longest) else lines

    @property
    def loads_in_flight(self) -> int:
        """The most loads that one thread has issued and not yet needed, in the loop."""
        pending: list[str] = []  # The registers being loaded, oldest first.
        most = 0
        for line in self.loop * 2:
            registers = re.findall(r"\bR\d+", line)
            is_load = re.search(r"\bLDG\b", line)
            needed = [pending.index(r) for r in registers if r in pending]
            del pending[: max(needed, default=-1) + 1]
            if is_load:
                pending.append(registers[0])
                most = max(most, len(pending))
        return most

    @property
    def barriers(self) -> int:
        """The places in the loop where a program's threads wait for each other."""
        return sum(bool(re.search(r"\bBAR\b", line)) for line in self.loop)

    @property
    def load_bits(self) -> int:
        """The widest load in the loop."""
        loads = re.findall(r"\bLDG(\S*)", "\n".join(self.loop))
        widths = (re.search(r"\.[US]?(8|16|64|128)\b", suffixes) for suffixes in loads)
        return max((int(width[1]) if width else 32 for width in widths), default=0)


def _nvidia_tool(name: str, *arguments: object) -> str:
    spec = importlib.util.find_spec("nvidia")
    folders = (spec.submodule_search_locations or []) if spec else []
    tool = next((path for folder in folders for path in Path(folder).glob(f"*/bin/{name}")), None)
    if tool is None:
        raise RuntimeError(
            f"The compilers lack {name}. Delete {sys.prefix}, and install them again."
        )
    done = subprocess.run([tool, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{name} failed: {done.stderr}")
    return done.stdout + done.stderr


def sizes_in_thunk(line: str) -> dict[str, int]:
    """How XLA launches a kernel of its own, from its line in the schedule."""
    found = {}
    for field, pattern in (
        ("programs", r"blocks: {(.*?)}"),
        ("threads", r"threads/block: {(.*?)}"),
        ("shared_bytes", r"(?:shmem_bytes=|shared_memory: )(\d+)"),
    ):
        if (given := re.search(pattern, line)) and given[1] != "0":
            found[field] = math.prod(map(int, given[1].split(",")))
    return found


def _sizes_at_launch(path: Path, name: str) -> dict[str, int]:
    """They are in the dumps beside a PTX file."""
    if "mosaic_gpu_kernel" not in name:
        listing = "".join(file.read_text() for file in path.parent.glob("*thunk_sequence.txt"))
        return sizes_in_thunk("".join(re.findall(rf"\b{name}\b.*", listing)[:1]))
    # Nine arguments size the grid, the cluster and the program. The tenth is shared memory.
    launch = re.findall(MOSAIC_LAUNCH, path.with_suffix(".ll").read_text())[0]
    sizes = [int(size) for size in re.findall(r"i32 (\d+)", launch)]
    found = {"programs": math.prod(sizes[:3]), "threads": math.prod(sizes[6:9])}
    return found | ({"shared_bytes": sizes[9]} if sizes[9] else {})


def assemble(path: Path, target: Device, named: str) -> list[MachineCode]:
    """The kernels in a PTX file whose names hold `named`."""
    ptx = path.read_text()
    if not (names := re.findall(rf"\.entry (\w*{named}\w*)", ptx)):
        return []
    architecture = re.search(r"\.target (sm_(\d+)\w*)", ptx)
    if architecture is None or architecture[2] != "".join(map(str, target.capability)):
        raise RuntimeError(f"{path.name} was not compiled for {target.name}.")
    binary = path.with_suffix(".cubin")
    kernels = []
    for name in names:
        flags = ("-v", f"-arch={architecture[1]}", "-e", name, "-o", binary)
        report = _nvidia_tool("ptxas", *flags, path)
        registers = int(re.findall(r"Used (\d+) registers", report)[0])
        spilled = sum(map(int, re.findall(r"(\d+) bytes spill", report)))
        declared = sum(map(int, re.findall(r"(\d+) bytes smem", report)[:1]))
        sass = _nvidia_tool("nvdisasm", "-c", binary)
        sizes = {"shared_bytes": declared} | _sizes_at_launch(path, name)
        kernels.append(MachineCode(name, registers, spilled, sass, **sizes))
    return kernels
