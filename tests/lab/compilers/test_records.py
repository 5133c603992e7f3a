"""A record stands only for the code, shapes and target that it was made from."""

import importlib
import json
import os
import sys

import pytest

from pallas_lab.compilers import fingerprints, jobs
from tools import records
from tools.cells import run_cell

pytestmark = pytest.mark.each_jax
CELL = """
from functools import partial
import jax, numpy as np, pallas_lab as lab
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

WIDTH, TABLE = 128, np.float32([1, 2])
PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
first, second = lambda i: (i, 0), lambda i: (0, 0)

def helper(x, gain=2):
    return gain * x + TABLE[0]

def kernel(x_ref, order_ref, out_ref, shift):
    out_ref[...] = helper(x_ref[...]) + shift  # A comment.

def launch(x, order):
    rows = pl.BlockSpec((None, WIDTH), first)
    specs = {"in_specs": [rows, pl.BlockSpec()], "out_specs": rows, "compiler_params": PARAMS}
    return lab.pallas_call(partial(kernel, shift=SHIFT), x, grid=(4,), **specs)(x, order)

SHIFT = 1
x, order = np.ones((2, 4, 128), "f4"), np.int32([0, 1])
run = lab.emulate("T4", partial(launch), x, order, record="mine")
"""


def run(cell, folder):
    run_cell("a cell", cell, scope := {"__name__": "__main__"}, folder)
    return scope["run"]


@pytest.fixture(autouse=True)
def record(monkeypatch, tmp_path):
    def make(record, work, target, *job):
        digest = fingerprints.fingerprint(target, *job)
        assert digest
        found = {"fingerprint": digest, "jax": "0.1", "launches": []}
        (tmp_path / f"{record}.json").write_text(json.dumps(found))
        return found, ""

    monkeypatch.setenv(jobs.ENVIRONMENT, "")
    monkeypatch.setattr(jobs, "RECORDS", tmp_path)
    monkeypatch.setattr(fingerprints, "RECORDED_LIBRARY", tmp_path / "library")
    fingerprints.RECORDED_LIBRARY.write_text(fingerprints.library_digest())
    with monkeypatch.context() as making:
        making.setattr(jobs, "obtain", make)
        run(CELL, tmp_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("# A comment.", "# Another.\n\n"),
        ("def launch(x, order):", 'def launch(x,   order):\n    """A docstring."""'),
        ("np.ones", "np.zeros"),
    ],
)
def test_the_same_code_is_shown_its_record(old, new, tmp_path):
    shown = run(CELL.replace(old, new), tmp_path)
    assert shown.result is None and "a saved result" in repr(shown)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("out_ref[...] =", "out_ref[...] +="),
        ("gain * x", "gain / x"),
        ("gain=2", "gain=3"),
        ("= 128,", "= 256,"),
        ("[1, 2]", "[3, 2]"),
        ("SHIFT = 1", "SHIFT = 1.0"),
        ("first, second =", "second, first ="),
        (".Lane)", ".Lane, unsafe_no_auto_barriers=True)"),
        (".Lane)", ".Warpgroup)"),
        ("partial(launch)", "jax.vmap(launch)"),
        ("partial(launch)", "lambda x, order: launch(x[::-1], order)"),
        ("(2, 4, 128)", "(2, 8, 128)"),
        ('"f4"', '"f2"'),
        ("[0, 1]", "[0, 9]"),
        ('"T4"', '"A100"'),
        ('"mine"', "None"),
        ("SHIFT = 1", "SHIFT = object()"),
    ],
)
def test_anything_else_needs_the_compilers(old, new, tmp_path):
    assert old in CELL
    with pytest.raises(RuntimeError, match="needs the real compilers"):
        run(CELL.replace(old, new), tmp_path)


def test_a_change_to_the_library_outdates_a_record(monkeypatch, tmp_path):
    monkeypatch.setattr(fingerprints, "library_digest", lambda: "edited")
    with pytest.raises(RuntimeError, match="is for other code"):
        run(CELL, tmp_path)


@pytest.mark.parametrize(("more", "changed"), [({}, []), ({"unchecked": ["x"]}, ["mine.json"])])
def test_after_that_only_a_record_whose_figures_differ_is_rewritten(
    more, changed, monkeypatch, tmp_path
):
    def files():
        return {path.name: path.read_text() for path in tmp_path.iterdir()}

    before = files()
    monkeypatch.setattr(fingerprints, "library_digest", lambda: "edited")
    monkeypatch.setattr(jobs, "live", lambda *job: {"jax": "0.1", "launches": []} | more)
    monkeypatch.setattr(sys, "argv", ["records", "05"])
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(records, "lessons", lambda: [tmp_path / "07_other.ipynb"])
    monkeypatch.setattr(records, "code_cells", lambda _: {"": CELL})
    monkeypatch.setattr(records, "run_lesson", lambda _: run(CELL, tmp_path))
    records.main()
    assert {name for name, text in files().items() if text != before[name]} == {"library", *changed}
    assert "a saved result" in repr(run(CELL, tmp_path))


@pytest.mark.parametrize("reloaded", [True, False])
def test_a_module_whose_file_was_edited_is_never_taken_for_the_old(reloaded, monkeypatch, tmp_path):
    """Either the code that runs or the file has changed, and a record needs both as they were."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (path := tmp_path / "my_kernels.py").write_text(first := "def f(x):\n    return 2 * x\n")
    module = importlib.import_module("my_kernels")
    before = fingerprints.fingerprint("T4", module.f, ())
    path.write_text(first.replace("2", "300"))
    importlib.reload(module)
    if not reloaded:
        path.write_text(first)
    del sys.modules["my_kernels"]
    assert before and fingerprints.fingerprint("T4", module.f, ()) != before
