"""`indrnn_parallel`, against the float64 reference and float64 autodiff."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_indrnn_gradients import check, problem, truth, with_gradients

import indrnn_kernels as kernels
from indrnn_kernels import indrnn_parallel
from pallas_lab import indrnn_reference
from pallas_scan.dispatch import make_plan


def close(states, expected):
    """Within 3e-4 of each channel's largest state."""
    error = np.abs(states - expected).max(axis=-2)
    np.testing.assert_array_less(error, 3e-4 * np.abs(expected).max(axis=-2) + 1e-30)


@pytest.fixture
def parallel_only(monkeypatch):
    """Spoil the serial fallback, so that a right answer must have come from the maps."""
    run = kernels.run

    def spoilt(plan, sweep, **arrays):
        results = run(plan, sweep, **arrays)
        return jax.tree.map(lambda a: a + 1e3, results) if "in_turn" in sweep.name else results

    monkeypatch.setattr(kernels, "run", spoilt)
    kernels._indrnn_parallel.clear_cache()
    yield
    kernels._indrnn_parallel.clear_cache()


@pytest.mark.parametrize("steps", [4096, 5003])
def test_hard_weights_without_the_fallback(parallel_only, steps):
    whh = np.float32([0, 0.5, 1, -1, 2 ** (1 / steps), -1.1, 1.05])
    x, _, h0, _ = problem((3, steps, len(whh)))
    x[..., -1] -= 1.5  # Or a weight of 1.05 overflows.
    expected = indrnn_reference(x, whh, h0)
    assert 0 < expected[..., -1].max() < 100
    close(indrnn_parallel(x, whh, h0), expected)


def test_gradients_without_the_fallback(parallel_only):
    x, _, h0, g = problem((2, 1003, 6))
    x = np.round(x * 64) / 64 + 1 / 256  # Exact sums, so that no rounding flips a ReLU.
    arrays = (x, np.float32([0, 0.5, 1, -1, 0.99, -1.1]), np.round(h0), g)
    check(with_gradients(indrnn_parallel, *arrays), truth(*arrays))


@pytest.mark.parametrize(
    ("weight", "fill", "start"),
    [
        (1e6, -1, 0),  # c overflows, and meets a state of zero.
        (2, -1, 1),  # A fixed point, where b + c * h cancels to nothing.
        (-50, 1, 0),
        (0, 3e38, 3e38),
    ],
)
def test_a_finite_result_is_right_for_any_weight(weight, fill, start):
    x, g = np.full((1, 1600, 1), fill, "f"), np.zeros((1, 1600, 1), "f")
    g[0, 3] = 1
    arrays = (x, np.float32([weight]), np.float32([[start]]), g)
    check(with_gradients(indrnn_parallel, *arrays), truth(*arrays))


def test_nan_stays_in_its_channel_and_overflow_shows():
    x, whh = np.ones((1600, 3), "f"), np.float32([0.5, 0.5, 1.1])
    x[700, 0] = np.nan
    states, expected = np.asarray(indrnn_parallel(x, whh)), indrnn_reference(x, whh)
    np.testing.assert_allclose(states[:900], expected[:900], 1e-4)
    np.testing.assert_allclose(states[:, :2], expected[:, :2], 1e-4)
    assert np.isposinf(states[910:, 2]).all()


@pytest.mark.parametrize(
    ("shape", "seq_dim", "channel_dim"),
    [((1, 3), 0, 1), ((3, 2), 1, 0), ((23, 2, 3), 0, 2), ((2, 3, 11, 2), 2, 1)],
)
def test_axes_and_short_sequences(shape, seq_dim, channel_dim):
    axes = {"seq_dim": seq_dim, "channel_dim": channel_dim}
    arrays = problem(shape, **axes)
    f = functools.partial(indrnn_parallel, **axes)
    check(with_gradients(f, *arrays), truth(*arrays, **axes))


@pytest.mark.parametrize("backend", ["mosaic_gpu", "mosaic_tpu", "xla"])
def test_each_back_end(backend):
    if backend == "mosaic_gpu" and jax.default_backend() == "tpu":
        pytest.skip("Mosaic GPU's interpreter does not run on a TPU")
    arrays = problem((1, 7, 130))
    plan = make_plan(dtype=arrays[0].dtype, caller="indrnn", time_axis=1, backend=backend)
    f = functools.partial(kernels._indrnn_parallel, plan, kernels.Axes(time=1, channel=2))
    check(with_gradients(f, *arrays), truth(*arrays))


def test_half_precision_vmap_and_empty():
    x, whh, h0, _ = problem((2, 40, 5))
    x, weights = jnp.asarray(x, "bfloat16"), np.stack([whh, -whh])
    states = jax.vmap(lambda whh: indrnn_parallel(x, whh, h0))(weights)
    assert states.dtype == x.dtype
    check([states], [np.stack([indrnn_reference(x, whh, h0) for whh in weights])], 2**-8)
    assert indrnn_parallel(x[:, :0], whh).shape == (2, 0, 5)


def test_bad_arguments():
    x, whh, _, _ = problem((2, 4, 3))
    with pytest.raises(ValueError, match=r"activation must be jax\.nn\.relu.*only for ReLU"):
        indrnn_parallel(x, whh, activation=jnp.tanh)
    with pytest.raises(ValueError, match="whh must have shape"):
        indrnn_parallel(x, whh[:2])


@pytest.mark.parametrize(
    ("dtype", "steps", "weight"), [("float16", 4099, 1.2), ("float32", 65537, 1.5)]
)
def test_padding_that_overflows_stays_out_of_the_gradient(dtype, steps, weight):
    quiet = jnp.full((steps, 1), -1, dtype).at[-3:].set(1)
    gradient = jax.grad(lambda w: indrnn_parallel(quiet, w).astype("float32").sum())
    assert gradient(jnp.full(1, weight)).item() == pytest.approx(2 + 2 * weight, rel=1e-2)
