"""The checks for lesson 03."""

from __future__ import annotations

import numpy as np

from pallas_lab.exercises.exercise import REORDERINGS, Exercise, has_blocks, normal

WHOLE = ((16, 256), (24, 384), (8, 640))
EXERCISES = {
    "3a": Exercise(
        lambda x: np.hstack(np.hsplit(x, x.shape[1] // 128)[::-1]),
        lambda: [normal(shape) for shape in WHOLE],
        avoids=REORDERINGS,
    ),
    "3b": Exercise(np.add, lambda: [normal((m, n), (1, n)) for m, n in WHOLE]),
    "3c": Exercise(
        np.outer,
        lambda: [normal((m, 1), (1, n)) for m, n in ((16, 256), (20, 300), (3, 5))],
        rule=has_blocks(8, 128),
    ),
}
