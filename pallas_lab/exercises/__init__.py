"""Check the reader's answer to an exercise, or reveal ours."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np

from pallas_lab.compilers import python_for
from pallas_lab.compilers.emulation import Fault, Unsupported, emulate
from pallas_lab.devices import current_device
from pallas_lab.diagnosis import diagnose, divisions
from pallas_lab.diagnosis.analysis.boxes import Boxes
from pallas_lab.diagnosis.analysis.launches import Call, CannotTell, describe, trace
from pallas_lab.diagnosis.findings import Finding, Findings, without_repeats
from pallas_lab.diagnosis.gpu import IN_SHARD_MAP, INTERPRETED, is_mosaic
from pallas_lab.diagnosis.memory import name_programs
from pallas_lab.diagnosis.mistakes import explain, summary
from pallas_lab.diagnosis.triton import NO_LAUNCH
from pallas_lab.exercises.exercise import Exercise
from pallas_lab.exercises.outside import why_not_a_kernel
from pallas_lab.exercises.solutions import solution
from pallas_lab.exercises.waits import why_endless
from pallas_lab.launcher import pallas_call
from pallas_lab.show import display, viewer
from pallas_scan.children import ChildFailed
from pallas_scan.compat import UnknownJax, jax_is_unknown, reset_interpreters, triton_by_default
from pallas_scan.plan import DISABLE

__all__ = ["check", "reveal", "todo"]

_DEVICES = {"gpu": "a GPU", "tpu": "a TPU", "T4": "a T4", "H100": "an H100"}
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


def of_lesson(number: int) -> dict[str, Exercise]:
    name = f"{__name__}.lesson{number:02}"
    return importlib.import_module(name).EXERCISES if importlib.util.find_spec(name) else {}


def _find(name: str) -> Exercise:
    found = re.fullmatch(r"(\d+)\w", name) if isinstance(name, str) else None
    known = of_lesson(int(found[1])) if found else {}
    if name not in known:
        raise ValueError(
            f"name must be an exercise such as {next(iter(known), '1a')!r}, got {name!r}."
        )
    return known[name]


def _views(exercise: Exercise, call: Call) -> list[viewer.View]:
    return viewer.views(call, on_tpu=exercise.targets == ("tpu",))


def _differences(exercise: Exercise, result: Any, expected: np.ndarray) -> np.ndarray:
    within = exercise.tolerance
    return ~np.isclose(np.asarray(result, np.float64), expected, within, within, equal_nan=True)


def _compare(exercise: Exercise, result: Any, expected: np.ndarray, call: Call) -> tuple[str, Any]:
    """Say where the result is wrong, and give the program that wrote that element."""
    result = np.asarray(result, np.float64)
    wrong = _differences(exercise, result, expected)
    if not wrong.any():
        return "", None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    where = ", ".join(f"{axis} {i}" for axis, i in zip(exercise.axes, at, strict=True))
    text = (
        f"{wrong.sum():,} of {wrong.size:,} values are wrong. The first is at {where}: "
        f"expected {expected[at]:.6g}, got {result[at]:.6g}."
    )
    if is_mosaic(call.equation) and "program_id" in call.primitives:
        text += " In a `plgpu.kernel` use `lax.axis_index`: interpreted, `pl.program_id` is 0."
    output = call.operands[-1]
    try:
        boxes = _views(exercise, call)[-1].boxes
    except CannotTell:
        return text, None
    if len(output.shape) != result.ndim or any(np.less(output.shape, result.shape)):
        return text, None
    mine: Boxes = boxes[boxes.contain(at)]
    if not len(mine):
        return f"{text} {'No program writes' if call.grid else 'Nothing is stored'} there.", None
    if not call.grid:
        return text, None
    who = name_programs(call, mine.program)
    return f"{text} That is in `{output.name}{mine.region(0)}`, of {who}.", int(mine.program[0])


def _excused(exercise: Exercise, finding: Finding) -> bool:
    """A right answer may have to be interpreted, and its task may rule out a full check."""
    if any(why in finding.message for why in (INTERPRETED, NO_LAUNCH, IN_SHARD_MAP)):
        return True
    switched_off = DISABLE in finding.message
    return finding.kind == "unanalysed" and (exercise.partly_checked or switched_off)


def _notes(exercise: Exercise, diagnosis: list[Findings], is_wanted: Any) -> list[str]:
    """Each wanted finding once, under all the devices that it holds for."""
    devices: dict[Finding, list[str]] = {}
    for target, findings in zip(exercise.targets, diagnosis, strict=True):
        for finding in filter(is_wanted, findings):
            devices.setdefault(finding, []).append(_DEVICES[target])
    groups: dict[str, list[Finding]] = {}
    for whole, finding in zip(devices, without_repeats(devices), strict=True):
        groups.setdefault(" and ".join(devices[whole]), []).append(finding)
    return [Findings(findings, names)._repr_markdown_() for names, findings in groups.items()]


def _cause(exercise: Exercise, f: Any, result: np.ndarray, args: tuple[Any, ...]) -> str:
    """Only one that fits this result, and would not fit the right one."""
    expected = exercise.expected(*args)
    for cause, fits in exercise.causes.items():
        if fits(result, *args) and not fits(expected, *args):
            return cause
    return exercise.examine(f) or ""


def _run(
    exercise: Exercise, f: Callable[..., Any], args: tuple[Any, ...], call: Call
) -> tuple[str, Any]:
    """What is wrong with the result, and the program to blame."""
    reset_interpreters()
    try:
        with display.errors_shown_once():
            result = jax.block_until_ready(f(*args))
    except Exception as error:
        reset_interpreters()  # For the reader's next cell.
        if "KeyboardInterrupt" in str(error):  # It came inside an interpreter's callback.
            raise KeyboardInterrupt from None
        return explain(error, f, otherwise=""), None
    expected = exercise.expected(*args)
    dtype = next((a.dtype for a in args if hasattr(a, "dtype")), expected.dtype)
    dtype = exercise.dtype or dtype
    shape, found = getattr(result, "shape", type(result).__name__), getattr(result, "dtype", "")
    if (shape, str(found)) != (expected.shape, str(dtype)):
        return f"The result should be {dtype} of shape {expected.shape}, not {found} {shape}.", None
    text, program = _compare(exercise, result, expected, call)
    result = np.asarray(result, np.float64)
    return text and f"{text} {_cause(exercise, f, result, args)}".rstrip(), program


def _faults(
    exercise: Exercise, f: Callable[..., Any], args: tuple[Any, ...], diagnosis: list[Findings]
) -> tuple[list[str], Any]:
    """What is wrong on one case, and a picture of it."""
    jaxpr, launches = trace(f, *args)
    notes = _notes(exercise, diagnosis, lambda finding: not _excused(exercise, finding))
    if reason := why_not_a_kernel(exercise, jaxpr):
        return [reason], None
    if exercise.one_launch and len(launches) > 1:
        return [f"It takes {len(launches)} launches. Do all the work in one kernel."], None
    call = describe(*launches[-1])
    if reason := why_endless(call, f, args):
        return [reason, *notes], None
    if any(divisions.RULE in note for note in notes):  # Running it would only say the same.
        return notes, None
    # A kernel with findings could bring a real device down, so only a CPU runs it.
    # Mosaic GPU's interpreter would stop at a bad index, and say less than the finding does.
    kinds = {finding.kind for findings in diagnosis for finding in findings}
    stops = is_mosaic(call.equation) and "out_of_bounds" in kinds
    safe = not notes or (current_device().kind == "cpu" and not stops)
    text, program = _run(exercise, f, args, call) if safe else ("", None)
    faults = [text or exercise.rule(call), *notes]
    if not any(faults):
        return [], None
    try:
        picture = viewer.picture(call, _views(exercise, call), program)
    except CannotTell:
        picture = None
    return list(filter(None, faults)), picture


def _right_answer_to_1a(x: jax.Array, y: jax.Array) -> jax.Array:
    def kernel(x_ref: Any, y_ref: Any, out_ref: Any) -> None:
        out_ref[...] = x_ref[...] * y_ref[...] + 1

    return pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x, y)


def _changed_constants(exercise: Exercise, lesson: dict[str, Any]) -> str:
    return "".join(
        f"\n\nThis check expects `{name} = {value}`, and yours is {lesson[name]}. Set it back."
        for name, value in exercise.assumes.items()
        if lesson.get(name, value) != value
    )


def check(name: str, f: Callable[..., Any]) -> Verdict:
    """Try your function on several shapes, and say where it goes wrong if it does."""
    jax.clear_caches()  # A kernel's cached trace would miss an edit to a function that it calls.
    try:
        verdict = _judge(name, _find(name), f)
        if verdict.status != "failed":
            return verdict
        if jax_is_unknown() and _judge("1a", _find("1a"), _right_answer_to_1a).status == "failed":
            raise UnknownJax("the checks refuse even a right answer to the first exercise")
    except UnknownJax as error:
        return Verdict("unchecked", f"**Exercise {name} could not be checked.** {error}")
    message = verdict.message + _changed_constants(_find(name), sys._getframe(1).f_globals)
    if jax_is_unknown():
        doubt = f'if `lab.reveal("{name}")` fails this check too, your answer may be right'
        message += f"\n\n{UnknownJax(doubt)}"
    return dataclasses.replace(verdict, message=message)


def _for_its_launch(exercise: Exercise, f: Callable[..., Any], args: Any) -> Exercise:
    """Where a task is for any device, an answer that is a `plgpu.kernel` is judged for a GPU."""
    if {*exercise.targets} == {"gpu", "tpu"} and any(is_mosaic(x[0]) for x in trace(f, *args)[1]):
        return dataclasses.replace(exercise, targets=("gpu",))
    return exercise


def _diagnosis(exercise: Exercise, f: Callable[..., Any], args: Any) -> list[Findings]:
    with triton_by_default():  # An answer that names no back end is not judged by JAX's version.
        return [diagnose(f, *args, target=target) for target in exercise.targets]


def _passes(name: str, exercise: Exercise, diagnoses: list[list[Findings]]) -> list[str]:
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


def _judge(name: str, exercise: Exercise, f: Callable[..., Any]) -> Verdict:
    cases, diagnoses = exercise.cases(), []
    for args in cases:
        try:
            exercise = _for_its_launch(exercise, f, args)
            diagnoses.append(_diagnosis(exercise, f, args))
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
    passes = _passes(name, exercise, diagnoses)
    if exercise.emulated_on and python_for(exercise.emulated_on, to_emulate=True):
        try:
            if wrong := _why_wrong_when_emulated(exercise, exercise.emulated_on, f, cases):
                return Verdict("failed", f"**Exercise {name}: not yet.** {wrong}")
            passes.append(f"Emulated for the {exercise.emulated_on}, it is right and has no race.")
        except (Unsupported, ChildFailed) as reason:
            passes.append(f"It could not be emulated, so {_UNSEEN}: {summary(reason)}")
    elif exercise.emulated_on:
        passes.append(
            f"It was not emulated, so {_UNSEEN}. For that, run `lab.install_compilers()`."
        )
    return Verdict("passed", "\n\n".join(passes))


def _why_wrong_when_emulated(exercise: Exercise, card: str, f: Any, cases: Any) -> str | None:
    try:
        results = emulate(card, lambda cases: [f(*args) for args in cases], cases).result
    except (Fault, ValueError) as error:
        return f"The interpreter finds it right, and the {card} would not. {error}"
    for result, args in zip(results, cases, strict=True):
        if _differences(exercise, result, exercise.expected(*args)).any():
            return f"The interpreter finds it right, but the code compiled for the {card} is not."
    return None


def reveal(name: str) -> None:
    """Show a solution, ready to paste over the function of the same name in the exercise."""
    _find(name)
    display.show_code(solution(name))
