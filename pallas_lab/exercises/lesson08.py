"""The checks for lesson 08."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import (
    STARTS_AT_ZERO,
    Exercise,
    equals,
    has_blocks,
    loads_ahead,
    normal,
    sequences,
)
from pallas_lab.measure.reference import indrnn_reference


def _halves(*shapes: tuple[int, ...], scale: float = 1) -> list[tuple[Any, ...]]:
    return [((scale * x).astype(jnp.bfloat16),) for x in normal(*shapes)]


def _one_word(call: Call) -> str | None:
    return has_blocks(128 if call.operands[0].dtype == np.float32 else 256)(call)


def _full_width(call: Call) -> str | None:
    _, steps, channels = call.operands[0].shape
    return has_blocks(128 // channels, steps, channels)(call)


EXERCISES = {
    "8a": Exercise(
        lambda x: x.astype(np.float64),
        lambda: [normal((8, 512)), *_halves((16, 512))],
        rule=_one_word,
    ),
    "8b": Exercise(
        indrnn_reference,
        sequences((16, 5, 16), (12, 9, 32), (2, 3, 64)),
        ("sequence", "time step", "channel"),
        rule=_full_width,
    ),
    "8c": Exercise(
        lambda x: np.maximum.accumulate(x.astype(np.float64)),
        lambda: [*_halves((8, 256), (24, 300)), *_halves((16, 3), scale=-1e6)],
        ("time step", "channel"),
        targets=("gpu",),
        rule=loads_ahead(8, 256),
        causes={STARTS_AT_ZERO: equals(lambda x: np.maximum.accumulate(np.float64(x)).clip(0))},
    ),
}
