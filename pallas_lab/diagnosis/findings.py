"""What a diagnosis returns."""

from __future__ import annotations

import dataclasses
import re
import textwrap
from collections.abc import Iterable
from typing import Literal

Kind = Literal[
    "out_of_bounds", "gap", "overhang", "race", "illegal_block", "too_large", "unsupported",
    "unanalysed",
]  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str

    def __str__(self) -> str:
        return textwrap.fill(f"{self.kind}: {self.message}", 96, subsequent_indent="    ")


def unanalysed(what: str, reason: object) -> Finding:
    return Finding("unanalysed", f"Could not check {what}: {reason}. It may be right or wrong.")


def without_repeats(findings: Iterable[Finding]) -> list[Finding]:
    """Each finding once, with its own first sentence and only the advice that is new."""
    said: set[str] = set()
    kept = []
    for finding in dict.fromkeys(findings):
        first, *rest = re.split(r"(?<=\.) (?=[A-Z`])", finding.message)
        new = [sentence for sentence in rest if sentence not in said]
        said.update(rest)
        kept.append(Finding(finding.kind, " ".join([first, *new])))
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
