"""The rows and columns of the support table, and the check behind each cell."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pallas_scan import dispatch
from pallas_scan.backends import BACKENDS, COMPILERS
from pallas_scan.compat import jax_is_before
from pallas_scan.hardware import DEVICES
from pallas_scan.plan import Backend
from tools import lessons
from tools.compile_check import machine_code, rehearsal, require, values

NO_TRITON = ", no Triton"
COLUMNS = (*DEVICES, f"A100{NO_TRITON}", f"H100{NO_TRITON}")
EMULATED, COMPILED = "native, emulated", "native, compiled"
# On a GPU that has only Mosaic GPU, these lessons and all their solutions must be native.
NATIVE_LESSONS = (1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 13)


class Column:
    """The checks for one target. Each returns the text of its cell, or raises."""

    def __init__(self, name: str, update: bool = False) -> None:
        self.name, self.key, self.update = name, name.removesuffix(NO_TRITON), update
        self.device = DEVICES[self.key]

    @property
    def automatic(self) -> Backend:
        return dispatch.automatic_backend(self.device, np.float32, "indrnn")

    def indrnn(self, backend: Backend) -> str:
        if self.device.platform not in backend.platforms:
            return ""
        if backend.why_not_native(self.device):
            return "interpreted"
        if values.can_emulate(backend.name):
            values.check_indrnn(self.key, backend.name)
            return EMULATED
        machine_code.check_indrnn(self.key, backend.name)
        return COMPILED

    def parallel(self) -> str:
        if self.automatic is dispatch.XLA:
            return "xla"
        if values.can_emulate(self.automatic.name):
            values.check_parallel(self.key, self.automatic.name)
            return EMULATED
        machine_code.check_parallel(self.key, self.automatic.name)
        return COMPILED

    @property
    def _native(self) -> list[Backend]:
        return [b for b in COMPILERS.values() if not b.why_not_native(self.device)]

    def first_kernel(self) -> str:
        if not self._native:
            return "interpreted"
        if values.can_emulate(self._native[0].name):
            values.check_first_kernel(self.key)
            return EMULATED
        machine_code.check_first_kernel(self.key)
        return COMPILED

    def machine_code(self) -> str:
        """Where the rows above emulate, they read no machine code, and so need no disassembler."""
        if not self._native:
            return ""
        for backend in self._native:
            if values.can_emulate(backend.name):
                machine_code.check_indrnn(self.key, backend.name)
        if values.can_emulate(self.automatic.name):
            machine_code.check_parallel(self.key, self.automatic.name)
        if values.can_emulate(self._native[0].name):
            machine_code.check_first_kernel(self.key)
        return "as required" if self.device.kind == "gpu" else ""

    def autotune(self) -> str:
        if self.automatic is dispatch.XLA:
            return ""
        machine_code.check_candidates(self.key, self.automatic)
        return COMPILED

    def diagnose(self) -> str:
        if self.name != "v5e":
            return ""
        machine_code.check_diagnosis(self.key)
        return "agrees"

    def faulty_copy(self) -> str:
        if self.name != "A100" or not values.can_emulate("mosaic_gpu"):
            return ""
        values.check_faulty_copy(self.key)
        return "wrong, emulated"

    def lesson(self, path: Path) -> str:
        tally, interpreted = rehearsal.rehearse(
            path, self.key, column=self.name, update=self.update
        )
        only_mosaic = self.device.kind == "gpu" and BACKENDS["triton"].why_not_native(self.device)
        if only_mosaic and int(path.name[:2]) in NATIVE_LESSONS and not jax_is_before(0, 11):
            require(tally.compiled, f"{path.name} runs nothing natively")
            require(not interpreted, f"The solutions of {interpreted} are interpreted")
        if not tally.compiled:
            return "interpreted"
        return EMULATED if tally.emulated else COMPILED

    def checks(self) -> dict[str, Callable[[], str]]:
        return {
            "`indrnn` picks": lambda: self.automatic.name,
            **{f"`indrnn`, {n}": functools.partial(self.indrnn, b) for n, b in COMPILERS.items()},
            "`indrnn_parallel`": self.parallel,
            "`indrnn_pallas`": self.first_kernel,
            "Machine code": self.machine_code,
            "`autotune`": self.autotune,
            "`diagnose`": self.diagnose,
            "JAX's strided copy": self.faulty_copy,
            **{f"Lesson {p.name[:2]}": functools.partial(self.lesson, p) for p in lessons()},
        }


ROWS = tuple(Column(COLUMNS[0]).checks())
