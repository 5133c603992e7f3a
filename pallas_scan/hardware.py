"""The table of devices, and which one a computation is for."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

WARP = 32  # The threads of a GPU that run in step.
WARPGROUP = 4 * WARP  # The threads of one Mosaic GPU program.
SECTOR = 32  # The fewest bytes that a GPU fetches.
LATENCY_NS = 350  # Of a GPU's global memory: about 500 cycles. Lesson 08 has the source.
REGISTER_BYTES = 4 * 65_536  # All the registers of one GPU core.
THREAD_REGISTER_BYTES = 4 * 255  # The most that one thread can have.
GRID_LIMITS = (2**31 - 1, 65_535, 65_535)  # CUDA's caps on a grid's x, y and z.
AMPERE, HOPPER = (8, 0), (9, 0)  # Compute capabilities.

TPU_TILE = SUBLANES, LANES = (8, 128)  # The height and width of a TPU vector.
SMEM_BYTES = 2**20  # A TPU's scalar memory.
VMEM_BUDGET = 14 * 2**20  # Of the 16 MiB that a v5e gives a kernel.


@dataclasses.dataclass(frozen=True)
class Device:
    """What kernels and compilers need to know of a device."""

    name: str  # As JAX's `device_kind` spells it.
    platform: str  # "cpu", "cuda", "rocm" or "tpu"
    capability: tuple[int, ...] = ()  # NVIDIA's compute capability, such as (7, 5)
    cores: int = 1  # A GPU's SMs, or a TPU's cores.
    local_bytes: int = 0  # Shared memory per GPU program, or scoped VMEM per TPU kernel.
    threads_per_core: int = 0
    gigabytes_per_second: int = 0

    @property
    def kind(self) -> str:
        """One of "cpu", "gpu" and "tpu"."""
        return "gpu" if self.platform in ("cuda", "rocm") else self.platform

    @property
    def has_wgmma(self) -> bool:
        """It is Hopper's alone. The cards after it multiply in other ways."""
        return self.capability[:1] == HOPPER[:1]


CPU = Device("cpu", "cpu")
# The counts of SMs and the bandwidths are the published figures. A key is what `target=` takes.
DEVICES = {
    "T4": Device("Tesla T4", "cuda", (7, 5), 40, 65_536, 1024, 320),
    "A100": Device("NVIDIA A100", "cuda", AMPERE, 108, 166_912, 2048, 1555),
    "A100 80GB": Device("NVIDIA A100 80GB", "cuda", AMPERE, 108, 166_912, 2048, 2039),
    "A10G": Device("NVIDIA A10G", "cuda", (8, 6), 80, 101_376, 1536, 600),
    "RTX 3090": Device("NVIDIA GeForce RTX 3090", "cuda", (8, 6), 82, 101_376, 1536, 936),
    "L4": Device("NVIDIA L4", "cuda", (8, 9), 58, 101_376, 1536, 300),
    "L40S": Device("NVIDIA L40S", "cuda", (8, 9), 142, 101_376, 1536, 864),
    "RTX 4090": Device("NVIDIA GeForce RTX 4090", "cuda", (8, 9), 128, 101_376, 1536, 1008),
    "H100": Device("NVIDIA H100", "cuda", HOPPER, 132, 232_448, 2048, 3352),
    "H100 PCIe": Device("NVIDIA H100 PCIe", "cuda", HOPPER, 114, 232_448, 2048, 2000),
    "H200": Device("NVIDIA H200", "cuda", HOPPER, 132, 232_448, 2048, 4800),
    "B200": Device("NVIDIA B200", "cuda", (10, 0), 148, 232_448, 2048, 8000),
    "RTX 5090": Device("NVIDIA GeForce RTX 5090", "cuda", (12, 0), 170, 101_376, 1536, 1792),
    "RTX PRO 6000": Device("NVIDIA RTX PRO 6000", "cuda", (12, 0), 188, 101_376, 1536, 1792),
    "v5e": Device("TPU v5 lite", "tpu", local_bytes=16 * 2**20),
    "v6e": Device("TPU v6 lite", "tpu", local_bytes=32 * 2**20),
}
GPUS = tuple(key for key, device in DEVICES.items() if device.kind == "gpu")
# An abstract GPU has only a name. Like JAX, we take one that we cannot place for a Hopper.
_CAPABILITY_BY_NAME = {
    "V100": (7, 0),
    "A30": AMPERE,
    r"A10|A40|RTX A\d000|RTX 30\d0": (8, 6),
    r"L40|RTX 40\d0": (8, 9),
    r"G?B[23]00": (10, 0),
    r"RTX 50\d0|RTX PRO": (12, 0),
}


