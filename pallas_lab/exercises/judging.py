"""Take an answer through each of an exercise's cases, and reach a verdict."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

from pallas_lab.compilers import python_for
from pallas_lab.compilers.emulation import Unsupported
from pallas_lab.devices import current_device
from pallas_lab.diagnosis.analysis.launches import CannotTell, describe, trace
from pallas_lab.diagnosis.findings import Cause, Findings
from pallas_lab.diagnosis.gpu import is_mosaic
from pallas_lab.diagnosis.mistakes import explain, summary
from pallas_lab.exercises import on_devices, values
from pallas_lab.exercises.exercise import Exercise
from pallas_lab.exercises.outside import why_not_a_kernel
from pallas_lab.exercises.waits import why_unpaired
from pallas_lab.show import display, viewer
from pallas_scan.children import ChildFailed
from pallas_scan.compat import UnknownJax

_UNSEEN = "a missing wait or barrier would not have shown"


class _NotAttempted(Exception):
    pass


def todo(*answer: Any) -> NoReturn:
    """Marks the place in an exercise where your code goes."""
    if answer:
        raise TypeError("Write your answer in place of lab.todo(), and not inside it.")
    raise _NotAttempted("Replace lab.todo() with your own code.")


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`status` is "passed", "failed", "not attempted", or "unchecked" on too new a JAX."""

    status: str
    message: str
    picture: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return self.message.replace("**", "")

    def _ipython_display_(self) -> None:
        display.show({"text/markdown": self.message, "text/plain": repr(self)})
        if self.picture:
            display.show(self.picture)


def _faults(
    exercise: Exercise, f: Callable[..., Any], args: tuple[Any, ...], diagnosis: list[Findings]
) -> tuple[list[str], Any]:
    """What is wrong on one case, and a picture of it."""
    jaxpr, launches = trace(f, *args)
    notes = on_devices.faults(exercise, diagnosis)
    if reason := why_not_a_kernel(exercise, jaxpr):
        return [reason], None
    if exercise.one_launch and len(launches) > 1:
        return [f"It takes {len(launches)} launches. Do all the work in one kernel."], None
    call = describe(*launches[-1])
    if reason := why_unpaired(call, f, args):
        return [reason, *notes], None
    found = [finding for findings in diagnosis for finding in findings]
    if any(finding.cause is Cause.FLOAT_FOR_INTEGER for finding in found):
        return notes, None  # Running it would only say the same.
    # A kernel with findings could bring a real device down, so only a CPU runs it.
    # Mosaic GPU's interpreter would stop at a bad index, and say less than the finding does.
    kinds = {finding.kind for finding in found}
    stops = is_mosaic(call.equation) and "out_of_bounds" in kinds
    safe = not notes or (current_device().kind == "cpu" and not stops)
    text, program = values.why_wrong(exercise, f, args, call) if safe else ("", None)
    faults = [text or exercise.rule(call), *notes]
    if not any(faults):
        return [], None
    try:
        seen = values.views(exercise, call)
        if "race" not in kinds:  # Then any overlap is harmless, and must not look like the fault.
            seen = [view.without(viewer.COLLISION) for view in seen]
        picture = viewer.picture(call, seen, program)
    except CannotTell:
        picture = None
    return list(filter(None, faults)), picture


def judge(name: str, exercise: Exercise, f: Callable[..., Any]) -> Verdict:
    cases, diagnoses = exercise.cases(), []
    for args in cases:
        try:
            exercise = on_devices.for_its_launch(exercise, f, args)
            diagnoses.append(on_devices.diagnosis(exercise, f, args))
            faults, picture = _faults(exercise, f, args, diagnoses[-1])
        except _NotAttempted:
            return Verdict(
                "not attempted", f"Exercise {name} is not attempted yet: replace `lab.todo()`."
            )
        except UnknownJax:
            raise
        except Exception as error:
            faults, picture = [explain(error, f, otherwise="")], None
        if faults:
            given = ", ".join(
                f"`{a.dtype}{list(a.shape)}`" if hasattr(a, "shape") else f"`{a}`" for a in args
            )
            head = f"**Exercise {name}: not yet.** With arguments {given}:"
            return Verdict("failed", "\n\n".join([head, *faults]), picture)
    passes = on_devices.passes(name, exercise, diagnoses)
    if exercise.emulated_on and python_for(exercise.emulated_on, to_emulate=True):
        try:
            if wrong := values.why_wrong_when_emulated(exercise, exercise.emulated_on, f, cases):
                return Verdict("failed", f"**Exercise {name}: not yet.** {wrong}")
            passes.append(f"Emulated for the {exercise.emulated_on}, it is right and has no race.")
        except (Unsupported, ChildFailed) as reason:
            passes.append(f"It could not be emulated, so {_UNSEEN}: {summary(reason)}")
    elif exercise.emulated_on:
        passes.append(
            f"It was not emulated, so {_UNSEEN}. For that, run `lab.install_compilers()`."
        )
    return Verdict("passed", "\n\n".join(passes))
