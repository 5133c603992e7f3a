"""The checks for lesson 07."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import Exercise, equals, normal, overflows


def _pairs() -> list[tuple[Any, ...]]:
    return [normal(shape, shape) for shape in ((8, 128), (24, 256))]


def _softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x.astype(np.float64))
    return weights / weights.sum(axis=1, keepdims=True)


def _eight_rows(call: Call) -> str | None:
    if len(call.programs) != pl.cdiv(call.operands[-1].shape[0], 8):
        return f"The values are right, but a grid of {call.grid} is not eight rows per program."
    return None


FAR_APART = np.array([[200], [-300], [500]], np.float32)  # No one shift suits all three rows.
EXERCISES = {
    "7a": Exercise(
        lambda v, g: g * np.maximum(1 - np.abs(v), 0),
        _pairs,
    ),
    "7b": Exercise(lambda v, g: 2 * g / (1 + 10 * np.abs(v - 1)) ** 2, _pairs, one_launch=True),
    "7c": Exercise(
        _softmax,
        lambda: [normal((16, 128)), normal((11, 5)), (normal((3, 200))[0] + FAR_APART,)],
        rule=_eight_rows,
        one_launch=True,
        causes={
            "The total counts the padding. Pad with a number whose `exp` is 0.": equals(
                lambda x: _softmax(np.pad(x, [(0, 0), (0, -x.shape[1] % 128)]))[:, : x.shape[1]]
            ),
            "`exp` is out of range. Subtract each row's own maximum.": overflows,
        },
    ),
}
