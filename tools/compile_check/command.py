"""Put every kernel and lesson through the real GPU and TPU compilers.

With no flags, it checks the cells of the support table that do not repeat another.
"""

from __future__ import annotations

import argparse
import json
import re
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax

from pallas_lab.children import ChildFailed, run_python
from pallas_lab.targets import ignore_triton_deprecation
from pallas_scan.plan import DISABLE
from tools import ROOT
from tools.compile_check import support
from tools.compile_check.rows import COLUMNS, NO_TRITON, ROWS, Column
from tools.compile_check.stand_in import CPU_DEVICES

SUPPORT = ROOT / "docs/support.md"
# The rows of each column that are checked by default. They include every record's own target.
DEFAULT = {
    "T4": "",
    "A100": "^(?!Lesson)|Lesson (04|07|14|15)",
    "H100": "`indrnn`|Lesson (08|12)",
    "v5e": "^(?!Lesson)|Lesson (04|12|14)",
}
_ROWS_A_PROCESS = 10  # Few enough to share the work evenly, and to bound its memory.


def child(name: str, rows: str, update: bool) -> None:
    """Print some of one column as JSON: the text of each cell, and a note for the log."""
    ignore_triton_deprecation()
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Callbacks here call JAX.
    found = {}
    for row, check in Column(name, update).checks().items():
        if re.search(rows, row):
            start = time.perf_counter()
            try:
                found[row] = check(), f"{time.perf_counter() - start:.0f} s"
            except Exception:
                found[row] = support.FAILED, f"\n{traceback.format_exc()[-3000:]}"
    print(json.dumps(found))


def _in_a_child(name: str, rows: list[str], update: bool) -> dict[tuple[str, str], str]:
    flags = ["--child", name, "--rows", f"^({'|'.join(map(re.escape, rows))})$"]
    environment = {
        "JAX_NUM_CPU_DEVICES": str(CPU_DEVICES),
        "MPLBACKEND": "agg",
        DISABLE: "triton" if name.endswith(NO_TRITON) else None,
    }
    command = ["-m", "tools.compile_check", *flags, *(["--update"] if update else [])]
    try:
        printed = run_python(*command, environment=environment, cwd=ROOT, offline=True)
    except ChildFailed as failure:
        print(f"{name}: the process for {rows} ended early.\n{failure}", flush=True)
        return {(row, name): support.FAILED for row in rows}
    found = json.loads(printed.splitlines()[-1])
    for row, (cell, note) in found.items():
        if cell:
            print(f"{name}, {row}: {cell}; {note}", flush=True)
    return {(row, name): cell for row, (cell, _) in found.items()}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.compile_check", description=__doc__)
    parser.add_argument("--full", action="store_true", help="every row for every target")
    parser.add_argument(
        "--targets", nargs="+", choices=COLUMNS, metavar="TARGET", help=str(COLUMNS)
    )
    parser.add_argument("--rows", default="", help="only those that match this regular expression")
    parser.add_argument(
        "--update", action="store_true", help="rewrite these cells of docs/support.md, and records"
    )
    parser.add_argument("--child", help=argparse.SUPPRESS)
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.child:
        child(options.child, options.rows, options.update)
        return 0
    chosen = DEFAULT
    if options.full or options.targets or options.rows:
        chosen = dict.fromkeys(options.targets or COLUMNS, options.rows)
    jobs = []
    for name, pattern in chosen.items():
        rows = [row for row in ROWS if re.search(pattern, row)]
        jobs += [
            (name, rows[i : i + _ROWS_A_PROCESS]) for i in range(0, len(rows), _ROWS_A_PROCESS)
        ]
    if not jobs:
        parser.error(f"--rows {options.rows!r} matches none of {ROWS}")
    with ThreadPoolExecutor(2) as pool:
        parts = list(pool.map(lambda job: _in_a_child(job[0], job[1], options.update), jobs))
    found = {at: cell for part in parts for at, cell in part.items()}
    rows = [row for row in ROWS if any((row, name) in found for name in chosen)]
    print(f"\nWith JAX {jax.__version__}:\n\n{support.table(found, rows, list(chosen))}\n")
    stale = support.hold(SUPPORT, jax.__version__, found, ROWS, COLUMNS, options.update)
    if stale:
        print(*stale, "Run this again with --update.", sep="\n")
    return int(bool(stale) or support.FAILED in found.values())
