"""Draw which program gets which part of each array, from the reader's own call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from pallas_lab.devices import find_target, simulate
from pallas_lab.diagnosis import divisions, mistakes
from pallas_lab.diagnosis.analysis.boxes import Boxes, Cover, volume
from pallas_lab.diagnosis.analysis.footprint import Access, Footprint, follow, in_array
from pallas_lab.diagnosis.analysis.launches import Call, CannotTell, Operand, find_calls
from pallas_lab.diagnosis.memory import tpu_clashes
from pallas_lab.show import display, plots
from pallas_scan.compat import reading_jax
from pallas_scan.hardware import device_for

__all__ = ["show_blocks"]

MAX_DRAWN = 128  # Blocks drawn one by one. More than this become an image.
MAX_SLICES = 3  # Slices drawn of an array with more than two axes.
_HUES = (plots.SKY, plots.ORANGE, plots.GREEN, plots.PINK, plots.YELLOW, plots.BLUE, plots.RED)
_PALETTE = 1 - 0.62 * (1 - colors.to_rgba_array(_HUES)[:, :3])
_FADED = (0.92, 0.92, 0.92)
_MARKS: dict[str, dict[str, Any]] = {
    "gap: never written": {"facecolor": "white", "edgecolor": "#555555", "hatch": "...."},
    "collision: several programs write": {"fill": False, "edgecolor": "#B00020", "hatch": "xx"},
    "overhang: past the edge": {"facecolor": "#FFFFFFA0", "edgecolor": "#555555", "hatch": "////"},
    "out of bounds": {"fill": False, "edgecolor": "#B00020", "hatch": "\\\\", "linestyle": "--"},
}
GAP, COLLISION, OVERHANG, OUTSIDE = _MARKS


@dataclasses.dataclass(frozen=True)
class View:
    """One operand: each program's part, and what is amiss."""

    operand: Operand
    caption: str
    boxes: Boxes
    cover: Cover
    marks: dict[str, Boxes]
    turns: np.ndarray  # For each box, which of its program's pipelined copies it is, or -1.

    def without(self, mark: str) -> View:
        return dataclasses.replace(self, marks={m: b for m, b in self.marks.items() if m != mark})

    def notes(self) -> list[str]:
        notes = []
        for mark, boxes in self.marks.items():
            count, unit = (
                (volume(boxes), "element") if mark in (GAP, COLLISION) else (len(boxes), "block")
            )
            notes.append(f"{mark.split(':')[0]}: {count:,} {unit}{'s' * (count != 1)}")
        return notes

    def summary(self) -> str:
        return "; ".join(
            [f"{self.operand.name} {self.operand.shape}: {self.caption}", *self.notes()]
        )


def _pipelined(accesses: Sequence[Access], starts: np.ndarray) -> tuple[Boxes, np.ndarray]:
    """The blocks that pipelines copy, and how many their program has copied before each."""
    boxes = Boxes.join([access.local for access in accesses], starts.shape[1])
    boxes = boxes[np.lexsort([np.concatenate([a.when for a in accesses]), boxes.program])]
    offset = starts[boxes.program]
    turns = np.arange(len(boxes)) - np.searchsorted(boxes.program, boxes.program)
    return Boxes(boxes.program, boxes.low + offset, boxes.high + offset), turns


