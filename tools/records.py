"""Make the records that lessons show where the compilers are not installed: make records

A record is made again if its lesson's code, or the library's, is no longer what it was made from.
Its file is rewritten only if the lesson's code or a figure has changed.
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

from pallas_lab.compilers import fingerprints, jobs, reports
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


def findings(record: dict[str, Any]) -> dict[str, Any]:
    """A record without what changes from run to run, which is the seconds to compile."""
    record = json.loads(json.dumps(record))
    return record | ({"reports": reports.parse(record)} if "reports" in record else {})


def _obtain(again: bool, record: str, work: jobs.Work, target: str, *job: Any) -> Any:
    path = jobs.RECORDS / f"{record}.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    is_stale = stored.get("fingerprint", "") != fingerprint(target, *job)
    # From here on, take today's library as the recorded one. `main` saves that once it is true.
    with mock.patch.object(fingerprints, "_library", lambda: fingerprints.AS_RECORDED):
        if again or is_stale:
            made = made_afresh(jobs.home() / "bin/python", work, target, *job)
            if findings(made) != findings(stored):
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
    library = f"{fingerprints.library_digest()}\n"
    has_changed = library != fingerprints.RECORDED_LIBRARY.read_text()
    if has_changed and options.numbers:
        print("The library has changed, so every lesson's records are checked.", file=sys.stderr)
    for lesson in lessons():
        if lesson.name[:2] in options.numbers or not options.numbers or has_changed:
            update(lesson, options.again)
    fingerprints.RECORDED_LIBRARY.write_text(library)


if __name__ == "__main__":
    main()
