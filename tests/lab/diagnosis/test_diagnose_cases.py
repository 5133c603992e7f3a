"""Kernels that are easy to misjudge, with the verdicts of the real compilers and interpreters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from tests.lab.diagnosis.optional import pltriton

pytestmark = pytest.mark.each_jax
B = pl.BlockSpec
rows = B((8, 128), lambda i: (i, 0))


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def kinds(f, *args, target):
    return {finding.kind for finding in lab.diagnose(f, *args, target=target)}


def messages(f, *args, target):
    return " ".join(finding.message for finding in lab.diagnose(f, *args, target=target))


def product(clear_on):
    def kernel(a_ref, b_ref, out_ref):
        @pl.when(pl.program_id(clear_on) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += a_ref[...] @ b_ref[...]

    def call(a, b):
        tile = (128, 128)
        return pl.pallas_call(
            kernel,
            like(256, 256),
            grid=(2, 2, pl.cdiv(len(b), 128)),
            in_specs=[B(tile, lambda i, j, k: (i, k)), B(tile, lambda i, j, k: (k, j))],
            out_specs=B(tile, lambda i, j, k: (i, j)),
        )(a, b)

    return call


def by_row(body, width=256):
    def kernel(x_ref, out_ref):
        out_ref[lax.axis_index("i")] = body(x_ref[lax.axis_index("i")])

    return plgpu.kernel(kernel, out_type=like(4, width), grid=(4,), grid_names=("i",)), like(
        4, width
    )


# Undefined values.


def test_accumulator_cleared_on_the_wrong_axis():
    assert not kinds(product(2), like(256, 256), like(256, 256), target="tpu")
    assert "gap" in kinds(product(0), like(256, 256), like(256, 256), target="tpu")


def test_padding_of_a_ragged_tile_is_summed():
    assert "overhang" in kinds(product(2), like(256, 320), like(320, 256), target="tpu")


def test_aliased_output_block_is_not_loaded_on_a_tpu():
    def kernel(x_ref, out_ref):
        out_ref[:8] = x_ref[:8] + 1

    f = pl.pallas_call(kernel, like(16, 128), grid=(1,), input_output_aliases={0: 0})
    assert "gap" in kinds(f, like(16, 128), target="tpu")


@pytest.mark.parametrize(
    ("clear", "order", "kind"), [(False, "arbitrary", "gap"), (True, "parallel", "race")]
)
def test_scratch_memory(clear, order, kind):
    def kernel(x_ref, out_ref, sum_ref):
        if clear:
            pl.when(pl.program_id(0) == 0)(lambda: sum_ref.set(jnp.zeros(sum_ref.shape)))
        out_ref[...] = sum_ref[...] = sum_ref[...] + x_ref[...]

    f = pl.pallas_call(
        kernel,
        like(32, 128),
        grid=(4,),
        in_specs=[rows],
        out_specs=rows,
        scratch_shapes=[pltpu.VMEM((8, 128), "float32")],
        compiler_params=pltpu.CompilerParams(dimension_semantics=(order,)),
    )
    assert kind in kinds(f, like(32, 128), target="tpu")


def test_aliased_arrays_are_one_memory():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    f = pl.pallas_call(
        kernel,
        like(32, 128),
        grid=(4,),
        in_specs=[B((8, 128), lambda i: (3 - i, 0))],
        out_specs=rows,
        input_output_aliases={0: 0},
        compiler_params=pltriton.CompilerParams(),
    )
    assert "race" in kinds(f, like(32, 128), target="gpu")


# Refusals that come before lowering, or after it.


def test_a_store_of_the_wrong_dtype_is_a_finding():
    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    f = pl.pallas_call(kernel, like(16, 128))
    assert "astype" in messages(f, like(16, 128, dtype="bfloat16"), target="tpu")


def test_a_boolean_vector_cannot_gain_an_axis_on_a_tpu():
    def kernel(x_ref, out_ref):
        out_ref[...] = (jnp.arange(64) < 40)[:, None].astype("float32") * x_ref[...]

    assert "unsupported" in kinds(
        pl.pallas_call(kernel, like(64, 128)), like(64, 128), target="tpu"
    )


def test_a_prefetched_table_must_fit_scalar_memory():
    def kernel(table_ref, x_ref, out_ref):
        out_ref[...] = x_ref[...]

    spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(256,),
        in_specs=[B((8, 128), lambda i, table: (table[i, 0], 0))],
        out_specs=B((8, 128), lambda i, table: (i, 0)),
    )
    f = pl.pallas_call(kernel, like(2048, 128), grid_spec=spec)
    assert "too_large" in kinds(f, np.zeros((256, 2048), "int32"), like(32, 128), target="tpu")


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="Only JAX 0.10 defaults to Mosaic GPU.")
def test_the_default_back_end_is_the_one_checked():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    assert kinds(pl.pallas_call(kernel, like(8)), like(8), target="gpu")


# Mosaic GPU, and particular cards.


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="A T4 needs JAX 0.11.")
def test_a_t4_has_no_maximum():
    f, x = by_row(lambda row: jnp.maximum(row, 0))
    assert not kinds(f, x, target="H100")
    assert "unsupported" in kinds(f, x, target="T4")


def test_the_rule_of_128_is_named():
    assert "128" in messages(*by_row(lambda row: 2 * row, width=100), target="gpu")


def test_a_product_on_mosaic_gpu_points_to_mma():
    def kernel(a_ref, out_ref):
        out_ref[...] = a_ref[...] @ a_ref[...]

    x = like(64, 64, dtype="float16")
    assert "mma" in messages(plgpu.kernel(kernel, out_type=x), x, target="gpu")


# Sound kernels.


def test_indices_from_two_aranges_can_be_followed():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[jnp.arange(8)[:, None], jnp.arange(16)[None]]

    f = pl.pallas_call(kernel, like(8, 16), compiler_params=pltriton.CompilerParams())
    assert not kinds(f, like(8, 16), target="gpu")
