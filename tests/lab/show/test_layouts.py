"""Layouts, against the formulas for a warp's fragments of an m16n8k16 product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_lab import current_device, tensor_cores
from pallas_lab.show.layouts import holders, mma_holders

pytestmark = pytest.mark.each_jax


def test_an_accumulator_gives_each_warp_sixteen_rows():
    rows, columns = np.indices((128, 24))
    expected = 32 * (rows % 64 // 16) + 4 * (rows % 8) + columns % 8 // 2
    np.testing.assert_array_equal(holders(plgpu.Layout.WGMMA, (128, 24)), expected)


@pytest.mark.skipif(not hasattr(plgpu, "mma"), reason="this JAX has no mma")
def test_of_several_copies_the_first_is_given():
    rows, columns = np.indices((32, 16))
    found = holders(plgpu.Layout.MMA_RHS(jnp.bfloat16), (32, 16))
    np.testing.assert_array_equal(found, 4 * (columns % 8) + rows % 8 // 2)


def test_a_strided_layout_deals_round_the_threads():
    layout = plgpu.Layout.WG_STRIDED((8, 64), vec_size=2)
    assert holders(layout, (8, 64)).ravel().tolist() == 2 * sorted(2 * list(range(128)))
    with pytest.raises(ValueError, match=r"is for shape \(8, 64\)"):
        holders(layout, (4, 128))
    with pytest.raises(ValueError, match="strided or tiled"):
        holders(plgpu.Layout.WG_SPLAT((8,)), (8,))


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="this JAX has no layouts for mma")
def test_the_wiring_of_mma_is_the_compilers():
    shapes = {"LHS": (64, 16), "RHS": (16, 8), "ACC": (64, 8)}
    for (name, shape), wired in zip(shapes.items(), mma_holders(), strict=True):
        np.testing.assert_array_equal(holders(tensor_cores.layout(name), shape), wired)


def test_an_accumulator_becomes_a_left_operand_in_the_interpreter():
    def kernel(x_ref, out_ref):
        total = tensor_cores.load(x_ref, tensor_cores.layout("ACC"), optimized=False)
        out_ref[...] = tensor_cores.as_left(total)

    x = np.random.default_rng(0).standard_normal((64, 64)).astype("float16")
    current_device()
    with plgpu.force_gpu_interpret_mode(), jax.default_device("cpu"):
        np.testing.assert_array_equal(plgpu.kernel(kernel, out_type=jax.typeof(x))(x), x)
