"""Install NVIDIA's compilers in a virtual environment of their own, apart from the course."""

from __future__ import annotations

import re
import subprocess
import sys
import venv
from pathlib import Path

import jax

from pallas_lab.compilers import jobs
from pallas_lab.compilers.compiler import compile_for

__all__ = ["install_compilers"]

SIZE = "about 450 MB to download, and 1.5 GB on disk"
_PROGRESS = re.compile(r"\s*(Downloading|Using cached) (\w+)-\S+\.whl (\(.*\))")


def requirements() -> str:
    """The pinned ones. A JAX 0.11 keeps its own version, so that it is what gets judged."""
    pinned = jobs.REQUIREMENTS.read_text()
    if jax.__version_info__[:2] != (0, 11):
        return pinned
    return re.sub(r"(?m)^(jax[\w-]*==)[\d.]+", rf"\g<1>{jax.__version__}", pinned)


def _pip_install(python: Path, wanted: Path) -> None:
    """Print a line for each package. A notebook would show nothing that pip itself prints."""
    command = [sys.executable, "-m", "pip", "--python", str(python), "install", "-r", str(wanted)]
    lines = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as pip:
        for line in pip.stdout or ():
            lines.append(line)
            if package := _PROGRESS.match(line):
                print(" ", *package.groups(), flush=True)
            elif line.startswith("Installing collected"):
                print("Unpacking them, which takes a minute or so.", flush=True)
    if pip.returncode:
        raise RuntimeError(
            "pip could not install the compilers, so the lessons will go on showing saved "
            f"results. It said:\n{''.join(lines[-15:])}"
        )


def _compile_something(target: str) -> dict[str, int]:
    one_row = jax.ShapeDtypeStruct((128,), "float32")
    return {"kernels": len(compile_for(target, lambda x: 2 * x, one_row, read="").kernels)}


def make_environment() -> None:
    """The lessons use the compilers only once these have compiled something."""
    folder, wanted = jobs.home(), requirements()
    python, ready, listed = (folder / name for name in ("bin/python", "ready", "requirements.txt"))
    if ready.exists() and listed.exists() and listed.read_text() == wanted:
        print(f"The compilers are already in {folder}.")
        return
    print(f"Installing NVIDIA's compilers in {folder}: {SIZE}.", flush=True)
    ready.unlink(missing_ok=True)
    venv.create(folder, symlinks=True)  # With no pip of its own, which Colab could not give it.
    listed.write_text(wanted)
    _pip_install(python, listed)
    jobs.live(python, _compile_something, "H100")
    ready.touch()
    print("The compilers are ready. Run your cell again: there is no need to restart.")


def install_compilers() -> None:
    """Install the real GPU compilers, so that `compile_reports` and `emulate` take any kernel.

    They need Linux and Python 3.12 or newer, but no GPU. Nothing in the course's own environment
    changes. If they are there already, this does nothing.

    Raises:
        RuntimeError: They cannot run here, or could not be installed. The lessons are as before.
    """
    if obstacle := jobs.why_no_compilers():
        raise RuntimeError(f"Nothing was downloaded, because the compilers need {obstacle}.")
    make_environment()
