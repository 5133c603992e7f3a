"""Gradients, lengths and direction, against float64 autodiff of a plain loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from sampling import sampled

from indrnn_kernels import Config, indrnn, indrnn_naive
from pallas_lab import current_device, indrnn_reference, lower_for
from pallas_lab.diagnosis.analysis.launches import cpu
from pallas_scan.backends import COMPILERS
from tests.marks import A100

BACKENDS = ["auto", "mosaic_gpu", "mosaic_tpu", "xla"]


@pytest.fixture(params=BACKENDS)
def f(request):
    backend = request.param
    if backend in COMPILERS and (missing := COMPILERS[backend].why_missing()):
        pytest.skip(missing)
    if backend == "mosaic_gpu" and jax.default_backend() == "tpu":
        pytest.skip("Mosaic GPU's interpreter does not run on a TPU")
    return functools.partial(indrnn, backend=backend)


def problem(shape, seq_dim=1, channel_dim=-1, seed=0):
    """x, whh, h0, and a gradient for the states."""
    rng = np.random.default_rng(seed)
    state = tuple(np.delete(shape, seq_dim))
    x, h0, g = (rng.standard_normal(s, np.float32) for s in (shape, state, shape))
    return x, rng.uniform(-1, 1, shape[channel_dim]).astype(np.float32), h0, g


def with_gradients(f, x, whh, h0, g):
    states, pull_back = jax.vjp(f, x, whh, h0)
    return states, *pull_back(g)


def truth(x, whh, h0, g, activation=jax.nn.relu, seq_dim=1, channel_dim=-1, **how):
    """One sequence at a time, turned so that its real steps come first, in float64."""
    steps = x.shape[seq_dim]
    batch = np.delete(x.shape, (seq_dim, channel_dim))
    lengths = np.broadcast_to(how.get("lengths", steps), batch).reshape(-1, 1)
    t = np.arange(steps)
    order = np.where(how.get("reverse", False) & (t < lengths), lengths - 1 - t, t)
    # Which of h0, h[0], h[1], ... each output row shows.
    shown = np.where(t < lengths, order + 1, 0 if how.get("reverse") else lengths)

    def one(x, whh, h0, order, shown):
        _, states = lax.scan(lambda h, x: (activation(x + whh * h),) * 2, h0, x[order])
        return jnp.concatenate([h0[None], states])[shown]

    def loop(x, whh, h0):
        x, h0 = (
            jnp.moveaxis(a, (seq_dim, channel_dim), (-2, -1))
            for a in (x, jnp.expand_dims(h0, seq_dim))
        )
        rows, starts = x.reshape(-1, *x.shape[-2:]), h0.reshape(-1, len(whh))
        states = jax.vmap(one, (0, None, 0, 0, 0))(rows, whh, starts, order, shown)
        return jnp.moveaxis(states.reshape(x.shape), (-2, -1), (seq_dim, channel_dim))

    with jax.enable_x64(), jax.default_device(cpu()):
        wide = (np.asarray(a, np.float64) for a in (x, whh, h0, g))
        return jax.device_get(jax.jit(functools.partial(with_gradients, loop))(*wide))


def check(results, expected, tolerance=2e-5):
    for name, got, want in zip(("states", "dx", "dwhh", "dh0"), results, expected, strict=False):
        scale = np.abs(want).max(initial=1)
        np.testing.assert_allclose(np.float64(got), want, 0, tolerance * scale, False, name)


@pytest.mark.each_jax
@pytest.mark.parametrize(
    ("f", "activation"),
    sampled(BACKENDS, [jax.nn.relu, jnp.tanh, jax.nn.silu], each=1),
    indirect=["f"],
)
def test_gradients(f, activation):
    arrays = problem((2, 19, 130))
    results = with_gradients(functools.partial(f, activation=activation), *arrays)
    check(results, truth(*arrays, activation))


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(("f", "seed"), sampled(BACKENDS, range(6), each=2), indirect=["f"])
def test_random_axes_lengths_and_direction_with_nan_in_the_padding(f, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(map(int, rng.integers(2, 12 - 3 * (seed % 3), 2 + seed % 3)))
    axes = dict(
        zip(("seq_dim", "channel_dim"), map(int, rng.permutation(len(shape))), strict=False)
    )
    steps = shape[axes["seq_dim"]]
    lengths = rng.integers(0, steps + 1, np.delete(shape, list(axes.values())))
    if lengths.size > 1:
        lengths.flat[:2] = 0, steps
    activation = (jax.nn.relu, jnp.tanh, jax.nn.silu)[seed // 2]
    how = {"activation": activation, "lengths": lengths, "reverse": bool(seed % 2), **axes}
    x, *rest = problem(shape, **axes, seed=seed)
    expected = truth(x, *rest, **how)
    padding = np.arange(steps) >= lengths[..., None]
    np.moveaxis(x, list(axes.values()), (-2, -1))[padding] = np.nan
    check(with_gradients(functools.partial(f, **how), x, *rest), expected)


def test_lengths_and_reverse_worked_by_hand():
    x, whh, h0 = np.float32([[1], [2], [4], [8]]), np.ones(1, "f"), np.float32([100])
    assert indrnn(x, whh, h0, lengths=3)[:, 0].tolist() == [101, 103, 107, 107]
    assert indrnn(x, whh, h0, reverse=True)[:, 0].tolist() == [115, 114, 112, 108]
    assert indrnn(x, whh, h0, lengths=3, reverse=True)[:, 0].tolist() == [107, 106, 104, 100]


@pytest.mark.parametrize("reverse", [False, True])
def test_traced_lengths_are_clipped(reverse):
    arrays = problem((3, 5, 4))

    @jax.jit
    def run(lengths):
        return with_gradients(functools.partial(indrnn, lengths=lengths, reverse=reverse), *arrays)

    check(run(np.int8([-2, 3, 99])), truth(*arrays, lengths=[0, 3, 5], reverse=reverse))


@pytest.mark.parametrize(
    ("reverse", "dtype"), sampled([False, True], ["float32", "bfloat16"], each=1)
)
def test_tpu_carries_cross_ragged_tiles_in_both_directions(reverse, dtype):
    x, whh, h0, g = problem((9, 21, 130))
    x, g = jnp.asarray(x, dtype), jnp.asarray(g, dtype)
    config = Config(steps=8, lanes=128)
    f = functools.partial(indrnn, reverse=reverse, backend="mosaic_tpu", config=config)
    tolerance = max(2e-5, float(jnp.finfo(dtype).eps))
    check(with_gradients(f, x, whh, h0, g), truth(x, whh, h0, g, reverse=reverse), tolerance)


@pytest.mark.parametrize(("dtype", "activation"), [("bfloat16", jax.nn.relu), ("float16", jnp.sin)])
def test_half_precision(f, dtype, activation):
    x, whh, h0, g = problem((2, 7, 16))
    x, g = jnp.asarray(x, dtype), jnp.asarray(g, dtype)
    results = with_gradients(functools.partial(f, activation=activation), x, whh, h0, g)
    assert [a.dtype for a in results] == [x.dtype, x.dtype, np.float32, np.float32]
    check(results, truth(x, whh, h0, g, activation), float(jnp.finfo(dtype).eps))


def test_finite_differences_of_the_numpy_reference(f):
    *arrays, g = problem((2, 6, 5))
    _, *gradients = with_gradients(functools.partial(f, activation=jnp.tanh), *arrays, g)
    for i, direction in enumerate(problem((2, 6, 5), seed=1)[:3]):

        def loss(step, i=i, direction=direction):
            moved = [
                a + step * np.float64(direction) if j == i else a for j, a in enumerate(arrays)
            ]
            return np.vdot(indrnn_reference(*moved, np.tanh), g)

        slope = (loss(1e-6) - loss(-1e-6)) / 2e-6
        np.testing.assert_allclose(np.vdot(gradients[i], direction), slope, 1e-4, 1e-4)


def test_an_activation_keeps_its_own_gradient_rule(f):
    @jax.custom_vjp
    def spike(z):
        return (z > 0).astype(z.dtype)

    spike.defvjp(lambda z: (spike(z), z), lambda z, g: (jnp.clip(g, -1, 1) / (1 + z * z),))
    arrays = problem((2, 5, 4))
    check(with_gradients(functools.partial(f, activation=spike), *arrays), truth(*arrays, spike))


def test_relu_has_no_slope_at_zero_and_nan_reaches_only_its_own_weight(f):
    x = np.zeros((1, 4, 2), np.float32)
    x[0, 1, 1] = np.nan
    _, dx, dwhh, _ = with_gradients(f, x, np.ones(2, "f"), np.zeros((1, 2), "f"), np.ones_like(x))
    assert not np.any(dx[..., 0]) and np.isnan(dwhh).tolist() == [False, True]


def test_vmap_over_weights_alone(f):
    x, whh, h0, g = problem((2, 5, 3))
    weights = np.stack([whh, -whh / 2])
    results = jax.vmap(lambda whh: with_gradients(f, x, whh, h0, g))(weights)
    for i, whh in enumerate(weights):
        check([a[i] for a in results], truth(x, whh, h0, g))


def test_gradient_of_vmap_over_sequences_and_lengths(f):
    arrays, lengths = problem((3, 5, 4)), np.int32([5, 0, 2])

    def each(x, whh, h0):
        return jax.vmap(lambda x, h0, n: f(x, whh, h0, lengths=n))(x, h0, lengths)

    check(with_gradients(each, *arrays), truth(*arrays, lengths=lengths))


@pytest.mark.parametrize("target", [A100, "H100", "v5e"])
def test_vmapped_checkpointed_gradients_lower_for_a_device(target):
    pytest.importorskip("absl")
    layer = jax.checkpoint(lambda whh, x: indrnn(x, whh).sum())
    gradient = jax.vmap(jax.grad(layer), (0, None))
    text = lower_for(target, gradient, np.ones((3, 200), "f"), np.ones((2, 9, 200), "f")).as_text()
    assert "indrnn_backward" in text


def test_checkpointed_layers_under_scan(f):
    if f.keywords["backend"] == "mosaic_gpu" and "mosaic_gpu" not in current_device().backends:
        pytest.skip("jax.checkpoint refuses the callbacks of Mosaic GPU's interpreter")
    x, whh, h0, g = problem((2, 5, 3))

    def stack(layer, x, weights, h0):
        return lax.scan(lambda x, whh: (layer(x - 0.1, whh, h0), None), x, weights)[0]

    arrays = (x, np.stack([whh, -whh, whh / 2]), h0, g)
    results = jax.jit(lambda *a: with_gradients(functools.partial(stack, jax.checkpoint(f)), *a))
    check(results(*arrays), with_gradients(functools.partial(stack, indrnn_naive), *arrays))


def test_pieces_joined_through_h0(f):
    def pieces(x, whh, h0):
        first = f(x[:, :4], whh, h0)
        return jnp.concatenate([first, f(x[:, 4:], whh, first[:, -1])], 1)

    arrays = problem((2, 8, 3))
    check(with_gradients(pieces, *arrays), truth(*arrays))


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 3), (2, 3, 0)])
def test_empty_input_has_zero_gradients(shape):
    *arrays, g = problem(shape)
    _, *gradients = with_gradients(indrnn, *arrays, g)
    assert [(d.shape, bool(d.any())) for d in gradients] == [(a.shape, False) for a in arrays]


def test_float64_gradients():
    if jax.default_backend() == "tpu":
        pytest.skip("a TPU has no float64")
    arrays = [np.float64(a) / 3 for a in problem((2, 9, 3))]
    with jax.enable_x64():
        check(with_gradients(indrnn, *arrays), truth(*arrays), 1e-13)


def test_other_derivatives_need_xla():
    def last(whh, backend):  # 1 + w + w^2 + w^3
        return indrnn(np.ones((4, 1), "f"), whh[None], backend=backend)[-1, 0]

    two = jnp.float32(2)
    with pytest.raises(NotImplementedError, match="backend='xla'"):
        jax.grad(jax.grad(last))(two, "auto")
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jacfwd(last)(two, "auto")
    assert (jax.jacfwd(last)(two, "xla"), jax.hessian(last)(two, "xla")) == (17, 14)


@pytest.mark.parametrize(("activation", "saved"), [(jax.nn.relu, 0), (jnp.tanh, 0), (jnp.sin, 1)])
@pytest.mark.parametrize("how", [{}, {"reverse": True, "lengths": np.arange(32)}])
def test_what_the_backward_pass_keeps(activation, saved, how):
    x, whh, h0, g = jax.device_put(problem((32, 64, 128)), cpu())
    run = functools.partial(with_gradients, functools.partial(indrnn, activation=activation, **how))
    with jax.default_device(cpu()):
        scratch = jax.jit(run).lower(x, whh, h0, g).compile().memory_analysis().temp_size_in_bytes
    assert scratch < (saved + 0.1) * x.nbytes


@pytest.mark.each_jax
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_not_widened_whole_on_a_cpu(dtype):
    x, whh, h0, g = jax.device_put(problem((32, 64, 128)), cpu())
    x, g = x.astype(dtype), g.astype(dtype)
    with jax.default_device(cpu()):
        compiled = jax.jit(functools.partial(with_gradients, indrnn)).lower(x, whh, h0, g).compile()
    assert "f32[32,64,128]" not in compiled.as_text()
