"""Make the records that lessons show where the compilers are not installed: make records

A record is made again if its lesson's code, or the library's, is no longer what it was made from.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import json
import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from pallas_lab.compilers import jobs
from pallas_lab.compilers.fingerprints import fingerprint
from pallas_lab.show import display
from tools import lessons
from tools.cells import code_cells, run_lesson


def made_afresh(python: Path, work: jobs.Work, target: str, *job: Any) -> dict[str, Any]:
    """`python` must have the compilers."""
    if not (digest := fingerprint(target, *job)):
        raise ValueError("A record needs code whose source can all be read: see fingerprints.py.")
    found = jobs.live(python, work, target, *job)
    found.pop("result", None)
    return {"fingerprint": digest, **found}


def _obtain(again: bool, record: str, work: jobs.Work, target: str, *job: Any) -> Any:
    path = jobs.RECORDS / f"{record}.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    if again or stored.get("fingerprint", "") != fingerprint(target, *job):
        made = made_afresh(jobs.home() / "bin/python", work, target, *job)
        path.write_text(json.dumps(made, indent=1) + "\n")
        print(f"Made {path.name}", file=sys.stderr)
    return jobs.recorded(record, target, *job)


def update(lesson: Path, again: bool) -> None:
    if not any("record=" in source for source in code_cells(lesson).values()):
        return
    with (
        mock.patch.object(jobs, "obtain", functools.partial(_obtain, again)),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        run_lesson(lesson)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.records", description=__doc__)
    parser.add_argument("numbers", nargs="*", metavar="NN", help="lessons; by default all")
    parser.add_argument("--again", action="store_true", help="as after a change to the emulator")
    options = parser.parse_args()
    os.environ.update({display.STATIC: "1", "MPLBACKEND": "agg"})
    for lesson in lessons():
        if lesson.name[:2] in options.numbers or not options.numbers:
            update(lesson, options.again)


if __name__ == "__main__":
    main()
