"""Attention on a mesh: each device takes its own sequences and heads."""

import functools

import jax
import numpy as np
import pytest

from pallas_lab import flash
from pallas_scan.compat import jax_is_before
from tests.lab.flash.attention_cases import both_passes, truth

OPTIONS = {"is_causal": True, "key_value_seq_lengths": [70, 33]}
BOTH = jax.P("batch", None, "heads")


@pytest.fixture
def mesh():
    if len(jax.devices("cpu")) < 4:
        pytest.skip("needs four CPU devices")
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        yield mesh


def problem(key_heads):
    rng = np.random.default_rng(0)
    return [np.float16(rng.standard_normal((2, 70, n, 16))) for n in (4, key_heads, key_heads, 4)]


def assert_right(results, arrays):
    for got, want in zip(results, truth(OPTIONS, *arrays)[0][:4], strict=True):
        np.testing.assert_allclose(np.float64(got), want, 0, 2**-9 * abs(want).max())


@pytest.mark.parametrize("implementation", ["mma", "xla"])
@pytest.mark.parametrize("keys", [BOTH, jax.P("batch")], ids=["two heads of keys", "one, shared"])
def test_the_batch_and_the_heads_are_cut_and_nothing_is_gathered(mesh, implementation, keys):
    arrays = problem(2 if keys == BOTH else 1)
    placed = list(map(jax.device_put, arrays, (BOTH, keys, keys, BOTH)))
    options = OPTIONS | {"implementation": implementation}
    f = jax.jit(functools.partial(both_passes, flash.attention, options))
    results = f(*placed)
    assert_right(results, arrays)
    assert results[0].sharding.is_equivalent_to(placed[0].sharding, 4)
    assert keys != BOTH or "all-gather" not in f.lower(*placed).compile().as_text()


def in_a_shard_map(**how):
    def attend(q, k, v, lengths):
        return flash.attention(q, k, v, is_causal=True, key_value_seq_lengths=lengths, **how)

    def f(q, k, v):
        lengths = jax.sharding.reshard(np.int32(OPTIONS["key_value_seq_lengths"]), jax.P("batch"))
        return jax.shard_map(attend, out_specs=BOTH)(q, k, v, lengths)

    return jax.jit(functools.partial(both_passes, f, {}))


@pytest.mark.each_jax
@pytest.mark.parametrize("implementation", ["mma", "xla"])
def test_a_default_shard_map_in_which_devices_share_the_keys(mesh, implementation):
    arrays, keys = problem(1), jax.P("batch")
    placed = map(jax.device_put, arrays, (BOTH, keys, keys, BOTH))
    assert_right(in_a_shard_map(implementation=implementation)(*placed), arrays)


@pytest.mark.skipif(jax_is_before(0, 11), reason="the kernels need JAX 0.11")
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_native_kernels_lower_on_a_mesh(by_hand):
    card, explicit = (
        jax.sharding.AbstractDevice("NVIDIA H100", 1, "gpu"),
        jax.sharding.AxisType.Explicit,
    )
    cards = jax.sharding.AbstractMesh((2, 2), BOTH[::2], (explicit,) * 2, abstract_device=card)
    like = jax.ShapeDtypeStruct((2, 128, 4, 64), "float16", sharding=jax.NamedSharding(cards, BOTH))
    f = jax.jit(functools.partial(both_passes, flash.attention, OPTIONS))
    with jax.sharding.use_abstract_mesh(cards):
        traced = (in_a_shard_map() if by_hand else f).trace(*[like] * 4)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 3


@pytest.mark.parametrize(
    ("implementation", "shape"), [("mma", (2, 1, 1, 70)), ("xla", (1, 4, 70, 70))]
)
def test_an_offset_a_mask_and_the_residual_are_cut_too(mesh, implementation, shape):
    arrays = problem(2)
    options = {"is_causal": True, "query_offset": 3, "mask": np.indices(shape).sum(0) % 3 > 0}
    f = functools.partial(flash.attention, implementation=implementation, return_residual=True)
    out, residual = f(*(jax.device_put(x, BOTH) for x in arrays[:3]), **options)
    expected = truth(options, *arrays)[0]
    np.testing.assert_allclose(np.float64(out), expected[0], 0, 2**-9 * abs(expected[0]).max())
    np.testing.assert_allclose(residual, expected[4], 0, 2**-10)
