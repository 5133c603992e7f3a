"""Compile one launch for a GPU, and find its PTX and its geometry among the compiler's dumps."""

from __future__ import annotations

import dataclasses
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pallas_lab.compilers.compiler import compile_for
from pallas_lab.compilers.emulator.errors import Unsupported
from pallas_lab.compilers.emulator.host import tensor_maps
from pallas_lab.compilers.emulator.launch import Kernel
from pallas_lab.compilers.machine_code import MOSAIC_LAUNCH, assemble
from pallas_scan.compat import jax_is_before
from pallas_scan.hardware import DEVICES


def _texts(folder: Path, pattern: str) -> list[str]:
    return [path.read_text() for path in folder.glob(pattern)]


def _mosaic_parameters(host: str) -> tuple[int, ...]:
    """The host code loads pointers from a table of buffers, and stores those that are used."""
    table = re.findall(r"define .*ptr (%\d)\) {", host)[0]
    slots = dict(re.findall(rf"(%\d+) = getelementptr ptr, ptr {table}, i32 (\d+)", host))
    slots[table] = "0"
    loads = re.findall(r"(%\d+) = load ptr, ptr (%\d+)", host)
    loaded = {pointer: int(slots[slot]) for pointer, slot in loads if slot in slots}
    return tuple(loaded[name] for name in re.findall(r"store ptr (%\d+)", host) if name in loaded)


def _registers(folder: Path, target: str) -> int:
    """How many each thread is launched with, which only the assembler knows."""
    (code,) = (
        code
        for path in folder.glob("*.ptx")
        for code in assemble(path, DEVICES[target], "mosaic_gpu_kernel")
    )
    return code.registers


def _mosaic(folder: Path, buffers: Sequence[int]) -> Kernel:
    for host in _texts(folder, "*.ll"):
        if launch := re.search(MOSAIC_LAUNCH, host):
            (ptx,) = (text for text in _texts(folder, "*.ptx") if "mosaic_gpu_kernel" in text)
            sizes = tuple(map(int, re.findall(r"i32 (\d+)", launch[0])))
            parameters = tuple(buffers[slot] for slot in _mosaic_parameters(host))
            if max(sizes[3:6]) > 1:
                raise Unsupported("the emulator lacks clusters")
            maps = tensor_maps(host, buffers)
            return Kernel(ptx, sizes[:3], sizes[6:9], sizes[9], parameters, maps=maps)
    raise Unsupported("this JAX does not show how it launches a Mosaic GPU kernel")


def extract(
    target: str, f: Callable[..., Any], shapes: Sequence[Any], buffers: Sequence[int]
) -> Kernel:
    """The one kernel that `f` launches.

    `buffers` numbers the buffer of each input and then of each output. What the compiler
    refuses is raised as it is, and `Unsupported` means that the kernel did compile.
    """
    with tempfile.TemporaryDirectory() as folder:
        compiled = compile_for(target, f, *shapes, dump_to=Path(folder))
        if jax_is_before(0, 11):
            raise Unsupported("the emulator needs JAX 0.11 or newer")
        if 'custom_call_target="mosaic_gpu' not in compiled.hlo:
            raise Unsupported("the emulator runs Mosaic GPU only, so launch with `lab.pallas_call`")
        kernel = _mosaic(Path(folder), buffers)
        if "setmaxnreg" in kernel.ptx:
            return dataclasses.replace(kernel, registers=_registers(Path(folder), target))
        return kernel
