"""Lower a kernel for a device, and turn a refusal into advice that fits the back end."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from pallas_lab.devices import lower_for
from pallas_lab.diagnosis.analysis.launches import Call, Operand, allocated
from pallas_lab.diagnosis.analysis.tracing import inner_jaxprs
from pallas_lab.diagnosis.findings import Cause, Finding, unanalysed
from pallas_lab.diagnosis.mistakes import summary
from pallas_scan import jaxprs
from pallas_scan.blockspecs import preview
from pallas_scan.compat import UnknownJax, pallas_module
from pallas_scan.hardware import Device
from pallas_scan.plan import Backend

_SLICE = "Slice the Ref, as in `x_ref[pl.ds(i, 1)]`, and not a value loaded from it."
_INSTEAD = {
    "scan": "Use `lax.fori_loop` without `unroll`, and load and store each step through a Ref.",
    "slice|dynamic_slice|gather|rev": _SLICE,
    "dynamic_update_slice|scatter.*|pad|concatenate": "Store each piece to its part of a Ref.",
    "cum.*": "Write the running total as a `lax.fori_loop` that stores each step.",
    "sort|top_k|fft|conv_general_dilated": "Do it outside the kernel, in plain JAX.",
    "custom_vjp_call": "Call the plain function here, and put `custom_vjp` around the kernel.",
    "reshape|transpose": "Do it outside the kernel, or let a BlockSpec choose the view.",
}
_DOT = "Multiply two-dimensional tiles of one dtype, each side at least 16."
_LAYOUTS = (
    "Mosaic GPU spreads each value over 128 threads in some layout, and it found no layout that "
    "suits every operation. Common causes are a size that is not a multiple of 128, a reduction "
    "of part of a value, and a slice that cuts through a tile. You can choose a layout with "
    "`plgpu.layout_cast`."
)
# Each compiler is known by its module in `jax.experimental.pallas`.
_TITLES = {"triton": "Triton", "mosaic_gpu": "Mosaic GPU", "tpu": "Mosaic TPU"}
_INSTEAD_ON = {
    "triton": {"dot_general": _DOT},
    "mosaic_gpu": {
        "select_n": "Give the condition and both cases one shape, with `jnp.broadcast_to`.",
        "sqrt": "This JAX has only `lax.rsqrt`, which is one over the root.",
        "argmax|argmin": "Find the extreme value, and then the smallest column that holds it.",
        "random_.*|threefry2x32": "Hash a key and each element's position, in `uint32`.",
        "program_id": "Name the grid's axes, and use `lax.axis_index`.",
    },
    "tpu": {
        "dot_general": _DOT,
        "masked_load|masked_swap": "A TPU has no masked loads. Load it all and use `jnp.where`.",
        "atomic.*": "A TPU has no atomics. Accumulate over the last grid axis instead.",
    },
}
# Where the compiler's own words say more than the name of the operation.
_BY_COMPLAINT: dict[str, dict[str, str]] = {
    "triton": {},
    "mosaic_gpu": {
        "multiple of its tiling": "Pad the array to whole tiles.",
        "without a barrier": "On Hopper pass a `plgpu.Barrier`, and wait with "
        "`plgpu.barrier_wait`.",
        "(?i)barrier.*(Hopper|cp.async)": "Before Hopper pass no barrier, and wait with "
        "`plgpu.wait_gmem_to_smem`.",
        "of the iota": "`jnp.arange` has no layout of its own. Make the indices or the mask "
        "outside the kernel, and pass them in.",
        "broadcast result|does not apply to shape": "In a tiled layout, drop `keepdims` or "
        "`[:, None]`, and spread a row's result with `lax.broadcast_in_dim(v, shape, (0,))`.",
        "WGMMA.*transform": "Give each tile a `plgpu.TilingTransform` and a "
        "`plgpu.SwizzleTransform`.",
        "Incompatible FragmentedArray": "Its operands have different layouts, as loads of two "
        "dtypes do. Load each with `plgpu.load(ref, layout=plgpu.Layout.WG_STRIDED("
        "shape, vec_size=2), optimized=False)`, or use `plgpu.layout_cast`.",
        "Unsupported index.*f32": "An index must be an integer. Divide with `//`, not `/`.",
        "prove the divisibility": "A slice must start at a multiple of its Ref's tile. If yours "
        "does, say so with `pl.multiple_of`.",
        "(?i)layout|multiple of 128": _LAYOUTS,
    },
    "tpu": {
        "(?i)store scalars": "Store whole rows, or keep scalars in "
        "`pl.BlockSpec(memory_space=pltpu.SMEM)`.",
        "only allowed on VMEM|ANY memory space": "Copy it to a VMEM buffer first, or give it a "
        "BlockSpec.",
    },
}


def size_of(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.0f} KiB"


def holders(call: Call, *shapes: tuple[int, ...]) -> str:
    """Name the Refs that values of these shapes most likely came from."""
    exact = [o for o in call.operands if o.ref_shape in shapes]
    partial = [o for o in call.operands if any(s and o.ref_shape[-len(s) :] == s for s in shapes)]
    return ", ".join(f"`{operand.name}`" for operand in exact or partial or call.operands)


def most_allocated(jaxpr: Any, size: Callable[[Operand], int]) -> int:
    """The most bytes that `run_scoped` holds at once, pipelines' buffers included."""
    peaks = [0]
    for equation in jaxpr.eqns:
        own = allocated(equation).values() if equation.primitive.name == "run_scoped" else ()
        held = sum(size(buffer) for buffer in own if buffer.holds_numbers)
        peaks += [held + most_allocated(inner, size) for inner in inner_jaxprs(equation)]
    return max(peaks)


