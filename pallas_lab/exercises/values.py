"""Run an answer, and say where its result differs from the right one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallas_lab.compilers.emulation import Fault, emulate
from pallas_lab.diagnosis.analysis.boxes import Boxes
from pallas_lab.diagnosis.analysis.launches import Call, CannotTell
from pallas_lab.diagnosis.gpu import is_mosaic
from pallas_lab.diagnosis.memory import name_programs
from pallas_lab.diagnosis.mistakes import explain
from pallas_lab.exercises.exercise import Exercise
from pallas_lab.exercises.waits import unguarded
from pallas_lab.show import display, viewer
from pallas_scan.compat import reset_interpreters


def views(exercise: Exercise, call: Call) -> list[viewer.View]:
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
        boxes = views(exercise, call)[-1].boxes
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


def _cause(exercise: Exercise, f: Any, result: np.ndarray, args: tuple[Any, ...]) -> str:
    """Only one that fits this result, and would not fit the right one."""
    expected = exercise.expected(*args)
    for cause, fits in exercise.causes.items():
        if fits(result, *args) and not fits(expected, *args):
            return cause
    return exercise.examine(f) or ""


def why_wrong(
    exercise: Exercise, f: Callable[..., Any], args: tuple[Any, ...], call: Call
) -> tuple[str, Any]:
    """What is wrong with the result, and the program to blame."""
    reset_interpreters()
    try:
        with display.errors_shown_once(), unguarded():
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


def why_wrong_when_emulated(exercise: Exercise, card: str, f: Any, cases: Any) -> str | None:
    try:
        results = emulate(card, lambda cases: [f(*args) for args in cases], cases).result
    except (Fault, ValueError) as error:
        return f"The interpreted values are right, but it would fail on the {card}. {error}"
    for result, args in zip(results, cases, strict=True):
        if _differences(exercise, result, exercise.expected(*args)).any():
            return f"The interpreted values are right, but those emulated for the {card} are wrong."
    return None
