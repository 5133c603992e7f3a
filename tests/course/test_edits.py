"""A lesson survives edits to its code, broken kernels included. `test_settings.py` has the rest."""

import pytest
from nbclient.exceptions import CellExecutionError

import pallas_lab as lab
from pallas_scan.compat import jax_is_before
from tests.course.editing import NO_COMPILERS, run_edited
from tests.lab.exercises.pasting import needed_by
from tools import lessons
from tools.cells import code_cells, run_cell


@pytest.mark.full
@pytest.mark.parametrize(
    ("number", "edits"),
    [
        (6, {"sums_ref[...] = x_ref[0] + x_ref[1]": "sums_ref[...] = x_ref[1] + x_ref[0]"}),
        (7, {"1 + 10 * jnp.abs(v)": "10 * jnp.abs(v) + 1", "unroll=8),": "unroll=4),"}),
        (8, {"(128, 20, True": "(128, 16, True", "(512, 50, False": "(1024, 32, False"}),
        (17, {"(1 - z) * h + z * x": "h + z * (x - h)", "(h * c).sum(1)": "(c * h).sum(1)"}),
        (18, {"shared, width=34": "shared, width=36"}),
        (20, {"(512, 2048, 8192, 32768)": "(512, 1024)", "(3, 1, 512, 1, 64)": "(3, 1, 256, 1, 64)"}),
    ],
)  # fmt: skip
def test_an_edit_with_no_record_says_how_to_compile_it_and_goes_on(number, edits):
    assert "This needs the real compilers" in run_edited(number, edits, **NO_COMPILERS)


@pytest.mark.full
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


WAIT = "plgpu.barrier_wait(landed.at[0])"
START = "start_copies(k, a_ref, b_ref, a_tiles, b_tiles, landed)\n        "
RUNG_1 = "product(waiting_kernel, *small, scratch_types=buffers(1))"
BY_HAND, LOAD = "from_hbm(hand_kernel, by_hand)", "load(i).wait()  # and"


@pytest.mark.skipif(jax_is_before(0, 11), reason="lesson 21's first rung needs `plgpu.mma`")
@pytest.mark.parametrize(
    ("number", "call", "right", "wrong", "said"),
    [
        (21, RUNG_1, WAIT, f"{WAIT}; {WAIT}", r"On line \d+, `plgpu.barrier_wait.*never end"),
        (21, RUNG_1, f"{START}{WAIT}", f"{WAIT}; {START}", "never end"),
        (21, RUNG_1, WAIT, "pass", "copy that nothing waits for"),
        (12, BY_HAND, LOAD, f"load(i).wait(); {LOAD}", "copy that was not started"),
        (12, BY_HAND, LOAD, "pass  # and", "copy that nothing waits for"),
        (18, "double(ragged)", "len(x) - 128)", "len(x))", "failed as it ran.*(?i:out.of.bounds)"),
    ],
    ids=["doubled", "moved", "dropped", "doubled on a TPU", "dropped on a TPU", "out of bounds"],
)
def test_a_broken_kernel_gets_a_sentence_and_the_mended_one_runs(
    number, call, right, wrong, said, monkeypatch
):
    monkeypatch.setenv("PALLAS_LAB_COMPILERS", "")
    lesson = lessons()[number - 1]
    _, *cells = code_cells(lesson).values()

    def run(cells):
        source = f"{needed_by(call, cells)}\nresult = {call}"
        run_cell("edited", source, {"__name__": "__main__"}, lesson.parent)

    with pytest.raises(lab.Fault, match=said) as caught:
        run([cell.replace(right, wrong) for cell in cells])
    assert len(str(caught.value)) < 600
    run(cells)


@pytest.mark.full
def test_jupyter_shows_such_a_fault_with_no_traceback():
    with pytest.raises(CellExecutionError) as caught:
        run_edited(21, {WAIT: f"{WAIT}; {WAIT}"}, **NO_COMPILERS)
    assert "would never end" in caught.value.evalue and "waits.py" not in caught.value.traceback
