"""Compiler reports from records, and reading machine code. The compile check does the rest."""

import importlib
import sys

import jax.numpy as jnp
import pytest

from pallas_lab import compile_reports, reports
from pallas_lab.offline.machine_code import MachineCode

pytestmark = pytest.mark.once
VERSIONS = {"all XLA": jnp.abs, "pallas inside": jnp.abs}


@pytest.fixture(autouse=True)
def no_compilers(monkeypatch):
    monkeypatch.setenv(reports.ENVIRONMENT, "")


def test_a_record_says_that_it_is_one(capsys):
    found = compile_reports("A100", VERSIONS, jnp.ones(1), record="07-opaque")
    assert list(found) == list(VERSIONS) and found["all XLA"].launches == 1
    assert "not run; from a record" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "functions", "record", "message"),
    [
        ("A100", VERSIONS, None, "needs the real compilers"),
        ("A100", {"mine": jnp.abs}, "07-opaque", "Anything else needs the real compilers"),
        ("H100", VERSIONS, "07-opaque", "holds .* for A100"),
        ("gpu", VERSIONS, "07-opaque", "target must be one of"),
    ],
)
def test_no_record_stands_in_for_something_else(target, functions, record, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        compile_reports(target, functions, jnp.ones(1), record=record)


def test_compilers_are_found_next_to_the_environment(monkeypatch, tmp_path):
    monkeypatch.delenv(reports.ENVIRONMENT)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "env"))
    assert reports._compilers_python() is None
    (python := tmp_path / "env-compilers/bin/python").mkdir(parents=True)
    assert reports._compilers_python() == python
    monkeypatch.setenv(reports.ENVIRONMENT, str(tmp_path))
    with pytest.raises(ValueError, match="must name a virtual environment"):
        reports._compilers_python()


def test_without_libtpu_a_gpu_is_compiled_live_and_a_tpu_is_read_from_its_record(
    monkeypatch, tmp_path
):
    (tmp_path / "bin/python").mkdir(parents=True)
    monkeypatch.setenv(reports.ENVIRONMENT, str(tmp_path))
    monkeypatch.setattr(reports, "compile_live", lambda python, target: {"target": target})
    assert reports.obtain("07-opaque", "A100") == ({"target": "A100"}, "just now")
    assert "from a record" in reports.obtain("12-vmem", "v5e")[1]
    with pytest.raises(RuntimeError, match="lacks libtpu"):
        reports.obtain(None, "v5e")
    (tmp_path / "lib/python3.13/site-packages/libtpu").mkdir(parents=True)
    assert reports.obtain("12-vmem", "v5e") == ({"target": "v5e"}, "just now")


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


def test_a_record_from_before_the_newer_counts_opens():
    (report,) = reports.parse({"reports": {"old": {"seconds": 1.0, "registers": 30}}}).values()
    assert (report.registers, report.shared_bytes, report.instructions) == (30, 0, {})


def test_the_compilers_can_import_the_readers_package(monkeypatch, tmp_path):
    (tmp_path / "my_kernels").mkdir()
    (tmp_path / "my_kernels/__init__.py").write_text("def double(x):\n    return 2 * x\n")
    with monkeypatch.context() as briefly:  # An editable install need not be on the path.
        briefly.syspath_prepend(tmp_path)
        double = importlib.import_module("my_kernels").double
    # This Python has no compilers, so its child calls the function in their place.
    stand_in = (
        "from pallas_lab import reports as r; r.absent_devices = str; "
        "r._report = lambda target, f, args, options: r.Report(0, registers=f(21)); "
    )
    run = reports.run_python
    monkeypatch.setattr(
        reports,
        "run_python",
        lambda _, code, **how: run("-c", code.replace("from ", f"{stand_in}from "), **how),
    )
    found = reports.compile_live(sys.executable, "T4", {"mine": double}, [], {})
    del sys.modules["my_kernels"]
    assert reports.parse(found)["mine"].registers == 42