def _view(call: Call, index: int, footprint: Callable[[], Footprint], on_tpu: bool) -> View:
    operand = call.operands[index]
    starts = call.starts(operand)
    blocks = boxes = Boxes(np.arange(len(starts)), starts, starts + operand.block)
    shown = tuple(None if s else n for n, s in zip(operand.block, operand.squeezed, strict=True))
    caption = "whole array" if operand.block == operand.shape else f"blocks of {shown}"
    exact, turns = True, np.zeros(0, int)
    if operand.is_whole:  # No BlockSpec cuts it, so show what the body touches.
        exact = False
        with contextlib.suppress(CannotTell):
            if index not in footprint().opaque:
                mine = [a for a in footprint().of(index) if a.writes or not operand.is_output]
                boxes = in_array([a for a in mine if not a.pipelined], starts)
                caption += ", as written" if operand.is_output else ", as read"
                if copies := [a for a in mine if a.pipelined and len(a.local)]:
                    steps, turns = _pipelined(copies, starts)
                    boxes = Boxes.join([steps, boxes], len(operand.shape))
                    size = tuple(map(int, (steps.high - steps.low).max(axis=0)))
                    caption = f"pipelined blocks of {size}"
                exact = True
    cover = Cover(boxes, operand.shape)
    outside = boxes.miss(operand.shape)
    marks = {OVERHANG: boxes[boxes.leave(operand.shape) & ~outside], OUTSIDE: boxes[outside]}
    marks = {mark: found[_distinct(found)[0]] for mark, found in marks.items()}
    if operand.is_output and exact:
        shared = cover.shared
        if on_tpu:  # Programs may take turns at a block.
            clashing = blocks[np.concatenate(tpu_clashes(call, blocks))[:, 0]]
            cover = Cover(boxes, operand.shape, clashing)
            shared = cover.shared & (Cover(clashing, operand.shape, boxes).count > 0)
        marks |= {GAP: cover.cells(cover.count == 0), COLLISION: cover.cells(shared)}
    turns = np.r_[turns, np.full(len(boxes) - len(turns), -1)]
    return View(operand, caption, boxes, cover, {m: b for m, b in marks.items() if len(b)}, turns)


