"""One matrix product for the tensor cores of every NVIDIA card from the T4 on."""

from __future__ import annotations

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_scan.compat import pallas_module, teach_interpreters
from pallas_scan.hardware import AMPERE, device_for

__all__ = ["layout", "load", "mma"]


class _StandIn(enum.Enum):
    """For JAX 0.10, which lacks these layouts. They are good only for its interpreter."""

    MMA_ACC, MMA_LHS, MMA_RHS = range(3)

    def __call__(self, dtype: Any) -> Any:
        parameterized = type(pallas_module("mosaic_gpu").Layout.WG_STRIDED((128,), vec_size=1))
        return parameterized(self, (dtype,), {})

    def to_mgpu(self, dtype: Any) -> Any:
        return pallas_module("mosaic_gpu").Layout.WGMMA.to_mgpu()


def layout(name: str, dtype: Any = jnp.float16) -> Any:
    """`plgpu.Layout.MMA_ACC`, `MMA_LHS` or `MMA_RHS`, for "ACC", "LHS" or "RHS"."""
    if name not in ("ACC", "LHS", "RHS"):
        raise ValueError(f"name must be 'ACC', 'LHS' or 'RHS', got {name!r}.")
    plgpu = pallas_module("mosaic_gpu")
    return getattr(plgpu.Layout if hasattr(plgpu, "mma") else _StandIn, f"MMA_{name}")(dtype)


def load(ref: Any, layout: Any, *, transposed: bool = False, optimized: bool = True) -> jax.Array:
    """`plgpu.load(ref, layout=layout)`, or a plain load on JAX 0.10, which lacks the layouts."""
    plgpu = pallas_module("mosaic_gpu")
    if not hasattr(plgpu, "mma"):
        return ref[...].T if transposed else ref[...]
    ref = ref.transpose((1, 0)) if transposed else ref
    return plgpu.load(ref, layout=layout, optimized=optimized)


def store(ref: Any, value: jax.Array) -> None:
    """`ref[...] = value`, even for rows under a cache line, which a newer JAX would refuse."""
    plgpu = pallas_module("mosaic_gpu")
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def gather(ref: Any, places: jax.Array, layout: Any) -> jax.Array:
    """`ref[places]`, which Mosaic GPU lacks: each thread loads its own elements of a flat Ref."""
    from jax.experimental.mosaic.gpu import c as constant
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import arith, llvm, memref

    def load_each(_: Any, ref: Any, places: Any) -> Any:
        i32, registers = ir.IntegerType.get_signless(32), places.registers.copy()
        for n, vector in enumerate(places.registers.flat):
            loaded = llvm.mlir_undef(ir.VectorType.get(vector.type.shape, ref.type.element_type))
            for i in (constant(i, i32) for i in range(vector.type.shape[0])):
                place = arith.index_cast(ir.IndexType.get(), llvm.extractelement(vector, i))
                loaded = llvm.insertelement(loaded, memref.load(ref, [place]), i)
            registers.flat[n] = loaded
        return type(places)(_registers=registers, _layout=places.layout, _is_signed=None)

    plgpu = pallas_module("mosaic_gpu")
    only_read = plgpu.RefType(**({"write": False} if hasattr(plgpu.RefType, "write") else {}))
    result, given = plgpu.ShapeDtypeStruct(places.shape, ref.dtype, layout), (only_read, layout)
    return plgpu.inline_mgpu(arg_types=given, return_type=result)(load_each)(ref, places)


def as_left(total: jax.Array) -> jax.Array:
    """An accumulator that has been cast to 16 bits, as the left operand of the next product.

    JAX will not cast `MMA_ACC` to `MMA_LHS`. But each number is in the same thread in both, and
    even in the same order among its registers, so only the label changes.
    """
    if device_for().kind != "gpu":  # The interpreter's values have no layouts.
        return total
    plgpu, left = pallas_module("mosaic_gpu"), layout("LHS", total.dtype)

    def relabel(_: Any, value: Any) -> Any:
        registers = value.registers.reshape(left.to_mgpu().registers_shape(total.shape))
        return type(value)(_registers=registers, _layout=left.to_mgpu(), _is_signed=None)

    result = plgpu.ShapeDtypeStruct(total.shape, total.dtype, left)
    given = (layout("ACC", total.dtype),)
    return plgpu.inline_mgpu(arg_types=given, return_type=result)(relabel)(total)


