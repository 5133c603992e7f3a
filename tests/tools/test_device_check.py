"""The device check, on a small course of its own, and an accelerator that is already held."""

import importlib.util
import json
import os
import re
import shutil
import sys
from pathlib import Path

import jax
import pytest

from pallas_lab import devices
from pallas_scan.children import run_python
from tools import ROOT, lessons
from tools import device_check as command
from tools.cells import run_cell
from tools.device_check import report, without_personal_paths


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def write_lesson(path, *sources):
    blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [blank | {"source": source} for source in sources]
    write(path, json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Run the command on the course in tmp_path, where optax is missing."""
    write(tmp_path / "site/optax.py", """raise ModuleNotFoundError("No module named 'optax'")""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(command, "DESCRIBE_HOST", "print('- Device: An abacus')")
    return lambda *words: command.main(["--out", str(tmp_path / "out"), *words], tmp_path)


def row(folder, name):
    """The result and the last line that the report gives for a part."""
    lines = (folder / "out/report.md").read_text("utf-8").splitlines()
    (found,) = (line for line in lines if line.startswith(f"| {name} "))
    _, _, status, _, last, _ = map(str.strip, found.split("|"))
    return status, last


def test_a_failing_lesson_loses_nothing_else(check, tmp_path):
    said = "Interpreted on an abacus: it has 2 × 5 beads."
    crash = "import os; os._exit(7)"
    write_lesson(tmp_path / "notebooks/90_crashes.ipynb", f"print({said!r})", crash)
    write_lesson(tmp_path / "notebooks/91_fails.ipynb", "import os; open(os.path.abspath('gone'))")
    write_lesson(tmp_path / "notebooks/92_needs_optax.ipynb", "x = 1", "import optax", crash)
    write_lesson(tmp_path / "notebooks/93_passes.ipynb", "big = b'x' * 400_000_000")
    assert check("--part", "lesson-*") == 1

    statuses, lasts = zip(*(row(tmp_path, f"lesson-{n}") for n in (90, 91, 92, 93)), strict=True)
    assert statuses == ("failed", "failed", "skipped", "passed")
    assert sys.platform != "linux" or 0.4 < float(lasts[-1].split()[-2]) < 1
    assert row(tmp_path, "benchmark-1") == ("not run", "")
    assert lasts[0] == "[90_crashes, cell 2]" and lasts[1].startswith("FileNotFoundError")
    page = (tmp_path / "out/report.md").read_text("utf-8")
    for expected in (
        "Device: An abacus",
        said,
        "Exit status 7",
        'File "91_fails, cell 1"',
        "No module named 'optax'",
    ):
        assert expected in page
    assert str(tmp_path) not in page


def test_tests_are_counted_and_a_second_run_goes_on_from_the_first(check, tmp_path, monkeypatch):
    mixed = (
        "import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip('it has no beads')\n"
        "def test_c(): import no_such_thing"
    )
    write(tmp_path / "tests/lab/test_mixed.py", mixed)
    write(tmp_path / "tests/test_whole.py", "import pytest; pytest.importorskip('optax')")
    assert check("--part", "tests-lab-mixed") == 1
    first = row(tmp_path, "tests-lab-mixed")
    assert first[0] == "failed" and first[1].startswith("1 failed, 1 passed, 1 skipped")
    assert re.search("- SKIPPED .*it has no beads", (tmp_path / "out/report.md").read_text("utf-8"))

    write(tmp_path / "tests/lab/test_mixed.py", "def test_a(): pass")
    assert check("--part", "tests-*") == 1
    assert row(tmp_path, "tests-lab-mixed") == first
    assert row(tmp_path, "tests-whole")[0] == "skipped"
    assert check("--part", "tests-lab-*", "--again") == 0

    monkeypatch.setattr(command, "DESCRIBE_HOST", "print('- Device: A slide rule')")
    with pytest.raises(SystemExit, match="2"):
        check()


def test_a_part_that_never_ends_is_stopped(check, tmp_path):
    write_lesson(tmp_path / "notebooks/90_hangs.ipynb", "import time; time.sleep(600)")
    assert check("--part", "lesson-90", "--limit", "1") == 1
    assert row(tmp_path, "lesson-90")[0] == "timed out"


def test_listing_and_bad_arguments(check, capsys):
    assert check("--list", "--part", "benchmark-1") == 0
    assert capsys.readouterr().out.split() == ["benchmark-1", "not", "run"]
    for words, message in ((["--part", "lesson-99"], "no part"), (["--limit", "0"], "positive")):
        with pytest.raises(SystemExit):
            check(*words)
        assert message in capsys.readouterr().err


def test_a_real_lesson_runs_without_jupyter_and_the_parent_starts_no_backend(tmp_path):
    absent = ["ipykernel", "ipywidgets", "nbclient", "nbformat", "cloudpickle", "equinox", "optax"]
    hide = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    write(tmp_path / "sitecustomize.py", hide)
    parent = (
        "from tools.device_check import main\n"
        "assert main() == 0\n"
        "from jax._src.xla_bridge import backends_are_initialized\n"
        "assert not backends_are_initialized()"
    )
    words = ("--part", f"lesson-{lessons()[0].name[:2]}", "--out", tmp_path / "out")
    environment = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    run_python("-c", parent, *words, environment=environment | {"JAX_PLATFORMS": "cpu"})
    assert row(tmp_path, "lesson-01")[0] == "passed"
    assert f"jax {jax.__version__}" in (tmp_path / "out/report.md").read_text("utf-8")


def test_the_benchmark_is_shown_joined_or_as_far_as_it_got(tmp_path):
    logs = {}

    def page_after(name, printed):
        write(logs.setdefault(name, tmp_path / f"{name}.log"), f"{printed}\nSaved somewhere")
        write(tmp_path / f"{name}.json", json.dumps({"status": "passed", "seconds": 1}))
        return report("", logs).partition("## Benchmark")[2].split()

    page_after("one", "Still to run: 2/3, 3/3.\nMeasured on first")
    assert page_after("two", "Still to run: 3/3.\nMeasured on later")[2::3] == ["first", "later"]
    assert page_after("three", "Measured on all") == ["Measured", "on", "all"]


def test_personal_paths_are_left_out(tmp_path):
    text = f"{ROOT / 'a.py'} {Path.home() / 'b'} {Path(sys.prefix, 'c')} pytest-of-ada"
    cleaned = without_personal_paths(text, tmp_path).replace(os.sep, "/")
    assert cleaned == "<course>/a.py <home>/b <python>/c pytest-of-<user>"


def test_a_cell_shows_its_last_expression_and_has_source(tmp_path, capsys):
    source = "import inspect\ndef f(): return 1\ninspect.getsource(f)"
    run_cell("a lesson, cell 1", source, {"__name__": "__main__"}, tmp_path)
    assert capsys.readouterr().out == "'def f(): return 1\\n'\n"


@pytest.mark.skipif(not importlib.util.find_spec("nbmake"), reason="nbmake is not installed")
def test_beside_a_tpu_pytest_imports_no_test_before_the_notebooks_have_run(tmp_path):
    shutil.copy(ROOT / "conftest.py", tmp_path)
    write(tmp_path / "libtpu.py", "")  # A stand-in. Nothing here imports it, or JAX.
    write(tmp_path / "pytest.ini", "[pytest]\ntestpaths = tests notebooks")
    write(tmp_path / "tests/test_it.py", "open('chip', 'w').close()\ndef test_it(): pass")
    needs_the_chip = "import os; assert not os.path.exists('../chip')"
    write_lesson(tmp_path / "notebooks/01_lesson.ipynb", needs_the_chip)
    printed = run_python(
        "-m", "pytest", "--nbmake", cwd=tmp_path, environment={"JAX_PLATFORMS": None}
    )
    assert printed.count("1 passed") == 2 and (tmp_path / "chip").exists()


@pytest.mark.parametrize(
    ("backend", "error", "advice"),
    [
        ("tpu", "ABORTED: The TPU is already in use by process with pid 7.", "holds the TPU"),
        ("tpu", "open(/dev/vfio/0): Device or resource busy", "holds the TPU"),
        ("cuda", "CUDA_ERROR_OUT_OF_MEMORY: out of memory", "holds the GPU's memory"),
        ("tpu", "Failed to open libtpu.so", None),
    ],
)
def test_a_held_accelerator_is_explained(monkeypatch, capsys, backend, error, advice):
    def refuse(*_, **__):
        raise RuntimeError(f"Unable to initialize backend '{backend}': {error}")

    with monkeypatch.context() as patch:  # JAX raises.
        patch.setattr(jax, "local_devices", refuse)
        with pytest.raises(RuntimeError, match=advice or error):
            devices.current_device()

    with jax.default_device("cpu"):  # JAX falls back to the CPU, and keeps the error.
        monkeypatch.setattr("jax._src.xla_bridge._backends", {"cpu": jax.devices("cpu")[0].client})
        monkeypatch.setattr("jax._src.xla_bridge._backend_errors", {backend: error})
        devices._explain_a_fall_back_to_the_cpu.cache_clear()
        assert devices.current_device().kind == devices.current_device().kind == "cpu"
    printed = capsys.readouterr().out
    assert printed.count(advice) == 1 if advice else not printed
