"""The checks for lesson 22."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from pallas_lab.exercises.exercise import Exercise, equals, normal, overflows


def _totals(logits: np.ndarray) -> np.ndarray:
    return np.log(np.exp(logits.astype(np.float64)).sum(axis=1, keepdims=True))


def _loss(logits: np.ndarray, targets: np.ndarray, z: float = 0.01) -> np.ndarray:
    total = _totals(logits)
    return (total - np.take_along_axis(logits, targets[:, None], 1) + z * total**2)[:, 0]


def _gradient(logits: Any, targets: Any, g: Any, z: float = 0.01) -> np.ndarray:
    total, is_target = _totals(logits), np.eye(logits.shape[1])[targets]
    return g[:, None] * ((1 + 2 * z * total) * np.exp(logits - total) - is_target)


def _case(rows: int, vocabulary: int, shift: int = 0) -> tuple[np.ndarray, ...]:
    """Even rows are moved down by `shift` and odd rows up, so no one number brings both back."""
    logits, g = normal((rows, vocabulary), (rows,))
    logits = 2 * logits
    logits[::2] -= shift
    logits[1::2] += shift
    return logits, 37 * np.arange(rows, dtype=np.int32) % vocabulary, g


def _with_padding(rows: int, vocabulary: int, shift: int = 0) -> tuple[np.ndarray, ...]:
    logits, targets, g = _case(rows, vocabulary, shift)
    targets[1] = vocabulary - 1  # With row 0's, the first token and the last are both targets.
    return logits, np.where((g > 0.3) & (np.arange(rows) > 1), -1, targets)


def _loss_or_zero(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.where(targets < 0, 0, _loss(logits, targets, z=0))


def _padded_with_zeros(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return _loss_or_zero(np.pad(logits, [(0, 0), (0, -logits.shape[1] % 128)]), targets)


_OUT_OF_RANGE = "`exp` is out of range on these logits. Subtract each row's own maximum first."
_WHOLE = (8, 128), (16, 384, 120)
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
        causes={
            "The slope of a square has a factor of 2.": equals(partial(_gradient, z=0.005)),
            "Each row must be multiplied by its `g`.": equals(
                lambda logits, targets, g: _gradient(logits, targets, np.ones_like(g))
            ),
            _OUT_OF_RANGE: overflows,
        },
    ),
    "22c": _on_a_t4(
        _loss_or_zero,
        lambda: [_with_padding(*shape) for shape in ((8, 128), (13, 200), (3, 5, 120))],
        axes=("row",),
        causes={
            "The sum counts the padding. Pad with a logit whose `exp` is 0.": equals(
                _padded_with_zeros
            ),
            _OUT_OF_RANGE: overflows,
        },
    ),
}
