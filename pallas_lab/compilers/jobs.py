"""Send a job to the real compilers, in a child process in their own environment.

The child must compile the very function that it was given. So both processes trace the job, and
the child goes on only if they agree. Where the compilers are not installed, a lesson reads the
record of that same job.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import linecache
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from pallas_lab.compilers import traces
from pallas_lab.compilers.compiler import absent_devices
from pallas_lab.compilers.emulator import Unsupported
from pallas_lab.compilers.fingerprints import fingerprint
from pallas_scan.children import ChildFailed, run_python
from pallas_scan.compat import jax_is_before, tracing_settings
from pallas_scan.hardware import DEVICES
from pallas_scan.trial import cache_folder

RECORDS = Path(__file__).parent / "records"
REQUIREMENTS = Path(__file__).parent / "requirements.txt"
ENVIRONMENT = "PALLAS_LAB_COMPILERS"
Work = Callable[..., dict[str, Any]]  # From a target and a job to its record.


class NoCompilers(RuntimeError):
    """A job has no record, and the compilers are not installed."""


def why_no_compilers() -> str | None:
    """What the compilers need, if this machine lacks it."""
    if sys.platform != "linux":
        return "Linux, as in Colab or WSL"
    return "Python 3.12 or newer, and JAX 0.11 or newer with it" if jax_is_before(0, 11) else None


def home() -> Path:
    """Next to the course's own virtual environment, or where it has none, in the user's cache."""
    if sys.prefix != sys.base_prefix:
        return Path(f"{sys.prefix}-compilers")
    return cache_folder() / f"compilers-3.{sys.version_info.minor}"


def python_for(target: str, *, to_emulate: bool = False) -> Path | None:
    """The Python that has this target's compiler, if one is installed. Only a GPU is emulated."""
    if jax_is_before(0, 11) or (to_emulate and DEVICES[target].kind != "gpu"):
        return None
    named = os.environ.get(ENVIRONMENT)
    folder = Path(named or home())
    python = folder / "bin/python"
    if named and not python.exists():
        raise ValueError(f"{ENVIRONMENT} must name a virtual environment, and {python} is missing.")
    if not (named or (named is None and (folder / "ready").exists())):
        return None
    has_libtpu = any(folder.glob("lib/*/site-packages/libtpu"))
    return python if DEVICES[target].kind != "tpu" or has_libtpu else None


def _import_roots() -> list[str]:
    """Where this Python finds modules. An editable install may be on no entry of `sys.path`."""
    roots = [os.path.abspath(entry) for entry in sys.path]
    for name, module in list(sys.modules.items()):
        if "." not in name and isinstance(file := getattr(module, "__file__", None), str):
            path = Path(file)
            roots.append(str(path.parent.parent if path.stem == "__init__" else path.parent))
    return list(dict.fromkeys(roots))


@dataclasses.dataclass(frozen=True)
class _Parcel:
    """All that a child gets. It works on the first of the `copies` that traces to `expected`."""

    target: str
    roots: list[str]
    cells: dict[str, Any]  # Of a notebook, so that a message can quote their lines.
    settings: dict[str, Any]
    copies: list[bytes]  # The job, pickled in different ways.
    expected: list[traces.Operation] | None
    work: bytes | None  # None asks only which copy is the faithful one.


def _copies(job: Any, *ways: Callable[[Any], bytes]) -> list[bytes]:
    copies, errors = [], []
    for pickled in ways:
        try:
            copies.append(pickled(job))
        except Exception as error:
            errors.append(error)
    if not copies:
        raise Unsupported(f"The function cannot be sent to the compilers' process: {errors[0]}.")
    return copies


