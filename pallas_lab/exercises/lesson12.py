"""The checks for lesson 12."""

from __future__ import annotations

import numpy as np

from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import REORDERINGS, Exercise, normal
from pallas_scan import jaxprs


def _copies_by_hand(call: Call) -> str | None:
    if "dma_start" not in {equation.primitive.name for equation in jaxprs.equations(call.body)}:
        return "The values are right, but the kernel should start its own copies."
    scratch = [ref.aval for ref in call.body.invars[len(call.operands) :]]
    room = sum(ref.size for ref in scratch if ref.dtype == call.operands[0].dtype)
    steps, channels = call.operands[0].shape[0], call.operands[0].shape[-1]
    if steps > 8 and room < 2 * 8 * min(channels, 128):
        return "The values are right, but it needs two buffers, to fetch one tile ahead."
    return None


AXES = ("time step", "channel")
EXERCISES = {
    "12a": Exercise(
        lambda x: np.cumsum(x[::-1], axis=0)[::-1],
        lambda: [normal((16, 128)), normal((24, 130))],
        AXES,
        ("tpu",),
        avoids=REORDERINGS,
    ),
    "12b": Exercise(
        lambda x: np.diff(x, axis=0, prepend=0),
        lambda: [normal((16, 128)), normal((27, 130))],
        AXES,
        ("tpu",),
        avoids=REORDERINGS,
    ),
    "12c": Exercise(
        lambda x: x.reshape(-1, 8, x.shape[1]).sum(axis=0),
        lambda: [normal((40, 128)), normal((8, 256))],
        targets=("tpu",),
        rule=_copies_by_hand,
        partly_checked=True,
    ),
}
