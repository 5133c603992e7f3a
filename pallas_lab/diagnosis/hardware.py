"""What the target refuses: illegal_block, too_large and unsupported."""

from __future__ import annotations

import math
import re
import traceback
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_lab import display
from pallas_lab.analysis.footprint import Footprint
from pallas_lab.analysis.launches import Call, Operand
from pallas_lab.analysis.tracing import equations, is_launch, route_of
from pallas_lab.diagnosis.findings import Finding, unanalysed
from pallas_lab.diagnosis.memory import name_programs
from pallas_lab.targets import find_target, lower_for
from pallas_scan.backends import BACKENDS
from pallas_scan.compat import pallas_module
from pallas_scan.hardware import DEVICES, LANES, REGISTER_BYTES, SUBLANES, TPU_TILE
from pallas_scan.shapes import round_up

_SLICE = "Slice the Ref, as in `x_ref[pl.ds(i, 1)]`, and not a value loaded from it."
_INSTEAD = {
    "scan": "Use `lax.fori_loop` without `unroll`, and load and store each step through a Ref.",
    "slice|dynamic_slice|gather|rev": _SLICE,
    "dynamic_update_slice|scatter.*|pad|concatenate": "Store each piece to its part of a Ref.",
    "cum.*": "Write the running total as a `lax.fori_loop` that stores each step.",
    "sort|top_k|fft|conv_general_dilated": "Do it outside the kernel, in plain JAX.",
    "custom_vjp_call": "Call the plain function here, and put `custom_vjp` around the kernel.",
    "masked_load|masked_swap": "Masked loads are Triton's. Load it all and use `jnp.where`.",
    "atomic.*": "Atomics are Triton's. Accumulate over the last grid axis instead.",
    "swap": "Store whole rows, or keep scalars in `pl.BlockSpec(memory_space=pltpu.SMEM)`.",
    "dot_general": "Multiply two-dimensional tiles of one dtype, each side at least 16.",
    "reshape|transpose": "Do it outside the kernel, or let a BlockSpec choose the view.",
}


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.0f} KiB"


def _in_vmem(operand: Operand) -> bool:
    return operand.memory_space in ("none", "default", "vmem", "memoryspace.default")


def _tpu_blocks(call: Call) -> Iterator[Finding]:
    for operand in filter(_in_vmem, call.operands):
        block, shape = operand.block, operand.shape
        ends = zip(block[-2:], shape[-2:], TPU_TILE, strict=False)
        if len(shape) > 1 and any(b % t and b != n for b, n, t in ends):  # Lowering judges vectors.
            yield Finding(
                "illegal_block",
                f"`{operand.name}` has blocks of {block} in an array of {shape}, in every program. "
                f"On a TPU a block must end in multiples of {TPU_TILE}, or span the whole axis; a "
                "squeezed axis counts as 1. Round the block up, or add a leading axis to squeeze.",
            )


def _vmem_bytes(call: Call, operand: Operand) -> int:
    itemsize = jnp.dtype(operand.dtype).itemsize
    block = operand.block
    if len(block) > 1:
        rows = min(pow(2, math.ceil(math.log2(block[-2] or 1))), SUBLANES)
        block = (*block[:-2], round_up(block[-2], rows), round_up(block[-1], LANES))
    streamed = operand.mapping is not None and operand.block != operand.shape
    buffers = getattr(getattr(operand.mapping, "pipeline_mode", None), "buffer_count", 2)
    return math.prod(block) * itemsize * (buffers if streamed and math.prod(call.grid) > 1 else 1)


def _tpu_memory(call: Call) -> Iterator[Finding]:
    sizes = [(_vmem_bytes(call, o), o) for o in (*call.operands, *call.scratch) if _in_vmem(o)]
    asked = getattr(call.equation.params["compiler_params"], "vmem_limit_bytes", None)
    total, limit = sum(size for size, _ in sizes), asked or find_target("tpu").local_bytes
    if total > limit:
        size, operand = max(sizes, key=lambda pair: pair[0])
        yield Finding(
            "too_large",
            f"Each program needs {_size(total)} of VMEM, and a v5e gives a kernel {_size(limit)}. "
            f"`{operand.name}` takes the most, {_size(size)} for blocks of {operand.block}: "
            "a block that changes between programs is held twice. Use smaller blocks.",
        )


def _bytes(value: Any) -> int:
    aval = value.aval
    return 0 if hasattr(aval, "inner_aval") else aval.size * aval.dtype.itemsize


def _holders(call: Call, *shapes: tuple[int, ...]) -> str:
    """Name the Refs that values of these shapes most likely came from."""
    exact = [o for o in call.operands if o.ref_shape in shapes]
    partial = [o for o in call.operands if any(s and o.ref_shape[-len(s) :] == s for s in shapes)]
    return ", ".join(f"`{operand.name}`" for operand in exact or partial or call.operands)


def _gpu_memory(call: Call) -> Iterator[Finding]:
    """A GPU block is only a window. What must fit is each value that is loaded at once."""
    shared = DEVICES["A100"].local_bytes
    for equation in equations(call.body):
        is_dot = equation.primitive.name == "dot_general"
        values = equation.invars if is_dot else equation.outvars[:1]
        size, limit = sum(map(_bytes, values)), shared if is_dot else REGISTER_BYTES
        if size > limit:
            shapes = [value.aval.shape for value in values]
            yield Finding(
                "too_large",
                f"Each program holds {_size(size)} at once, in shape "
                f"{' and '.join(map(str, shapes))} "
                f"(see {_holders(call, *shapes)}), and an A100 core has {_size(limit)} of "
                f"{'shared memory' if is_dot else 'registers'}. Use smaller blocks, or loop over "
                "slices of the Ref.",
            )
            return


