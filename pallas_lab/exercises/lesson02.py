"""The checks for lesson 02."""

from __future__ import annotations

from typing import Any

import numpy as np

from pallas_lab.exercises.exercise import REORDERINGS, Exercise, has_grid, normal


def _chessboard(x: np.ndarray) -> np.ndarray:
    rows, columns = np.indices(x.shape)
    return x * (-1) ** (rows // 8 + columns // 128)


def _rows() -> list[tuple[Any, ...]]:
    return [normal(shape) for shape in ((8, 128), (5, 256), (2, 128))]


EXERCISES = {
    "2a": Exercise(lambda x: x[::-1], _rows, avoids=REORDERINGS),
    "2b": Exercise(lambda x: np.diff(x, axis=0), _rows, rule=has_grid(lambda rows, _: (rows,))),
    "2c": Exercise(
        _chessboard,
        lambda: [normal(shape) for shape in ((16, 256), (24, 512), (8, 384))],
        rule=has_grid(lambda rows, columns: (rows // 8, columns // 128)),
    ),
}