def turing_tile(total: Any, a: Any, b: Any) -> Any:
    """64 × 16 times 16 × 8. Ampere's one instruction is two of Turing's, on the same registers."""
    from jax.experimental.mosaic.gpu import c as constant
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm

    ptx = (
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{$0,$1,$2,$3}, {$4,$5}, {$6}, {$7,$8,$9,$10};"  # New sums, a, b, old sums.
    )
    i32, f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()
    a, b = ([llvm.bitcast(i32, pair) for pair in x.registers.flat] for x in (a, b))
    sums = [llvm.extractelement(r, constant(i, i32)) for r in total.registers.flat for i in (0, 1)]
    for half in (0, 1):
        inputs, four = [*a[2 * half : 2 * half + 2], b[half], *sums], [f32] * 4
        out = llvm.inline_asm(
            llvm.StructType.get_literal(four), inputs, ptx, "=f,=f,=f,=f,r,r,r,f,f,f,f",
            has_side_effects=True,
        )  # fmt: skip
        sums = [llvm.extractvalue(f32, out, [i]) for i in range(4)]
    pairs = total.registers.copy()
    for n, value in enumerate(sums):
        pairs.flat[n // 2] = llvm.insertelement(pairs.flat[n // 2], value, constant(n % 2, i32))
    return type(total)(_registers=pairs, _layout=total.layout, _is_signed=None)


def _tile_by_tile(_: Any, total: Any, a: Any, b: Any) -> Any:
    total = total.copy()
    for k, m, n in np.ndindex(a.shape[1] // 16, a.shape[0] // 64, b.shape[1] // 8):
        ks, ms, ns = (slice(size * i, size * i + size) for size, i in ((16, k), (64, m), (8, n)))
        total[ms, ns] = turing_tile(total[ms, ns], a[ms, ks], b[ks, ns])
    return total


def mma(total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """`total + a @ b` on the tensor cores, inside a `plgpu.kernel` with `Lane` lowering.

    The three values must have the layouts `MMA_ACC`, `MMA_LHS` and `MMA_RHS`, in that order. When
    the kernel is interpreted, this is a plain matrix product.
    """
    plgpu, card = pallas_module("mosaic_gpu"), device_for()
    (m, k), (_, n) = a.shape, b.shape
    if (total.shape, b.shape) != ((m, n), (k, n)) or m % 64 or k % 16 or n % 8:
        raise ValueError(
            "mma needs shapes (m, n), (m, k) and (k, n), where m, k and n are multiples of 64, 16 "
            f"and 8. It got {total.shape}, {a.shape} and {b.shape}."
        )
    if not hasattr(plgpu, "mma"):
        return total + jnp.dot(a, b, preferred_element_type=total.dtype)
    if card.kind != "gpu":
        teach_interpreters()
    if card.kind != "gpu" or card.capability >= AMPERE:
        return plgpu.mma(total, a, b)
    if (total.dtype, a.dtype, b.dtype) != (jnp.float32, jnp.float16, jnp.float16):
        raise TypeError(
            f"The tensor cores of a {card.name} take float16 and add up in float32, and these are "
            f"{a.dtype} and {b.dtype} with a total in {total.dtype}."
        )
    layouts = tuple(map(layout, ("ACC", "LHS", "RHS")))
    result = plgpu.ShapeDtypeStruct(total.shape, total.dtype, layouts[0])
    return plgpu.inline_mgpu(arg_types=layouts, return_type=result)(_tile_by_tile)(total, a, b)
