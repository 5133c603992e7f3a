"""The checks for lesson 05."""

from __future__ import annotations

import numpy as np

from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import Exercise, has_blocks, loads_ahead, normal, sequences
from pallas_lab.measure.reference import indrnn_reference


def _widest(call: Call) -> str | None:
    return has_blocks({256: 128, 1024: 256, 4096: 1024}[call.operands[0].shape[1]])(call)


AXES = ("time step", "channel")
EXERCISES = {
    "5a": Exercise(
        np.copy,
        lambda: [normal(shape) for shape in ((8, 1024), (5, 256), (3, 4096))],
        AXES,
        rule=_widest,
    ),
    "5b": Exercise(
        indrnn_reference,
        sequences((8, 128), (20, 384), (4, 256)),
        AXES,
        rule=loads_ahead(4),
    ),
    "5c": Exercise(
        indrnn_reference,
        sequences((8, 256), (27, 300), (3, 5)),
        AXES,
        rule=loads_ahead(8),
    ),
}
