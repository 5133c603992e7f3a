"""What a diagnosis returns."""

from __future__ import annotations

import dataclasses
import enum
import re
import textwrap
from collections.abc import Iterable
from typing import Literal

Kind = Literal[
    "out_of_bounds", "gap", "overhang", "race", "illegal_block", "too_large", "unsupported",
    "unanalysed",
]  # fmt: skip


class Cause(enum.Enum):
    """Why a finding was made, where other code has to tell it from the rest of its kind."""

    INTERPRETED = enum.auto()  # `lab.pallas_call` would interpret the kernel.
    NO_TRITON = enum.auto()  # It is a `pl.pallas_call` for a GPU, and this JAX has no Triton.
    IN_SHARD_MAP = enum.auto()  # It is inside a `shard_map` over CPUs.
    SWITCHED_OFF = enum.auto()  # The user has turned the back end off.
    FLOAT_FOR_INTEGER = enum.auto()  # An index or a size is a float.


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem that `diagnose` found.

    Attributes:
        kind: A word such as "race", "gap" or "out_of_bounds". `docs/lab.md` lists them.
        message: What is wrong, with the array, the programs and the usual fix.
    """

    kind: Kind
    message: str
    cause: Cause | None = dataclasses.field(default=None, repr=False, compare=False)

    def reworded(self, message: str) -> Finding:
        return dataclasses.replace(self, message=message)

    def __str__(self) -> str:
        return textwrap.fill(f"{self.kind}: {self.message}", 96, subsequent_indent="    ")


def unanalysed(what: str, reason: object, cause: Cause | None = None) -> Finding:
    message = f"Could not check {what}: {reason}. It may be right or wrong."
    return Finding("unanalysed", message, cause)


def without_repeats(findings: Iterable[Finding]) -> list[Finding]:
    """Each finding once, with its own first sentence and only the advice that is new."""
    said: set[str] = set()
    kept = []
    for finding in dict.fromkeys(findings):
        first, *rest = re.split(r"(?<=\.) (?=[A-Z`])", finding.message)
        new = [sentence for sentence in rest if sentence not in said]
        said.update(rest)
        kept.append(finding.reworded(" ".join([first, *new])))
    return kept


class Findings(list[Finding]):
    """A list that reads well in a notebook and in a terminal."""

    def __init__(self, findings: Iterable[Finding] = (), target: str = "the target") -> None:
        super().__init__(findings)
        self._target = target

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or f"No findings for {self._target}."

    def _repr_markdown_(self) -> str:
        lines = [f"- **{finding.kind}**: {finding.message}" for finding in self]
        return "\n".join([f"For {self._target}:", "", *lines]) if lines else repr(self)
