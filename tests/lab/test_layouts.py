"""Layouts, against the formulas for a warp's fragments of an m16n8k16 product."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_lab.layouts import holders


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
