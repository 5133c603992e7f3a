"""What a TPU refuses, as it lowers a kernel or afterwards."""

from __future__ import annotations

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from pallas_lab.diagnosis.analysis.footprint import Footprint
from pallas_lab.diagnosis.analysis.launches import Call, Operand, whole
from pallas_lab.diagnosis.analysis.touches import COPIES
from pallas_lab.diagnosis.analysis.tracing import equations
from pallas_lab.diagnosis.findings import Finding
from pallas_lab.diagnosis.gpu import is_mosaic
from pallas_lab.diagnosis.lowering import for_another_device, most_allocated, refusals, size_of
from pallas_lab.diagnosis.memory import name_programs
from pallas_scan.backends import BACKENDS
from pallas_scan.hardware import LANES, SMEM_BYTES, SUBLANES, TPU_TILE, Device
from pallas_scan.shapes import round_up

_OWN_SMEM = 1024  # The compiler keeps about this many bytes of scalar memory for itself.


def _in_vmem(operand: Operand) -> bool:
    return operand.memory_space in ("none", "default", "vmem", "memoryspace.default")


def _blocks(call: Call) -> Iterator[Finding]:
    for operand in filter(_in_vmem, call.operands):
        block, shape = operand.block, operand.shape
        ends = zip(block[-2:], shape[-2:], TPU_TILE, strict=False)
        # A block with one axis has other rules, which lowering checks.
        if len(shape) > 1 and any(b % t and b != n for b, n, t in ends):
            yield Finding(
                "illegal_block",
                f"`{operand.name}` has blocks of {block} in an array of {shape}, in every program. "
                f"On a TPU a block must end in multiples of {TPU_TILE}, or span the whole axis; a "
                "squeezed axis counts as 1. Round the block up, or add a leading axis to squeeze.",
            )


def _packing(operand: Operand) -> int:
    """How many rows share a 32-bit word."""
    return max(4 // jnp.dtype(operand.dtype).itemsize, 1)


def _copies(footprint: Footprint) -> Iterator[Finding]:
    """A pipeline's blocks are copies, whose rule is a little looser than a BlockSpec's."""
    for access in footprint.accesses:
        array = footprint.refs[access.operand]
        if not access.pipelined or array.stages or not len(access.local) or not array.shape:
            continue
        block = tuple(map(int, (access.local.high - access.local.low).max(axis=0)))
        tile = [LANES * _packing(array)]
        if len(block) > 1:
            is_free = array.shape[-1] <= LANES or SUBLANES % block[-2] == 0
            tile = [_packing(array) if is_free else SUBLANES, LANES]
        ends = zip(block[::-1], array.shape[::-1], tile[::-1], strict=False)
        if any(size % multiple and size != n for size, n, multiple in ends):
            yield Finding(
                "illegal_block",
                f"A pipeline copies blocks of {block} of `{array.name}`, whose shape is "
                f"{array.shape}, and a TPU copies whole tiles. End the block in multiples of "
                f"{TPU_TILE if len(block) > 1 else tile[0]}, or span the whole axis.",
            )


def _padded_bytes(operand: Operand) -> int:
    block = operand.block
    if len(block) > 1:
        rows = min(pow(2, math.ceil(math.log2(block[-2] or 1))), SUBLANES)
        block = (*block[:-2], round_up(block[-2], rows), round_up(block[-1], LANES))
    return math.prod(block) * jnp.dtype(operand.dtype).itemsize


def _vmem_bytes(call: Call, operand: Operand) -> int:
    streamed = operand.mapping is not None and operand.block != operand.shape
    buffers = getattr(getattr(operand.mapping, "pipeline_mode", None), "buffer_count", 2)
    return _padded_bytes(operand) * (buffers if streamed and math.prod(call.grid) > 1 else 1)


def _vmem(call: Call, footprint: Footprint | None, device: Device) -> Iterator[Finding]:
    def size(ref: Operand) -> int:
        return _vmem_bytes(call, ref) if _in_vmem(ref) else 0

    own = [*call.operands, *call.scratch]
    asked = getattr(call.equation.params["compiler_params"], "vmem_limit_bytes", None)
    total = sum(map(size, own)) + most_allocated(call.body, size)
    if total > (limit := asked or device.local_bytes):
        operand = max(footprint.refs if footprint else own, key=size)
        yield Finding(
            "too_large",
            f"Each program needs {size_of(total)} of VMEM, and a {device.name} gives a kernel "
            f"{size_of(limit)}. `{operand.name}` takes the most, {size_of(size(operand))} for "
            f"blocks of {operand.block}: a block that changes between programs is held twice. "
            "Use smaller blocks.",
        )


def _accesses(call: Call, footprint: Footprint | None) -> Iterator[Finding]:
    """Refusals that come only after lowering, from the TPU compiler proper."""
    for index, operand in enumerate(footprint.refs if footprint else ()):
        accesses = (
            [a for a in footprint.of(index) if a.primitive not in COPIES] if footprint else []
        )
        if not accesses or not _in_vmem(operand):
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


def _smem(call: Call) -> Iterator[Finding]:
    tables = [whole("table", False, variable) for variable in call.body.invars[: call.first_ref]]
    buffers = [o for o in (*call.operands, *call.scratch) if o.memory_space == "smem"]
    total = sum(_padded_bytes(ref) for ref in (*tables, *buffers) if ref.holds_numbers)
    if total > SMEM_BYTES - _OWN_SMEM:
        yield Finding(
            "too_large",
            f"The prefetched tables and scalar buffers take {size_of(total)}, and a TPU's scalar "
            f"memory holds {size_of(SMEM_BYTES)} in all. Prefetch only what the index maps need, "
            "as flat arrays, and pass the rest as ordinary inputs.",
        )


def _boolean_reshapes(call: Call) -> Iterator[Finding]:
    for equation in equations(call.body):
        if equation.primitive.name not in ("broadcast_in_dim", "reshape"):
            continue
        before, after = equation.invars[0].aval, equation.outvars[0].aval
        kept = equation.params.get("broadcast_dimensions")
        is_squeeze = not kept and before.shape == (*after.shape, 1)
        if before.dtype != bool or before.size == 1 or is_squeeze:
            continue
        if kept[-1] != after.ndim - 1 if kept else before.shape[-1] != after.shape[-1]:
            yield Finding(
                "unsupported",
                f"A TPU cannot turn booleans of shape {before.shape} into {after.shape}. Give "
                "the integers that shape first, as `lax.broadcasted_iota` does, and then compare.",
            )


def examine(call: Call, footprint: Footprint | None, device: Device) -> Iterator[Finding]:
    if is_mosaic(call.equation) and not call.has_blocks:
        yield for_another_device(call)
        return
    illegal = [
        *(_blocks(call) if call.has_blocks else ()),
        *(_copies(footprint) if footprint else ()),
    ]
    yield from (*illegal, *_vmem(call, footprint, device), *_smem(call))
    if not illegal:  # Lowering would stop at the same blocks.
        refused = list(refusals(call, BACKENDS["mosaic_tpu"], device))
        yield from refused or (*_accesses(call, footprint), *_boolean_reshapes(call))
