"""The solutions in `solutions.md`, which are text to paste into a lesson."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

PAGE = Path(__file__).with_suffix(".md")


def solution(name: str) -> str:
    (code,) = re.findall(rf"(?s)### {name}\..*?```python\n(.*?)```", PAGE.read_text("utf-8"))
    return code


def fails_too(name: str, lesson: dict[str, Any], status: Callable[[], str]) -> bool:
    """Whether the solution fails, in the place of the reader's function of the same name.

    `status` repeats the reader's check. Their launch may already hold that function, so we keep
    the object and swap its code. A blank answer goes first, to show that the check does use it.
    """
    defined: dict[str, Any] = {}
    exec(solution(name), {}, defined)
    (ours,) = defined.values()
    theirs = lesson.get(ours.__name__)
    if not inspect.isfunction(theirs) or theirs.__globals__ is not lesson or theirs.__closure__:
        return False

    def status_with(f: Any) -> str:
        answer, theirs.__code__ = theirs.__code__, f.__code__
        jax.clear_caches()  # JAX knows a traced function by the object, and not by its code.
        try:
            return status()
        finally:
            theirs.__code__ = answer
            jax.clear_caches()

    blank = eval("lambda *_, **__: lab.todo()")
    return status_with(blank) == "not attempted" and status_with(ours) == "failed"