def _send(python: Path | str, parcel: _Parcel, timeout: float | None) -> dict[str, Any]:
    """The child looks among its own packages first, since its JAX must match its compilers."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "job")).write_bytes(pickle.dumps(parcel))
        start = (
            f"import sys; sys.path.append({str(RECORDS.parents[2])!r}); "
            f"from pallas_lab.compilers.jobs import _child; _child({str(path)!r})"
        )
        unchanged = {"PYTHONPATH": os.environ.get("PYTHONPATH")}
        run_python("-c", start, python=python, environment=unchanged, timeout=timeout, offline=True)
        answer = pickle.loads(path.read_bytes())
    if "attempts" in answer:
        raise Unsupported(
            "The compilers run in another process, and this function is not the same there, so "
            f"nothing was compiled. {traces.difference(parcel.expected or [], answer['attempts'])} "
            "The usual causes are a patch to an installed library, a changed module that the "
            "function imports as it runs, and a value that differs on each call. Pass that value "
            "as an argument, or restart Python if you have edited a file."
        )
    return answer


def _has_this_jax(python: Path) -> bool:
    listing = f"lib/*/site-packages/jax-{jax.__version__}.dist-info"
    return python == Path(sys.executable) or any(python.parents[1].glob(listing))


def live(
    python: Path, work: Work, target: str, *job: Any, timeout: float | None = None
) -> dict[str, Any]:
    """Do `work(target, *job)` in a child process. Any target but "cpu" needs the compilers there.

    A job is a function or a dict of them, then their arguments, and then anything else.

    Raises:
        Unsupported: The functions would not trace in the child as they do here.
    """
    from pallas_lab.compilers import pickling  # Only here, so a lesson runs without cloudpickle.

    # Before tracing, which may change what the functions refer to.
    copies = _copies(job, pickling.by_value, pickling.by_name)
    parcel = _Parcel(
        target,
        _import_roots(),
        {name: entry for name, entry in linecache.cache.items() if entry[1:2] == (None,)},
        tracing_settings(),
        copies,
        traces.describe(target, *job),
        pickling.by_name(work),
    )
    if not _has_this_jax(Path(python)):  # Two versions of JAX trace differently, so ask this one.
        faithful = _send(sys.executable, dataclasses.replace(parcel, work=None), timeout)
        parcel = dataclasses.replace(parcel, expected=None, **faithful)
    return _send(python, parcel, timeout)


def _answer(parcel: _Parcel) -> dict[str, Any]:
    here = jax.config.values
    changed = {name: x for name, x in parcel.settings.items() if here.get(name, x) != x}
    for name, value in changed.items():
        jax.config.update(name, value)
    if parcel.target != "cpu" and parcel.work:
        absent_devices(parcel.target)  # JAX finds its plug-ins now, before it can see the reader's.
    sys.path += parcel.roots
    linecache.cache.update(parcel.cells)
    attempts = []
    for copy in parcel.copies:
        if parcel.expected is not None:
            try:
                attempts.append(traces.describe(parcel.target, *pickle.loads(copy)))
            except Exception as error:
                attempts.append([traces.failure(error)])
            if attempts[-1] != parcel.expected:
                continue
        if not parcel.work:
            return {"copies": [copy], "settings": changed}
        found = pickle.loads(parcel.work)(parcel.target, *pickle.loads(copy))
        return {"target": parcel.target, "jax": jax.__version__, **found}
    return {"attempts": attempts}


def _child(file: str) -> None:
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # The emulator's callbacks call JAX.
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program leaves no dumps.
    path = Path(file)
    path.write_bytes(pickle.dumps(_answer(pickle.loads(path.read_bytes()))))


def obtain(record: str | None, work: Work, target: str, *job: Any) -> tuple[dict[str, Any], str]:
    """A job's record, live or stored, and the words that say which.

    What worked without the compilers goes on working if their installation is broken.
    """
    if not (python := python_for(target)):
        return recorded(record, target, *job)
    try:
        return live(python, work, target, *job), "just now"
    except ChildFailed as failure:
        with contextlib.suppress(NoCompilers):
            found, source = recorded(record, target, *job)
            return found, f"{source}, since the compilers failed ({failure.cause})"
        raise


def _how_to_get(target: str) -> str:
    if DEVICES[target].kind == "tpu":
        return "a TPU needs libtpu, from `make compilers TPU_COMPILER=1` in a checkout"
    if obstacle := why_no_compilers():
        return f"they need {obstacle}"
    return "run `lab.install_compilers()` in a new cell, and then this cell again"


def recorded(record: str | None, target: str, *job: Any) -> tuple[dict[str, Any], str]:
    """A stored record, only if it was made from this job's code and shapes, for this target."""
    path = RECORDS / f"{record}.json"
    found = json.loads(path.read_text()) if record and path.exists() else None
    if not found or found["fingerprint"] != fingerprint(target, *job):
        why = "the saved result is for other code or shapes" if found else "no result is saved"
        raise NoCompilers(f"This needs the real compilers, since {why}: {_how_to_get(target)}.")
    return found, "a saved result for this exact code"
