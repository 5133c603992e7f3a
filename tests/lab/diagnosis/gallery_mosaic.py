"""Mosaic GPU kernels that only some cards take: name -> (f, args, the cards that fail it).

A card fails a kernel if its compiler refuses it, or if the compiled code is wrong. Each
kernel whose name begins with "copy" returns its argument. They need JAX 0.11 or newer.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_lab as lab

LANE = {"compiler_params": plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)}
TILED = (plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128))


def on_a_row(f, dtype="float32", width=256, **options):
    def kernel(x_ref, o_ref):
        o_ref[...] = f(x_ref[...])

    x = jax.ShapeDtypeStruct((width,), dtype)
    return plgpu.kernel(kernel, out_type=x, **options), (x,)


def mma():
    def kernel(a_ref, o_ref):
        a = plgpu.load(a_ref, layout=plgpu.Layout.MMA_LHS(a_ref.dtype), optimized=False)
        b = plgpu.load(a_ref.T, layout=plgpu.Layout.MMA_RHS(a_ref.dtype), optimized=False)
        zeros = plgpu.layout_cast(jnp.zeros((64, 64)), plgpu.Layout.MMA_ACC(a_ref.dtype))
        o_ref[...] = plgpu.mma(zeros, a, b)

    out = jax.ShapeDtypeStruct((64, 64), "float32")
    return plgpu.kernel(kernel, out_type=out), (jax.ShapeDtypeStruct((64, 64), "float16"),)


def wgmma():
    def kernel(a_ref, o_ref, left, right, total):
        left[...] = right[...] = plgpu.load(a_ref, layout=plgpu.Layout.WGMMA, optimized=False)
        plgpu.commit_smem()
        plgpu.wgmma(total, left, right)
        o_ref[...] = total[...]

    swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    scratch = [*[plgpu.SMEM((64, 64), "float16", transforms=swizzled)] * 2, plgpu.ACC((64, 64))]
    out = jax.ShapeDtypeStruct((64, 64), "float32")
    f = plgpu.kernel(kernel, out_type=out, scratch_types=scratch)
    return f, (jax.ShapeDtypeStruct((64, 64), "float16"),)


def bulk_store():
    def kernel(x_ref, o_ref, tile):
        tile[...] = x_ref[...]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tile, o_ref)
        plgpu.wait_smem_to_gmem(0)

    x = jax.ShapeDtypeStruct((8, 128), "float32")
    return plgpu.kernel(kernel, out_type=x, scratch_types=[plgpu.SMEM(x.shape, x.dtype)]), (x,)


def pipelined(block, transforms=(), shape=(128, 256), fenced=True, **options):
    def kernel(x_ref, o_ref):
        def step(ids, tile):
            place = tuple(pl.ds(i * n, n) for i, n in zip(ids, block, strict=True))
            o_ref[place] = (
                plgpu.layout_cast(tile[...], plgpu.Layout.WGMMA) if transforms else tile[...]
            )
            if fenced and lab.current_device().has_tma:
                plgpu.commit_smem()

        bounds = {"oob_fill_mode": plgpu.OOBFillMode.PROMISE_IN_BOUNDS}
        spec = plgpu.BlockSpec(block, lambda *ids: ids, transforms=transforms, **bounds)
        grid = tuple(map(pl.cdiv, shape, block))
        plgpu.emit_pipeline(step, grid=grid, in_specs=[spec], max_concurrent_steps=2)(x_ref)

    x = jax.ShapeDtypeStruct(shape, "float32")
    return plgpu.kernel(kernel, out_type=x, **options), (x,)


def fetched(shape, select):
    """Each program copies `select(ref, i)` asynchronously, as it is done before Hopper."""

    def kernel(x_ref, o_ref):
        source, target = (select(ref, lax.axis_index("i")) for ref in (x_ref, o_ref))

        def through(tile):
            plgpu.copy_gmem_to_smem(source, tile, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
            plgpu.wait_gmem_to_smem(0)
            target[...] = tile[...]

        pl.run_scoped(through, plgpu.SMEM(source.shape, source.dtype))

    x = jax.ShapeDtypeStruct(shape, "float32")
    return plgpu.kernel(kernel, out_type=x, grid=(2,), grid_names=("i",)), (x,)


def shared(kibibytes):
    def kernel(x_ref, o_ref, buffer):
        buffer[0] = x_ref[...]
        o_ref[...] = buffer[0]

    x = jax.ShapeDtypeStruct((256,), "float32")
    return plgpu.kernel(
        kernel, out_type=x, scratch_types=[plgpu.SMEM((kibibytes, 256), x.dtype)]
    ), (x,)


BEFORE_HOPPER, ALL = "T4 L4 A100", "T4 L4 A100 H100"
MOSAIC_GALLERY = {
    "where": (*on_a_row(lambda x: jnp.where(x <= 0, 0.0, x)), ""),
    "maximum": (*on_a_row(lambda x: jnp.maximum(x, 0)), "T4"),
    "minimum by lane": (*on_a_row(lambda x: jnp.minimum(x, 0), **LANE), "T4"),
    "float16 maximum": (*on_a_row(lambda x: jnp.maximum(x, 0), "float16"), "T4"),
    "integer maximum": (*on_a_row(lambda x: jnp.maximum(x, 0), "int32"), ""),
    "relu": (*on_a_row(jax.nn.relu), "T4"),
    "clamp": (*on_a_row(lambda x: lax.clamp(0.0, x, 1.0)), "T4"),
    "sum": (*on_a_row(lambda x: x - x.sum()), ""),
    "largest": (*on_a_row(lambda x: x - x.max()), "T4"),
    "smallest by lane": (*on_a_row(lambda x: x - x.min(), **LANE), "T4"),
    "largest integer": (*on_a_row(lambda x: x - x.max(), "int32"), ""),
    "largest integer by lane": (*on_a_row(lambda x: x - x.max(), "int32", **LANE), ""),
    "bfloat16": (*on_a_row(lambda x: x * x + x, "bfloat16"), ""),
    "tanh": (*on_a_row(jnp.tanh), ""),
    "a hundred": (*on_a_row(lambda x: x, width=100), ALL),
    "mma": (*mma(), "T4"),
    "wgmma": (*wgmma(), BEFORE_HOPPER),
    "bulk store": (*bulk_store(), BEFORE_HOPPER),
    "80 KiB shared": (*shared(80), "T4"),
    "200 KiB shared": (*shared(200), BEFORE_HOPPER),
    "copy rows by pipeline": (*pipelined((8, 256)), "T4"),
    "copy tiles by pipeline": (*pipelined((8, 128)), BEFORE_HOPPER),
    "copy half rows by pipeline": (*pipelined((1, 128), shape=(4, 256)), "T4"),
    "copy swizzled tiles by pipeline": (*pipelined((64, 128), TILED), "T4"),
    "copy swizzled tiles by lane": (*pipelined((64, 128), TILED, **LANE), "T4"),
    "copy rows": (*fetched((16, 256), lambda ref, i: ref.at[pl.ds(8 * i, 8)]), "T4 H100"),
    "copy a sheet": (*fetched((2, 8, 128), lambda ref, i: ref.at[i]), "T4 H100"),
    "copy columns": (*fetched((8, 256), lambda ref, i: ref.at[:, pl.ds(128 * i, 128)]), ALL),
    "copy a band": (*fetched((2, 8, 128), lambda ref, i: ref.at[:, pl.ds(4 * i, 4)]), ALL),
}  # fmt: skip
