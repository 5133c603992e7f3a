"""The checks for lesson 06."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import REORDERINGS, Exercise, has_blocks, normal


def _two_axes(call: Call) -> str | None:
    if len(call.grid) != 2:
        return f"The values are right, but the grid should keep both axes, and it is {call.grid}."
    return None


def _positive_bfloat16() -> list[tuple[Any, ...]]:
    arrays = normal((4, 128), (9, 200), (700, 5))
    return [(np.abs(x).astype(jnp.bfloat16),) for x in arrays]


EXERCISES = {
    "6a": Exercise(
        lambda x: x[np.arange(len(x)) // 8 % 2 == 0],
        lambda: [normal(shape) for shape in ((48, 128), (16, 256), (80, 4))],
        avoids=REORDERINGS,
    ),
    "6b": Exercise(
        lambda x: x.reshape(-1, 8, x.shape[1]).sum(axis=0),
        lambda: [normal(shape) for shape in ((16, 256), (40, 300), (8, 128))],
        targets=("tpu",),
        rule=_two_axes,
    ),
    "6c": Exercise(
        lambda x: np.cumsum(x.astype(np.float64), axis=0),
        _positive_bfloat16,
        ("time step", "channel"),
        targets=("gpu",),
        rule=has_blocks(128),
        tolerance=2**-7,  # One rounding to bfloat16.
    ),
}
