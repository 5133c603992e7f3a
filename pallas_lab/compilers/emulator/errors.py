"""What the emulator raises: a bug in the kernel, or a limit of its own."""

from __future__ import annotations

from typing import Any


class Fault(Exception):
    """On the target GPU, the kernel would crash, hang, or compute a result that is undefined.

    Attributes:
        run: The finished run, as `emulate` would have returned it, with the values that one
            possible order of execution gives. It is None if the fault stopped the run, as a
            deadlock or an access outside an array does.
    """

    run: Any = None

    def __init__(self, what: str, advice: str = "") -> None:
        super().__init__(what)
        self._advice = advice

    def _render_traceback_(self) -> list[str]:
        """For Jupyter. The message has the lines that matter, and a traceback would bury it."""
        return [f"Fault: {self}"]

    def at(self, place: str) -> Fault:
        """The same fault, with the line of source that caused it and then the advice."""
        return Fault(f"{self}, at {place}. {self._advice}".strip())


class Unsupported(Exception):
    """The emulator cannot run this kernel, which says nothing about whether the kernel is right."""


class TooLong(Unsupported):
    """The launch has used up the instructions that it was allowed."""
