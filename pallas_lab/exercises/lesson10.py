"""The checks for lesson 10."""

from __future__ import annotations

from typing import Any

import numpy as np

from pallas_lab.exercises.exercise import Exercise, normal
from pallas_lab.measure.reference import example, indrnn_reference


def _bounded(x: np.ndarray, whh: np.ndarray) -> np.ndarray:
    bound = 2 ** (1 / len(x))
    return indrnn_reference(x, np.clip(whh, -bound, bound))


def _padded(steps: int, channels: int) -> tuple[Any, ...]:
    x, whh = example((steps, channels))
    lengths = np.arange(channels, dtype=np.int32) % (steps + 1)
    return np.where(np.arange(steps)[:, None] < lengths, x, np.float32("nan")), whh, lengths


def _held(x: np.ndarray, whh: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    states = np.vstack([np.zeros_like(whh), indrnn_reference(x, whh)])
    return np.take_along_axis(states, np.minimum(np.arange(1, len(x) + 1)[:, None], lengths), 0)


AXES = ("time step", "channel")
EXERCISES = {
    "10a": Exercise(
        _bounded,
        lambda: [(x, 2 * whh) for x, whh in map(example, ((4, 128), (21, 256)))],
        AXES,
    ),
    "10b": Exercise(
        _held,
        lambda: [_padded(3, 128), _padded(11, 256)],
        AXES,
    ),
    "10c": Exercise(
        lambda x, w, whh: indrnn_reference(np.float64(x) @ w, whh),
        lambda: [(*normal((t, 2), (2, c)), example((c,))[1]) for t, c in ((4, 128), (13, 300))],
        AXES,
        one_launch=True,
    ),
}
