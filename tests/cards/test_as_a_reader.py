"""The compilers as a reader has them: installed apart, and called from a Jupyter kernel."""

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

import pallas_lab as lab
from pallas_lab.compilers import jobs
from tests.cards.building import on
from tests.lab.exercises.pasting import paste, revealed


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    for name in (jobs.ENVIRONMENT, "PYTHONPATH", "MPLBACKEND"):
        monkeypatch.delenv(name, raising=False)
    if not jobs.python_for("T4"):
        pytest.skip("needs `lab.install_compilers()`")


@on("T4")
def test_an_edited_lesson_05_is_compiled_and_emulated():
    from tests.course.editing import run_edited

    edits = {
        "z = row + whh * h": "z = whh * h + row",
        "WIDTH, AHEAD = 128, 20": "WIDTH, AHEAD = 128, 7\nlab.install_compilers()",
    }
    shown = run_edited(5, edits, "assert reports['yours'].loads_in_flight == 7, reports")
    assert "The compilers are already in" in shown and "a saved result for" not in shown
    assert "Emulated for a T4, yours gives the right values." in shown


@on("T4")
def test_a_plain_pallas_call_is_told_the_same_inside_a_lambda_or_not():
    def double(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    x = np.ones(128, "float32")
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    for f in (pl.pallas_call(double, like), lambda x: pl.pallas_call(double, like)(x)):
        with pytest.raises(ValueError, match=r"Launch with `lab\.pallas_call`"):
            lab.emulate("T4", f, x)


@on("T4")
@pytest.mark.parametrize("wrapped", [jax.checkpoint, jax.jit, jax.custom_vjp, jax.named_call])
def test_a_function_that_jax_has_wrapped_reaches_the_compilers(wrapped):
    def double(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    f = wrapped(lambda x: lab.pallas_call(double, jax.typeof(x))(x))
    if wrapped is jax.custom_vjp:
        f.defvjp(lambda x: (f(x), None), lambda _, g: (2 * g,))
    x = np.arange(128, dtype="float32")
    np.testing.assert_array_equal(lab.emulate("T4", f, x).result, 2 * x)


NEVER_WAITS = """
def storing_kernel(a_ref, b_ref, out_ref, tile, a_tiles, b_tiles, landed):
    def accumulate(total_ref):
        @pl.loop(0, b_ref.shape[0] // DEPTH)
        def _(k):
            start_copies(k, a_ref, b_ref, a_tiles, b_tiles, landed)
            plgpu.wgmma(total_ref, a_tiles.at[k % SLOTS], b_tiles.at[k % SLOTS])
            plgpu.barrier_wait(landed.at[k % SLOTS])

        return total_ref[...]

    tile[...] = pl.run_scoped(accumulate, plgpu.ACC((TILE, TILE), jnp.float32))
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(tile, out_ref)
    plgpu.wait_smem_to_gmem(0)
"""


@on("H100")
def test_an_answer_that_multiplies_before_it_waits_does_not_pass():
    verdict = paste("21b", NEVER_WAITS)
    assert verdict.status == "failed" and "before the wait for the copy" in verdict.message


@on("H100")
def test_a_rung_that_would_hang_gets_the_emulators_fault():
    from nbclient.exceptions import CellExecutionError

    from tests.course.editing import run_edited

    with pytest.raises(CellExecutionError, match=r"Deadlock.*`plgpu.barrier_wait\(landed\)"):
        run_edited(21, {"if not wait_first:": "if True:"})


@on("T4")
def test_the_paged_decoder_is_native_on_a_t4():
    verdict = paste("20d", revealed("20d"))
    assert verdict.status == "passed" and "it is right and has no race" in verdict.message, verdict


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=on("H100" if name in ("19b", "21a") else "", "H100"))
        for name in ("19a", "19b", "19c", "21a", "21b", "21c")
    ],
)
def test_a_solution_for_hopper_is_emulated(name):
    verdict = paste(name, revealed(name))
    assert verdict.status == "passed" and "it is right and has no race" in verdict.message, verdict
