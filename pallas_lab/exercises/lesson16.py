"""The checks for lesson 16."""

from __future__ import annotations

from typing import Any

import numpy as np

from pallas_lab.exercises.exercise import REORDERINGS, Exercise, normal, product_tolerance


def _take(x: np.ndarray, order: np.ndarray) -> np.ndarray:
    return x.reshape(-1, 8, x.shape[1])[order].reshape(-1, x.shape[1])


def _case(order: list[int], *shapes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    return *(a / 3 for a in normal(*shapes)), np.array(order, np.int32)


_ON_TPU: dict[str, Any] = {"targets": ("tpu",), "partly_checked": True}
EXERCISES = {
    "16a": Exercise(
        _take,
        lambda: [_case([2, 0, 1], (24, 128)), _case([3, 3], (32, 20))],
        avoids=REORDERINGS,
        **_ON_TPU,
    ),
    "16b": Exercise(
        lambda x, order: _take(x, np.argsort(order)),
        lambda: [_case([2, 0, 1], (24, 128)), _case([1, 3, 0, 2], (32, 20))],
        avoids=REORDERINGS,
        **_ON_TPU,
    ),
    "16c": Exercise(
        lambda x, w, experts: np.einsum("mk,mkn->mn", x, w[experts.repeat(8)]),
        lambda: [_case([1, 0], (16, 128), (2, 128, 128)), _case([3, 3, 1], (24, 20), (4, 20, 50))],
        tolerance=product_tolerance(),
        avoids=REORDERINGS,
        **_ON_TPU,
    ),
}
