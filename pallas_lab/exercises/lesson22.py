"""The checks for lesson 22."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from pallas_lab.exercises.exercise import Exercise, equals, normal


def _totals(logits: np.ndarray) -> np.ndarray:
    return np.log(np.exp(logits.astype(np.float64)).sum(axis=1, keepdims=True))


def _loss(logits: np.ndarray, targets: np.ndarray, z: float = 0.01) -> np.ndarray:
    total = _totals(logits)
    return (total - np.take_along_axis(logits, targets[:, None], 1) + z * total**2)[:, 0]


def _gradient(logits: Any, targets: Any, g: Any, z: float = 0.01) -> np.ndarray:
    total, is_target = _totals(logits), np.eye(logits.shape[1])[targets]
    return g[:, None] * ((1 + 2 * z * total) * np.exp(logits - total) - is_target)


def _case(rows: int, vocabulary: int) -> tuple[np.ndarray, ...]:
    logits, g = normal((rows, vocabulary), (rows,))
    return 2 * logits, 37 * np.arange(rows, dtype=np.int32) % vocabulary, g


def _with_padding(rows: int, vocabulary: int) -> tuple[np.ndarray, ...]:
    logits, targets, g = _case(rows, vocabulary)
    return logits, np.where(g > 0.3, -1, targets)


_WHOLE = (8, 128), (16, 384)
_on_a_t4 = partial(Exercise, targets=("gpu",), emulated_on="T4")
EXERCISES = {
    "22a": _on_a_t4(
        _loss,
        lambda: [_case(*shape)[:2] for shape in _WHOLE],
        axes=("row",),
        causes={"That is the cross-entropy alone.": equals(partial(_loss, z=0))},
    ),
    "22b": _on_a_t4(
        _gradient,
        lambda: [_case(*shape) for shape in _WHOLE],
        causes={"The slope of a square has a factor of 2.": equals(partial(_gradient, z=0.005))},
    ),
    "22c": _on_a_t4(
        lambda logits, targets: np.where(targets < 0, 0, _loss(logits, targets, z=0)),
        lambda: [_with_padding(*shape) for shape in ((8, 128), (13, 200), (3, 5))],
        axes=("row",),
    ),
}
