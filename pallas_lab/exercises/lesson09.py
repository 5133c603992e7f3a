"""The checks for lesson 09."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pallas_lab.exercises.exercise import REORDERINGS, Exercise, normal
from pallas_lab.measure.reference import example, indrnn_reference


def _cases(activation: Callable[..., Any]) -> list[tuple[Any, ...]]:
    problems = [example(shape, seed=1) for shape in ((3, 128), (11, 256))]
    return [
        (*normal(x.shape), indrnn_reference(x, whh, None, activation).astype(np.float32), whh)
        for x, whh in problems
    ]


def _dz(g: np.ndarray, slope: np.ndarray, whh: np.ndarray) -> np.ndarray:
    dz = np.zeros((len(g) + 1, len(whh)))
    for t in reversed(range(len(g))):
        dz[t] = slope[t] * (g[t] + whh * dz[t + 1])
    return dz[:-1]


AXES = ("time step", "channel")
EXERCISES = {
    "9a": Exercise(
        lambda g, h, whh: _dz(g, 1 - h * h, whh),
        lambda: _cases(np.tanh),
        AXES,
    ),
    "9b": Exercise(
        lambda g, h, whh: whh * _dz(g, h > 0, whh)[:1],
        lambda: _cases(lambda z: np.maximum(z, 0)),
    ),
    "9c": Exercise(
        lambda x: x.cumsum(axis=0, dtype=np.float64)[::-1].cumsum(axis=0)[::-1],
        lambda: [normal(shape) for shape in ((4, 128), (9, 200))],
        AXES,
        avoids=REORDERINGS,
    ),
}
