"""Hold `diagnose` against the real compilers, and against the emulator's run of their code."""

from __future__ import annotations

import contextlib
import runpy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pallas_lab import diagnose, display
from pallas_lab.offline.compiler import compile_for
from pallas_scan.hardware import AMPERE, DEVICES, HOPPER
from tools import ROOT
from tools.compile_check import require, values
from tools.emulator import emulate

_REFUSALS = {"illegal_block", "too_large", "unsupported"}
# LLVM ends the process on an instruction that the card lacks, so these cannot be put to it.
_FATAL_BEFORE = {"copy": AMPERE, "wgmma": HOPPER, "bulk": HOPPER}


def _kernels(module: str) -> dict[str, Any]:
    return runpy.run_path(str(ROOT / f"tests/lab/{module}.py"))


def _refusal(key: str, f: Callable[..., Any], args: Sequence[Any]) -> str | None:
    try:
        compile_for(key, f, *args)
    except Exception as error:
        return display.summary(error)
    return None


def _fault(f: Callable[..., Any], x: np.ndarray, expected: np.ndarray | None) -> str | None:
    """What goes wrong under `emulate`. What the emulator itself lacks is no verdict."""
    try:
        with display.errors_shown_once():
            output = np.asarray(jax.jit(f)(x))
    except Exception as error:
        if "Unsupported: the emulator" in str(error):
            raise
        return display.summary(error)
    return None if expected is None or np.array_equal(output, expected) else "wrong values"


def _agree(name: str, key: str, f: Any, args: Sequence[Any], trouble: str | None) -> None:
    findings = diagnose(f, *args, target=key)
    refuses = any(finding.kind in _REFUSALS for finding in findings)
    require(refuses == bool(trouble), f"{name} on {key}: {trouble or 'it works'}, but {findings!r}")


def _check_a_tpu(key: str) -> None:
    gallery, pipelines = _kernels("gallery"), _kernels("gallery_pipelines")["PIPELINES"]
    chosen = {n: case for n, case in pipelines.items() if n.startswith(("tpu thin", "tpu narrow"))}
    for name, (f, args, *_) in (gallery["GALLERY"] | gallery["TPU_LIMITS"] | chosen).items():
        _agree(name, key, f, args, _refusal(key, f, args))


def _check_a_card(key: str) -> None:
    """Before Hopper the emulator runs each kernel too, since a copy can compile and be wrong."""
    capability = DEVICES[key].capability
    with emulate(key) if capability < HOPPER else contextlib.nullcontext():
        for name, (f, args, failing) in _kernels("gallery_mosaic")["MOSAIC_GALLERY"].items():
            if capability < _FATAL_BEFORE.get(name.split()[0], ()):
                continue
            if capability < HOPPER:
                x = np.arange(args[0].size).reshape(args[0].shape).astype(args[0].dtype)
                trouble = _fault(f, x, x if name.startswith("copy") else None)
            else:
                trouble = _refusal(key, f, args)
            require(bool(trouble) == (key in failing), f"{name} on {key}: {trouble or 'it works'}")
            _agree(name, key, f, args, trouble)


def _check_mutations(key: str) -> None:
    kernels = _kernels("random_kernels")
    families = [kernels["gpu_sum"]] + [kernels["triton_sum"]] * values.can_emulate("triton")
    with emulate(key):
        for family in families:
            for seed in range(kernels["seeds"](family)):
                case, choices = kernels["draw"](family, seed)
                fault = _fault(case.launch(False), case.x, case.expected)
                kernels["judge"](case, choices, fault, key)


def check(key: str) -> None:
    if DEVICES[key].kind == "tpu":
        _check_a_tpu(key)
        return
    _check_a_card(key)
    if AMPERE <= DEVICES[key].capability < HOPPER:
        _check_mutations(key)
