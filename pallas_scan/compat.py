"""JAX's optional back ends, its private modules, and what differs between its versions."""

from __future__ import annotations

import contextlib
import importlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax

Ref: TypeAlias = Any  # Pallas has no public Ref type in every supported JAX.


def jax_is_before(*version: int) -> bool:
    return jax.__version_info__ < version


def pallas_module(name: str) -> Any:
    """Import "triton", "mosaic_gpu" or "tpu" only when it is used: each may be absent."""
    return importlib.import_module(f"jax.experimental.pallas.{name}")


def gpu_interpreter(**options: Any) -> Any:
    """Parameters for Mosaic GPU's interpreter, which JAX 0.10 keeps private."""
    module = pallas_module("mosaic_gpu")
    if not hasattr(module, "InterpretGPUParams"):
        module = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.params")
    return module.InterpretGPUParams(**options)


def as_program(
    indices: Sequence[Any], grid: Sequence[int]
) -> contextlib.AbstractContextManager[Any]:
    """A context in which `pl.program_id` and `pl.num_programs` give these values."""
    core = importlib.import_module("jax._src.pallas.core")
    return core.grid_env(tuple(map(core.GridAxis, indices, grid)))


def _architecture_module() -> types.ModuleType:
    for name in ("utils", "core"):
        module = importlib.import_module(f"jax.experimental.mosaic.gpu.{name}")
        if hasattr(module, "_infer_arch"):
            return module
    raise RuntimeError(f"JAX {jax.__version__} has moved Mosaic GPU's _infer_arch.")


@contextlib.contextmanager
def mosaic_gpu_architecture(capability: Callable[[], tuple[int, ...]]) -> Iterator[None]:
    """With no GPU present Mosaic GPU assumes a Hopper, and has no public way to say else."""
    module: Any = _architecture_module()
    original, module._infer_arch = module._infer_arch, capability
    try:
        yield
    finally:
        module._infer_arch = original
