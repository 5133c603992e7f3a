"""The schematic pictures in the lessons. None of them shows a measurement."""

from __future__ import annotations

import itertools
from typing import Any

from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from pallas_lab.show import display
from pallas_lab.show.plots import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY

__all__ = [
    "backward",
    "derived",
    "hopper_timeline",
    "lane_of_states",
    "layers",
    "loading_ahead",
    "machines",
    "pipeline",
    "recurrence",
    "routes_to_tensor_cores",
    "schedules",
    "three_passes",
    "tpu",
]


def _sheets(height: float, *titles: str, stacked: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure((9.5, height), layout="constrained")
    shape = (len(titles), 1) if stacked else (1, len(titles))
    sheets = list(figure.subplots(*shape, squeeze=False).flat)
    for axes, title in zip(sheets, titles, strict=True):
        axes.set(xlim=(0, 10), ylim=(0, 10))
        axes.set_title(title, fontsize=11, fontweight="bold", loc="left" if stacked else "center")
        axes.set_axis_off()
    return figure, sheets


def _box(axes: Axes, x: float, y: float, width: float, height: float, text: str, hue: str) -> None:
    fill = colors.to_rgba(hue, 0.35)
    axes.add_patch(Rectangle((x, y), width, height, facecolor=fill, edgecolor=hue))
    _text(axes, x + width / 2, y + height / 2, text)


def _text(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    style = {"ha": "center", "va": "center", "fontsize": 9.5, **style}
    axes.text(x, y, text, **style)


def _arrow(
    axes: Axes, start: tuple[float, float], end: tuple[float, float], style: str = "->"
) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": style, "shrinkA": 1, "shrinkB": 1})


def machines() -> None:
    """A GPU's SMs and a TPU's core, with their on-chip memory and global memory."""
    figure, (gpu, tpu) = _sheets(
        3.3, "GPU: many small processors (SMs)", "TPU: one or two large cores"
    )
    for x in (0.3, 2.5, 4.7, 7.7):
        _box(gpu, x, 7.2, 2, 2.3, "SM", ORANGE)
        _box(gpu, x, 4.5, 2, 2.7, "registers,\nshared\nmemory", GREEN)
        _arrow(gpu, (x + 1, 2.5), (x + 1, 4.5), "<->")
    _text(gpu, 7.2, 7, "…", fontsize=16)
    _box(tpu, 1.2, 7.2, 7.6, 2.3, "core: vector unit, matrix unit, scalar unit", ORANGE)
    _box(tpu, 1.2, 4.5, 5.4, 2.7, "VMEM, for arrays", GREEN)
    _box(tpu, 6.6, 4.5, 2.2, 2.7, "SMEM, for\nscalars", GREEN)
    _arrow(tpu, (5, 2.5), (5, 4.5), "<->")
    for axes in (gpu, tpu):
        _box(axes, 0.3, 0.3, 9.4, 2.2, "global memory: large, slow, home of every jax.Array", SKY)
    display.show(display.picture(figure, "Diagram: processors, on-chip and global memory"))


def layers() -> None:
    """Where Pallas sits between JAX and the hardware."""
    figure, (axes,) = _sheets(3.3, "Three ways to reach an accelerator")
    for y, name in ((8.5, "you write"), (5, "compiled by"), (1.3, "runs on")):
        _text(axes, 0, y, name, ha="left", style="italic")
    _box(axes, 1.2, 7.2, 2, 2.6, "jax.numpy\nwhole arrays", BLUE)
    _box(axes, 3.4, 7.2, 4.4, 2.6, "Pallas\nblocks of arrays, and who works on each", GREEN)
    _box(axes, 8, 7.2, 1.95, 2.6, "CUDA\nsingle threads", GREY)
    for x, width, compiler, device, hue in (
        (1.2, 2, "XLA", "CPU, GPU, TPU", BLUE),
        (3.4, 2.1, "Mosaic GPU", "NVIDIA GPU", GREEN),
        (5.7, 2.1, "Mosaic TPU", "TPU", GREEN),
        (8, 1.95, "nvcc", "NVIDIA GPU", GREY),
    ):
        _box(axes, x, 4, width, 2, compiler, hue)
        _box(axes, x, 0.3, width, 2, device, ORANGE)
        for top, bottom in ((7.2, 6), (4, 2.3)):
            _arrow(axes, (x + width / 2, top), (x + width / 2, bottom))
    display.show(display.picture(figure, "Diagram: Pallas between jax.numpy and CUDA"))


def schedules() -> None:
    """Eight programs on a GPU and on a TPU."""
    figure, (gpu, tpu) = _sheets(
        2.7, "GPU: at once, in no promised order", "TPU: one after another"
    )
    queues = (((2, 2.6), (5, 3.4)), ((0, 3.6), (7, 2.8)), ((3, 2.2), (4, 3)), ((1, 3), (6, 2.4)))
    for sm, programs in enumerate(queues):
        x, y = 1.6, 8 - 2 * sm
        _text(gpu, 0.7, y + 0.8, f"SM {sm}")
        for program, length in programs:
            _box(gpu, x, y, length, 1.6, f"program {program}", GREEN)
            x += length + 0.1
    _text(tpu, 0.7, 5.8, "core 0")
    for program in range(8):
        _box(tpu, 1.6 + program, 5, 0.9, 1.6, str(program), GREEN)
    for axes in (gpu, tpu):
        _arrow(axes, (1.6, 1.2), (9.5, 1.2))
        _text(axes, 5.5, 0.4, "time (not to scale)")
    display.show(display.picture(figure, "Diagram: how a GPU and a TPU run a grid"))


def recurrence() -> None:
    """The same states, cut by step and cut by channel."""
    titles = ("Array code: one step at a time", "A kernel: one group of channels at a time")
    figure, (by_step, by_channel) = _sheets(3.4, *titles)
    xs, ys = [2.2 + 1.7 * t for t in range(5)], [8.8 - 1.9 * c for c in range(4)]
    for x in xs:
        _box(by_step, x - 0.5, 2.3, 1, 7.3, "", BLUE)
    for x in xs[:-1]:
        by_step.plot([x + 0.85] * 2, [2, 9.9], color=RED, linestyle="--")
    for y, hue in ((ys[1], GREEN), (ys[3], PINK)):
        _box(by_channel, 1.6, y - 0.8, 8, 3.5, "", hue)
    notes = ("dashed: every channel waits for all the others", "two programs; nobody waits")
    for axes, note in zip((by_step, by_channel), notes, strict=True):
        for channel, y in enumerate(ys):
            _text(axes, 0.6, y, f"channel {channel}", fontsize=9)
            axes.plot(xs, [y] * 5, "o", color="black")
            for x in xs[:-1]:
                _arrow(axes, (x + 0.15, y), (x + 1.55, y))
        for t, x in enumerate(xs):
            _text(axes, x, 1.5, f"t = {t}")
        _text(axes, 5.6, 0.3, note, style="italic")
    display.show(display.picture(figure, "Diagram: the recurrence cut by step and by channel"))


def loading_ahead() -> None:
    """Waiting for memory once per step, and once per run of steps."""
    titles = ("Load, wait, step: one wait per step", "Ask for four rows at once: one wait per four")
    figure, (plain, ahead) = _sheets(3.1, *titles, stacked=True)
    for t in range(4):
        y = 7.6 - 2.3 * t
        for axes, asked, used in (
            (plain, 2.45 * t, 2.45 * t + 1.9),
            (ahead, 0.12 * t, 1.9 + 0.55 * t),
        ):
            _box(axes, asked + 0.05, y, 1.85, 2, f"x[{t}] on its way", SKY)
            _box(axes, used, y, 0.55, 2, f"step {t}", ORANGE)
    _arrow(ahead, (5.5, 1.5), (9.8, 1.5))
    _text(ahead, 7.6, 3, "time (not to scale)")
    display.show(display.picture(figure, "Diagram: loading ahead hides the wait for memory"))


def backward() -> None:
    """Three steps of the recurrence, and the gradients that flow back through them."""
    figure, sheets = _sheets(4.2, "Forward", "Backward", stacked=True)
    for axes, back in zip(sheets, (False, True), strict=True):
        names, style = (
            (("dx", "dz", "dh", "g"), "<-") if back else (("x", "z", "h", "output"), "->")
        )
        for i, t in enumerate(("t−1", "t", "t+1")):
            x = 0.3 + 3.3 * i
            _box(axes, x, 3.7, 0.8, 2.6, f"{names[1]}[{t}]", ORANGE)
            _box(axes, x + 1.6, 3.7, 0.8, 2.6, f"{names[2]}[{t}]", GREEN)
            _text(axes, x + 0.4, 0.6, f"{names[0]}[{t}]")
            _text(axes, x + 2, 9.4, f"{names[3]}[{t}]")
            _arrow(axes, (x + 0.4, 1.4), (x + 0.4, 3.7), style)
            _arrow(axes, (x + 2, 6.3), (x + 2, 8.6), style)
            _arrow(axes, (x + 0.8, 5), (x + 1.6, 5), style)
            _text(axes, x + 1.2, 6.2, "if h > 0" if back else "relu", style="italic")
            if i < 2:
                _arrow(axes, (x + 2.4, 5), (x + 3.3, 5), style)
                _text(axes, x + 2.85, 6.2, "× w", style="italic")
    display.show(display.picture(figure, "Diagram: gradients flow against the arrows"))


def derived() -> None:
    """One step with its three kinds of input, and what becomes of the gradient of each."""
    figure, (forward, back) = _sheets(2.9, "Forward: one step", "Backward: jax.vjp of that step")
    labels = {
        forward: ("step", "carry", "next carry", "row", "parameter", "output"),
        back: (
            "pull_back", "d carry:\ncarried on", "d next carry", "d row:\nwritten out",
            "d parameter:\nadded up", "g",
        ),
    }  # fmt: skip
    for axes, (middle, left, right, row, parameter, above) in labels.items():
        style = "->" if axes is forward else "<-"
        _box(axes, 3.6, 4.2, 2.8, 2.6, middle, GREEN if axes is forward else ORANGE)
        for text, (x, y), start, end in (
            (left, (1.2, 5.5), (2.3, 5.5), (3.6, 5.5)),
            (right, (8.9, 5.5), (6.4, 5.5), (7.7, 5.5)),
            (row, (3.4, 1.3), (3.6, 2.4), (4.3, 4.2)),
            (parameter, (6.6, 1.3), (6.4, 2.4), (5.7, 4.2)),
            (above, (5, 9.1), (5, 6.8), (5, 8.5)),
        ):
            _text(axes, x, y, text)
            _arrow(axes, start, end, style)
    display.show(display.picture(figure, "Diagram: where each of a step's gradients goes"))


def lane_of_states() -> None:
    """Mamba's state as it is written, and as a kernel holds it."""
    figure, (written, held) = _sheets(
        3.0, "As written: one array, h[channel, state]", "In the kernel: 16 values in each lane"
    )
    for axes, gap in ((written, 0.0), (held, 0.45)):
        for row, column in itertools.product(range(5), range(4)):
            x, y, hue = 2.2 + 1.5 * column, 7 - 1.3 * row, ORANGE if row == 1 else SKY
            _box(axes, x, y, 1.5 - gap, 1.3, "", hue)
            if row == 0:
                name = ("0", "1", "…", "15")[column]
                _text(axes, x + 0.75 - gap / 2, 9, f"h{name}" if gap and column != 2 else name)
        for row, name in enumerate(("0", "1", "2", "…", "1535")):
            word = "" if row == 3 else "lane " if gap else "channel "
            _text(axes, 2, 7.65 - 1.3 * row, word + name, ha="right")
        _arrow(axes, (8.25, 6.35), (9, 6.35))
        _text(axes, 9.1, 6.35, "y[1]", ha="left")
    _text(written, 5.2, 0.7, "(h * c).sum(1) mixes the columns, but no rows")
    _text(held, 5.2, 0.7, "h0 * c0 + h1 * c1 + … is elementwise")
    display.show(display.picture(figure, "Diagram: a lane holds one channel's 16 states"))


def tpu() -> None:
    """A TPU core's memories and units."""
    figure, (axes,) = _sheets(3.4, "One TPU core")
    _box(axes, 0.1, 0.5, 1.9, 9, "HBM\nglobal memory:\ngigabytes, slow", SKY)
    _box(axes, 3.7, 3.7, 2.2, 5.8, "VMEM\nblocks and scratch:\nmegabytes, fast", GREEN)
    _box(axes, 3.7, 0.5, 2.2, 2.4, "SMEM\nscalars", GREEN)
    for y, name in (
        (6.9, "matrix unit\nproducts of tiles"),
        (3.7, "vector unit\n8 × 128 elements at once"),
        (0.5, "scalar unit\nindices, loops, starts copies"),
    ):
        _box(axes, 7.2, y, 2.7, 2.6, name, ORANGE)
        _arrow(axes, (5.9, y + 1.3), (7.2, y + 1.3), "<->")
    for y in (1.7, 6.6):
        _arrow(axes, (2, y), (3.7, y), "<->")
        _text(axes, 2.85, y + 0.7, "copies (DMA)", style="italic")
    display.show(display.picture(figure, "Diagram: a TPU's memories and units"))


def pipeline() -> None:
    """Three tiles with one buffer, and with two."""
    titles = ("One buffer: two units wait for the third", "Two buffers: all three work at once")
    figure, sheets = _sheets(3.4, *titles, stacked=True)
    for axes, stride in zip(sheets, (3, 1), strict=True):
        for stage, name in enumerate(("copy in", "compute", "copy out")):
            y = 7 - 3.2 * stage
            _text(axes, 0, y + 1.3, name, ha="left", style="italic")
            for tile, hue in enumerate((SKY, ORANGE, GREEN)):
                _box(axes, 0.95 + stride * tile + stage, y, 0.97, 2.7, f"tile {tile}", hue)
    _arrow(sheets[1], (6.6, 1.5), (9.9, 1.5))
    _text(sheets[1], 8.2, 3, "time (not to scale)")
    display.show(display.picture(figure, "Diagram: copies overlap with compute"))


def three_passes() -> None:
    """Summarise, combine, fill in."""
    figure, (axes,) = _sheets(2.9, "A long sequence, cut into chunks")
    rows = (
        ("1. summarise\nall at once", 7.2),
        ("2. combine\nin order", 3.8),
        ("3. fill in\nall at once", 0.4),
    )
    for name, y in rows:
        _text(axes, 0, y + 1.1, name, ha="left", style="italic")
    for k in range(4):
        x = 1.5 + 2.15 * k
        _box(axes, x, 7.2, 2, 2.2, f"what chunk {k} does", SKY)
        _box(axes, x, 3.8, 0.9, 2.2, f"start {k}", ORANGE)
        _box(axes, x, 0.4, 2, 2.2, f"states of chunk {k}", GREEN)
        _arrow(axes, (x + 0.45, 3.8), (x + 0.45, 2.6))
        if k < 3:
            _arrow(axes, (x + 0.9, 4.9), (x + 2.15, 4.9))
            _arrow(axes, (x + 1.5, 7.2), (x + 1.5, 5))
    display.show(display.picture(figure, "Diagram: summarise, combine, fill in"))


def routes_to_tensor_cores() -> None:
    """The stops that a tile makes on its way, from a T4's tensor cores to Hopper's."""
    figure, (axes,) = _sheets(2.7, "A tile's way to the tensor cores")
    stops = (
        ("global\nmemory", SKY),
        ("registers", ORANGE),
        ("shared\nmemory", GREEN),
        ("registers", ORANGE),
        ("tensor\ncores", PINK),
    )
    routes = {
        "Threads carry\nit all the way": (0, 1, 2, 3, 4),
        "Copied in\nthe background": (0, 2, 3, 4),
        "wgmma reads\nit where it lies": (0, 2, 4),
    }
    for row, (name, route) in enumerate(routes.items()):
        y, xs = 7.1 - 3.4 * row, [1.7 + 1.78 * stop for stop in route]
        _text(axes, 0, y + 1.3, name, ha="left", style="italic")
        for x, stop in zip(xs, route, strict=True):
            _box(axes, x, y, 1.1, 2.6, *stops[stop])
        for start, end in itertools.pairwise(xs):
            _arrow(axes, (start + 1.1, y + 1.3), (end, y + 1.3))
    display.show(display.picture(figure, "Diagram: three ways to the tensor cores"))


def _back_to_back(start: float, gap: float, count: int = 3) -> list[float]:
    return [start + gap * k for k in range(count)]


def _consumers(*starts: float) -> dict[str, dict[str, list[float]]]:
    """Two warpgroups, which from each start take three steps and then store."""
    steps = [step for start in starts for step in _back_to_back(start, 0.8)]
    actions = {"step": steps, "store": [start + 2.4 for start in starts]}
    return {"consumer 0": actions, "consumer 1": actions}


# For each rung of lesson 21: its title, and when each part of an SM starts on each step or tile.
_HOPPER_RUNGS: dict[int, tuple[str, dict[str, dict[str, list[float]]]]] = {
    1: (
        "Each part waits for the one before",
        {
            "TMA": {"copy": _back_to_back(0, 2.2)},
            "threads": {"load": _back_to_back(0.8, 2.2)},
            "tensor cores": {"step": _back_to_back(1.4, 2.2)},
        },
    ),
    2: (
        "The copies run ahead",
        {
            "TMA": {"copy": _back_to_back(0, 0.8)},
            "threads": {"load": _back_to_back(0.8, 1.4)},
            "tensor cores": {"step": _back_to_back(1.4, 1.4)},
        },
    ),
    3: (
        "Nothing passes through registers",
        {
            "TMA": {"copy": _back_to_back(0, 0.8)},
            "threads": {},
            "tensor cores": {"step": _back_to_back(0.8, 0.8)},
        },
    ),
    4: (
        "Two programs, one after the other",
        {
            "producer": {"copy": _back_to_back(0, 0.8) + _back_to_back(4.2, 0.8)},
            **_consumers(0.8, 5),
        },
    ),
    5: (
        "One program takes both tiles, and its producer runs on",
        {
            "producer": {"copy": _back_to_back(0, 0.8, 6)},
            **_consumers(0.8, 3.8),
        },
    ),
}


def hopper_timeline(rung: int) -> None:
    """What each part of one SM does, or each of its warpgroups, on a rung of lesson 21."""
    title, parts = _HOPPER_RUNGS[rung]
    figure, (axes,) = _sheets(2, f"Rung {rung}. {title}")
    looks = {"copy": (0.8, SKY), "load": (0.6, ORANGE), "step": (0.8, PINK), "store": (0.6, GREEN)}
    for y, (part, actions) in zip((7.4, 4.7, 2), parts.items(), strict=True):
        _text(axes, 0, y + 1.1, part, ha="left", style="italic")
        for action, starts in actions.items():
            length, hue = looks[action]
            for k, start in enumerate(starts):
                label = action if action == "store" else f"{action} {k % 3}"
                _box(axes, 1.4 + start, y, length, 2.2, label, hue)
    _arrow(axes, (1.4, 1.3), (9.6, 1.3))
    _text(axes, 5.5, 0.3, "time (a sketch, not to scale)")
    display.show(display.picture(figure, f"Diagram: rung {rung}. {title}"))
