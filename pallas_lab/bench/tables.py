"""Benchmark runs as Markdown tables."""

from __future__ import annotations

import collections
import dataclasses
import math
import statistics
from collections.abc import Sequence

from pallas_lab.bench import attention, gated, selective
from pallas_lab.bench.cases import (
    ATTENTION,
    BANDWIDTH_SHAPE,
    BASELINE,
    FLOOR,
    GATED,
    NEW_QUERIES,
    SELECTIVE,
    TUNED,
    Shape,
)
from pallas_lab.results import HEADLINE_SHAPE, PUBLISHED, PUBLISHED_SOURCE, Result, Run
from pallas_lab.show import display
from pallas_lab.show.display import number


@dataclasses.dataclass(frozen=True)
class Table:
    """One recurrence in one layout and mode."""

    title: str
    key: tuple[str, str, str]  # The layout, the mode and the sweep.
    scans: Sequence[str]  # The baseline first, and the kernel last.
    moved: int  # The fewest arrays that must be read or written. A copy moves two.


_INDRNN = (BASELINE.name, TUNED.name)
INDRNN_TABLES = (
    Table("IndRNN, forward", ("BTC", "jit", ""), _INDRNN, 2),
    Table("IndRNN, forward, with time first", ("TBC", "jit", ""), _INDRNN, 2),
    Table("IndRNN, forward and backward", ("BTC", "grad", ""), _INDRNN, 5),
)
_SCAN_TABLES = (
    Table("A gated recurrence, forward", ("TBC", "jit", GATED), [*gated.SCANS], 3),
    Table("A gated recurrence, both passes", ("TBC", "grad", GATED), [*gated.SCANS], 10),
    Table("Mamba's scan, forward", ("TBC", "jit", SELECTIVE), [*selective.SCANS], 3),
    Table("Mamba's scan, both passes", ("TBC", "grad", SELECTIVE), [*selective.SCANS], 8),
)


def _times(values: Sequence[float | None]) -> str:
    return " / ".join("unknown" if value is None else number(value) for value in values)


def _problems(run: Run, table: Table) -> dict[Shape, list[Result]]:
    """For each shape on which all were timed, the result of each scan and then of the copy."""
    names = [*table.scans, FLOOR.name]
    timed: dict[Shape, dict[str, Result]] = collections.defaultdict(dict)
    for r in run.results:
        if (r.layout, r.mode, r.sweep) == table.key and r.timing:
            timed[r.shape][r.name] = r
    return {s: [found[n] for n in names] for s, found in timed.items() if found.keys() >= {*names}}


def mean_speedup(run: Run, table: Table) -> float | None:
    """The geometric mean over the shapes that every device runs, or None if there are none."""
    shapes = (shape for shape in _problems(run, table) if shape != BANDWIDTH_SHAPE)
    timings = (run.timings(shape, *table.key) for shape in shapes)
    speedups = [t[table.scans[0]].median / t[table.scans[-1]].median for t in timings]
    return statistics.geometric_mean(speedups) if speedups else None


def _scans(runs: Sequence[Run], table: Table, *, on_device: bool) -> list[str]:
    """A title and a row for each problem, or nothing if none was timed."""
    header = ["", "(B, T, C)", "ms", "vs scan", "of copy bandwidth", "peak MB", "s to compile"]
    header += ["ms on the device"] * on_device
    body = []
    for run in runs:
        for shape, found in _problems(run, table).items():
            timings = run.timings(shape, *table.key)
            times = scan, *_, kernel, copy = [timings[r.name].median for r in found]
            ratios = f"{scan / kernel:.2f}×", f"{table.moved / 2 * copy / kernel:.0%}"
            memory = f"{peak / 1e6:.0f}" if (peak := found[-2].peak_bytes) else "unknown"
            compiling = (timings[table.scans[-1]].first_call - kernel) / 1e3
            body.append([run.device, shape, _times(times), *ratios, memory, f"{compiling:.2f}"])
            body[-1] += [_times([r.device_ms for r in found])] * on_device
        if table in INDRNN_TABLES and (mean := mean_speedup(run, table)):
            body.append([run.device, "Geometric mean", "", f"{mean:.2f}×", *[""] * len(header[4:])])
    title = f"{table.title}, for {' / '.join([*table.scans, FLOOR.name])}:"
    return [title, display.markdown_table(header, body)] if body else []


def _attention(runs: Sequence[Run]) -> list[str]:
    """A row for each implementation on each problem, or nothing if none was timed."""
    body = []
    for run in runs:
        copy = run.timings(BANDWIDTH_SHAPE).get(FLOOR.name)
        for r in run.results:
            if r.sweep not in NEW_QUERIES or not r.timing:
                continue
            decoding, both, ms = r.sweep != ATTENTION, r.mode == "grad", r.timing.median
            rate = attention.rate(r.shape, ms, decoding=decoding, both_passes=both)
            xla = run.timings(r.shape, r.layout, r.mode, r.sweep).get("XLA")
            problem = str(r.shape), r.sweep if decoding else "both" if both else "forward"
            speed = f"{number(rate)} {'GB/s' if decoding else 'TFLOP/s'}"
            if decoding and copy:  # It reads and writes four bytes for each element.
                speed += (
                    f", {rate * 1e6 * copy.median / (8 * math.prod(BANDWIDTH_SHAPE)):.0%} of a copy"
                )
            gain = f"{xla.median / ms:.2f}×" if xla else ""
            body.append((run.device, *problem, r.name, number(ms), speed, gain))
    header = ("", "(B, T, C)", "passes", "implementation", "ms", "rate", "vs XLA")
    title = f"Attention in float16, with heads of {attention.WIDTH}:"
    return [title, display.markdown_table(header, body)] if body else []


def _published(run: Run) -> list[str]:
    """The published table's contenders and ours, or nothing if its problem was not run."""
    columns = [run.timings(HEADLINE_SHAPE, mode=mode) for mode in PUBLISHED]
    body = []
    for name in (*PUBLISHED["jit"], TUNED.name):
        here = [number(column[name].median) if name in column else "" for column in columns]
        there = [number(times[name]) if name in times else "" for times in PUBLISHED.values()]
        body.append((name, *here, *there))
    header = ("", *PUBLISHED, *(f"published, {mode}" for mode in PUBLISHED))
    title = f"{HEADLINE_SHAPE}, beside the times for an unnamed GPU at {PUBLISHED_SOURCE}:"
    return [title, display.markdown_table(header, body)] if all(columns) else []


def tables(runs: Sequence[Run], *, on_device: bool = False) -> str:
    """Those of docs/benchmark.md. `on_device` adds the times without dispatch."""
    devices = " and ".join(f"{run.device} (JAX {run.versions.get('jax')})" for run in runs)
    paragraphs = [f"Measured on {devices}."]
    for table in (*INDRNN_TABLES, *_SCAN_TABLES):
        paragraphs += _scans(runs, table, on_device=on_device)
    return "\n\n".join([*paragraphs, *_attention(runs)])


def report(run: Run) -> str:
    """A run's tables, and whatever did not run."""
    left_out = [
        f"{r.status.capitalize()}: {r.name}, {r.mode}, {r.shape} {r.layout}: {r.note}"
        for r in run.results
        if r.status != "ok"
    ]
    return "\n\n".join([tables([run], on_device=True), *_published(run), *left_out])
