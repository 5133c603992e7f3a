"""What `diagnose` finds in an answer on each of its exercise's devices, and how to word that."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from pallas_lab.diagnosis import diagnose
from pallas_lab.diagnosis.analysis.launches import trace
from pallas_lab.diagnosis.findings import Cause, Finding, Findings, without_repeats
from pallas_lab.diagnosis.gpu import is_mosaic
from pallas_lab.exercises.exercise import Exercise
from pallas_scan.compat import triton_by_default

_DEVICES = {"gpu": "a GPU", "tpu": "a TPU", "T4": "a T4", "H100": "an H100"}
# A right answer may have to be interpreted, and the reader may have turned a back end off.
_NO_FAULT = (Cause.INTERPRETED, Cause.NO_TRITON, Cause.IN_SHARD_MAP, Cause.SWITCHED_OFF)


def for_its_launch(exercise: Exercise, f: Callable[..., Any], args: Any) -> Exercise:
    """Where a task is for any device, an answer that is a `plgpu.kernel` is judged for a GPU."""
    if {*exercise.targets} == {"gpu", "tpu"} and any(is_mosaic(x[0]) for x in trace(f, *args)[1]):
        return dataclasses.replace(exercise, targets=("gpu",))
    return exercise


def diagnosis(exercise: Exercise, f: Callable[..., Any], args: Any) -> list[Findings]:
    with triton_by_default():  # An answer that names no back end is not judged by JAX's version.
        return [diagnose(f, *args, target=target) for target in exercise.targets]


def faults(exercise: Exercise, diagnosis: list[Findings]) -> list[str]:
    """A paragraph for each group of devices on which the answer is at fault."""

    def is_a_fault(finding: Finding) -> bool:
        is_expected = finding.kind == "unanalysed" and exercise.partly_checked
        return not (is_expected or finding.cause in _NO_FAULT)

    return _notes(exercise, diagnosis, is_a_fault)


def _notes(
    exercise: Exercise, diagnosis: list[Findings], is_wanted: Callable[[Finding], bool]
) -> list[str]:
    """Each wanted finding once, under all the devices that it holds for."""
    devices: dict[Finding, list[str]] = {}
    for target, findings in zip(exercise.targets, diagnosis, strict=True):
        for finding in filter(is_wanted, findings):
            devices.setdefault(finding, []).append(_DEVICES[target])
    groups: dict[str, list[Finding]] = {}
    for whole, finding in zip(devices, without_repeats(devices), strict=True):
        groups.setdefault(" and ".join(devices[whole]), []).append(finding)
    return [Findings(findings, names)._repr_markdown_() for names, findings in groups.items()]


def passes(name: str, exercise: Exercise, diagnoses: list[list[Findings]]) -> list[str]:
    """The paragraphs of a pass. A device is called sound only if `diagnose` found nothing there."""
    by_target = zip(*diagnoses, strict=True)  # For each, keep the first case that has findings.
    found = [next(filter(None, cases), Findings()) for cases in by_target]
    kinds = {_DEVICES[t]: {x.kind for x in f} for t, f in zip(exercise.targets, found, strict=True)}
    said = f"**Exercise {name} passes** on {len(diagnoses)} cases"
    if sound := " and ".join(device for device in kinds if not kinds[device]):
        said += f", with no findings for {sound}"
    if in_part := " and ".join(device for device in kinds if kinds[device] == {"unanalysed"}):
        said += f", with no fault in what could be analysed for {in_part}"
    if not kinds:
        said += ", interpreted. This JAX can check no more"
    if refusals := _notes(exercise, found, lambda finding: finding.kind != "unanalysed"):
        return [f"{said}. Its values are right, but it is not native everywhere.", *refusals]
    return [f"{said}."]
