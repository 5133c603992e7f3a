"""The back ends. Each file owns its blocks, its refusals and its launch."""

from __future__ import annotations

import importlib

from pallas_scan.hardware import Device
from pallas_scan.plan import Backend

BACKENDS: dict[str, Backend] = {
    name: importlib.import_module(f"{__name__}.{name}").BACKEND
    for name in (
        "cpu",
        "triton",
        "mosaic_gpu",
        "mosaic_tpu",
        "xla",
    )
}
COMPILERS = {name: backend for name, backend in BACKENDS.items() if backend.module}
NO_CPU_COMPILER = "a CPU has no Pallas compiler"


def candidates(device: Device) -> list[Backend]:
    """The compilers made for this kind of device, the best for a sweep first."""
    made_for_it = [
        backend for backend in COMPILERS.values() if device.platform in backend.platforms
    ]
    return sorted(made_for_it, key=lambda backend: not backend.preferred(device))
