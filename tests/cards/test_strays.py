"""`lab.emulate` on what only its front door handles: Refs, narrow dtypes and wrapped functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_lab as lab
from tests.cards.building import emulated, on

pytestmark = [emulated, on("T4"), pytest.mark.usefixtures("in_this_process")]
X = np.arange(512, dtype="float32").reshape(4, 128)
ROW = jax.ShapeDtypeStruct((128,), "float32")


def into_the_next_buffer(x, at):
    def kernel(x_ref, at_ref, out_ref, a, b):
        a[0] = a[1] = b[0] = x_ref[0]
        a[at_ref[0]] = x_ref[1]
        out_ref[...] = a[1] + b[0]

    buffers = [plgpu.SMEM((2, 128), jnp.float32)] * 2
    return plgpu.kernel(kernel, out_type=ROW, scratch_types=buffers)(x, at)


def past_a_block(x, at):
    def kernel(x_ref, at_ref, out_ref):
        out_ref[...] = x_ref[at_ref[0]] + x_ref[0]

    specs = [pl.BlockSpec((2, 128), lambda i: (0, 0)), pl.BlockSpec()]
    return lab.pallas_call(kernel, ROW, grid=(1,), in_specs=specs)(x, at)


def past_a_view(x, at):
    def kernel(x_ref, at_ref, out_ref):
        out_ref[...] = x_ref.at[pl.ds(0, 2)][at_ref[0]] + x_ref[0]

    return plgpu.kernel(kernel, out_type=ROW)(x, at)


@pytest.mark.parametrize("f", [into_the_next_buffer, past_a_block, past_a_view])
def test_an_access_outside_its_ref_is_a_fault_though_the_memory_is_there(card, f):
    run = lab.emulate(card, f, X, np.int32([1]))
    assert (run.result == X[0] + X[1]).all() and not run.unchecked
    with pytest.raises(lab.Fault, match=r"\[2\b") as caught:
        lab.emulate(card, f, X, np.int32([2]))
    assert caught.value.run.launches


def test_a_negative_index_is_no_fault_where_it_counts_from_the_end(card):
    assert (lab.emulate(card, past_a_block, X, np.int32([-1])).result == X[0] + X[1]).all()


def test_an_index_that_cannot_be_followed_is_not_passed_in_silence(card):
    def computed_by_a_kernel(x):
        one = lab.pallas_call(lambda out_ref: out_ref.set(jnp.ones(128, "int32")), np.int32(X[0]))()
        return past_a_block(x, one)

    assert "`x_ref` could not be worked out" in repr(lab.emulate(card, computed_by_a_kernel, X))


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4])
def test_four_bit_integers_go_in_and_come_out(card, dtype):
    def kernel(x_ref, wide_ref, copy_ref):
        wide_ref[...], copy_ref[...] = x_ref[...].astype(jnp.int32), x_ref[...]

    x = np.arange(256) % 15 + int(jnp.iinfo(dtype).min)
    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    types = [jax.ShapeDtypeStruct(x.shape, kind) for kind in (jnp.int32, dtype)]
    f = plgpu.kernel(kernel, out_type=types, compiler_params=params)
    for result in lab.emulate(card, f, jnp.asarray(x, dtype)).result:
        np.testing.assert_array_equal(result.astype("int32"), x)
