"""The device that is here and what it runs natively, or a stand-in for one that is not."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import platform
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import jax
import numpy as np

from pallas_scan import compat, hardware, routes
from pallas_scan.backends import BACKENDS, compiler_for
from pallas_scan.hardware import DEVICES, HOPPER, Device
from pallas_scan.plan import Refused

__all__ = ["current_device", "lower_for", "simulate"]

Choice = TypeVar("Choice")


@dataclasses.dataclass(frozen=True)
class CurrentDevice:
    """What `current_device` returns. It lets one lesson run on a CPU, a GPU and a TPU."""

    _hardware: Device

    @property
    def kind(self) -> str:
        """One of "cpu", "gpu" and "tpu"."""
        return self._hardware.kind

    @property
    def name(self) -> str:
        return _cpu_name() if self.kind == "cpu" else self._hardware.name

    @property
    def backends(self) -> tuple[str, ...]:
        """The Pallas back ends that run natively here: `route`, or none."""
        return (self.route,) if self.route else ()

    @property
    def route(self) -> str | None:
        """The back end that compiles kernels here, or None where they are interpreted."""
        with contextlib.suppress(Refused):
            return compiler_for(self._target._hardware).name
        return None

    @property
    def has_tma(self) -> bool:
        """Whether `plgpu.emit_pipeline` copies with the TMA here, as it does from Hopper on."""
        return self.runs_mosaic_gpu(needs_tma=True)

    @property
    def _target(self) -> CurrentDevice:
        """This device, unless JAX is tracing for another, as it does under `lower_for`."""
        named = jax.sharding.get_abstract_mesh().abstract_device
        return self if named is None else CurrentDevice(hardware.device_for())

    def cannot(self, *, gpu: str | None = None, tpu: str | None = None) -> bool:
        """For `interpret=`: whether a reason is given for this kind of device. It is printed."""
        target = self._target
        reason = {"gpu": gpu, "tpu": tpu}.get(target.kind)
        if reason and target == self:
            print(f"Interpreted on {self.name}: {reason}.")
        return bool(reason)

    def runs_mosaic_gpu(
        self,
        *,
        needs_ampere: bool = False,
        needs_mma: bool = False,
        needs_tma: bool = False,
        needs_hopper: bool = False,
    ) -> bool:
        """Whether a `plgpu.kernel` is native here, if it has these needs.

        `needs_mma` is for `lab.mma`, `needs_tma` for Hopper and later, and `needs_hopper` for
        `wgmma`, which later GPUs lack.
        """
        card = self._target._hardware
        lacks = (
            needs_ampere and card.capability < hardware.AMPERE,
            needs_mma and compat.jax_is_before(0, 11),
            needs_tma and card.capability < HOPPER,
            needs_hopper and not card.has_wgmma,
        )
        return self.route == "mosaic_gpu" and not any(lacks)

    def why_interpreted(self, shape: tuple[int, ...], block: tuple[int, ...]) -> str | None:
        """Why `indrnn_pallas` would interpret these blocks of a float32 (..., T, C) array."""
        return routes.why_not_block(self._hardware, shape, np.float32, block, len(shape) - 2)

    def pick(self, what: str, *, cpu: Choice, gpu: Choice, tpu: Choice) -> Choice:
        """Choose a size that suits this device, and say so."""
        choice = {"gpu": gpu, "tpu": tpu}.get(self.kind, cpu)
        print(f"{what} on this {self.kind.upper()}: {choice}")
        return choice

    def __repr__(self) -> str:
        try:
            return f"{self.name}. Kernels are compiled by {compiler_for(self._hardware).title}."
        except Refused as reason:
            return f"{self.name}. Kernels are interpreted, because {reason}."


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    model = found[1] if found else platform.processor() or platform.machine()
    model = " ".join(re.sub(r"\((R|TM)\)|Processor|CPU|@.*", "", model).split())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{model} CPU, {cores} core{'s' * (cores != 1)}"


def _advice_if_held(error: RuntimeError) -> str | None:
    """What to do, if JAX could not start because another process has the accelerator."""
    if re.search(r"(?is)'tpu'.*(already in use|resource busy|lockfile)", str(error)):
        cause = "Another process holds the TPU, which serves one at a time."
    elif re.search(r"(?is)'cuda'.*out.of.memory", str(error)):
        cause = "Another process holds the GPU's memory."
    else:
        return None
    return (
        f"{cause} Shut down the other notebook (in Jupyter: Kernel > Shut Down All Kernels; "
        "in Colab: Runtime > Manage sessions), then restart this one."
    )


@functools.cache
def _explain_a_fall_back_to_the_cpu() -> None:
    """JAX keeps the error of a back end that failed quietly, and raises it when asked."""
    for backend in ("tpu", "cuda"):
        try:
            jax.devices(backend)
        except RuntimeError as error:
            if advice := _advice_if_held(error):
                print(f"JAX fell back to the CPU. {advice}")


def current_device() -> CurrentDevice:
    """The device that JAX uses by default.

    If another process holds the accelerator, this says what to do. A lesson asks this in order to
    choose an interpreter, so it also adds the operations that JAX's GPU interpreter lacks.
    """
    # Mosaic GPU may be missing or too new. Whatever needs it then says so itself.
    with contextlib.suppress(ImportError, compat.UnknownJax):
        compat.teach_interpreters()
    try:
        device = hardware.device_for()
    except RuntimeError as error:
        if advice := _advice_if_held(error):
            raise RuntimeError(advice) from error
        raise
    if device.platform == "cpu" and jax.sharding.get_abstract_mesh().abstract_device is None:
        _explain_a_fall_back_to_the_cpu()
    return CurrentDevice(device)


def find_target(target: str | Device) -> Device:
    """The device for a name. "gpu" is an H100, which every supported JAX can lower for."""
    if isinstance(target, Device):
        return target
    known = {"gpu": DEVICES["H100"], "tpu": DEVICES["v5e"]} | DEVICES
    if target not in known:
        raise ValueError(f"target must be one of {tuple(known)}, got {target!r}.")
    return known[target]


def _capability() -> tuple[int, ...]:
    """As on a real GPU's host, what is traced for the CPU is taken to be for a Hopper."""
    return hardware.device_for().capability or HOPPER


