"""Try a family of kernels on an accelerator, once, before it becomes a default there.

A family is named as "module:function". That function runs a small case on the default device, and
raises unless plain JAX agrees. The verdict is kept for each device, family and version of JAX.

On a card that JAX does not promise to support, a failure inside the compiler or the driver ends
the process, which in a notebook is a dead kernel. So there a child process makes the trial.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pkgutil
import re
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallas_scan.children import ChildFailed, run_python
from pallas_scan.hardware import HOPPER, Device

LAUNCHES, SCANS = "pallas_scan.trial_cases:launches", "pallas_scan.trial_cases:scans"
TIME_LIMIT = 180
PASSED, FAILED = "passed", "failed: "
DEVICE_WORKS = "The device runs plain JAX."
PROGRAM = f"""
import sys
import jax
from pallas_scan import trial

device = trial.local_device(sys.argv[1])
(jax.device_put(1.0, device) + 1).block_until_ready()
print({DEVICE_WORKS!r}, flush=True)
trial.run(sys.argv[2], device)
"""
_OUT_OF_MEMORY = r"(?i)RESOURCE_EXHAUSTED|out.of.memory|MemoryError|exit status -9\b"
_this_thread = threading.local()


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
            raise AssertionError(f"a result is out by {error:.2%} of its largest element")


def run(family: str, device: Any) -> None:
    """The trial itself, in which the family is a default already."""
    _this_thread.is_a_trial = True
    try:
        with jax.default_device(device):
            pkgutil.resolve_name(family)()
    finally:
        _this_thread.is_a_trial = False


def _in_a_child(device: Device, family: str) -> str | None:
    try:
        run_python("-c", PROGRAM, device.name, family, timeout=TIME_LIMIT)
    except ChildFailed as failure:
        if DEVICE_WORKS not in failure.stdout:  # The card is busy, or the time ran out.
            raise _NotTried(failure.cause) from None
        return failure.cause
    return None


def _in_a_thread(device: Device, family: str) -> str | None:
    """The caller may be in the middle of a trace. A new thread has none of JAX's contexts."""
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(run, family, local_device(device.name)).exception()
    return None if error is None else textwrap.shorten(f"{type(error).__name__}: {error}", 300)


def _verdict(device: Device, family: str, path: Path) -> str:
    with contextlib.suppress(OSError, UnicodeError):
        if (kept := path.read_text("utf-8")) == PASSED or kept.startswith(FAILED):
            return kept
    is_older_card = device.kind == "gpu" and device.capability < HOPPER
    cause = (_in_a_child if is_older_card else _in_a_thread)(device, family)
    if cause and re.search(_OUT_OF_MEMORY, cause):
        raise _NotTried(cause)
    verdict = FAILED + cause if cause else PASSED
    with contextlib.suppress(OSError):  # With a read-only home, each process has its own trial.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(verdict, "utf-8")
    return verdict


@functools.cache
def outcome(device: Device, family: str) -> str | None:
    """What went wrong in a family's trial on a device that is here, if anything did."""
    what = family.partition(":")[2].replace("_", " ")
    path = cache_folder() / re.sub(r"[^\w.]+", "-", f"{what} on {device.name} {jax.__version__}")
    try:
        verdict = _verdict(device, family, path)
    except _NotTried as cause:
        return f"the {what} could not be tried on {device.name} ({cause}); restart to try again"
    if verdict == PASSED:
        return None
    cause_kept = verdict.removeprefix(FAILED)
    return f"the {what} failed a trial on {device.name} ({cause_kept}); delete {path} to try again"


def why_failed(device: Device, family: str) -> str | None:
    """The reason not to use a family of kernels, if the device is here and they have not passed."""
    if getattr(_this_thread, "is_a_trial", False) or local_device(device.name) is None:
        return None
    return outcome(device, family)
