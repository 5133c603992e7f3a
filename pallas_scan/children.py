"""The one way in which the course starts another Python."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

# Without the first setting, libtpu asks a cloud metadata server what machine it is on.
NO_ACCELERATOR = {"TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu"}
_QUIET = {"TPU_LOG_DIR": "disabled", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}
_COURSE = Path(__file__).resolve().parent.parent


class ChildFailed(RuntimeError):
    """`cause` is one line, and the message is the end of what the child printed."""

    def __init__(self, cause: str, stdout: str = "", stderr: str = "") -> None:
        super().__init__(f"{cause}\n{(stdout[-2000:] + stderr)[-4000:]}".strip())
        self.cause, self.stdout = cause, stdout


class OutOfTime(ChildFailed):
    """The child was stopped, so it may have been hanging."""


def _cause(stderr: str, status: int) -> str:
    """The exception that ended it, which JAX may follow with a notice about tracebacks."""
    lines = [line for line in stderr.splitlines() if line.strip()]
    after = max((i for i, line in enumerate(lines) if line.startswith("  File ")), default=-1)
    said = [x.strip() for x in lines[after + 1 :] if not re.match(r"\s|-{5}|For simplicity", x)]
    if not said:
        return f"exit status {status}"
    return " ".join(said[:4])[:300] if after >= 0 else said[-1]


def _without_network() -> list[str]:
    isolate = ["unshare", "-n"]
    if not shutil.which("unshare"):
        return []
    permitted = subprocess.run([*isolate, "true"], capture_output=True, check=False).returncode == 0
    return isolate if permitted else []


def run_python(
    *arguments: object,
    python: Path | str = sys.executable,
    environment: Mapping[str, str | None] | None = None,
    cwd: Path | None = None,
    timeout: float | None = None,
    offline: bool = False,
) -> str:
    """Run a Python that can import the course, and return what it prints.

    `environment` changes this process's own, and None removes a variable. An `offline`
    child may load the compilers: it looks for no accelerator, and has no network at
    all where the system permits that.

    Raises:
        ChildFailed: It ran out of time, or its exit status is not 0.
    """
    variables: dict[str, str | None] = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_COURSE), os.environ.get("PYTHONPATH")])),
        "PYTHONUTF8": "1",
        "MPLBACKEND": "agg",  # Jupyter names a back end that a child may lack, and cannot use.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The parent may hold part of a GPU.
        **(environment or {}),
        **(NO_ACCELERATOR | _QUIET if offline else {}),
    }
    try:
        done = subprocess.run(
            [*(_without_network() if offline else []), str(python), *map(str, arguments)],
            env={name: value for name, value in variables.items() if value is not None},
            cwd=cwd,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired as stopped:  # What it holds is bytes, except on Windows.
        raise OutOfTime(f"no answer in {timeout} s", os.fsdecode(stopped.stdout or "")) from None
    if done.returncode:
        raise ChildFailed(_cause(done.stderr, done.returncode), done.stdout, done.stderr)
    return done.stdout
