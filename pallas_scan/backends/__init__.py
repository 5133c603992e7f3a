"""The back ends. Each file owns its blocks, its refusals and its launch."""

from __future__ import annotations

from pallas_scan import trial
from pallas_scan.backends import cpu, mosaic_gpu, mosaic_tpu, xla
from pallas_scan.compat import import_back_ends
from pallas_scan.hardware import Device
from pallas_scan.plan import Backend, Refused

import_back_ends()
BACKENDS = {module.BACKEND.name: module.BACKEND for module in (cpu, mosaic_gpu, mosaic_tpu, xla)}
COMPILERS = {name: backend for name, backend in BACKENDS.items() if backend.module}
NO_CPU_COMPILER = "a CPU has no Pallas compiler"


def compiler_for(device: Device, family: str = trial.LAUNCHES) -> Backend:
    """Mosaic GPU on an NVIDIA card, and Mosaic TPU on a TPU, if these kernels pass their trial.

    Raises:
        Refused: The device has no compiler, or cannot use it.
    """
    if device.platform == "cpu":
        raise Refused(NO_CPU_COMPILER)
    for backend in COMPILERS.values():
        if backend.platform == device.platform:
            if obstacle := backend.why_not_native(device, family):
                raise Refused(obstacle)
            return backend
    raise Refused(f"Pallas has no compiler for {device.name}")
