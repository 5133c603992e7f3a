"""What `flash.attention` must compile to, and what that code must compute and fetch."""

import functools

import jax
import numpy as np
import pytest

from pallas_lab import flash
from pallas_lab.compilers.compiler import compile_for
from pallas_lab.devices import simulate
from pallas_lab.diagnosis.analysis.launches import find_calls
from pallas_scan.hardware import DEVICES
from tests.cards.building import emulated, on
from tests.cards.emulating import emulating
from tests.lab.flash import attention_cases as cases

pytestmark = emulated
every_card = on("T4", full="L4 A100 H100 B200")


def compile_both_passes(card, length, width, *, packed=False, **options):
    def both(q, k, lengths, ids):
        masks = {"key_value_seq_lengths": lengths, "segment_ids": ids} if packed else {}
        return cases.both_passes(flash.attention, options | masks, q, k, -k, -q)

    q, k = (jax.ShapeDtypeStruct((2, length, heads, width), "float16") for heads in (8, 2))
    integers = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((2,), (2, length)))
    compiled = compile_for(card, both, q, k, *integers, read="mosaic_gpu")
    assert len(compiled.kernels) == 3
    assert all(0 < code.shared_bytes <= DEVICES[card].local_bytes for code in compiled.kernels)
    return compiled


@pytest.mark.parametrize(
    ("width", "packed"),
    [
        pytest.param(64, False, marks=on("", full="T4 L4 A100 H100")),
        pytest.param(128, False, marks=on("A100", full="T4 L4 H100")),
        pytest.param(128, True, marks=every_card),
    ],
)
def test_no_kernel_spills(card, width, packed):
    options = {"packed": packed, "is_causal": True, "implementation": "mma"}
    for code in compile_both_passes(card, 4000, width, **options).kernels:
        assert any("HMMA" in name for name in code.instructions) and not code.spilled_bytes


@on("H100")
@pytest.mark.parametrize(
    ("width", "packed"),
    [(64, True), (128, False), pytest.param(256, False, marks=pytest.mark.full)],
)
def test_hoppers_default_is_wgmma(card, width, packed):
    compiled = compile_both_passes(card, 4000, width, packed=packed)
    for code in compiled.kernels:
        assert any("HGMMA" in name for name in code.instructions) and "UTMALDG" in code.instructions
        assert width > 128 or not code.spilled_bytes


@every_card
def test_forward_is_one_launch_and_keeps_two_numbers_for_each_query(card):
    q, k = (jax.ShapeDtypeStruct((2, 32_000, heads, 128), "float16") for heads in (8, 2))
    forward = compile_for(
        card, functools.partial(flash.attention, is_causal=True), q, k, k, read=""
    )
    assert forward.launches == 1 and forward.scratch_bytes < 1.01 * 2 * 32_000 * 8 * 2 * 4


# By default: whole and ragged blocks, a split cache, and each way in which keys are cleared.
FOR_MMA = dict.fromkeys(["local, wide", "a padded chunk", "a padding mask"], "T4")
FOR_MMA |= {"causal, grouped": "A100", "decoding": "T4"}
FOR_WGMMA = dict.fromkeys(["causal, grouped", "a padded chunk", "a padding mask"], "H100")


def case(name):
    return pytest.param(name, marks=on(FOR_MMA.get(name, ""), "T4 L4 A100 H100"))


@pytest.mark.parametrize("name", list(map(case, cases.CASES)))
def test_values_and_gradients_with_no_race_or_bank_conflict(card, name):
    with emulating(card) as launches:
        cases.check(name, "float16" if card == "T4" else "bfloat16")
    assert len(launches) >= 3 and not any(launch.bank_conflicts for launch in launches)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=on(FOR_WGMMA.get(name, ""), "H100")) for name in cases.CASES]
)
def test_wgmmas_values_and_gradients_with_no_race(card, name):
    with emulating(card) as launches:
        cases.check(name, "float16", implementation="wgmma")
    assert sum(launch.copies_in_flight > 0 for launch in launches) == 3


