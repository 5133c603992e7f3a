"""Compiler reports from records, and reading machine code. The compile check does the rest."""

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
