"""What became of one part of the check."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path


@dataclasses.dataclass
class Outcome:
    """A part saves this as it goes, so that a crash loses only the step in hand."""

    status: str = "failed"  # Or "passed", "skipped" or "timed out".
    summary: str = ""
    doing: str = "starting"
    seconds: float = 0
    peak_bytes: int | None = None  # Of host memory.
    failures: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # What was interpreted or skipped.
    table: str = ""
    whole_table: bool = False  # The benchmark's last part to end joins those before it.

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(dataclasses.asdict(self), indent=1), "utf-8")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> Outcome:
        return cls(**json.loads(path.read_text("utf-8")))