def _listed(name: str) -> Device | None:
    """The table's closest match: "NVIDIA A100-SXM4-80GB" is an "A100 80GB", and not an "A100"."""
    words = set(re.split("[ -]", name))
    matches = [key for key in GPUS if words.issuperset(key.split())]
    return DEVICES[max(matches, key=len)] if matches else None


def _most_like(capability: tuple[int, ...]) -> Device:
    """The listed GPU that stands for an unlisted one, chiefly for its size of shared memory."""
    if capability < AMPERE:
        return DEVICES["T4"]
    if capability == AMPERE:
        return DEVICES["A100"]
    return DEVICES["H100" if capability[0] in (9, 10) else "L4"]


def describe(device: Any) -> Device:
    """Describe a real or an abstract JAX device. An unlisted GPU gets a like one's figures."""
    name = device.device_kind
    if device.platform not in ("gpu", "cuda", "rocm"):
        return next((d for d in DEVICES.values() if d.name == name), Device(name, device.platform))
    reported = str(getattr(device, "compute_capability", ""))
    if device.platform == "rocm" or re.match("gfx|AMD", reported or name):
        return dataclasses.replace(DEVICES["H100"], name=name, platform="rocm", capability=())
    if listed := _listed(name):
        return dataclasses.replace(listed, name=name)
    named = (
        value for key, value in _CAPABILITY_BY_NAME.items() if re.search(rf"\b({key})\b", name)
    )
    capability = tuple(map(int, reported.split("."))) if reported else next(named, HOPPER)
    return dataclasses.replace(_most_like(capability), name=name, capability=capability)


def is_traced(arrays: Any) -> bool:
    """Whether a pytree holds a placeholder, which does not say where its array lies."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays))


def device_for(*arrays: Any) -> Device:
    """Where a computation on these arrays will run, by JAX's own order of precedence.

    That is the device that one of them is committed to, else that of the mesh, else the
    default one. `standing_in` takes the place of the default device until another is set.
    """
    for array in jax.tree.leaves(arrays):
        if isinstance(array, jax.Array) and not is_traced(array) and array.committed:
            return describe(next(iter(array.devices())))
    mesh, chosen = jax.sharding.get_abstract_mesh(), jax.config.jax_default_device
    default = chosen
    if chosen is None or isinstance(chosen, str):
        default = jax.local_devices(backend=chosen)[0]
    named = mesh.abstract_device
    if named is None or named.device_kind == default.device_kind or (mesh.empty and chosen):
        return describe(default)
    return describe(named)


def standing_in(device: Device) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX traces and lowers for a device, whether or not it is here."""
    named = jax.sharding.AbstractDevice(device.name, device.cores, device.kind)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=named))


def where_it_runs(*args: Any, native: Callable[..., Any], on_cpu: Callable[..., Any]) -> Any:
    """Call `native`, unless the computation turns out to run on the CPU beside an accelerator.

    Under `jax.jit` nobody knows that until lowering, so both are traced and one is kept.
    """
    if args and not is_traced(args):
        return native(*args)
    return lax.platform_dependent(*args, cpu=on_cpu, default=native)
