"""Every version and back end against float64 NumPy. Kernels run natively where they can."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from sampling import sampled

from indrnn_kernels import Config, forward_sweep, indrnn, indrnn_naive, indrnn_pallas, indrnn_scan
from pallas_lab import indrnn_reference
from pallas_scan import dispatch, hardware
from pallas_scan.backends import COMPILERS
from pallas_scan.plan import Plan

VERSIONS = {
    "naive": indrnn_naive,
    "scan": indrnn_scan,
    "scan-unrolled": functools.partial(indrnn_scan, unroll=3),
    "pallas": indrnn_pallas,
    **{
        name: functools.partial(indrnn, backend=name)
        for name in ("auto", "xla", "mosaic_gpu", "mosaic_tpu")
    },
}
BACKENDS = ["auto", "mosaic_gpu", "mosaic_tpu"]


@pytest.fixture(params=VERSIONS)
def version(request):
    if request.param in COMPILERS and (missing := COMPILERS[request.param].why_missing()):
        pytest.skip(missing)
    if request.param == "mosaic_gpu" and jax.default_backend() == "tpu":
        pytest.skip("Mosaic GPU's interpreter does not run on a TPU")
    return VERSIONS[request.param]


def inputs(shape, seq_dim=-2, channel_dim=-1, seed=0):
    rng = np.random.default_rng(seed)
    return (
        rng.standard_normal(shape, np.float32),
        rng.uniform(-1, 1, shape[channel_dim]).astype(np.float32),
        rng.standard_normal(tuple(np.delete(shape, seq_dim)), np.float32),
    )


def check(result, expected, dtype=np.float32, tolerance=2e-5):
    assert isinstance(result, jax.Array)
    assert (result.shape, result.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(np.asarray(result, np.float64), expected, tolerance, tolerance)


def test_reference_on_a_case_worked_by_hand():
    x = np.array([[1, 1], [1, 1], [-4, 1]])
    expected = [[2, 0], [2, 1], [0, 0]]
    np.testing.assert_array_equal(indrnn_reference(x, [0.5, -1], [2, 3]), expected)
    np.testing.assert_array_equal(
        indrnn_reference(x.T, [0.5, -1], [2, 3], seq_dim=1, channel_dim=0).T, expected
    )


AXIS_ORDERS = [
    (shape, *axes)
    for shape in [(3, 5), (2, 3, 5), (2, 3, 4, 5)]
    for axes in itertools.permutations(range(len(shape)), 2)
]


@pytest.mark.parametrize(
    ("version", "shape", "seq_dim", "channel_dim"),
    sampled(VERSIONS, AXIS_ORDERS, each=2),
    indirect=["version"],
)
def test_every_rank_and_axis_order(version, shape, seq_dim, channel_dim):
    x, whh, h0 = inputs(shape, seq_dim, channel_dim)
    axes = {"seq_dim": seq_dim, "channel_dim": channel_dim - len(shape)}
    check(version(x, whh, h0, **axes), indrnn_reference(x, whh, h0, **axes))


@pytest.mark.parametrize(
    ("version", "shape"),
    sampled(VERSIONS, [[1, 1], [1, 1, 1], [1, 129], [7, 1], [2, 19, 130]], each=2),
    indirect=["version"],
)
def test_sizes_of_one_and_ragged_with_no_h0(version, shape):
    x, whh, _ = inputs(shape)
    check(version(jnp.asarray(x), jnp.asarray(whh)), indrnn_reference(x, whh))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_empty_in_empty_out(version, shape):
    x, whh, h0 = inputs(shape)
    check(version(x.astype(np.float16), whh, h0), np.zeros(shape), np.float16)


@pytest.mark.parametrize("version", BACKENDS, indirect=True)
@pytest.mark.parametrize(
    ("shape", "seq_dim", "channel_dim"),
    [
        ((16, 128), 0, 1),  # Exactly one run of loads and one block.
        ((2, 32, 256), 1, 2),
        ((35, 3, 100), 0, 2),  # Time-major: blocks straddle sequences.
        ((3, 5, 140), 1, 0),  # Wide, with the channels before time.
    ],
)
def test_across_runs_and_blocks(version, shape, seq_dim, channel_dim):
    x, whh, h0 = inputs(shape, seq_dim, channel_dim)
    axes = {"seq_dim": seq_dim, "channel_dim": channel_dim}
    check(version(x, whh, h0, **axes), indrnn_reference(x, whh, h0, **axes))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tpu_state_crosses_ragged_tiles(dtype):
    x, whh, h0 = inputs((9, 300, 520))
    x = jnp.asarray(x, dtype)
    tolerance = max(2e-5, float(jnp.finfo(dtype).eps))
    check(indrnn(x, whh, h0, backend="mosaic_tpu"), indrnn_reference(x, whh, h0), dtype, tolerance)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.full)])
def test_tpu_kernel_on_two_cores_in_any_order(seed):
    x, whh, h0 = inputs((9, 130, 128))
    interpreter = pltpu.InterpretParams(random_seed=seed, num_cores_or_threads=2)
    plan = Plan(
        backend=COMPILERS["mosaic_tpu"],
        device=hardware.device_for(),
        time_axis=1,
        interpret=interpreter,
        config=Config(steps=48),
    )
    sweep = forward_sweep(jnp.tanh, states=x.dtype)
    result = dispatch.run(plan, sweep, x=x, whh=np.tile(whh, (9, 1)), h=h0)["states"]
    check(result, indrnn_reference(x, whh, h0, np.tanh))


@jax.custom_vjp
def softsign(z):
    return z / (1 + jnp.abs(z))


softsign.defvjp(lambda z: (softsign(z), None), lambda _, g: (g,))


@functools.cache
def ceiling():
    """A JAX array for an activation to close over, made only once a test runs."""
    with jax.ensure_compile_time_eval():
        return jnp.float32(0.75)


ACTIVATIONS = {
    "tanh": (jnp.tanh, np.tanh),
    "relu6": (jax.nn.relu6, lambda z: np.clip(z, 0, 6)),
    "leaky": (lambda z: jnp.maximum(z, 0.1 * z), lambda z: np.maximum(z, 0.1 * z)),
    "closure": (lambda z: jnp.minimum(ceiling(), z), lambda z: np.minimum(0.75, z)),
    "custom_vjp": (softsign, lambda z: z / (1 + np.abs(z))),
    "relu": (jax.nn.relu, lambda z: np.maximum(z, 0)),
}


@pytest.mark.parametrize(
    ("version", "name"), sampled(VERSIONS, list(ACTIVATIONS), each=3), indirect=["version"]
)
def test_activations_and_nan_stays_in_its_channel(version, name):
    activation, reference = ACTIVATIONS[name]
    x, whh, h0 = inputs((2, 5, 6))
    x[1, 2, 3], whh[3] = np.nan, 0  # Not even a weight of 0 may stop it.
    result = version(x, whh, h0, activation)
    check(result, indrnn_reference(x, whh, h0, reference))
    assert np.argwhere(np.isnan(result)).tolist() == [[1, t, 3] for t in (2, 3, 4)]


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_keeps_state_and_weights_in_float32(version, dtype):
    # In the input's own dtype, the first weight would be 1 and the second channel would stall.
    x = jnp.asarray(np.tile([0, 0.25, -1], (24, 1)), dtype)
    whh, h0 = (
        np.float32([0.9999 if dtype == "float16" else 0.999, 1, 0.5]),
        np.float32([1e3, 2048, 9]),
    )
    expected = indrnn_reference(x, whh, h0)
    np.testing.assert_allclose(
        np.asarray(result := version(x, whh, h0), np.float64),
        expected,
        0.51 * float(jnp.finfo(dtype).eps),
    )
    assert result.dtype == dtype


@pytest.mark.parametrize("version", ["naive", "scan", "pallas", "auto", "xla"], indirect=True)
def test_float64_is_computed_in_float64(version):
    if jax.default_backend() == "tpu":
        pytest.skip("a TPU has no float64")
    x, whh, h0 = (a.astype(np.float64) / 3 for a in inputs((2, 9, 3)))
    with jax.enable_x64():
        check(version(x, whh, h0), indrnn_reference(x, whh, h0), np.float64, 1e-13)


@pytest.mark.parametrize("version", BACKENDS, indirect=True)
def test_float32_stays_float32_when_float64_is_enabled(version):
    x, whh, h0 = inputs((18, 130))
    with jax.enable_x64():
        check(version(x, whh, h0), indrnn_reference(x, whh, h0))


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("seed", range(12))
def test_first_kernel_with_any_blocks(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(map(int, rng.integers(1, 9, rng.integers(2, 5))))
    seq_dim, channel_dim = map(int, rng.permutation(len(shape))[:2])
    block = list(rng.integers(1, 11, len(shape)))
    block[seq_dim] = shape[seq_dim] + seed % 2
    x, whh, h0 = inputs(shape, seq_dim, channel_dim, seed)
    result = indrnn_pallas(x, whh, h0, jnp.tanh, seq_dim, channel_dim, block)
    check(result, indrnn_reference(x, whh, h0, np.tanh, seq_dim, channel_dim))


@pytest.mark.parametrize("version", ["scan", "pallas", *BACKENDS], indirect=True)
def test_under_jit_and_vmap(version):
    x, whh, _ = inputs((2, 4, 5))
    weights = np.stack([whh, -whh])
    expected = np.stack([indrnn_reference(*pair) for pair in zip(x, weights, strict=True)])
    check(jax.jit(jax.vmap(version))(x, weights), expected)


def test_an_unhashable_activation_works():
    class Scaled:
        __hash__ = None

        def __call__(self, z):
            return 0.5 * z

    x, whh, _ = inputs((4, 3))
    check(indrnn(x, whh, activation=Scaled()), indrnn_reference(x, whh, activation=Scaled()))
