"""Kernels that update a `jax.new_ref`, with plain stores or with atomics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_lab as lab
from pallas_scan.compat import jax_is_before

pytestmark = [
    pytest.mark.each_jax,
    pytest.mark.skipif(jax_is_before(0, 11), reason="`plgpu.kernel` takes a Ref from JAX 0.11 on"),
]
LANE = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
X = np.random.default_rng(0).standard_normal((6, 128), np.float32)


def launch(kernel, x, ref):
    options = {"grid": (5,), "grid_names": ("i",), "compiler_params": LANE}
    scratch = [plgpu.SMEM((128,), jnp.float32)]
    body = lambda *refs: kernel(lax.axis_index("i"), *refs)  # noqa: E731
    plgpu.kernel(body, out_type=(), scratch_types=scratch, **options)(x, ref)


def in_place(kernel, x):
    launch(kernel, x, ref := jax.new_ref(x))
    return jax.freeze(ref)


def doubles(i, x_ref, ref, tile):
    ref[i] = 2 * ref[i]


def adds(i, x_ref, ref, tile):
    plgpu.atomic_add(ref.at[5], x_ref[i])


def doubles_and_adds(i, *refs):
    doubles(i, *refs)
    adds(i, *refs)


def adds_and_looks(i, x_ref, ref, tile):
    adds(i, x_ref, ref, tile)
    ref[i] = ref[5]


@pytest.mark.parametrize(
    ("kernel", "kinds"),
    [
        (doubles, []),
        (doubles_and_adds, []),
        (adds_and_looks, ["race"]),
        (lambda i, x_ref, ref, tile: ref.at[i].set(ref[i + 1]), ["race"]),
        (lambda i, x_ref, ref, tile: ref.at[i + 2].set(x_ref[i]), ["out_of_bounds"]),
        (lambda i, x_ref, ref, tile: ref.at[i].set(tile[...]), ["gap"]),
    ],
)
def test_a_kernel_that_works_in_place_is_judged(kernel, kinds):
    assert [x.kind for x in lab.diagnose(lambda x: in_place(kernel, x), X, target="T4")] == kinds


def test_the_ref_may_be_the_callers():
    assert not lab.diagnose(lambda x, ref: launch(doubles, x, ref), X, jax.new_ref(X), target="T4")


def test_atomics_can_be_interpreted():
    lab.current_device()
    with plgpu.force_gpu_interpret_mode(), jax.default_device("cpu"):
        result = in_place(doubles_and_adds, X)
    np.testing.assert_allclose(result, [*2 * X[:5], X.sum(0)], atol=1e-6)
