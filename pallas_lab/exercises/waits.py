"""Find out whether a kernel would wait for ever, before it can hang the reader's notebook."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from pallas_lab.compilers.emulation import Fault, Unsupported, emulate
from pallas_lab.compilers.jobs import live, python_for
from pallas_lab.devices import current_device
from pallas_lab.diagnosis.analysis.launches import Call, CannotTell, describe, trace
from pallas_lab.diagnosis.analysis.semaphores import Unpaired, pair_up_waits
from pallas_lab.diagnosis.gpu import is_mosaic
from pallas_lab.diagnosis.mistakes import summary
from pallas_lab.diagnosis.source import line_of
from pallas_lab.show import display
from pallas_scan.children import ChildFailed, OutOfTime
from pallas_scan.compat import is_tracing, reset_interpreters

PATIENCE = 60  # In seconds. A right answer takes a few.
_UNGUARDED = "PALLAS_LAB_UNGUARDED"  # Set where a kernel has been checked, or is being timed out.
# Where a kernel is stuck, and the rule that it broke.
_AT_A_BARRIER = (
    "at a barrier that gets too few arrivals",
    "Each `barrier_wait` needs `num_arrivals` more copies or calls of `barrier_arrive`.",
)
_FOR_A_COPY = (
    "for a copy that was not started",
    "Each `wait()` needs an earlier `start()` with the same semaphore.",
)


def unguarded() -> contextlib.AbstractContextManager[Any]:
    """A context in which `never_hangs` checks nothing, in this process and in its children."""
    return mock.patch.dict(os.environ, {_UNGUARDED: "1"})


def _interpret(target: str, f: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, Any]:
    current_device()  # As a lesson's first cell does, to set up the interpreters.
    jax.block_until_ready(f(*args))
    return {}


def _runs_out_of_time(f: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Only a process can be stopped from outside, so this tries the kernel in one of its own."""
    try:
        with unguarded():
            live(Path(sys.executable), _interpret, "cpu", f, args, timeout=PATIENCE)
    except ChildFailed as failure:  # Any other error comes again in this process.
        return isinstance(failure, OutOfTime)
    return False


def why_unpaired(call: Call, f: Callable[..., Any], args: tuple[Any, ...]) -> str | None:
    """What to tell the reader if the waits of `f(*args)`, which launches `call`, do not pair up."""
    what, rule = _AT_A_BARRIER if is_mosaic(call.equation) else _FOR_A_COPY
    try:
        pair_up_waits(call)
    except CannotTell:
        if call.primitives & {"barrier_wait", "dma_wait"} and _runs_out_of_time(f, args):
            return f"It was still running after {PATIENCE} s, so a wait seems never to end. {rule}"
    except Unpaired as unpaired:
        where = f"On {line}, it" if (line := line_of(unpaired.equation)) else "It"
        if unpaired.is_a_wait:
            return f"{where} waits {what}, so it would never end. {rule}"
        wait = "`barrier_wait` on its barrier" if is_mosaic(call.equation) else "`wait()`"
        return f"{where} starts a copy that nothing waits for. Each copy needs a {wait}."
    return None


def _fault(reason: str, call: Call, f: Callable[..., Any], args: tuple[Any, ...]) -> Fault:
    """The emulator's account of a broken kernel says more, where there are compilers for it."""
    if is_mosaic(call.equation) and python_for("H100", to_emulate=True):
        try:
            emulate("H100", f, *args)
        except Fault as fault:
            return fault
        except (Unsupported, ValueError, ChildFailed):
            pass
    return Fault(reason)


def _guarded(launch: Callable[..., Any], *args: Any, **options: Any) -> Any:
    f = functools.partial(launch, **options)
    if is_tracing() or _UNGUARDED in os.environ:
        return f(*args)
    calls = [describe(*each) for each in trace(f, *args)[1]]
    for call in calls:
        if reason := why_unpaired(call, f, args):
            raise _fault(reason, call, f, args)
    reset_interpreters()  # An interrupted kernel leaves its memory behind.
    try:
        with display.errors_shown_once():
            return jax.block_until_ready(f(*args))
    except jax.errors.JaxRuntimeError as error:
        reset_interpreters()
        if "KeyboardInterrupt" in str(error):  # It came inside an interpreter's callback.
            raise KeyboardInterrupt from None
        reason = f"`{calls[-1].name}` failed as it ran, with `{summary(error)}`."
    raise _fault(reason, calls[-1], f, args)


def never_hangs(launch: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that launches a kernel, so that a broken kernel cannot hang a notebook.

    Before each call, this matches the kernel's waits with its copies and arrivals. If they do not
    pair up, or if the kernel then fails as it runs, the call raises a short `Fault`. Under
    `jax.jit` nothing is checked. It is meant for small arrays, since it follows every program.
    """
    return functools.partial(_guarded, launch)
