"""The checks for lesson 01."""

from __future__ import annotations

import numpy as np

from pallas_lab.exercises.exercise import REORDERINGS, Exercise, normal

# Every back end takes these sizes. Ragged ones need the blocks and padding of lesson 03.
SHAPES = ((8, 128), (2, 256), (16, 128))
EXERCISES = {
    "1a": Exercise(lambda x, y: x * y + 1, lambda: [normal(s, s) for s in SHAPES]),
    "1b": Exercise(
        lambda x: np.roll(x, len(x) // 2, 0),
        lambda: [normal(s) for s in SHAPES],
        avoids=REORDERINGS,
    ),
    "1c": Exercise(
        lambda x: np.linalg.norm(x, axis=1, keepdims=True),
        lambda: [normal(s) for s in SHAPES],
    ),
}
