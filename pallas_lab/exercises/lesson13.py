"""The checks for lesson 13."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pallas_lab.diagnosis.analysis.boxes import Cover, volume
from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import (
    REORDERINGS,
    STARTS_AT_ZERO,
    Exercise,
    equals,
    has_grid,
    normal,
    sequences,
)
from pallas_lab.measure.reference import example, indrnn_reference
from pallas_lab.show import viewer


def _linear(x: np.ndarray, whh: np.ndarray, start: Any = None) -> np.ndarray:
    return indrnn_reference(x, whh, start, lambda z: z)


def _far_below_zero() -> tuple[np.ndarray]:
    """Ten chunks. Each of them holds the maximum of some channel."""
    (x,) = normal((80, 128))
    return (1e4 * x - 1e6,)


def _parallel_in_time(call: Call) -> str | None:
    """One program for each chunk, and the last of them does not go through all of time."""
    size = math.prod(call.operands[-1].shape)
    if fault := has_grid(lambda *_: (size // (8 * 128),))(call):
        return fault
    for view in viewer.views(call):
        last = Cover(view.boxes[view.boxes.program == len(call.programs) - 1], view.operand.shape)
        if len(call.programs) > 4 and volume(last.cells(last.count > 0)) > size // 2:
            return (
                f"The values are right, but the last program goes through `{view.operand.name}` "
                "from the start. It needs only its own chunk, and a summary of each one before."
            )
    return None


SHAPES = ((2, 4, 128), (5, 11, 128))
AXES = ("chunk", "row", "channel")
EXERCISES = {
    "13a": Exercise(
        lambda x, whh: _linear(x, whh)[:, -1:],
        sequences(*SHAPES),
        AXES,
    ),
    "13b": Exercise(
        lambda g, whh, starts: _linear(g[:, ::-1], whh, starts[:, 0])[:, ::-1],
        lambda: [(*example(shape), *normal((shape[0], 1, 128))) for shape in SHAPES],
        AXES,
        avoids=REORDERINGS,
    ),
    "13c": Exercise(
        np.maximum.accumulate,
        lambda: [normal((16, 128)), _far_below_zero()],
        ("time step", "channel"),
        rule=_parallel_in_time,
        causes={STARTS_AT_ZERO: equals(lambda x: np.maximum.accumulate(x).clip(0))},
    ),
}
