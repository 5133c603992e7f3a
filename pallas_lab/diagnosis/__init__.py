"""Find, on a CPU, what would make a kernel wrong or refused on a GPU or a TPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from pallas_lab.devices import find_target, simulate
from pallas_lab.diagnosis import divisions, flow, gpu, memory, mistakes, tpu
from pallas_lab.diagnosis.analysis.footprint import follow
from pallas_lab.diagnosis.analysis.launches import CannotTell, check_function, describe, trace
from pallas_lab.diagnosis.analysis.tracing import route_of
from pallas_lab.diagnosis.findings import Cause, Finding, Findings, unanalysed, without_repeats
from pallas_scan.compat import UnknownJax, reading_jax
from pallas_scan.hardware import DEVICES, Device

__all__ = ["diagnose"]

_TRY_EMULATING = " `lab.emulate` runs it on your arguments, and finds bad indices and races there."


def _can_be_emulated(equation: Any, device: Device) -> bool:
    return device.kind == "gpu" and not (route_of(equation) or "").startswith("refused")


def _examine(launch: Any, device: Device) -> Iterator[Finding]:
    if device.kind == "gpu":
        yield from gpu.illegal_grid(launch[0])
    try:
        call = describe(*launch)
        if not len(call.programs):
            raise CannotTell("its grid is empty")
    except CannotTell as reason:
        yield unanalysed("a kernel", reason)
        return
    footprint, on_tpu = None, device.kind == "tpu"
    try:
        footprint = follow(call)
    except CannotTell as reason:
        yield unanalysed(f"the loads and stores of `{call.name}`", reason)
    faults = list(memory.examine(call, footprint, on_tpu))
    yield from (finding for _, finding in faults)
    if footprint and not any(finding.kind == "out_of_bounds" for _, finding in faults):
        gaps = {ref for ref, finding in faults if ref is not None and finding.kind == "gap"}
        doubted = any(finding.kind == "unanalysed" for _, finding in faults)
        leaks = flow.examine(call, footprint, on_tpu, gaps)
        yield from (leak for leak in leaks if not (doubted and leak.kind == "unanalysed"))
    if on_tpu:
        yield from tpu.examine(call, footprint, device)
    else:
        yield from gpu.examine(call, footprint, device)
    if call.depends_on_values:
        why = "it was followed for these values of its grid and prefetched scalars only"
        yield unanalysed(f"`{call.name}` on other data", why)


@reading_jax()
def diagnose(f: Callable[..., Any], *args: Any, target: str = "gpu") -> Findings:
    """List what is wrong with the kernels in `f(*args)` on the target. An empty list is a pass.

        for finding in diagnose(add, x, y, target="T4"):
            print(finding.kind, finding.message)

    The target is a device, such as "T4", "H200" or "v6e". "tpu" is a v5e, and "gpu" an H100.

    Nothing is run, and `interpret=` is ignored. The verdict holds for arguments of
    these shapes, and says nothing of whether the arithmetic is what you meant. What
    cannot be checked comes back as a finding of kind "unanalysed".
    """
    device = find_target(target)
    check_function(f)
    title = device.name if target in DEVICES else f"a {target.upper()}"
    try:
        with simulate(device):
            launches = trace(f, *args)[1]
    except UnknownJax:
        raise
    except Exception as error:
        if mistakes.asks_the_device(error):
            return Findings([unanalysed("the function", "it asks the real device")], title)
        is_a_float = divisions.is_about_a_float(mistakes.complaint(error))
        message = mistakes.as_a_body(f) or mistakes.explain(error, f)
        cause = Cause.FLOAT_FOR_INTEGER if is_a_float else None
        return Findings([Finding("unsupported", message, cause)], title)
    if not launches:
        return Findings([unanalysed("the function", "it launches no Pallas kernel")], title)
    findings = []
    for number, launch in enumerate(launches, 1):
        which = f"Kernel {number} of {len(launches)}: " if len(launches) > 1 else ""
        found = _examine(launch, device)
        advice = {"unanalysed": _TRY_EMULATING} if _can_be_emulated(launch[0], device) else {}
        findings += [x.reworded(which + x.message + advice.get(x.kind, "")) for x in found]
    if division := divisions.blame(" ".join(x.message for x in findings), f):
        # The rest follow from it.
        return Findings([Finding("unsupported", division, Cause.FLOAT_FOR_INTEGER)], title)
    return Findings(without_repeats(findings), title)
