"""Run a lesson's cells without Jupyter: python -m tools.cells notebooks/01_hello_pallas.ipynb"""

from __future__ import annotations

import ast
import contextlib
import json
import linecache
import re
import sys
import types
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


def run_lesson(lesson: Path, tag: str | None = None) -> dict[str, Any]:
    """Run each cell, or each with a tag, and return the names that they define."""
    sys.modules["__main__"] = main = types.ModuleType("__main__")  # Where a notebook's names live.
    for name, source in code_cells(lesson, tag).items():
        print(f"[{name}]")
        run_cell(name, source, vars(main), lesson.parent)
    return vars(main)


if __name__ == "__main__":
    run_lesson(Path(sys.argv[1]))
    if sys.platform == "linux":  # `getrusage` would start from the size of the parent process.
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        print(f"Peak host memory: {1024 * int(kilobytes) / 1e9:.2f} GB")
