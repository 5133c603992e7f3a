"""The checks for lesson 14."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import Exercise, normal


def _sharded(axis: int, sizes: tuple[int, ...]) -> Callable[[Call], str | None]:
    def rule(call: Call) -> str | None:
        if (shape := call.operands[0].shape)[axis] not in sizes:
            return f"The values are right, but the kernel gets {shape}, which is not a quarter."
        return None

    return rule


EXERCISES = {
    "14a": Exercise(
        lambda x: x - x.mean(axis=1, keepdims=True),
        lambda: [normal((1, 8, 512)), normal((1, 16, 64))],
        ("sequence", "time step", "channel"),
        rule=_sharded(2, (128, 16)),
    ),
    "14b": Exercise(
        lambda x: (x * x).sum(axis=0, keepdims=True),
        lambda: [normal((32, 128)), normal((4, 256))],
        rule=_sharded(0, (8, 1)),
    ),
    "14c": Exercise(
        lambda x: np.diff(x, axis=0, prepend=0),
        lambda: [normal((8, 128)), normal((20, 256))],
        ("time step", "channel"),
        rule=_sharded(0, (2, 5)),
    ),
}
