"""The plots of a benchmark run."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from matplotlib.figure import Figure

from pallas_lab.bench.cases import BASELINE, FLOOR, MAIN, is_plotted
from pallas_lab.results import Result, Run, Timing
from pallas_lab.show.plots import BLUE, colour, lines, plain_log

Series = dict[str, dict[int, float]]


def shapes_figure(run: Run) -> Figure:
    """Every main shape, as speed relative to `lax.scan`."""
    shapes = list(dict.fromkeys(r.shape for r in run.results if not r.sweep))
    figure = Figure((11, 1.4 + 0.75 * len(shapes)), layout="constrained")
    panels = figure.subplots(1, 3, sharex=True, sharey=True)
    legend = {}
    markers: dict[str, str] = {}
    for axes, (layout, mode) in zip(panels, MAIN, strict=True):
        for row, shape in enumerate(shapes):
            timings = run.timings(shape, layout, mode)
            names = [
                name for name in timings if BASELINE.name in timings and is_plotted(name, mode)
            ]
            for i, name in enumerate(names):
                speed = timings[BASELINE.name].median / timings[name].median
                at = (speed, row + 0.8 * ((i + 0.5) / len(names) - 0.5))
                markers[name] = markers.get(name) or "s^oDvPX"[len(markers) % 7]
                (legend[name],) = axes.plot(*at, markers[name], color=colour(name))
                axes.annotate(f"{speed:.2f}×", at, (7, -3), textcoords="offset points", fontsize=8)
            axes.axhline(row + 0.5, color="#E4E4E4")
        axes.axvline(1, color=BLUE, linewidth=1)
        axes.set_xscale("log", base=2)
        passes = "forward" if mode == "jit" else "forward and backward"
        axes.set(title=f"({', '.join(layout)}), {passes}", xlabel="speed relative to scan")
        axes.margins(x=0.2)
        plain_log(axes.xaxis)
    panels[0].set_yticks(range(len(shapes)), [str(shape) for shape in shapes])
    panels[0].set(ylabel="(batch, time, channels)", ylim=(len(shapes) - 0.5, -0.5))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4)
    figure.suptitle(f"Measured on {run.device}, jitted, float32", fontweight="bold", fontsize=11)
    return figure


def series(run: Run, sweep: str, axis: int, value: Callable[[Result, Timing], float]) -> Series:
    """For each implementation, `value` along one axis. The others stay as in the first point."""
    points = [r for r in run.results if r.sweep == sweep]
    found: Series = {}
    for r in points:
        on_line = all(n == points[0].shape[i] for i, n in enumerate(r.shape) if i != axis)
        if r.timing and on_line and (y := value(r, r.timing)) > 0:
            found.setdefault(r.name, {})[r.shape[axis]] = y
    return found


def sweeps_figure(run: Run) -> Figure:
    """Time, bandwidth, memory and compile time, as each axis grows."""

    def share(r: Result, t: Timing) -> float:
        copy = run.timings(r.shape, sweep=r.sweep).get(FLOOR.name)
        return 100 * copy.median / t.median if copy else 0

    measures: dict[str, Callable[[Result, Timing], float]] = {
        "ms per call": lambda r, t: t.median,
        "% of copy bandwidth": share,
        "peak memory (MB)": lambda r, t: (r.peak_bytes or 0) / 1e6,
        "seconds to compile": lambda r, t: (t.first_call - t.median) / 1e3,
    }
    figure = Figure((11, 9), layout="constrained")
    grid = figure.subplots(len(measures), 3, sharex="col", sharey="row")
    for row, (label, value) in zip(grid, measures.items(), strict=True):
        for axis, sweep in enumerate(("batch", "time", "channels")):
            if found := series(run, sweep, axis, value):
                lines(row[axis], found, xlabel=sweep, ylabel=label)
            row[axis].label_outer()
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    title = f"One axis of (32, 1000, 128) at a time, measured on {run.device}"
    figure.suptitle(title, fontweight="bold", fontsize=11)
    return figure


def parallel_figure(run: Run) -> Figure:
    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    found = series(run, "parallel", 1, lambda r, t: t.median)
    lines(axes, found, xlabel="time steps", ylabel="ms per call")
    axes.legend()
    axes.set_title(f"One sequence of 16 channels, measured on {run.device}", fontsize=10)
    return figure


def figures(run: Run) -> Iterator[tuple[str, Figure]]:
    """Each figure, with the suffix of its file. A quick run has no sweep worth drawing."""
    yield "", shapes_figure(run)
    measured = {r.sweep for r in run.results if r.timing and not run.quick}
    if measured >= {"batch", "time", "channels"}:
        yield ".sweeps", sweeps_figure(run)
    if "parallel" in measured:
        yield ".parallel", parallel_figure(run)
