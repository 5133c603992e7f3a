"""Verify and time the scans and attention on this device: python -m pallas_lab.bench"""

from __future__ import annotations

import argparse
import ctypes
import datetime
import functools
import platform
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from pallas_lab import results
from pallas_lab.bench import parts, tables
from pallas_lab.bench.cases import Heat, plan, plan_for_shape
from pallas_lab.bench.figures import figures
from pallas_lab.devices import current_device
from pallas_lab.diagnosis.mistakes import summary
from pallas_lab.measure import profiles
from pallas_lab.measure.timing import Race, progress

PROFILED_MS, PROFILED_CALLS = 20, 10  # A trace stops at either, so that it stays small.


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
        note = summary(error)
        run.results += [record(case.name, status="failed", note=note) for case in heat.cases]
        return
    if not run.quick:
        jax.clear_caches()  # So that a first call includes compiling, also for a shape seen before.
    functions, details = {}, {}
    try:
        for case in heat.cases:
            bar.set_postfix_str(f"{heat.shape} {heat.layout} {heat.mode} {case.name}")
            if not case.skip:
                f = functions[case.name] = case.f if heat.mode == "eager" else jax.jit(case.f)
                truth = args[0] if case.checked_against == "input" else expected
                race.enter(case.name, f, truth, heat.tolerance)
                if heat.mode != "eager" and case.name not in race.failures:
                    details[case.name] = _memory(f, race.args)
            bar.update()
        race.run(seconds)
        for name, timing in race.timings.items():  # Afterwards, since tracing slows a call.
            calls = int(np.clip(PROFILED_MS / timing.median, 1, PROFILED_CALLS))
            busy = profiles.device_ms(functions[name], *race.args, kind=run.kind, calls=calls)
            details.setdefault(name, {})["device_ms"] = busy
    finally:
        timings = race.timings
        for case in heat.cases:
            if case.name in timings:
                measured = {"timing": timings[case.name], **details.get(case.name, {})}
                result = record(case.name, status="ok", note=case.note, **measured)
            elif case.name in race.failures:
                note = summary(race.failures[case.name])
                result = record(case.name, status="failed", note=note)
            else:
                result = record(case.name, status="skipped", note=case.skip or "interrupted")
            run.results.append(result)


def draw(out: Path, run: results.Run) -> None:
    for suffix, figure in figures(run):
        figure.savefig(out / f"{run.stem}{suffix}.png", dpi=100)


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*){2}", text):
        raise argparse.ArgumentTypeError(
            f"give the batch, the steps and the channels, such as 1,1000,1000, not {text!r}"
        )
    return tuple(map(int, text.split(",")))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pallas_lab.bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one tiny shape, in seconds")
    parser.add_argument(
        "--out", type=Path, default="figures", metavar="DIR", help="default: figures"
    )
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--part", type=parts.parse, metavar="K/N", help="one of N parts; the last to end joins them"
    )
    either.add_argument(
        "--shape", type=_shape, metavar="B,T,C", help="only the problems of this shape"
    )
    either.add_argument(
        "--redraw", action="store_true", help="measure nothing: plot and tabulate the recorded runs"
    )
    return parser


def _new_run(quick: bool) -> results.Run:
    device = current_device()
    versions = {module.__name__: module.__version__ for module in (jax, jaxlib, np)}
    versions["python"] = platform.python_version()
    versions["runtime"] = " ".join(jax.devices()[0].client.platform_version.split())
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return results.Run(device.name, device.kind, date, versions, quick)


def _measure(heats: Sequence[Heat], run: results.Run, folder: Path) -> Path:
    """Fill `run`, saving it after every heat."""
    try:
        with progress(sum(len(heat.cases) for heat in heats), "Benchmark") as bar:
            for heat in heats:
                run_heat(heat, 0.05 if run.quick else 2 if heat.sweep else 5, run, bar)
                results.write(folder, run)
        run.complete = True
    except KeyboardInterrupt:
        print("Interrupted. What was measured is kept.")
    return results.write(folder, run)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    out, part, shape = options.out, options.part, options.shape
    folder = part.folder(out) if part else out / "data"
    if shape:  # Saved in its own folder, so that it never replaces a full run.
        folder = out / "shapes" / "x".join(map(str, shape))
    for needed in (out, out / "data", folder):
        try:
            needed.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=needed).close()
        except OSError as error:
            parser.error(
                f"--out must be a folder that can be written to. {needed}: {error.strerror}"
            )
    if options.redraw:
        if not (
            runs := [run for run in results.recorded(folder) if run.complete and not run.quick]
        ):
            parser.error(f"{folder} holds no complete run to redraw")
        for run in runs:
            draw(out, run)
        print(tables.tables(runs))
        return 0

    run, device = _new_run(options.quick), current_device()
    heats = plan_for_shape(device, shape) if shape else plan(device, options.quick)
    path = _measure(part.share(heats) if part else heats, run, folder)
    finished = run.complete
    if part and finished:
        if missing := parts.missing(out, run, part.count):
            print(f"Still to run, with the same versions: {', '.join(missing)}.")
            finished = False
        else:
            run, path = parts.join(out, run, part.count, heats)
    print(f"{tables.report(run)}\nSaved {path}")
    if finished and not shape:
        draw(out, run)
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
