"""A lesson survives its obvious edits, with no compilers, or says in words what it needs."""

import pytest
from nbclient.exceptions import CellExecutionError

from tests.course.editing import run_edited

pytestmark = pytest.mark.full
NO_COMPILERS = {"PALLAS_LAB_COMPILERS": "", "JAX_PLATFORMS": "cpu"}
SHORT_STORY = 'f">{name} {colour} {thing}"  # '


@pytest.mark.parametrize(
    ("number", "edits"),
    [
        (5, {"WIDTH, AHEAD = 128, 20": "WIDTH, AHEAD = 256, 7"}),
        (5, {"AHEAD = 128, 20": "AHEAD = 128, 1"}),
        (5, {"AHEAD = 128, 20": "AHEAD = 1024, 125"}),
        (6, {"sums_ref[...] = x_ref[0] + x_ref[1]": "sums_ref[...] = x_ref[1] + x_ref[0]"}),
        (7, {"1 + 10 * jnp.abs(v)": "10 * jnp.abs(v) + 1", "unroll=8),": "unroll=4),"}),
        (8, {"(128, 20, True": "(128, 16, True", "(512, 50, False": "(1024, 32, False"}),
        (17, {"(1 - z) * h + z * x": "h + z * (x - h)", "(h * c).sum(1)": "(c * h).sum(1)"}),
        (18, {"GROUP = 8": "GROUP = 4", "EPSILON = 1e-6": "EPSILON = 1e-5", "(8192, 4096)": "(4096, 4096)", "shared, width=34": "shared, width=36"}),
        (19, {"TILE, DEPTH = 128, 64": "TILE, DEPTH = 64, 128"}),
        (20, {"(512, 2048, 8192, 32768)": "(512, 1024)", "(3, 1, 512, 1, 64)": "(3, 1, 256, 1, 64)"}),
        (21, {"SLOTS = 3": "SLOTS = 4", "jnp.float16, 128, 64": "jnp.float16, 64, 128"}),
        (22, {"STATES = 128, 8": "STATES = 256, 4", 'f">{name} has': SHORT_STORY}),
    ],
)  # fmt: skip
def test_an_edit_with_no_record_says_how_to_compile_it_and_goes_on(number, edits):
    assert "This needs the real compilers" in run_edited(number, edits, **NO_COMPILERS)


def test_the_language_model_takes_other_sizes_and_words():
    edits = {
        "STATES = 128, 8": "STATES = 96, 8",
        "HEAD = 4, 2, 32": "HEAD = 2, 1, 64",
        '"emil", "farah"]': '"emil", "farah", "zoë"]',
        '">emil has a yellow"': '">zoë has a yellow"',
    }
    checks = """
assert np.mean(losses[-20:]) < 0.25
logits, targets = jnp.bfloat16(rng.standard_normal((8, 128))), np.int32([-1, 128, *range(6)])
loss, pull_back = jax.vjp(lambda z: cross_entropy(z, targets), logits)
np.testing.assert_allclose(loss[2:], plain_cross_entropy(np.float32(logits), targets)[2:], 1e-5)
(slope,) = pull_back(jnp.ones(8))
assert np.isnan(loss[:2]).all() and np.isnan(slope[:2]).all() and np.isfinite(slope[2:]).all()
"""
    assert ">zoë has a yellow " in run_edited(22, edits, checks, **NO_COMPILERS)


@pytest.mark.parametrize(
    ("number", "edits"),
    [
        (1, {"jnp.full(128, 10.0)": "jnp.full(128, 3.0)"}),
        (3, {"cpu=(128, 128)": "cpu=(64, 32)"}),
        (4, {"(32, 384), np": "(50, 384), np"}),
        (9, {"(2, 3, 20, 256)": "(2, 2, 30, 384)"}),
        (11, {"DECAY = 0.5": "DECAY = 0.9", "PLANES = 25": "PLANES = 28"}),
        (12, {"TILE = 8": "TILE = 16"}),
        (13, {"1.8e-6, 355e-9": "1, 355e-9", "length=16": "length=32"}),
        (14, {"(8, 32, 256)": "(4, 16, 512)"}),
        (15, {"BLOCK = 64": "BLOCK = 128", "WINDOW = 100": "WINDOW = 30"}),
        (16, {"TILE = 32": "TILE = 16", "[0, 1, 0, 0], [1": "[0, 1, 1, 0], [1"}),
    ],
)
def test_a_lesson_runs_to_its_end_with_other_constants(number, edits):
    assert f"Exercise {number}c is not attempted" in run_edited(number, edits, **NO_COMPILERS)


@pytest.mark.parametrize(
    ("number", "edits", "said"),
    [
        (12, {"TILE = 8": "TILE = 12"}, "whole tiles"),
        (20, {"BLOCK, HALF = 64": "BLOCK, HALF = 128"}, "a block is as long as a head"),
        (22, {"HEAD = 4, 2, 32": "HEAD = 4, 3, 32"}, "an equal group"),
    ],
)
def test_a_constant_that_cannot_work_is_named(number, edits, said):
    with pytest.raises(CellExecutionError) as caught:
        run_edited(number, edits, **NO_COMPILERS)
    assert caught.value.ename == "AssertionError" and said in caught.value.evalue
