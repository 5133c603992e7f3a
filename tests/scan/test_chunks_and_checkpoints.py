"""Time cut into chunks, and states kept only at checkpoints. `lax.scan` judges."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_lab import lower_for
from pallas_scan import Config, dispatch, fused_scan
from tests.scan import real_scans, steps
from tests.scan.steps import compare, normal

pytestmark = pytest.mark.filterwarnings("error:fused_scan is")
LINEAR = ["Mamba's selective scan", "LRU, S4D and S5"]


def in_chunks(count, **options):
    return functools.partial(fused_scan, interpret=True, config=Config(chunks=count), **options)


@pytest.mark.parametrize("length", [24, pytest.param(3, marks=pytest.mark.full), 29])
@pytest.mark.parametrize("name", ["gated", "returns"])
def test_chunks_give_the_same_values_and_gradients(name, length):
    f, args = steps.recurrences(length, 3, 20)[name]
    compare(f, in_chunks(4), *args)


@pytest.mark.parametrize("backend", ["auto", pytest.param("mosaic_tpu", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", LINEAR)
def test_a_well_known_linear_scan_runs_in_chunks(name, backend):
    f, args = real_scans.CASES[name](steps=14, lanes=70)
    compare(f, in_chunks(3, backend=backend), *args)


def test_chunks_under_vmap_with_a_shared_input():
    gate, x, h0 = normal(0, (16, 40), (3, 16, 40), (40,))

    def f(scan, *args):
        return jax.vmap(functools.partial(steps.gated, scan), (None, 0, None))(*args)

    compare(f, in_chunks(4), gate, x, h0)


def affine(scan, gains, offsets, h0):
    return scan(lambda h, row: (row[0] * h + row[1],) * 2, h0, (gains, offsets))


def _one_step_is(value, others):
    return np.where(np.arange(256) == 100, value, others)


@pytest.mark.parametrize(
    ("gains", "offsets", "h0"),
    [
        (2, -1, 1),
        (100, 0, 0),
        (-3, 4, 1),
        (np.tile([2.0**60, 2.0**60, 2.0**-60, 2.0**-60], 64), 0, 2.0**-100),
        (np.repeat([2.0, 0.5] * 4, 32), np.repeat([-1.0, 0.5] * 4, 32), 1),
        (0.25, 0, np.inf),
        (0.25, _one_step_is(np.inf, 1), 0),
        (_one_step_is(np.nan, 0.5), 1, 0),
    ],
)
def test_a_steep_or_infinite_recurrence_is_exactly_that_of_lax_scan(gains, offsets, h0):
    rows = (jnp.broadcast_to(jnp.float32(a).reshape(-1, 1), (256, 8)) for a in (gains, offsets))
    args = *rows, jnp.full(8, h0, jnp.float32)
    jax.tree.map(
        np.testing.assert_array_equal, affine(in_chunks(4), *args), affine(lax.scan, *args)
    )


def is_cut(step, x, card="H100"):
    text = lower_for(card, lambda x: fused_scan(step, x[0], x)[1], x).as_text(debug_info=True)
    return "fused_scan_summarise" in text


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(
    ("next_state", "linear"),
    [
        (lambda h, x: h + jnp.sin(x) * (x - h), True),
        (lambda h, x: jnp.where(x > 0, x, h / 2), True),
        (lambda h, x: jnp.where(h > 0, x, h / 2), False),
        (lambda h, x: h * h + x, False),
        (lambda h, x: x / h, False),
        (lambda h, x: jnp.maximum(h + x, 0), False),
        (lambda h, x: h.astype(jnp.bfloat16) + x, False),
    ],
)
def test_only_a_linear_step_is_cut(next_state, linear):
    assert is_cut(lambda h, x: (next_state(h, x),) * 2, shaped(65536, 256)) == linear


def test_a_scan_that_is_short_or_fills_the_card_is_not_cut():
    for shape in (1000, 256), (4096, 65536):
        assert not is_cut(lambda h, x: (h / 2 + x,) * 2, shaped(*shape))


def test_chunks_for_a_step_that_is_not_linear_are_ignored_with_a_warning():
    dispatch.warn_once.cache_clear()
    f, args = steps.recurrences(12, 40)["spiking"]
    with pytest.warns(RuntimeWarning, match="ignoring config.chunks"):
        compare(f, in_chunks(3), *args)


@pytest.mark.parametrize("reverse", [False, True])
def test_gradients_from_checkpoints_on_ragged_shapes(reverse):
    f, args = real_scans.CASES["Mamba's selective scan"](steps=19, lanes=130)

    def directed(scan, *args):
        return f(functools.partial(scan, reverse=reverse), *args)

    compare(directed, in_chunks(1, backend="mosaic_gpu"), *args)


@pytest.mark.sample(every=5)
@pytest.mark.parametrize("rate", [1e-3, 1e-4, 1e-5, 1e-6])
@pytest.mark.parametrize(
    ("average", "within"),
    [
        (lambda h, x, a: h + a * (x - h), 2e-6),
        (lambda h, x, a: h - (h - x) / (1 / a), 2e-6),
        # This form rounds the state twice in each of a chunk's 256 steps.
        (lambda h, x, a: jnp.where(x > 0, h - a * h + a * x, h), 256 * 2.0**-25),
    ],
)
def test_chunks_keep_a_slow_average_of_a_constant(average, within, rate):
    h, xs = np.full(4, 1000, "float32"), np.full((16384, 4), 1000, "float32")
    last, _ = in_chunks(64)(lambda h, x: (average(h, x, np.float32(rate)), None), h, xs)
    np.testing.assert_allclose(last, 1000, rtol=within)


def test_chunks_forget_a_large_state_as_fast_as_lax_scan_does():
    args = jnp.full((128, 8), 0.5), jnp.zeros((128, 8)), jnp.full(8, 1e20)
    np.testing.assert_allclose(affine(in_chunks(4), *args)[1], affine(lax.scan, *args)[1], 1e-5)


@pytest.mark.parametrize("lanes", [8, 120])
def test_gradients_of_what_a_narrow_row_shares(lanes):
    f, args = real_scans.CASES["Mamba's selective scan"](steps=19, lanes=lanes)
    compare(f, in_chunks(1, backend="mosaic_gpu"), *args)


def test_the_gradient_of_a_sum_takes_no_more_memory_than_lax_scans():
    def loss(scan, x):
        def step(carry, row):
            v = 0.9 * carry[0] + row
            fired = steps.spike(v - 1 - carry[1])
            return (v * (1 - fired), 0.5 * carry[1] + fired), (fired, v)

        fired, v = scan(step, (x[0] * 0,) * 2, x)[1]
        return fired.sum() + (v * v).sum()

    x = shaped(1000, 16, 256)
    with jax.default_device("cpu"):
        ours, theirs = (
            jax.jit(jax.grad(functools.partial(loss, scan))).lower(x).compile().memory_analysis()
            for scan in (fused_scan, lax.scan)
        )
    assert ours.temp_size_in_bytes < 1.05 * theirs.temp_size_in_bytes