def _distinct(boxes: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each distinct box, and for every row which of those it equals."""
    key = np.zeros(len(boxes), np.int64)
    for column in (*boxes.low.T, *(boxes.high - boxes.low).T):
        key = key * 1_000_003 + column
    _, first, which = np.unique(key, return_index=True, return_inverse=True)
    return first, which


def views(call: Call, *, on_tpu: bool = False) -> list[View]:
    footprint = functools.cache(lambda: follow(call))
    return [_view(call, index, footprint, on_tpu) for index in range(len(call.operands))]


def _tint(call: Call, programs: np.ndarray, chosen: int | None) -> np.ndarray:
    """Colours in which neighbours along every grid axis differ."""
    steps = np.array([5, 3, 1] * len(call.grid), int)[len(call.grid) * 2 :]
    tint = _PALETTE[call.programs[programs] @ steps % len(_PALETTE)]
    return tint if chosen is None else np.where((programs == chosen)[..., None], tint, _FADED)


def _label(call: Call, programs: np.ndarray) -> str:
    """Name the programs that share a block: one by one, or with * for all of a grid axis."""
    if len(programs) == len(call.programs) > 1:
        return "all"
    ids = [np.unique(column) for column in call.programs[programs].T]
    if math.prod(map(len, ids)) != len(programs):  # They are no rectangle of the grid.
        return f"{len(programs)} programs"

    def name(along: np.ndarray, size: int) -> str:
        if len(along) == size > 1:
            return "*"
        is_run = len(along) == along[-1] - along[0] + 1 > 1
        return f"{along[0]}–{along[-1]}" if is_run else "/".join(map(str, along))

    return ",".join(map(name, ids, call.grid))


def _ordinal(n: int) -> str:
    ending = "th" if n // 10 % 10 == 1 else {1: "st", 2: "nd", 3: "rd"}.get(n % 10, "th")
    return f"{n}{ending}"


class _Sheet:
    """A plane through an array: two of its axes, at fixed positions on the others."""

    def __init__(self, axes: Axes, view: View, plane: list[int], at: np.ndarray) -> None:
        self.axes, self.view, self.plane, self.at = axes, view, plane, at
        self.others = [axis for axis in range(len(at)) if axis not in plane]
        self.size = self._flat(np.array(view.operand.shape), 1)

    def _flat(self, point: np.ndarray, default: int) -> np.ndarray:
        return np.r_[[default] * (2 - len(self.plane)), point[self.plane]].astype(float)

    def _cuts(self, boxes: Boxes) -> np.ndarray:
        low, high, at = boxes.low[:, self.others], boxes.high[:, self.others], self.at[self.others]
        return np.asarray(((low <= at) & (at < high)).all(axis=1))

    def corners(self, boxes: Boxes, row: int) -> tuple[np.ndarray, np.ndarray]:
        return self._flat(boxes.low[row], 0), self._flat(boxes.high[row], 1)

    def rectangle(self, low: np.ndarray, high: np.ndarray, **style: Any) -> None:
        height, width = high - low
        self.axes.add_patch(Rectangle((low[1], low[0]), width, height, **style))

    def blocks(self, call: Call, chosen: int | None) -> None:
        shown = self._cuts(self.view.boxes)
        boxes, turns = self.view.boxes[shown], self.view.turns[shown]
        first, which = _distinct(boxes)
        if len(first) > MAX_DRAWN:
            self._image(call, chosen)
            first = np.flatnonzero(boxes.program == chosen)[:MAX_DRAWN]
        labelled: list[tuple[np.ndarray, np.ndarray]] = []
        for row in first:
            programs = np.unique(boxes.program[which == which[row]])
            low, high = self.corners(boxes, row)
            picked = chosen is not None and chosen in programs
            stripes = _tint(call, np.array([chosen]) if picked else programs[:4], chosen)
            for i, tint in enumerate(stripes):
                step = np.array([0, (high - low)[1] / len(stripes)])
                self.rectangle(
                    low + i * step, high - (len(stripes) - 1 - i) * step, color=tint, lw=0
                )
            edge = (
                {"edgecolor": "black", "lw": 2, "zorder": 4} if picked else {"edgecolor": "white"}
            )
            self.rectangle(low, high, fill=False, **edge)
            label = _label(call, np.array([chosen]) if picked else programs)
            if picked or len(call.programs) == 1:  # With one program in view, show its order.
                mine = turns[(which == which[row]) & (boxes.program == (chosen or 0))]
                label = ", ".join(_ordinal(turn + 1) for turn in mine[mine >= 0]) or label
            low, high = self._own_part(low, high, [self.corners(boxes, other) for other in first])
            needs = np.array([0.08, 0.035 * (len(label) + 1)]) * self.size
            middle = (low + high) / 2
            is_clear = all((2 * abs(middle - at) >= needs + size).any() for at, size in labelled)
            if (high - low > needs).all() and is_clear and (middle < 4 * self.size).all():
                labelled.append((middle, needs))
                y, x = middle
                backing = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
                self.axes.text(x, y, label, ha="center", va="center", fontsize=9, zorder=5,
                               bbox=backing, clip_on=True)  # fmt: skip

    @staticmethod
    def _own_part(low: np.ndarray, high: np.ndarray, others: Sequence[Any]) -> Any:
        """A block less the ends that others lie over, which is where its label belongs."""
        own_low, own_high = low.copy(), high.copy()
        for other_low, other_high in others:
            if (other_low < high).all() and (other_high > low).all():
                before = (other_low < low) & (other_high < high)
                after = (other_low > low) & (other_high > high)
                own_low[before] = np.maximum(own_low, other_high)[before]
                own_high[after] = np.minimum(own_high, other_low)[after]
        return (own_low, own_high) if (own_low < own_high).all() else (low, high)

    def _image(self, call: Call, chosen: int | None) -> None:
        """Too many blocks to outline: colour a sample of points by their program."""
        cover = self.view.cover
        index = []
        for axis, edges in enumerate(cover.edges):
            points = np.linspace(0, edges[-1] - 1, min(edges[-1], 256))
            index.append(
                np.searchsorted(edges, points if axis in self.plane else self.at[[axis]], "right")
                - 1
            )
        owner, count = (
            table[np.ix_(*index)].reshape(-1, len(index[self.plane[-1]]))
            for table in (cover.owner, cover.count)
        )
        image = np.where(count[..., None] > 0, _tint(call, owner, chosen), 1.0)
        self.axes.imshow(image, extent=(0, self.size[1], self.size[0], 0), aspect="auto")

    def marks(self) -> None:
        for mark, every in self.view.marks.items():
            boxes = every[self._cuts(every)]
            for row in range(min(len(boxes), MAX_DRAWN)):
                low, high = self.corners(boxes, row)
                starts = [low]
                if mark == OVERHANG:  # Only the strips beyond the edge.
                    beyond = np.flatnonzero(high > self.size)
                    starts = [np.where(np.arange(2) == axis, self.size, low) for axis in beyond]
                for start in starts:
                    self.rectangle(start, high, **_MARKS[mark], linewidth=0.8, zorder=3)

    def frame(self) -> None:
        self.rectangle(np.zeros(2), self.size, fill=False, edgecolor="black", lw=1.2, zorder=3.5)
        boxes, limits = self.view.boxes, []
        for axis, n in zip(
            [None, *self.plane][-2:] if self.plane else [None] * 2, self.size, strict=True
        ):
            low = 0 if axis is None else max(boxes.low[:, axis].min(initial=0), -2 * n)
            high = n if axis is None else min(boxes.high[:, axis].max(initial=n), 4 * n)
            edges: Any = [] if axis is None else self.view.cover.edges[axis]
            ticks: list[Any] = []
            for edge in edges[:: -(-len(edges) // 6) or 1]:
                if min([n - edge, *(edge - tick for tick in ticks)]) > 0.13 * (high - low):
                    ticks.append(edge)
            margin = 0.015 * (high - low)
            limits.append((low - margin, high + margin, [*ticks, n] if axis is not None else []))
        (top, bottom, rows), (left, right, columns) = limits
        self.axes.set(xlim=(left, right), ylim=(bottom, top), xticks=columns, yticks=rows)
        ratio = (bottom - top) / (right - left)
        self.axes.set_box_aspect(np.clip(ratio, 0.3, 1.0) if bottom - top > 2 else 0.14)
        self.axes.set_anchor("N")
        self.axes.spines[:].set_visible(False)
        self.axes.tick_params(labelsize=9, length=2)


def _slices(view: View, chosen: int | None) -> tuple[list[int], list[np.ndarray]]:
    """The two axes to draw, and the slices most worth drawing."""
    shape = view.operand.shape
    plane = sorted(sorted(range(len(shape)), key=lambda axis: shape[axis] > 1)[-2:])
    wanted = [
        boxes.low[:1] for boxes in (view.boxes[view.boxes.program == chosen], *view.marks.values())
    ]
    stack = [1 if axis in plane else n for axis, n in enumerate(shape)]
    firsts = [np.unravel_index(i, stack) for i in range(min(math.prod(stack), MAX_SLICES))]
    points = [*(point for group in wanted for point in group), *firsts]
    keys = [tuple(0 if axis in plane else int(i) for axis, i in enumerate(p)) for p in points]
    return plane, [np.array(key, int) for key in sorted(list(dict.fromkeys(keys))[:MAX_SLICES])]


def figure(call: Call, seen: Sequence[View], chosen: int | None = None) -> Figure:
    slices = [_slices(view, chosen) for view in seen]
    across = 2 if len(seen) == 4 else min(len(seen), 3)  # More would shrink in a narrow window.
    width = min(3.4, 7.5 / across)
    first_rows: list[int] = []
    heights: list[float] = []
    notes = 0.0  # The height of the lines under the panels.
    for start in range(0, len(seen), across):
        band = range(start, min(start + across, len(seen)))
        rows = max(len(slices[i][1]) for i in band)
        shapes = [np.array(seen[i].operand.shape)[slices[i][0]] for i in band]
        tallest = max(np.clip(s[0] / s[1], 0.3, 1.0) if len(s) == 2 else 0.2 for s in shapes)
        first_rows.append(len(heights))
        heights += [0.35 + 0.85 * tallest * width / rows**0.5] * rows
        notes += 0.17 * max(len(seen[i].marks) for i in band)
    marks = [mark for mark in _MARKS if any(mark in view.marks for view in seen)]
    height = 0.35 + 0.5 * len(first_rows) + sum(heights) + notes + (0.45 if marks else 0)
    canvas = Figure((max(6.5, width * across), height), layout="constrained")
    grid = canvas.add_gridspec(len(heights), across, height_ratios=heights)
    for i, (view, (plane, points)) in enumerate(zip(seen, slices, strict=True)):
        top = first_rows[i // across]
        column = [canvas.add_subplot(grid[top + row, i % across]) for row in range(len(points))]
        for axes, at in zip(column, points, strict=True):
            sheet = _Sheet(axes, view, plane, at)
            sheet.blocks(call, chosen)
            sheet.marks()
            sheet.frame()
            if sheet.others:
                index = ", ".join(":" if axis in plane else str(i) for axis, i in enumerate(at))
                axes.set_ylabel(f"[{index}]", fontsize=8)
        slabs = math.prod(n for axis, n in enumerate(view.operand.shape) if axis not in plane)
        left_out = [f"{len(points)} of {slabs:,} slices shown"] * (slabs > len(points))
        column[-1].set_xlabel("\n".join([*view.notes(), *left_out]), fontsize=9)
        caption = textwrap.fill(view.caption, int(12 * width))
        column[0].set_title(f"{view.operand.name} {view.operand.shape}\n{caption}", fontsize=10)
    if marks:
        handles = [Patch(**_MARKS[mark], label=mark) for mark in marks]
        canvas.legend(
            handles=handles, loc="outside lower center", ncols=2, fontsize=9, frameon=False
        )
    title = _heading(call) + ("" if chosen is None else f"; showing program {call.label(chosen)}")
    canvas.suptitle(textwrap.fill(title, 75), fontsize=10, fontweight="bold")
    return canvas


def _heading(call: Call) -> str:
    count = len(call.programs)
    if not call.grid:
        return call.name
    return f"{call.name}: grid {call.grid}, {count:,} program{'s' * (count != 1)}"


def picture(call: Call, seen: Sequence[View], chosen: int | None = None) -> dict[str, Any]:
    text = "\n".join([_heading(call), *(f"  {view.summary()}" for view in seen)])
    return display.picture(figure(call, seen, chosen), text)


def _number(call: Call, program: int | Sequence[int] | None) -> int | None:
    if program is None:
        return None
    try:
        return int(np.ravel_multi_index(tuple(np.atleast_1d(program)), call.grid))
    except (TypeError, ValueError):
        raise ValueError(
            f"program must be a position in the grid {call.grid}, got {program!r}."
        ) from None


def _show(call: Call, program: int | Sequence[int] | None, on_tpu: bool) -> None:
    try:
        seen, chosen = views(call, on_tpu=on_tpu), _number(call, program)
        if not len(call.programs) or not all(math.prod(view.operand.shape) for view in seen):
            raise CannotTell("its grid or one of its arrays is empty")
    except CannotTell as reason:
        print(f"Cannot draw {call.name}: {reason}.")
        return
    draw = functools.partial(picture, call, seen)
    display.show(draw(chosen))
    if len(call.programs) > 1:
        display.slider("program", len(call.programs), chosen, draw, call.label)


def _calls(f: Callable[..., Any], args: Any, target: str | None) -> list[tuple[Call, bool]]:
    """Each kernel, and whether it is to be judged by a TPU's rules."""
    if target is not None:
        with simulate(target):
            return [(call, find_target(target).kind == "tpu") for call in find_calls(f, *args)]
    try:
        calls = find_calls(f, *args)
    except (ValueError, NotImplementedError) as error:
        if "TPU device kind" not in str(error):
            raise
        return _calls(f, args, "tpu")  # It asks which TPU it is on.
    return [(call, call.is_for_a_tpu or device_for().kind == "tpu") for call in calls]


@reading_jax()
def show_blocks(
    f: Callable[..., Any],
    *args: Any,
    program: int | Sequence[int] | None = None,
    target: str | None = None,
) -> None:
    """Draw each array of every kernel in `f(*args)`, coloured by the program that gets it.

        show_blocks(matmul, a, b, program=(1, 0))

    No kernel is run, so `jax.ShapeDtypeStruct`s will do for arguments, except those that
    prefetched scalars come from. Gaps, overhang and collisions are marked. `program`
    highlights one position in the grid, and in a live notebook a slider steps through
    them all. The blocks that `emit_pipeline` copies for the program in view are numbered in
    order. A terminal gets a summary in words.

    `target` is as for `diagnose`. On a TPU, programs that take turns at a block do not
    collide. The default is this device, or a TPU for a kernel that is plainly written for one.
    """
    try:
        calls = _calls(f, args, target)
    except Exception as error:
        if mistakes.asks_the_device(error):
            return print(
                "Cannot draw this: the function asks the real device for something, such as its "
                "number of SMs, and that device is not here. Pass that number in."
            )
        if advice := mistakes.as_a_body(f):
            raise TypeError(advice) from None
        explained = mistakes.explain(error, f, otherwise="")
        if mistakes.reading_a_block_spec(error) or divisions.RULE in explained:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(explained) from None
        raise
    for call, on_tpu in calls:
        _show(call, program, on_tpu)
