"""Hold the tables in docs/support.md to what the check has found."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from pallas_lab import display

Cells = Mapping[tuple[str, str], str]  # By row and column.
FAILED, UNCHECKED = "FAILED", "not checked"


def table(cells: Cells, rows: Sequence[str], columns: Sequence[str]) -> str:
    body = [[row, *(cells.get((row, column), UNCHECKED) for column in columns)] for row in rows]
    return display.markdown_table(["", *columns], body)


def _read(text: str) -> Cells:
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return {
        (row, column): cell
        for row, *cells in lines[2:]
        for column, cell in zip(lines[0][1:], cells, strict=True)
    }


def hold(
    path: Path,
    version: str,
    found: Cells,
    rows: Sequence[str],
    columns: Sequence[str],
    update: bool,
) -> list[str]:
    """The cells that differ from the page's table for this JAX, or none once they are updated."""
    text = path.read_text("utf-8")
    section = re.search(rf"(?m)^### JAX {re.escape(version)}\n\n((?:\|.*\n)*)", text)
    if section is None:
        return []
    stated, sound = _read(section[1]), {at: cell for at, cell in found.items() if cell != FAILED}
    if update:
        fresh, rest = table({**stated, **sound}, rows, columns), text[section.end(1) :].lstrip("\n")
        path.write_text(f"{text[: section.start(1)]}{fresh}\n\n{rest}", "utf-8")
        return []
    return [
        f"{path.name} says {stated.get(at, UNCHECKED)!r} for {' on '.join(at)}, not {cell!r}."
        for at, cell in sound.items()
        if stated.get(at) != cell
    ]
