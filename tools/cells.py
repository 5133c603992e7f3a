"""Run a lesson's cells without Jupyter."""

from __future__ import annotations

import ast
import contextlib
import json
import linecache
from pathlib import Path
from typing import Any


def code_cells(lesson: Path, tag: str | None = None) -> dict[str, str]:
    """The source of each code cell, or of each with a tag, by a name for tracebacks."""
    cells = [c for c in json.loads(lesson.read_text("utf-8"))["cells"] if c["cell_type"] == "code"]
    return {
        f"{lesson.stem}, cell {number}": "".join(cell["source"])
        for number, cell in enumerate(cells, 1)
        if tag is None or tag in cell["metadata"].get("tags", ())
    }


def run_cell(name: str, source: str, scope: dict[str, Any], folder: Path) -> None:
    """As Jupyter does, show a final expression, and let `inspect` find the cell's source."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    tree = ast.parse(source, name)
    last = tree.body[-1] if tree.body else None
    with contextlib.chdir(folder):
        if not isinstance(last, ast.Expr):
            exec(compile(tree, name, "exec", dont_inherit=True), scope)
            return
        exec(compile(ast.Module(tree.body[:-1], []), name, "exec", dont_inherit=True), scope)
        value = eval(compile(ast.Expression(last.value), name, "eval", dont_inherit=True), scope)
    if value is not None:
        print(repr(value))
