"""What a GPU refuses or gets wrong, by its back end and its generation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.extend.core as jex
import numpy as np

from pallas_lab.diagnosis import triton
from pallas_lab.diagnosis.analysis.footprint import Footprint
from pallas_lab.diagnosis.analysis.launches import Call, Operand, is_a_ref
from pallas_lab.diagnosis.analysis.tracing import equations, route_of
from pallas_lab.diagnosis.findings import Cause, Finding, unanalysed
from pallas_lab.diagnosis.lowering import (
    for_another_device,
    holders,
    most_allocated,
    refusals,
    size_of,
)
from pallas_lab.launcher import NOT_CHOSEN
from pallas_scan import jaxprs
from pallas_scan.backends import BACKENDS
from pallas_scan.blockspecs import grids, sliced
from pallas_scan.compat import default_gpu_backend
from pallas_scan.hardware import (
    AMPERE,
    GRID_LIMITS,
    HOPPER,
    REGISTER_BYTES,
    THREAD_REGISTER_BYTES,
    WARPGROUP,
    Device,
)

_LAYOUT_GIVEN = {"layout_cast", "load", "mma", "wgmma", "wgmma_ref", "broadcasted_iota"}
_NEEDS = {
    "mma": AMPERE,
    "copy_gmem_to_smem": AMPERE,
    "copy_smem_to_gmem": HOPPER,
}
_FIXES = {
    "jnp.dot": "Use `lab.mma` or `plgpu.wgmma`, or add up scalars times rows in a loop.",
    "multiple of": "Its 128 threads share each value equally, so pad the array or widen the block.",
    "one axis": "Loop over the rows, or give the value a layout with `plgpu.layout_cast`.",
    "masked": "Pad the array, or slide the last block back to end at the edge.",
}


def is_mosaic(equation: Any) -> bool:
    """Whether a launch is written for Mosaic GPU."""
    params = equation.params
    if route_of(equation):
        return False
    has_clusters = hasattr(params.get("meshes", [None])[0], "cluster")
    return has_clusters or "mosaic_gpu" in type(params["compiler_params"]).__module__


def _backend_for(call: Call) -> str:
    """The compiler that JAX would hand this launch to on a GPU."""
    if is_mosaic(call.equation):
        return "mosaic_gpu"
    asks_for_triton = "triton" in type(call.equation.params["compiler_params"]).__module__
    return "triton" if asks_for_triton else default_gpu_backend()


def _bytes(value: Any) -> int:
    aval = value.aval
    return 0 if is_a_ref(value) or not hasattr(aval, "size") else aval.size * aval.dtype.itemsize


def _held_at_once(jaxpr: Any) -> Iterator[list[Any]]:
    """Sets of values that must be in registers together.

    A compiler can take elementwise work a part at a time. But a reduction or a loop is over only
    when all of it is, so whatever is needed after one must wait in registers.
    """
    last_use = {v: i for i, e in enumerate(jaxpr.eqns) for v in jaxprs.variables(e.invars)}
    last_use |= dict.fromkeys(jaxprs.variables(jaxpr.outvars), len(jaxpr.eqns))
    made = [v for v in jaxpr.invars if _bytes(v)]
    for i, equation in enumerate(jaxpr.eqns):
        name = equation.primitive.name
        yield equation.outvars[:1]
        if name.startswith("reduce_") or name in ("scan", "while"):
            yield [value for value in made if last_use.get(value, 0) > i]
        if name != "broadcast_in_dim":  # Its elements are all one register.
            made += filter(_bytes, equation.outvars)
        for inner in jex.jaxprs_in_params(equation.params):
            yield from _held_at_once(inner)


def _memory(call: Call, device: Device, backend: str) -> Iterator[Finding]:
    """A GPU block is only a window. What must fit is the values that are loaded at once."""
    registers = REGISTER_BYTES if backend == "triton" else WARPGROUP * THREAD_REGISTER_BYTES
    products = (e.invars for e in equations(call.body) if e.primitive.name == "dot_general")
    for groups, limit, what in (
        (_held_at_once(call.body), registers, "registers"),
        (products, device.local_bytes, "shared memory"),
    ):
        for values in groups:
            if (size := sum(map(_bytes, values))) > limit:
                shapes = [v.aval.shape for v in values if v.aval.shape]
                yield Finding(
                    "too_large",
                    f"Each program holds {size_of(size)} at once, in shape "
                    f"{' and '.join(map(str, shapes))} (see {holders(call, *shapes)}), and on the "
                    f"{device.name} it can have {size_of(limit)} of {what}. Use smaller blocks, or "
                    "loop over slices of the Ref.",
                )
                return


def _shared_memory(call: Call, device: Device) -> Iterator[Finding]:
    def size(buffer: Operand) -> int:
        shared = buffer.memory_space == "smem" and buffer.holds_numbers
        return math.prod(buffer.shape) * buffer.dtype.itemsize if shared else 0

    total = sum(map(size, call.scratch)) + most_allocated(call.body, size)
    if total > device.local_bytes:
        yield Finding(
            "too_large",
            f"`{call.name}` asks for {size_of(total)} of shared memory, and the {device.name} "
            f"gives a program {size_of(device.local_bytes)}. Use smaller buffers. A pipeline holds "
            "each block `max_concurrent_steps` times.",
        )


def illegal_grid(equation: Any) -> Iterator[Finding]:
    """For a `plgpu.kernel`. This needs no analysis, so it holds for a grid of any size."""
    if not (is_mosaic(equation) and "meshes" in equation.params):
        return
    (mesh,) = equation.params["meshes"]
    cluster = (1,) * (len(mesh.grid) - len(mesh.cluster)) + tuple(mesh.cluster)
    grid = [n * c for n, c in itertools.zip_longest(mesh.grid, cluster, fillvalue=1)]
    if not grids.fits(grid):
        yield Finding(
            "too_large",
            f"The grid {tuple(mesh.grid)} is an illegal launch. For CUDA its last axis is x, the "
            f"one before is y and the product of the rest is z, which gives {grids.cuda_grid(grid)}"
            f", and neither y nor z may pass {GRID_LIMITS[1]:,}. Put the long axis last, or launch "
            "one axis and divide its index. `vmap` adds an axis at the front.",
        )


def _strided_copies(footprint: Footprint) -> Iterator[Finding]:
    """Before Hopper, JAX takes the source of an untiled copy to lie end to end."""
    for access in footprint.accesses:
        if access.primitive != "copy_gmem_to_smem" or access.writes or access.partner is None:
            continue
        source, sizes = footprint.refs[access.operand], access.local.high - access.local.low
        after_first_long_axis = np.cumsum(sizes > 1, axis=1) - (sizes > 1) > 0
        strided = (after_first_long_axis & (sizes != source.shape)).any()
        if strided and not footprint.refs[access.partner].tiled:
            yield Finding(
                "unsupported",
                f"An asynchronous copy takes part of each row of `{source.name}`. Before Hopper "
                "that compiles, and silently fetches the wrong elements. Copy whole rows, give "
                "the buffer a `plgpu.TilingTransform` and a `plgpu.SwizzleTransform`, or load by "
                "indexing the Ref.",
            )


def _unfenced_refills(call: Call, footprint: Footprint) -> Iterator[Finding]:
    """From Hopper on, `emit_pipeline` fences its refills only if it also has outputs."""
    if "commit_smem" in call.primitives:
        return
    for index, ref in enumerate(footprint.refs):
        accesses = footprint.of(index)
        copies = [access.local for access in accesses if access.pipelined and access.writes]
        fills = [(p, *low) for c in copies for p, low in zip(c.program, c.low, strict=True)]
        is_loaded = any(access.primitive in ("get", "load") for access in accesses)
        if is_loaded and len(set(fills)) < len(fills):
            yield Finding(
                "race",
                f"The TMA refills `{ref.name}` after threads have loaded from it, with no proxy "
                "fence between. End the pipeline's step with `plgpu.commit_smem()`.",
            )


def _generation(call: Call, device: Device) -> Iterator[Finding]:
    """What Mosaic GPU lowers without complaint, and an older card then lacks."""
    lowering = getattr(call.equation.params["compiler_params"], "lowering_semantics", None)
    by_lane = getattr(lowering, "name", "") == "Lane"
    for equation in equations(call.body):
        name = equation.primitive.name
        if name in ("wgmma", "wgmma_ref") and not device.has_wgmma:
            fix = "Use `lab.mma`, or add up scalars times rows in a loop."
            yield Finding(
                "unsupported",
                f"`{name}` needs a Hopper GPU, and the {device.name} is not one. {fix}",
            )
        elif device.capability < (needed := _NEEDS.get(name, ())):
            card = "a Hopper" if needed == HOPPER else "an Ampere"
            fix = "Use `lab.mma`." if name == "mma" else "Load and store by indexing the Ref."
            yield Finding(
                "unsupported",
                f"`{name}` needs {card} or newer GPU, and the {device.name} is older. {fix}",
            )
        elif device.capability < AMPERE and sliced.needs_float_maximum(equation, by_lane=by_lane):
            yield Finding(
                "unsupported",
                f"`{name}` in `{call.name}` becomes a floating-point `max` or `min`, which Mosaic "
                f"GPU cannot assemble for the {device.name}. `lab.pallas_call` rewrites it for "
                "you. By hand, spell a maximum with `jnp.where`, reduce in integers, and ask for "
                "`lowering_semantics=plgpu.LoweringSemantics.Lane`.",
            )


def _mosaic_gpu(call: Call, footprint: Footprint | None, device: Device) -> Iterator[Finding]:
    rules = [] if call.primitives & _LAYOUT_GIVEN else list(sliced.faults_of_body(call.body))
    for rule in dict.fromkeys(rules):
        fix = next(text for key, text in _FIXES.items() if key in rule)
        kind: Any = "illegal_block" if "multiple of" in rule else "unsupported"
        yield Finding(kind, f"In `{call.name}`: {rule}. {fix}")
    lacking = [*_generation(call, device), *_shared_memory(call, device)]
    if footprint and AMPERE <= device.capability < HOPPER:
        lacking += _strided_copies(footprint)
    yield from lacking
    if footprint and device.capability >= HOPPER:
        yield from _unfenced_refills(call, footprint)
    if not rules and not lacking:
        yield from refusals(call, BACKENDS["mosaic_gpu"], device)


def _refusals(
    call: Call, footprint: Footprint | None, device: Device, backend: str
) -> Iterator[Finding]:
    if not call.has_blocks and not is_mosaic(call.equation):
        yield for_another_device(call)
    elif backend == "triton":
        yield from triton.examine(call, device)
    elif obstacle := BACKENDS["mosaic_gpu"].refusal(device):
        yield Finding("unsupported", f"`{call.name}` cannot run: {obstacle}.")
    else:
        yield from _mosaic_gpu(call, footprint, device)


def examine(call: Call, footprint: Footprint | None, device: Device) -> Iterator[Finding]:
    route = route_of(call.equation) or ""
    yield from _memory(call, device, "mosaic_gpu" if route else _backend_for(call))
    if route.startswith("refused: "):
        why = route.removeprefix("refused: ")
        message = f"`lab.pallas_call` would interpret `{call.name}`, because {why}."
        yield Finding("unsupported", message, Cause.INTERPRETED)
    elif route == NOT_CHOSEN:
        why = "it is inside a `shard_map` over CPUs"
        yield unanalysed(f"whether `{call.name}` is native", why, Cause.IN_SHARD_MAP)
    elif not route:  # Otherwise `lab.pallas_call` has lowered it already.
        backend = _backend_for(call)
        by_default = backend == "mosaic_gpu" and not is_mosaic(call.equation)
        note = " This JAX gives a `pallas_call` to Mosaic GPU."
        for finding in _refusals(call, footprint, device, backend):
            yield finding.reworded(finding.message + note) if by_default else finding
