"""Compiler reports from records, and reading machine code. The compile check does the rest."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_lab import compile_reports, emulate, if_compiled, install_compilers, pallas_call
from pallas_lab.compilers import install, jobs, reports
from pallas_lab.compilers.emulation import Unsupported
from pallas_lab.compilers.machine_code import MachineCode
from pallas_scan.children import ChildFailed, run_python

HOW_TO_GET = "Python 3.12" if jax.__version_info__ < (0, 11) else "lab.install_compilers"


@pytest.fixture(autouse=True)
def no_compilers(monkeypatch):
    monkeypatch.setenv(jobs.ENVIRONMENT, "")


@pytest.fixture
def newer_jax(monkeypatch):
    """JAX 0.10 cannot use the compilers, so it does not look for them."""
    monkeypatch.setattr(jobs, "jax_is_before", lambda *version: False)


def test_a_report_shows_a_row_for_each_launch():
    stored = json.loads((jobs.RECORDS / "17-launches.json").read_text())
    for report in reports.parse(stored).values():
        rows = [line.split("|") for line in repr(report).splitlines() if line.startswith("| `")]
        assert sum(int(row[2].replace(",", "")) for row in rows) == report.launches
        assert "LDG" not in repr(report)


def test_an_unknown_target_is_named():
    with pytest.raises(ValueError, match="target must be one of"):
        compile_reports("gpu", {"f": jnp.abs}, jnp.ones(1))


def test_compilers_are_found_next_to_the_environment(newer_jax, monkeypatch, tmp_path):
    monkeypatch.delenv(jobs.ENVIRONMENT)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "env"))
    (python := tmp_path / "env-compilers/bin/python").mkdir(parents=True)
    assert jobs.python_for("T4") is None  # Its install was cut short.
    (tmp_path / "env-compilers/ready").touch()
    assert jobs.python_for("T4") == python
    monkeypatch.setenv(jobs.ENVIRONMENT, str(tmp_path))
    with pytest.raises(ValueError, match="must name a virtual environment"):
        jobs.python_for("T4")


def test_without_libtpu_a_gpu_is_compiled_live_and_a_tpu_is_not(newer_jax, monkeypatch, tmp_path):
    (tmp_path / "bin/python").mkdir(parents=True)
    monkeypatch.setenv(jobs.ENVIRONMENT, str(tmp_path))
    monkeypatch.setattr(jobs, "live", lambda python, work, target: {"target": target})
    assert jobs.obtain("07-opaque", None, "A100") == ({"target": "A100"}, "just now")
    with pytest.raises(RuntimeError, match="needs libtpu"):
        jobs.obtain(None, None, "v5e")
    (tmp_path / "lib/python3.13/site-packages/libtpu").mkdir(parents=True)
    assert jobs.obtain(None, None, "v5e") == ({"target": "v5e"}, "just now")


@pytest.mark.parametrize(
    ("target", "x", "error", "message"),
    [
        ("T4", np.ones(1), RuntimeError, HOW_TO_GET),
        ("v5e", np.ones(1), ValueError, "target must be one of"),
        ("T4", jax.ShapeDtypeStruct((1,), "float32"), TypeError, "needs arrays"),
        ("T4", np.zeros(2**25, "float32"), Unsupported, "limit for a launch is 67,108,864"),
    ],
)
def test_what_cannot_be_emulated_says_why(target, x, error, message):
    with pytest.raises(error, match=message):
        emulate(target, jnp.abs, x)


def test_a_kernel_that_would_be_interpreted_is_reported_as_that():
    def centre(x_ref, out_ref):
        out_ref[...] = x_ref[...] - x_ref[...].mean(axis=1, keepdims=True)

    x = jax.ShapeDtypeStruct((8, 128), "float32")
    report = reports._report("T4", pallas_call(centre, x), [x], {"mesh": None})
    assert "would be interpreted on Tesla T4" in report.refusal and not report.launches


@pytest.mark.parametrize(
    ("body", "loads", "bits"),
    [
        (["LDG.E R1, [R8]", "FADD R0, R0, R1", "LDG.E R2, [R8]", "FADD R0, R0, R2"], 1, 32),
        (["LDG.E.U16 R1, [R8]", "LDG.E.U16 R2, [R8]", "FADD R0, R1, R2"], 2, 16),
        (["FADD R0, R0, R4", "LDG.E.128.CONSTANT R4, [R8]"], 1, 128),
    ],
)
def test_loads_are_counted_in_the_loop_alone(body, loads, bits):
    before = [f"LDG.E.64 R{n}, [R8]" for n in range(20, 30)]
    code = MachineCode("k", 0, 0, "\n".join([*before, ".L_x_0:", *body, "@P0 BRA `(.L_x_0)"]))
    assert (code.loads_in_flight, code.load_bits) == (loads, bits)


def test_instructions_are_counted_without_their_guards():
    lines = ["@!P0 LDG.E.64 R2, [R4]", "LDG.E R6, [R4]", "HMMA.16816.F32.BF16 R8, R2, R6, R8"]
    sass = "\n".join(f"  /*{16 * i:04x}*/    {line} ;" for i, line in enumerate(lines))
    assert MachineCode("k", 0, 0, sass).instructions == {"HMMA.16816": 1, "LDG": 2}


def test_the_command_that_installs_the_compilers_starts_with_no_warning():
    command = ("-W", "error::RuntimeWarning", "-m", "pallas_lab.compilers", "--help")
    assert "Linux" in run_python(*command, offline=True)


def test_an_old_python_is_told_before_anything_is_downloaded(monkeypatch):
    monkeypatch.setattr("jax.__version_info__", (0, 10, 2))
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.delattr("venv.create")
    with pytest.raises(RuntimeError, match=r"Nothing was downloaded.*Python 3\.12"):
        install_compilers()


@pytest.mark.skipif(sys.platform != "linux", reason="the compilers need Linux")
@pytest.mark.parametrize(
    ("wanted", "said"), [("no-such-package", "pip could not install"), ("", "No module named")]
)
def test_an_install_that_fails_leaves_the_records_in_use(
    newer_jax, monkeypatch, tmp_path, capsys, wanted, said
):
    monkeypatch.delenv(jobs.ENVIRONMENT)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(jobs, "home", lambda: tmp_path)
    monkeypatch.setattr(install, "requirements", lambda: wanted)
    with pytest.raises(RuntimeError, match=said):
        install_compilers()
    assert "MB to download" in capsys.readouterr().out
    assert jobs.python_for("T4") is None


def test_broken_compilers_fall_back_on_a_record_and_say_so(monkeypatch, tmp_path):
    def broken(*_):
        raise ChildFailed("no ptxas")

    monkeypatch.setattr(jobs, "python_for", lambda target: "python")
    monkeypatch.setattr(jobs, "live", broken)
    monkeypatch.setattr(jobs, "RECORDS", tmp_path)
    stored = {"fingerprint": jobs.fingerprint("T4", jnp.abs, ())}
    (tmp_path / "mine.json").write_text(json.dumps(stored))
    found, source = jobs.obtain("mine", None, "T4", jnp.abs, ())
    assert found == stored and "the compilers failed (no ptxas)" in source
    with pytest.raises(ChildFailed):
        jobs.obtain("mine", None, "T4", jnp.sin, ())


def test_a_block_that_only_wants_figures_says_one_sentence_and_goes_on(capsys):
    with if_compiled():
        compile_reports("T4", {"f": jnp.abs}, jnp.ones(1))
    (said,) = capsys.readouterr().out.splitlines()
    assert HOW_TO_GET in said
    with pytest.raises(ZeroDivisionError), if_compiled():
        _ = 1 / 0
