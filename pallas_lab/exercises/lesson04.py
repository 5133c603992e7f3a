"""The checks for lesson 04."""

from __future__ import annotations

from pallas_lab.exercises.exercise import REORDERINGS, Exercise, sequences, stores_once
from pallas_lab.measure.reference import indrnn_reference

AXES = ("time step", "channel")
WHOLE = sequences((8, 128), (21, 384), (1, 256))
EXERCISES = {
    "4a": Exercise(
        lambda x, whh: indrnn_reference((1 - whh) * x, whh, activation=lambda z: z),
        WHOLE,
        AXES,
    ),
    "4b": Exercise(
        lambda x, whh: indrnn_reference(x[::-1], whh)[::-1],
        WHOLE,
        AXES,
        avoids=REORDERINGS,
    ),
    "4c": Exercise(
        lambda x, whh: indrnn_reference(x, whh)[-1:],
        sequences((8, 256), (21, 300), (1, 5)),
        ("row", "channel"),
        rule=stores_once,
    ),
}
