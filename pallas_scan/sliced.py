"""Run a kernel that was written for `pallas_call` through `plgpu.kernel`.

A BlockSpec is a slice, so the translation is short. The rest of this file finds out
beforehand whether Mosaic GPU will take the body, and which rule it breaks if not.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_scan import hardware, jaxprs
from pallas_scan.compat import Ref, as_program, jax_is_before, pallas_module
from pallas_scan.hardware import AMPERE, GRID_AXIS_LIMIT, WARPGROUP, Device
from pallas_scan.plan import Refused

_TRANSLATED = {"grid", "in_specs", "out_specs", "compiler_params", "name", "debug", "metadata"}
MAXIMA = ("max", "min", "clamp", "reduce_max", "reduce_min")


def _block_of(ref: Ref, spec: Any, program: Sequence[jax.Array]) -> Ref:
    if getattr(spec, "block_shape", None) is None:
        return ref
    places = jax.tree.leaves(spec.index_map(*program)) if spec.index_map else [0] * len(ref.shape)
    index = []
    for place, size in zip(places, spec.block_shape, strict=True):
        size = getattr(size, "block_size", None if isinstance(size, pl.Squeezed) else size)
        index.append(place if size is None else pl.ds(place * size, size))
    return ref.at[tuple(index)]


def _blocks_of(refs: Any, specs: Any, program: Sequence[jax.Array]) -> Any:
    """Cut each Ref in a pytree by its spec. One spec may stand for a whole subtree."""
    if isinstance(specs, list | tuple):
        pairs = zip(refs, specs, strict=True)
        return [_blocks_of(ref, spec, program) for ref, spec in pairs]
    if isinstance(specs, dict):
        return {name: _blocks_of(ref, specs[name], program) for name, ref in refs.items()}
    return jax.tree.map(lambda ref: _block_of(ref, specs, program), refs)


def _translate(
    kernel: Any, out_shape: Any, grid: tuple[int, ...], name: str, params: Any, options: Any
) -> Callable[..., Any]:
    names = tuple(f"axis{axis}" for axis in range(len(grid)))
    several = isinstance(out_shape, list | tuple)
    if isinstance(out_shape, list):  # `pallas_call` returns a tuple for a list.
        out_shape = tuple(out_shape)
    out_types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), out_shape)

    def body(*refs: Ref) -> None:
        program = [lax.axis_index(name) for name in names]
        inputs = len(refs) - (len(out_shape) if several else 1)
        ins = _blocks_of(refs[:inputs], options.get("in_specs"), program)
        outs = _blocks_of(refs[inputs:] if several else refs[-1], options.get("out_specs"), program)
        with as_program(program, grid):  # Mosaic GPU's own ids would count a `vmap` axis too.
            kernel(*ins, *(outs if several else [outs]))

    return pallas_module("mosaic_gpu").kernel(
        body,
        out_type=tuple(out_types) if several else out_types,
        grid=grid,
        grid_names=names,
        compiler_params=params,
        kernel_name=name if name.isidentifier() else "kernel",
        **({} if jax_is_before(0, 11) else {"debug": options.get("debug", False)}),
    )


def _faults_of_blocks(layout: Any) -> Iterator[str]:
    if not all(isinstance(n, int) and n > 0 for n in layout.grid):
        yield "Mosaic GPU needs a grid of fixed, positive sizes"
    elif len(layout.grid) > 1 and max(layout.grid) > GRID_AXIS_LIMIT:
        yield f"a grid of several axes may not pass {GRID_AXIS_LIMIT:,} on any"
    for mapping in layout.block_mappings:
        if not all(isinstance(dim, pl.Blocked | pl.Squeezed) for dim in mapping.block_shape):
            yield "only blocks of fixed sizes become slices for Mosaic GPU"
        block = tuple(getattr(dim, "block_size", 1) for dim in mapping.block_shape)
        shape = mapping.array_aval.shape
        if any(n % size for n, size in zip(shape, block, strict=True)):
            yield f"Mosaic GPU has no masks, and blocks of {block} hang over an array of {shape}"


def faults_of_body(body: Any) -> Iterator[str]:
    """The rules of Mosaic GPU that a kernel's jaxpr breaks, where it gives no layouts.

    Lowering finds most of them too, but it names no rule, and can search for a minute first.
    """
    for equation in jaxprs.equations(body):
        name, result = equation.primitive.name, next((v.aval for v in equation.outvars), None)
        shape = getattr(result, "shape", ())
        if name == "dot_general":
            yield "Mosaic GPU has no `jnp.dot`"
        elif name in ("masked_load", "masked_swap"):
            yield "masked loads and stores belong to Triton"
        elif name == "get" and shape and math.prod(shape) % WARPGROUP:
            yield f"Mosaic GPU loads one number or a multiple of {WARPGROUP}, not shape {shape}"
        elif name.startswith("reduce_") and shape and jaxprs.mixes_elements(name):
            yield "Mosaic GPU reduces a whole value to one number, and not one axis of it"


def lacks_maximum(device: Device, aval: Any) -> bool:
    """Before Ampere, the assembler refuses the instruction that Mosaic GPU picks."""
    return device.capability < AMPERE and jnp.issubdtype(aval.dtype, jnp.floating)


def pallas_call(
    device: Device, kernel: Any, out_shape: Any, args: Sequence[Any], **options: Any
) -> Callable[..., Any]:
    """`pl.pallas_call(kernel, out_shape, **options)` as a `plgpu.kernel`, for these arguments.

    Raises:
        Refused: Mosaic GPU cannot run it on this device.
    """
    if extra := sorted(
        name for name, value in options.items() if value and name not in _TRANSLATED
    ):
        raise Refused(f"`{extra[0]}` has no counterpart in `plgpu.kernel`")
    plgpu, asked = pallas_module("mosaic_gpu"), options.pop("compiler_params", None)
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(jnp.shape(a), jnp.result_type(a)), args)
    quiet: dict[str, Any] = options | {"debug": False}
    # A plain mistake in the kernel is raised here, as `pallas_call` would raise it.
    traced = jax.make_jaxpr(pl.pallas_call(kernel, out_shape, **quiet, interpret=True))(*shapes)
    (call,) = (e for e in jaxprs.equations(traced.jaxpr) if e.primitive.name == "pallas_call")
    body, layout = call.params["jaxpr"], call.params["grid_mapping"]
    for fault in (*_faults_of_blocks(layout), *faults_of_body(body)):
        raise Refused(fault)
    maxima = [e for e in jaxprs.equations(body) if e.primitive.name in MAXIMA]
    if any(lacks_maximum(device, equation.outvars[0].aval) for equation in maxima):
        raise Refused(f"{device.name} has no floating-point `max` or `min` (`jnp.where` will do)")

    # Its two lowerings accept different bodies. The newer takes every maximum as a float's.
    lowerings = [plgpu.LoweringSemantics.Warpgroup, plgpu.LoweringSemantics.Lane]
    if device.capability < AMPERE and any(e.primitive.name.startswith("reduce_") for e in maxima):
        del lowerings[0]
    tries = [asked] if asked else [plgpu.CompilerParams(lowering_semantics=x) for x in lowerings]
    name, errors = options.get("name") or body.debug_info.func_name, []
    for params in tries:
        trial = _translate(kernel, out_shape, layout.grid, name, params, quiet)
        try:
            with hardware.standing_in(device):
                jax.jit(trial).trace(*shapes).lower(lowering_platforms=("cuda",))
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}".split(". ")[0])
        else:
            return _translate(kernel, out_shape, layout.grid, name, params, options)
    raise Refused(f"Mosaic GPU cannot lower it ({textwrap.shorten(errors[0], 140)})")
