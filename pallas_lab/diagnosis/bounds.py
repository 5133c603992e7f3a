"""Find the accesses of one run that leave their Ref, for the emulator.

Machine code knows nothing of Refs. To it, the next block or scratch buffer is as good as this one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from pallas_lab.diagnosis.analysis import prefetch
from pallas_lab.diagnosis.analysis.footprint import Footprint, follow
from pallas_lab.diagnosis.analysis.launches import Call, CannotTell, describe
from pallas_lab.diagnosis.findings import Finding
from pallas_lab.diagnosis.memory import Examination


def _with_its_integers(launch: Any) -> Call:
    call = describe(*launch)
    integers: dict[int, Any] = {}
    for i, (operand, value) in enumerate(zip(call.operands, launch[1], strict=False)):
        if operand.holds_numbers and operand.dtype.kind in "biu":
            integers |= dict(zip([i], prefetch.values([value]) or (), strict=False))
    return dataclasses.replace(call, integers=integers)


def _followed(call: Call) -> tuple[Call, Footprint]:
    """An input that the kernel stores to does not keep the values that it was given."""
    footprint = follow(call)
    changed = {a.operand for a in footprint.accesses if a.writes} | footprint.opaque_writes
    changed |= {call.aliases[i] for i in changed & call.aliases.keys()}
    fixed = {i: values for i, values in (call.integers or {}).items() if i not in changed}
    if len(fixed) < len(call.integers or {}):
        return _followed(dataclasses.replace(call, integers=fixed))
    return call, footprint


def _examine(launch: Any) -> Iterator[Finding]:
    call, footprint = _followed(_with_its_integers(launch))
    for index, ref in enumerate(footprint.refs):
        exam = Examination(call, index, footprint)
        for finding in exam.out_of_bounds():
            yield finding.reworded(f"`{call.name}`: {finding.message}")
        unsure = (access for access in exam.accesses if not access.certain)
        may_leave = (a.strays.any() or a.local.leave(ref.block).any() for a in unsure)
        if index in footprint.opaque or any(may_leave):
            yield Finding("unanalysed", f"`{ref.name}`")


def examine(launches: Sequence[Any]) -> Iterator[Finding]:
    """Each "out_of_bounds", and an "unanalysed" whose message is the name of what was not."""
    for launch in launches:
        try:
            yield from _examine(launch)
        except CannotTell:
            yield Finding("unanalysed", "a whole kernel")