def _tpu_accesses(call: Call, footprint: Footprint | None) -> Iterator[Finding]:
    """Refusals that come only after lowering, from the TPU compiler proper."""
    for index, operand in enumerate(call.operands):
        accesses = [a for a in footprint.accesses if a.operand == index] if footprint else []
        if not _in_vmem(operand) or not accesses:
            continue
        if operand.dtype == jnp.float16:
            fix = "Convert it to bfloat16 or float32 outside the kernel."
            yield Finding(
                "unsupported", f"A TPU cannot load or store float16 `{operand.name}`. {fix}"
            )
            continue
        axes = np.flatnonzero(~np.array(operand.squeezed, bool))[::-1]
        tiles = (LANES, SUBLANES) if jnp.dtype(operand.dtype).itemsize < 4 else (LANES,)
        for axis, tile in zip(axes, tiles, strict=False):
            bad = [
                a.local.program[a.local.low[:, axis] % tile != 0]
                for a in accesses
                if a.dynamic[axis]
            ]
            if any(map(len, bad)):
                fix = (
                    "Put the axis that you step along before the last one."
                    if tile == LANES
                    else "Copy the block to float32 scratch memory and step through that."
                )
                who = name_programs(call, np.concatenate(bad))
                yield Finding(
                    "unsupported",
                    f"{operand.dtype} `{operand.name}` is indexed on axis {axis} at a computed "
                    f"position that is not a multiple of {tile} ({who}), which a TPU cannot "
                    f"address. {fix}",
                )
                break


def _failing_operation(error: BaseException) -> str | None:
    """The lowering rules loop over `eqn`. The innermost one is the one that failed."""
    found = None
    cause: BaseException | None = error
    while cause is not None:
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            equation = frame.f_locals.get("eqn")
            if hasattr(equation, "primitive") and not is_launch(equation):
                found = equation.primitive.name  # type: ignore[union-attr]
        cause = cause.__cause__
    return found


def _explain(call: Call, error: Exception, title: str) -> Finding:
    said = display.summary(error, 240).replace("`", "'")
    shape = re.search(r"power of 2.*shape \(([\d, ]*)\)", str(error), re.DOTALL)
    if shape:
        sizes = tuple(map(int, re.findall(r"\d+", shape[1])))
        return Finding(
            "illegal_block",
            f"Every program handles a value of shape {sizes} (see {_holders(call, sizes)}), and "
            "Triton takes only sizes that are powers of two. Choose blocks of such sizes, and "
            "pad or mask the edge.",
        )
    if re.search("block shape|rank >= 1", str(error)):
        origins = [f"`{o.name}`" for o in call.operands if f"{o.mapping.origin} " in str(error)]
        which = ", ".join(origins) or "an operand"
        return Finding("illegal_block", f"{title} refuses the blocks of {which}. It says `{said}`")
    name = _failing_operation(error)
    advice = (text for pattern, text in _INSTEAD.items() if re.fullmatch(pattern, name or ""))
    fix = next(advice, "Build it from simpler operations, or do it outside the kernel.")
    what = f"`{name}` in `{call.name}`" if name else f"`{call.name}`"
    return Finding("unsupported", f"{title} cannot lower {what}. {fix} It says `{said}`")


def _lower(call: Call, on_tpu: bool) -> Iterator[Finding]:
    params = call.equation.params["compiler_params"]
    home = "" if route_of(call.equation) == "triton" else type(params).__module__
    meant_for_mosaic_gpu = "mosaic_gpu" in home or hasattr(
        call.equation.params.get("meshes", [None])[0], "cluster"
    )
    if route_of(call.equation) == "mosaic_gpu":
        return  # `lab.pallas_call` has lowered it already.
    backend = BACKENDS[
        "mosaic_tpu" if on_tpu else "mosaic_gpu" if meant_for_mosaic_gpu else "triton"
    ]
    if missing := backend.why_off():
        yield unanalysed(f"whether `{call.name}` lowers", missing)
    elif not call.has_blocks and on_tpu == meant_for_mosaic_gpu:
        fix = "Write it with `pl.pallas_call` to run on both."
        yield Finding("unsupported", f"`{call.name}` is launched for another kind of device. {fix}")
    elif not on_tpu and not meant_for_mosaic_gpu and call.scratch:
        fix = "Carry the value in a `lax.fori_loop` inside one program."
        yield Finding(
            "unsupported", f"`{call.name}` has `scratch_shapes`, which Triton lacks. {fix}"
        )
    else:
        own = pallas_module(backend.module).CompilerParams
        launch, shapes = call.native(params if isinstance(params, own) else own())
        try:
            lower_for(
                "tpu" if on_tpu else "H100" if meant_for_mosaic_gpu else "gpu", launch, *shapes
            )
        except Exception as error:
            yield _explain(call, error, backend.title)


def examine(call: Call, footprint: Footprint | None, on_tpu: bool) -> Iterator[Finding]:
    if on_tpu and call.has_blocks:
        illegal = list(_tpu_blocks(call))
        yield from (*illegal, *_tpu_memory(call))
        if not illegal:  # Lowering would stop at the same blocks.
            yield from list(_lower(call, on_tpu)) or _tpu_accesses(call, footprint)
    else:
        yield from () if on_tpu else _gpu_memory(call)
        yield from _lower(call, on_tpu)
