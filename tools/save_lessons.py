"""Run lessons from top to bottom and save their outputs: python -m tools.save_lessons [03 ...]"""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import Any

import jax
import nbformat
from nbclient import NotebookClient

from pallas_lab.compilers.jobs import ENVIRONMENT
from pallas_lab.show.display import STATIC
from tools import ROOT, lessons

_WATCH = f"""
_watching = __import__("runpy").run_path({str(ROOT / "tools/legibility.py")!r})["overlaps"]()
_found = _watching.__enter__()
"""


def _run(path: Path) -> Any:
    """The lesson with its outputs. It is an error if text overlaps in one of its pictures."""
    notebook = nbformat.read(path, as_version=4)
    first, last = map(nbformat.v4.new_code_cell, (_WATCH, "assert not _found, _found"))
    notebook.cells = [first, *notebook.cells, last]
    resources = {"metadata": {"path": path.parent}}
    NotebookClient(
        notebook, resources=resources, record_timing=False, coalesce_streams=True
    ).execute()
    notebook.cells = notebook.cells[1:-1]
    for cell in notebook.cells:
        for item in (cell, *cell.get("outputs", ())):
            if "execution_count" in item:
                item.execution_count -= 1
    notebook.metadata.pop("widgets", None)
    return notebook


def main(numbers: list[str]) -> None:
    if f"jax=={jax.__version__};" not in (ROOT / "requirements.txt").read_text():
        sys.exit(f"This has JAX {jax.__version__}. Save the lessons with the one that readers get.")
    os.environ.update({STATIC: "1", ENVIRONMENT: ""})  # A new reader has no compilers.
    for path in lessons():
        if numbers and path.name[:2] not in numbers:
            continue
        start = time.perf_counter()
        nbformat.write(_run(path), path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s, {path.stat().st_size // 1000} KB")


if __name__ == "__main__":
    main(sys.argv[1:])
