"""Look at a `pallas_call` before it is launched, while a refusal can still be answered."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_scan import hardware, jaxprs
from pallas_scan.compat import UnknownJax, effect_ref

_STORES = ("WriteEffect", "AccumEffect")

CARRY_LAYOUT = (
    "a loop's carry changes its layout, as it does when it starts as `jnp.full` or `jnp.zeros` and "
    "then holds loaded values. Start it from a value that the kernel has loaded"
)


def _shapes(args: Sequence[Any]) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(jnp.shape(a), jnp.result_type(a)), args)


def traced(
    kernel: Any, out_shape: Any, args: Sequence[Any], options: Mapping[str, Any]
) -> tuple[Any, Any]:
    """The kernel's jaxpr, and JAX's record of its grid and blocks.

    A plain mistake in the kernel is raised here, as `pallas_call` would raise it.
    """
    quiet: dict[str, Any] = {**options, "debug": False, "compiler_params": None}
    whole = jax.make_jaxpr(pl.pallas_call(kernel, out_shape, **quiet, interpret=True))
    equations = jaxprs.equations(whole(*_shapes(args)).jaxpr)
    (call,) = (e for e in equations if e.primitive.name == "pallas_call")
    return call.params["jaxpr"], call.params["grid_mapping"]


def written_inputs(body: Any, layout: Any) -> list[int]:
    """Which of a kernel's input arrays it stores to."""
    refs = [effect_ref(body, e) for e in body.effects if type(e).__name__ in _STORES]
    return [i for i, ref in enumerate(body.invars[: layout.num_inputs]) if ref in refs]


def overhang(layout: Any) -> str | None:
    """The first blocks that do not divide their array, in words."""
    for mapping in layout.block_mappings:
        block = tuple(getattr(dim, "block_size", 1) for dim in mapping.block_shape)
        shape = mapping.array_aval.shape
        if any(n % size for n, size in zip(shape, block, strict=True)):
            return f"blocks of {block} hang over an array of {shape}"
    return None


def changes_a_carrys_layout(error: Exception) -> bool:
    """Mosaic GPU says so only by printing the structure of the carry, before and after."""
    return "PyTreeDef" in str(error) and "FragmentedArray" in str(error)


def why_not_lowered(
    device: hardware.Device, launch: Callable[..., Any], args: Sequence[Any]
) -> str | None:
    """The start of what the device's compiler says to a launch, if it refuses it."""
    try:
        with hardware.standing_in(device):
            jax.jit(launch).trace(*_shapes(args)).lower(lowering_platforms=(device.platform,))
    except UnknownJax:
        raise
    except Exception as error:
        if changes_a_carrys_layout(error):
            return CARRY_LAYOUT
        return textwrap.shorten(f"{type(error).__name__}: {error}".split(". ")[0], 140)
    return None
