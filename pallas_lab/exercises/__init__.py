"""Check the reader's answer to an exercise, or reveal ours."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
import sys
from collections.abc import Callable
from typing import Any

import jax

from pallas_lab.exercises.exercise import Exercise
from pallas_lab.exercises.judging import Verdict, judge, todo
from pallas_lab.exercises.solutions import solution
from pallas_lab.launcher import pallas_call
from pallas_lab.show import display
from pallas_scan.compat import UnknownJax, jax_is_unknown

__all__ = ["check", "reveal", "todo"]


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


def _right_answer_to_1a(x: jax.Array, y: jax.Array) -> jax.Array:
    def kernel(x_ref: Any, y_ref: Any, out_ref: Any) -> None:
        out_ref[...] = x_ref[...] * y_ref[...] + 1

    return pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x, y)


def _changed_constants(exercise: Exercise, lesson: dict[str, Any]) -> str:
    return "".join(
        f"This check expects `{name} = {value}`, and yours is {lesson[name]}. Set it back.\n\n"
        for name, value in exercise.assumes.items()
        if lesson.get(name, value) != value
    )


def check(name: str, f: Callable[..., Any]) -> Verdict:
    """Try your function on several shapes, and say where it goes wrong if it does."""
    jax.clear_caches()  # A kernel's cached trace would miss an edit to a function that it calls.
    try:
        verdict = judge(name, _find(name), f)
        if verdict.status != "failed":
            return verdict
        if jax_is_unknown() and judge("1a", _find("1a"), _right_answer_to_1a).status == "failed":
            raise UnknownJax("the checks refuse even a right answer to the first exercise")
    except UnknownJax as error:
        return Verdict("unchecked", f"**Exercise {name} could not be checked.** {error}")
    message = _changed_constants(_find(name), sys._getframe(1).f_globals) + verdict.message
    if jax_is_unknown():
        doubt = f'if `lab.reveal("{name}")` fails this check too, your answer may be right'
        message += f"\n\n{UnknownJax(doubt)}"
    return dataclasses.replace(verdict, message=message)


def reveal(name: str) -> None:
    """Show a solution, ready to paste over the function of the same name in the exercise."""
    _find(name)
    display.show_code(solution(name))
