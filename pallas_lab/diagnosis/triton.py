"""Advice for a `pl.pallas_call` on a GPU, which needs Triton. The course launches none."""

from __future__ import annotations

import warnings

from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.diagnosis.findings import Cause, Finding
from pallas_lab.diagnosis.lowering import lowering_faults
from pallas_scan.compat import pallas_module
from pallas_scan.hardware import AMPERE, Device

_PORT = "Launch it with `lab.pallas_call`, which takes the same arguments, or `plgpu.kernel`."


def examine(call: Call, device: Device) -> list[Finding]:
    try:
        pallas_module("triton")
    except ImportError:
        why = "`pl.pallas_call` runs on no GPU, since this JAX has no Triton"
        return [Finding("unsupported", f"{why}. {_PORT}", Cause.NO_TRITON)]
    if device.capability < AMPERE:
        why = f"Triton needs an Ampere or newer GPU, and {device.name} is older"
        return [Finding("unsupported", f"`{call.name}` cannot run: {why}. {_PORT}")]
    if call.scratch or call.first_ref:
        what = "`scratch_shapes`" if call.scratch else "prefetched scalars"
        fix = (
            "Carry values in a `lax.fori_loop` inside one program, and load tables like any input."
        )
        return [Finding("unsupported", f"`{call.name}` has {what}, which Triton lacks. {fix}")]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        return list(lowering_faults(call, "triton", device))
