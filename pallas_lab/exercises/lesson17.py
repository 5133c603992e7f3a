"""The checks for lesson 17."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pallas_lab.exercises.exercise import Exercise, normal, product_tolerance, sequences
from pallas_lab.measure.reference import example, indrnn_reference


def _advantages(rewards: np.ndarray, values: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """As a sum of all the later surprises, each weighted by the discounts on the way to it."""
    surprises = rewards + discounts * np.pad(values[1:], [(0, 1), (0, 0)]) - values
    decays = 0.95 * discounts.astype(np.float64)
    weights = (np.cumprod([1 + 0 * decays[0], *decays[t:-1]], 0) for t in range(len(rewards)))
    return np.stack([(weight * surprises[t:]).sum(0) for t, weight in enumerate(weights)])


def _episodes() -> list[tuple[Any, ...]]:
    cases = (normal(shape, shape, shape) for shape in ((3, 128), (21, 300)))
    return [(r, v, np.float32(0.9) * (ends < 1)) for r, v, ends in cases]


def _layers() -> list[tuple[Any, ...]]:
    sizes = ((2, 3, 4, 128), (5, 21, 70, 130))
    return [(*normal((b, t, n)), normal((n, c))[0] / n, example((c,))[1]) for b, t, n, c in sizes]


_Scan = functools.partial(Exercise, axes=("time step", "channel"), computes_outside=True)
EXERCISES = {
    "17a": _Scan(
        lambda x, decay: indrnn_reference((1 - decay) * x, decay, x[0], lambda z: z),
        sequences((3, 128), (21, 300)),
    ),
    "17b": _Scan(_advantages, _episodes, avoids=("concatenate", "pad", "scatter")),
    "17c": _Scan(
        lambda x, w, u: indrnn_reference(x.astype(np.float64) @ w, u, activation=np.tanh),
        _layers,
        axes=("sequence", "time step", "channel"),
        avoids=("transpose",),
        tolerance=product_tolerance(),
    ),
}
