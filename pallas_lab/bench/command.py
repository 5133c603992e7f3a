"""Verify and time every IndRNN implementation on this device: python -m pallas_lab.bench"""

from __future__ import annotations

import argparse
import ctypes
import datetime
import functools
import platform
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from pallas_lab import display, plots, results
from pallas_lab.bench.cases import BANDWIDTH_SHAPE, Heat, plan
from pallas_lab.bench.figures import figures
from pallas_lab.devices import current_device
from pallas_lab.timing import Race, number, progress


def _memory(f: Any, args: Sequence[Any]) -> dict[str, Any]:
    """What the compiler reserves, which is the same on every run."""
    if (m := f.lower(*args).compile().memory_analysis()) is None:
        return {}
    peak = m.argument_size_in_bytes + m.output_size_in_bytes + m.temp_size_in_bytes
    return {"scratch_bytes": m.temp_size_in_bytes, "peak_bytes": peak}


def run_heat(heat: Heat, seconds: float, run: results.Run, bar: Any) -> None:
    """Add a result for each case to `run`, as far as it got if it is interrupted."""
    record = functools.partial(
        results.Result, shape=heat.shape, layout=heat.layout, mode=heat.mode, sweep=heat.sweep
    )
    try:
        args, expected = heat.problem()
        race = Race(*args)
    except Exception as error:  # Most likely the shape does not fit in memory.
        note = display.summary(error)
        run.results += [record(case.name, status="failed", note=note) for case in heat.cases]
        return
    if not run.quick:
        jax.clear_caches()  # So that a first call includes compiling, also for a shape seen before.
    memory = {}
    try:
        for case in heat.cases:
            bar.set_postfix_str(f"{heat.shape} {heat.layout} {heat.mode} {case.name}")
            if not case.skip:
                f = case.f if heat.mode == "eager" else jax.jit(case.f)
                race.enter(case.name, f, args[0] if case.name == "copy" else expected)
                if heat.mode != "eager" and case.name not in race.failures:
                    memory[case.name] = _memory(f, race.args)
            bar.update()
        race.run(seconds)
    finally:
        timings = race.timings
        for case in heat.cases:
            if case.name in timings:
                measured = {"timing": timings[case.name], **memory.get(case.name, {})}
                result = record(case.name, status="ok", note=case.note, **measured)
            elif case.name in race.failures:
                note = display.summary(race.failures[case.name])
                result = record(case.name, status="failed", note=note)
            else:
                result = record(case.name, status="skipped", note=case.skip or "interrupted")
            run.results.append(result)


def _table(run: results.Run, layout: str, mode: str) -> list[str]:
    rows, speedups = [], []
    passes = 2.5 if mode == "grad" else 1  # Five arrays move, to a copy's two.
    for shape, *rest in run.heats():
        t = {name: timing.median for name, timing in run.timings(shape, layout, mode).items()}
        if rest == [layout, mode, ""] and {"scan", "indrnn", "copy"} <= t.keys():
            speedup, share = t["scan"] / t["indrnn"], passes * t["copy"] / t["indrnn"]
            times = (number(t[name]) for name in ("scan", "indrnn", "copy"))
            rows.append((shape, *times, f"{speedup:.2f}×", f"{share:.0%}"))
            speedups += [speedup] * (shape != BANDWIDTH_SHAPE)
    if not speedups:
        return []
    header = ("(B, T, C)", "scan ms", "indrnn ms", "copy ms", "vs scan", "of copy bandwidth")
    title = f"{'Forward and backward' if mode == 'grad' else 'Forward'}, ({', '.join(layout)})"
    mean = f"{statistics.geometric_mean(speedups):.2f}× scan (geometric mean)"
    return [f"{title}: {mean}.", "", display.markdown_table(header, rows), ""]


def report(run: results.Run) -> str:
    """One row per problem, the geometric means, and whatever did not run."""
    lines = [f"Measured on {run.device}, JAX {run.versions['jax']}.", ""]
    for layout, mode in (("BTC", "jit"), ("TBC", "jit"), ("BTC", "grad")):
        lines += _table(run, layout, mode)
    for r in run.results:
        if r.status != "ok":
            lines.append(
                f"{r.status.capitalize()}: {r.name}, {r.mode}, {r.shape} {r.layout}: {r.note}"
            )
    return "\n".join(lines)


def draw(out: Path, run: results.Run) -> None:
    if run.complete:
        for suffix, figure in figures(run):
            figure.savefig(out / f"{run.stem}{suffix}.png", dpi=100)
    runs = results.recorded(out / "data")
    if not run.quick:
        plots.headline_figure(runs).savefig(out / "headline.png", dpi=110)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pallas_lab.bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one tiny shape, in seconds")
    parser.add_argument(
        "--out", type=Path, default="figures", metavar="DIR", help="default: figures"
    )
    options = parser.parse_args(arguments)

    device = current_device()
    versions = {module.__name__: module.__version__ for module in (jax, jaxlib, np)}
    versions["python"] = platform.python_version()
    versions["runtime"] = " ".join(jax.devices()[0].client.platform_version.split())
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    run = results.Run(device.name, device.kind, date, versions, options.quick)
    folder = options.out / "data"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written to: {error}")

    heats = plan(device, options.quick)
    try:
        with progress(sum(len(heat.cases) for heat in heats), "Benchmark") as bar:
            for heat in heats:
                run_heat(heat, 0.05 if options.quick else 2 if heat.sweep else 5, run, bar)
                results.write(folder, run)
        run.complete = True
    except KeyboardInterrupt:
        print("Interrupted. What was measured is kept.")
    path = results.write(folder, run)
    print(f"{report(run)}\nSaved {path}")
    draw(options.out, run)
    return 130 if not run.complete else int(any(r.status == "failed" for r in run.results))


def keep_freed_memory() -> None:
    """Have glibc reuse large buffers, as an accelerator's allocator does.

    Otherwise some results land in fresh pages and some do not, by the luck of which
    thread asks, and a CPU spends several copies' worth of time on those page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        mmap_max, arena_max, trim_threshold = -4, -8, -1
        for option, value in ((mmap_max, 0), (arena_max, 1), (trim_threshold, -1)):
            ctypes.CDLL(None).mallopt(option, value)
