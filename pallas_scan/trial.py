"""Try a family of kernels on an accelerator, once, before it becomes a default there.

A family is named as "module:function". That function runs a small case on the default device, and
raises unless plain JAX agrees. The verdict is kept on disk, under a name that changes with the
device, its driver, the version of JAX and the library's code.

On a card that JAX does not promise to support, a failure inside the compiler or the driver ends
the process, which in a notebook is a dead kernel. So there a child process makes the trial.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import os
import pkgutil
import re
import textwrap
import threading
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from pallas_scan.children import ChildFailed, run_python
from pallas_scan.compat import default_settings
from pallas_scan.hardware import HOPPER, Device

LAUNCHES, SCANS = "pallas_scan.trial_cases:launches", "pallas_scan.trial_cases:scans"
TIME_LIMIT = 180
PASSED, FAILED = "passed", "failed: "
DEVICE_WORKS = "The device runs plain JAX."
PROGRAM = f"""
import sys
import jax
from pallas_scan import compat, trial

device = trial.local_device(sys.argv[1])
with compat.default_settings():
    (jax.device_put(1.0, device) + 1).block_until_ready()
print({DEVICE_WORKS!r}, flush=True)
trial.run(sys.argv[2], device)
"""
NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
# Failures that say nothing about the kernels. Memory ran out, Python is exiting, or the caller has
# made warnings errors.
_NOT_THE_KERNELS = (
    r"(?i:RESOURCE_EXHAUSTED|out.of.memory)|MemoryError|exit status -9\b"
    r"|(after|interpreter) shutdown|^[\w.]*Warning: "
)
_this_thread = threading.local()
_one_trial_at_a_time = threading.Lock()


class _NotTried(Exception):
    """The trial says nothing about the kernels, so the next process makes it again."""


def cache_folder() -> Path:
    """Where the course keeps what it has found out about this machine."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pallas-lab")


def local_device(name: str) -> Any:
    """None for a device that JAX is only tracing for."""
    return next((device for device in jax.local_devices() if device.device_kind == name), None)


def compare(ours: Any, plain: Any, within: float) -> None:
    """For a family's function. `within` is a share of each array's largest element."""
    for got, want in zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True):
        error = np.abs(np.asarray(got, "f4") - np.asarray(want, "f4")).max() / np.abs(want).max()
        if not error <= within:
            raise AssertionError(f"a result is wrong by {error:.2%} of its largest element")


def run(family: str, device: Any) -> None:
    """The trial itself, in which the family is a default already."""
    _this_thread.is_a_trial = True
    try:
        with default_settings(), jax.default_device(device):
            pkgutil.resolve_name(family)()
    finally:
        _this_thread.is_a_trial = False


def _in_a_child(device: Device, family: str) -> str | None:
    try:
        run_python("-c", PROGRAM, device.name, family, timeout=TIME_LIMIT)
    except ChildFailed as failure:
        if DEVICE_WORKS not in failure.stdout:  # It never reached the card, which may be busy.
            raise _NotTried(failure.cause) from None
        return failure.cause
    return None


def _in_a_thread(device: Device, family: str) -> str | None:
    """The caller may be in the middle of a trace. A new thread has none of JAX's contexts."""
    causes: list[str | None] = []

    def attempt() -> None:
        try:
            run(family, local_device(device.name))
        except Exception as error:
            causes.append(textwrap.shorten(f"{type(error).__name__}: {error}", 300))
        else:
            causes.append(None)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(TIME_LIMIT)
    return causes[0] if causes else f"no answer in {TIME_LIMIT} s"


def _new_verdict(device: Device, family: str) -> str:
    is_older_card = device.kind == "gpu" and device.capability < HOPPER
    try:
        cause = (_in_a_child if is_older_card else _in_a_thread)(device, family)
    except (OSError, RuntimeError) as error:  # No process or thread could be started.
        raise _NotTried(error) from None
    if cause and re.search(_NOT_THE_KERNELS, cause):
        raise _NotTried(cause)
    return FAILED + cause if cause else PASSED


def _what_is_tried(device: Device, family: str) -> str:
    """A digest of the library's source, and of the software between it and the device."""
    runtime = local_device(device.name).client.platform_version
    digest = hashlib.sha256(f"{jax.__version__} {jaxlib.__version__} {runtime}".encode())
    with contextlib.suppress(OSError):
        digest.update(NVIDIA_DRIVER.read_bytes())
    for package in sorted({__package__, re.split("[.:]", family)[0]}):
        for folder in getattr(importlib.import_module(package), "__path__", ()):
            for source in sorted(Path(folder).rglob("*.py")):
                digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


def _kept_verdict(path: Path) -> str | None:
    with contextlib.suppress(OSError, UnicodeError):
        if (kept := path.read_text("utf-8")) == PASSED or kept.startswith(FAILED):
            return kept
    return None


def _verdict(device: Device, family: str, what: str) -> tuple[str, Path | None]:
    """The verdict, and its file. With no home that can be written to, each process has a trial."""
    try:
        name = f"{what} on {device.name} {_what_is_tried(device, family)}"
        path = cache_folder() / re.sub(r"[^\w.]+", "-", name)
    except (OSError, RuntimeError):
        return _new_verdict(device, family), None
    if kept := _kept_verdict(path):
        return kept, path
    verdict = _new_verdict(device, family)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(verdict, "utf-8")
    except OSError:
        return verdict, None
    return verdict, path


@functools.cache
def outcome(device: Device, family: str) -> str | None:
    """What went wrong in a family's trial on a device that is here, if anything did."""
    what = family.partition(":")[2].replace("_", " ")
    try:
        verdict, path = _verdict(device, family, what)
    except _NotTried as cause:
        return f"the {what} could not be tried on {device.name} ({cause}); restart to try again"
    if verdict == PASSED:
        return None
    cause_kept, remedy = verdict.removeprefix(FAILED), f"delete {path}" if path else "restart"
    return f"the {what} failed a trial on {device.name} ({cause_kept}); {remedy} to try again"


def why_failed(device: Device, family: str) -> str | None:
    """The reason not to use a family of kernels, if the device is here and they have not passed."""
    if getattr(_this_thread, "is_a_trial", False) or local_device(device.name) is None:
        return None
    with _one_trial_at_a_time:  # A thread that has waited then finds the outcome in the cache.
        return outcome(device, family)