def _explain(call: Call, error: Exception, module: str) -> Finding:
    said = summary(error, 240).replace("`", "'")
    shape = re.search(r"power of 2.*shape \(([\d, ]*)\)", str(error), re.DOTALL)
    if shape:
        sizes = tuple(map(int, re.findall(r"\d+", shape[1])))
        return Finding(
            "illegal_block",
            f"Every program handles a value of shape {sizes} (see {holders(call, sizes)}), and "
            "Triton takes only sizes that are powers of two. Choose blocks of such sizes, and "
            "pad or mask the edge.",
        )
    if re.search("block shape|rank >= 1", str(error)):
        origins = [
            f"`{o.name}`"
            for o in call.operands
            if o.mapping and f"{o.mapping.origin} " in str(error)
        ]
        which = ", ".join(origins) or "an operand"
        return Finding(
            "illegal_block", f"{_TITLES[module]} refuses the blocks of {which}. It says `{said}`"
        )
    if preview.changes_a_carrys_layout(error):
        return Finding("unsupported", f"In `{call.name}`, {preview.CARRY_LAYOUT}.")
    name = jaxprs.failing_operation(error)
    operations = (_INSTEAD | _INSTEAD_ON[module]).items()
    fixes = [fix for words, fix in _BY_COMPLAINT[module].items() if re.search(words, said)]
    fixes += [fix for names, fix in operations if re.fullmatch(names, name or "")]
    fix = fixes[0] if fixes else "Build it from simpler operations, or do it outside the kernel."
    what = f"`{name}` in `{call.name}`" if name else f"`{call.name}`"
    return Finding("unsupported", f"{_TITLES[module]} cannot lower {what}. {fix} It says `{said}`")


def lowering_faults(call: Call, module: str, device: Device) -> Iterator[Finding]:
    """What the compiler in this module of Pallas says to a kernel."""
    own, params = pallas_module(module).CompilerParams, call.equation.params["compiler_params"]
    launch, shapes = call.native(params if isinstance(params, own) else own())
    try:
        lower_for(device, launch, *shapes)
    except UnknownJax:
        raise
    except Exception as error:
        yield _explain(call, error, module)


def refusals(call: Call, backend: Backend, device: Device) -> Iterator[Finding]:
    if missing := backend.why_off():
        cause = Cause.SWITCHED_OFF if backend.disabled else None
        yield unanalysed(f"whether `{call.name}` lowers", missing, cause)
    else:
        yield from lowering_faults(call, backend.module, device)


def for_another_device(call: Call) -> Finding:
    fix = "Write it with `lab.pallas_call` to run on both."
    return Finding("unsupported", f"`{call.name}` is launched for another kind of device. {fix}")