def normal(*shape):
    return np.float16(np.random.default_rng(shape).standard_normal(shape))


@every_card
def test_huge_scores_under_checkpoint_in_64_bit_mode(card):
    """A row's weights add up to one, so the gradients of the values add up to the queries."""
    q, k, v = normal(3, 64, 1, 64)

    def loss(v):
        return jax.checkpoint(flash.attention)(4000 * q, 4000 * k, v).astype(float).sum()

    with emulating(card) as launches, jax.enable_x64(True):
        dv = np.float32(jax.jit(jax.grad(loss))(v))
    assert launches
    np.testing.assert_allclose(dv.sum(0), 64, rtol=2e-3)


def keys_read(card, q, k, **options):
    """How many rows of keys are fetched. They are the first launch's second array."""
    with emulating(card) as launches:
        jax.block_until_ready(flash.attention(q, k, k, **options))
    return launches[0].arrays["array 1"].moved / k[0, 0, 0].nbytes


@every_card
@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({"is_causal": True}, 1 + 2 + 3 + 4),
        ({"segment_ids": [[5] * 128 + [2] * 64 + [9] * 64]}, 2 + 2 + 1 + 1),
        ({"query_seq_lengths": [100], "key_value_seq_lengths": [64]}, 1 + 1),
    ],
    ids=["causal", "packed", "padded"],
)
def test_a_hidden_block_is_not_fetched(card, options, blocks):
    assert keys_read(card, *normal(2, 1, 256, 1, 64), **options) == 64 * blocks


@every_card
def test_decoding_reads_the_filled_part_once_for_a_group_and_fills_the_card(card):
    q, k = normal(1, 1, 8, 64), normal(1, 32_768, 1, 64)
    assert keys_read(card, q, k, key_value_seq_lengths=[1000]) == 1024
    with simulate(card):
        call, _ = find_calls(flash.attention, q, k, k)
    assert np.prod(call.grid) >= min(DEVICES[card].cores, 128)


@pytest.mark.parametrize(
    ("dtype", "queries"),
    [
        pytest.param("float16", 64, marks=on("T4")),
        pytest.param("bfloat16", 3, marks=on("A100")),
        pytest.param("bfloat16", 64, marks=on("H100")),
    ],
)
def test_gradients_when_the_values_or_the_keys_share_an_offset(card, dtype, queries):
    with emulating(card):
        cases.check_an_offset(dtype, queries)


@on("T4 H100", full="L4 A100")
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "key_heads", "width"),
    [
        (1, 1, 2048, 9, 3, 64),
        (8, 8, 8192, 32, 8, 128),
        (1, 1, 131_072, 8, 1, 128),
        (64, 1, 256, 8, 8, 64),
    ],
)
def test_a_step_of_decoding_is_two_launches(card, batch, queries, keys, heads, key_heads, width):
    def step(q, k, v, at):
        return flash.attention(q, k, v, is_causal=True, query_offset=at)

    shapes = (batch, queries, heads, width), *[(batch, keys, key_heads, width)] * 2
    arrays = [jax.ShapeDtypeStruct(shape, "float16") for shape in shapes]
    compiled = compile_for(card, step, *arrays, np.int32(5), read="mosaic_gpu")
    assert compiled.launches <= 2 and not compiled.kernels[0].spilled_bytes


@every_card
def test_a_window_and_a_left_padded_batch_read_only_the_keys_that_they_see(card):
    q, k = normal(1, 2, 8, 64), normal(1, 4096, 1, 64)
    at = {"is_causal": True, "query_offset": np.int32([3000])}
    assert keys_read(card, q, k, **at, local_window_size=(100, 0)) == 3008 - 2880
    assert keys_read(card, q, k, **at, mask=np.arange(4096) >= 2000) == 3008 - 1984
