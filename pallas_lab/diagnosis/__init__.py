"""Find, on a CPU, what would make a kernel wrong or refused on a GPU or a TPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal

from pallas_lab.analysis.footprint import follow
from pallas_lab.analysis.launches import CannotTell, describe, trace
from pallas_lab.diagnosis import hardware, memory
from pallas_lab.diagnosis.findings import Finding, Findings, unanalysed
from pallas_lab.targets import simulate

__all__ = ["diagnose"]

_CAPTURED = Finding(
    "unsupported",
    "The kernel or an index map uses an array from the enclosing function. A kernel can reach "
    "only its Refs: pass the array as one more input, with a BlockSpec of its own.",
)


def _examine(launch: Any, on_tpu: bool) -> Iterator[Finding]:
    try:
        call = describe(*launch)
        if not len(call.programs):
            raise CannotTell("its grid is empty")
    except CannotTell as reason:
        yield unanalysed("a kernel", reason)
        return
    footprint = None
    try:
        footprint = follow(call)
    except CannotTell as reason:
        yield unanalysed(f"the loads and stores of `{call.name}`", reason)
    yield from memory.examine(call, footprint, on_tpu)
    yield from hardware.examine(call, footprint, on_tpu)
    if call.tables and any(table.dtype.kind in "biu" for table in call.tables):
        why = "it was followed for these values of its prefetched scalars only"
        yield unanalysed(f"`{call.name}` on other data", why)


def diagnose(f: Callable[..., Any], *args: Any, target: Literal["gpu", "tpu"] = "gpu") -> Findings:
    """List what is wrong with the kernels in `f(*args)` on the target. Empty means sound.

        for finding in diagnose(add, x, y, target="tpu"):
            print(finding.kind, finding.message)

    Nothing is run, and `interpret=` is ignored. The verdict holds for arguments of
    these shapes, and says nothing of whether the arithmetic is what you meant. What
    cannot be checked comes back as a finding of kind "unanalysed".
    """
    if target not in ("gpu", "tpu"):
        raise ValueError(f"target must be 'gpu' or 'tpu', got {target!r}.")
    title = f"a {target.upper()}"
    try:
        with simulate(target):
            launches = trace(f, *args)[1]
    except ValueError as error:
        if "capture" not in str(error):
            raise
        return Findings([_CAPTURED], title)
    if not launches:
        return Findings([unanalysed("the function", "it launches no Pallas kernel")], title)
    findings = []
    for number, launch in enumerate(launches, 1):
        which = f"Kernel {number} of {len(launches)}: " * (len(launches) > 1)
        found = _examine(launch, target == "tpu")
        findings += [dataclasses.replace(x, message=which + x.message) for x in found]
    return Findings(findings, title)
