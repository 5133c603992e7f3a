"""Find out whether an answer would wait for ever, before it can hang the reader's notebook."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from pallas_lab.compilers.jobs import live
from pallas_lab.devices import current_device
from pallas_lab.diagnosis.analysis.launches import Call, CannotTell
from pallas_lab.diagnosis.analysis.semaphores import endless_wait
from pallas_lab.diagnosis.source import line_of
from pallas_scan.children import ChildFailed, OutOfTime

PATIENCE = 60  # In seconds. A right answer takes a few.
# Where a kernel is stuck, and the rule that it broke.
_AT_A_BARRIER = (
    "at a barrier that gets too few arrivals",
    "Each `barrier_wait` needs `num_arrivals` more copies or calls of `barrier_arrive`.",
)
_FOR_A_COPY = (
    "for a copy that was not started",
    "Each `wait()` needs an earlier `start()` with the same semaphore.",
)


def _interpret(target: str, f: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, Any]:
    current_device()  # As a lesson's first cell does, to set up the interpreters.
    jax.block_until_ready(f(*args))
    return {}


def _runs_out_of_time(f: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Only a process can be stopped from outside, so this tries the answer in one of its own."""
    try:
        live(Path(sys.executable), _interpret, "cpu", f, args, timeout=PATIENCE)
    except ChildFailed as failure:  # Any other error comes again in the check, which explains it.
        return isinstance(failure, OutOfTime)
    return False


def why_endless(call: Call, f: Callable[..., Any], args: tuple[Any, ...]) -> str | None:
    """What to tell the reader if `f(*args)`, which launches `call`, would never end."""
    what, rule = _AT_A_BARRIER if "barrier_wait" in call.primitives else _FOR_A_COPY
    try:
        wait = endless_wait(call)
    except CannotTell:
        if not _runs_out_of_time(f, args):
            return None
        return f"It was still running after {PATIENCE} s, so a wait seems never to end. {rule}"
    if wait is None:
        return None
    where = f"On {line}, it" if (line := line_of(wait)) else "It"
    return f"{where} waits {what}, so it would never end. {rule}"
