"""Run a lesson's cells and its exercises' solutions as a host with one accelerator would.

Every native kernel is compiled for the target. It is then emulated where that is possible
and quick, and else interpreted, so the lesson's own assertions judge its values. Races are
checked but not timed, and nothing is drawn. A cell tagged "skip-rehearsal" is left out.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import pallas_lab
from pallas_lab import exercises
from pallas_lab.compilers import jobs
from pallas_lab.diagnosis.analysis.tracing import is_launch, launches_on_accelerator
from pallas_lab.measure import profiles
from pallas_lab.measure.timing import TOLERANCE, Race
from pallas_lab.show import display
from pallas_scan import jaxprs
from tests.cards.stand_in import Tally, host_with
from tests.lab.exercises.pasting import revealed, with_answer
from tools.cells import code_cells, run_cell
from tools.records import findings, made_afresh

_MOST_OPERATIONS = 1000  # A contender with more, and no kernel, would only be slow to compile.
_MOST_BYTES = 2**23  # A benchmark on more is compiled, and not run.
_enter = Race.enter


def _enter_untimed(
    race: Race, name: str, f: Callable[..., Any], expected: Any, tolerance: float = TOLERANCE
) -> None:
    """Check a contender if that is quick, and then let a function that does nothing be timed."""
    traced = jax.jit(f).trace(*race.args)
    operations = list(jaxprs.equations(jaxprs.opened(traced.jaxpr)[0]))
    if len(operations) <= _MOST_OPERATIONS or any(map(is_launch, operations)):
        if sum(a.nbytes for a in jax.tree.leaves(race.args)) > _MOST_BYTES:
            traced.lower()
        else:
            _enter(race, name, f, expected, tolerance)
    if name in race.failures:  # An autotuner would skip it, and say nothing of that here.
        raise race.failures[name]
    _enter(race, name, lambda *args: None, None)


def _held_to_record(card, remake, record, work, target, *job):
    """A record must be of this code. With `remake`, it must also be what the compiler says now."""
    try:
        stored, source = jobs.recorded(record, target, *job)
    except jobs.NoCompilers:  # The lesson's `lab.if_compiled()` would catch this, and go on.
        raise AssertionError(f"{record} is missing or out of date: run `make records`") from None
    if remake and target == card and stored["jax"] == jax.__version__:
        fresh = made_afresh(Path(sys.executable), work, target, *job)
        assert findings(stored) == findings(fresh), f"{record}: run `make records ARGS=--again`"
    return stored, source


@contextlib.contextmanager
def _offstage(card: str, remake: bool) -> Iterator[None]:
    with (
        mock.patch.object(Race, "enter", _enter_untimed),
        mock.patch.object(profiles, "device_ms", lambda *_, **__: None),
        mock.patch.object(pallas_lab, "show_blocks", lambda *_, **__: None),
        mock.patch.object(display, "picture", lambda _, text, *more: {"text/plain": text}),
        mock.patch.object(jobs, "obtain", functools.partial(_held_to_record, card, remake)),
        mock.patch.dict(os.environ, {display.STATIC: "1"}),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        yield


def _is_native(name: str, f: Callable[..., Any]) -> bool:
    """In place of `lab.check`: hold `f` to the exercise's cases, as the card would run it."""
    exercise, native = exercises.of_lesson(int(name[:-1]))[name], True
    for args in exercise.cases():
        np.testing.assert_allclose(
            np.asarray(f(*args), np.float64),
            exercise.expected(*args),
            rtol=exercise.tolerance,
            atol=exercise.tolerance,
            err_msg=f"The solution of exercise {name} is wrong.",
        )
        traced = jax.make_jaxpr(functools.partial(f, *args))()
        launches = list(launches_on_accelerator(jaxprs.opened(traced)[0]))
        native &= bool(launches) and not any(launch.params["interpret"] for launch in launches)
    return native


def _solve(lesson: Path, scope: dict[str, Any]) -> list[str]:
    """Paste each solution into its cell, and return the exercises in which one is interpreted."""
    interpreted = []
    for name in exercises.of_lesson(int(lesson.name[:2])):
        (cell,) = (c for c in code_cells(lesson).values() if f'lab.check("{name}"' in c)
        with mock.patch.object(pallas_lab, "check", _is_native):
            run_cell(f"exercise {name}", with_answer(cell, revealed(name)), scope, lesson.parent)
        if not scope["verdict"]:
            interpreted.append(name)
    return interpreted


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    native_in_cells: int  # Distinct kernels.
    tally: Tally  # Of the cells and the solutions together.
    interpreted_exercises: list[str]


def rehearse(lesson: Path, card: str, *, remake: bool) -> Rehearsal:
    """Run a lesson for `DEVICES[card]`. With `remake`, its records are made again and compared."""
    skipped = code_cells(lesson, "skip-rehearsal")
    scope: dict[str, Any] = {"__name__": "__main__"}
    with host_with(card) as tally, _offstage(card, remake):
        for name, source in code_cells(lesson).items():
            if name not in skipped:
                run_cell(name, source, scope, lesson.parent)
        return Rehearsal(tally.compiled, tally, _solve(lesson, scope))
