"""Launch a kernel with BlockSpecs through whichever compiler a device has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pallas_scan.backends import COMPILERS, NO_CPU_COMPILER
from pallas_scan.compat import pallas_module
from pallas_scan.hardware import Device
from pallas_scan.plan import Backend, Refused


def _owns(backend: Backend, compiler_params: Any) -> bool:
    return isinstance(compiler_params, pallas_module(backend.module).CompilerParams)


def route(device: Device, compiler_params: Any = None) -> Backend:
    """The native compiler that the parameters belong to, or else the first that is native.

    Raises:
        Refused: The device has none.
    """
    if device.platform == "cpu":
        raise Refused(NO_CPU_COMPILER)
    made_for_it = [b for b in COMPILERS.values() if device.platform in b.platforms]
    obstacles = {backend: backend.why_not_native(device) for backend in made_for_it}
    if not (native := [backend for backend, obstacle in obstacles.items() if not obstacle]):
        reasons = "; ".join(map(str, obstacles.values()))
        raise Refused(reasons or f"Pallas has no compiler for {device.name}")
    return next((backend for backend in native if _owns(backend, compiler_params)), native[0])


def natively(
    device: Device,
    kernel: Callable[..., None],
    out_shape: Any,
    args: Sequence[Any],
    *,
    compiler_params: Any = None,
    **options: Any,
) -> tuple[Backend, Callable[..., Any]]:
    """The device's `route`, and what `pl.pallas_call` would return if it took that.

    Parameters that belong to another compiler are left out.

    Raises:
        Refused: The device has no compiler, or Mosaic GPU refuses this kernel.
    """
    backend = route(device, compiler_params)
    if _owns(backend, compiler_params):
        options["compiler_params"] = compiler_params
    return backend, backend.pallas_call(device, kernel, out_shape, args, **options)


def why_not_block(
    device: Device, shape: Sequence[int], dtype: Any, block: Sequence[int], time_axis: int
) -> str | None:
    """The reason that a device cannot step through such blocks one row at a time, if any."""
    try:
        return route(device).why_not_block(shape, dtype, block, time_axis)
    except Refused as reason:
        return str(reason)
