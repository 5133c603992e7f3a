"""Send a job to the real compilers, in a child process in their own environment.

Where they are not installed, a lesson reads the record of that same job.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import linecache
import marshal
import os
import pickle
import pkgutil
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from pallas_lab.compilers.compiler import absent_devices
from pallas_lab.compilers.fingerprints import JITTED, fingerprint
from pallas_scan.children import ChildFailed, run_python
from pallas_scan.compat import jax_is_before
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


def _name_in_jax(value: Any) -> str | None:
    """Where JAX keeps an object of its own: `jnp.abs`, a primitive, the mark for "no BlockSpec"."""
    own = getattr(value, "__module__", None)
    if not (isinstance(own, str) and own.startswith(("jax.", "jaxlib."))):
        return None
    for module in (own, *(name for name in list(sys.modules) if name.startswith("jax._src."))):
        for name, held in getattr(sys.modules.get(module), "__dict__", {}).items():
            if held is value:
                return f"{module}:{name}"
    return None


def _pickled(job: Any) -> bytes:
    """The child may have another JAX, so JAX's own objects travel by name."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, types.CodeType):  # cloudpickle would drop the name of its file.
                return marshal.loads, (marshal.dumps(value),)
            if not isinstance(value, type) and (name := _name_in_jax(value)):
                return pkgutil.resolve_name, (name,)
            if isinstance(value, type | types.FunctionType):
                return super().reducer_override(value)
            if isinstance(value, JITTED):  # The child jits the whole job anyway.
                return functools.partial, (value.__wrapped__,)
            return NotImplemented

    Pickler(sent := io.BytesIO()).dump(job)
    return sent.getvalue()


def live(
    python: Path, work: Work, target: str, *job: Any, timeout: float | None = None
) -> dict[str, Any]:
    """Do `work(target, *job)` in a child process. Any target but "cpu" needs the compilers there.

    The child looks among its own packages first, since its JAX must match its compilers. Where
    the course is installed, the folder that holds it holds another JAX too.
    """
    cells = {name: entry for name, entry in linecache.cache.items() if entry[1:2] == (None,)}
    with tempfile.TemporaryDirectory() as folder:
        path, sent = Path(folder, "job"), _pickled((work, job))
        path.write_bytes(pickle.dumps((target, _import_roots(), cells, sent)))
        start = (
            f"import sys; sys.path.append({str(RECORDS.parents[2])!r}); "
            f"from pallas_lab.compilers.jobs import _child; _child({str(path)!r})"
        )
        unchanged = {"PYTHONPATH": os.environ.get("PYTHONPATH")}
        run_python("-c", start, python=python, environment=unchanged, timeout=timeout, offline=True)
        return pickle.loads(path.read_bytes())


def _child(file: str) -> None:
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # The emulator's callbacks call JAX.
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program leaves no dumps.
    path = Path(file)
    target, roots, cells, sent = pickle.loads(path.read_bytes())
    if target != "cpu":
        absent_devices(target)  # JAX finds its plug-ins now, before it can see the reader's.
    sys.path += roots
    linecache.cache.update(cells)  # So that a message can quote a line of a notebook.
    work, job = pickle.loads(sent)
    path.write_bytes(pickle.dumps({"target": target, "jax": jax.__version__, **work(target, *job)}))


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
        why = "our record was made from other code or shapes" if found else "we have no record"
        raise NoCompilers(f"This needs the real compilers, since {why}: {_how_to_get(target)}.")
    return found, "from a record of this very code"