@contextlib.contextmanager
def simulate(target: str | Device) -> Iterator[None]:
    """Make the course's code behave as it would on a target, such as "T4", "v5e" or "gpu".

        with simulate("T4"):
            print(current_device())

    A kernel that would be native there is launched without `interpret`, so it can be
    traced and lowered here but not run. As beside a real accelerator, the CPU keeps what
    is committed to it, and what is done under `jax.default_device("cpu")`. Nothing
    lasts beyond the `with`.

    For a GPU, `jax.devices()[0]` has that GPU's `core_count` and `compute_capability`.
    """
    device = find_target(target)
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_device(None))
        stack.enter_context(hardware.standing_in(device))
        if device.platform == "cuda" and not BACKENDS["mosaic_gpu"].why_missing():
            stack.enter_context(compat.mosaic_gpu_architecture(_capability))
        if device.platform == "cuda":
            capability = ".".join(map(str, device.capability))
            facts: dict[str, Any] = {"core_count": device.cores, "compute_capability": capability}
            stack.enter_context(mock.patch.multiple(jax.Device, create=True, **facts))
        yield


def lower_for(target: str | Device, f: Callable[..., Any], *args: Any) -> jax.stages.Lowered:
    """Translate `f(*args)` for "gpu", "tpu" or a named device, without running it.

    This is the first half of compiling. It raises what the device would for an
    operation or a block shape that it lacks. Kernels must not ask to be interpreted.
    """
    device = find_target(target)
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), args)
    with simulate(device):
        return jax.jit(f).trace(*shapes).lower(lowering_platforms=(device.platform,))
