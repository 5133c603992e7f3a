"""What `make` would run."""

import os
import shutil
import subprocess
import sys

import pytest

from tools import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def dry_run(*words, **environment):
    inherited = ("MAKEFLAGS", "PYTHON", "VENV", "ARGS")  # From the `make test` that runs this.
    variables = {name: value for name, value in os.environ.items() if name not in inherited}
    command = ["make", "--dry-run", *words]
    return subprocess.check_output(command, cwd=ROOT, env=variables | environment, text=True)


@pytest.mark.parametrize("option", ["", "1"])
def test_libtpu_is_asked_for_only_when_told_to(option, tmp_path):
    steps = dry_run(
        "compile-check", "colab-check", f"VENV={tmp_path}/env", f"TPU_COMPILER={option}"
    )
    assert steps.count("jax[tpu]") == (1 if option else 0)


@pytest.mark.parametrize("newest", ["bin/python3.99", "pyenv/versions/3.99.0/bin/python3"])
def test_the_newest_python_is_taken_from_the_path_or_from_pyenv(newest, tmp_path):
    answers = {
        newest: f"echo {sys.hexversion + 2**16} $0",
        "pyenv/versions/3.9.0/bin/python3": "echo 50921712 $0",
        "pyenv/versions/3.100.0/bin/python3": "exit 1",  # Broken, or it cannot make a venv.
    }
    for name, answer in answers.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{answer}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path / "bin"), os.defpath])
    steps = dry_run("test", f"VENV={tmp_path}/env", PATH=path, PYENV_ROOT=f"{tmp_path}/pyenv")
    assert f"{tmp_path / newest} -m venv" in steps


def test_python_is_the_courses_in_a_cell_and_in_a_terminal(tmp_path):
    """A stand-in for Jupyter runs both, for a user whose own settings put another Python first."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (tmp_path / "env/ready").touch()
    (tmp_path / "python").touch(0o755)
    (tmp_path / ".bashrc").write_text(f"PATH={tmp_path}:$PATH")
    (jupyter := tmp_path / "env/bin/jupyter").write_text(f"""#!{sys.executable}
import json, subprocess, sys
for settings in (word.partition("=")[2] for word in sys.argv if "terminado" in word):
    for shell in (["sh", "-c"], [*json.loads(settings)["shell_command"], "-ic"]):
        subprocess.run([*shell, "command -v python"], start_new_session=True)
""")
    jupyter.chmod(0o755)
    command = ["make", "--silent", "lab", f"VENV={tmp_path}/env", "ARGS="]
    found = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"HOME": str(tmp_path)})
    assert found.decode().split() == [f"{tmp_path}/env/bin/python"] * 2
