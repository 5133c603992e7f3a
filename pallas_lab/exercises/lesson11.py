"""The checks for lesson 11."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pallas_lab.exercises.exercise import Exercise, normal


def _spikes(x: np.ndarray, *, subtract: bool = False, tire: bool = False) -> np.ndarray:
    spikes = np.zeros(x.shape, np.float32)
    v = a = np.zeros(x.shape[1], np.float32)
    for t, row in enumerate(x.astype(np.float32)):
        v = v / 2 + row
        spikes[t] = v > 1 + a
        v, a = v - spikes[t] * (1 if subtract else v), a / 2 + spikes[t] * tire
    return spikes


def _currents() -> list[tuple[Any, ...]]:
    short, long = (x + 0.5 for x in normal((5, 128), (31, 256)))
    return [(np.round(4 * short) / 4,), (long,)]  # Quarters land exactly on the threshold.


AXES = ("time step", "neuron")
_neuron = functools.partial(Exercise, assumes={"DECAY": 0.5, "THRESHOLD": 1})
EXERCISES = {
    "11a": _neuron(
        functools.partial(_spikes, subtract=True),
        _currents,
        AXES,
    ),
    "11b": _neuron(
        functools.partial(_spikes, tire=True),
        _currents,
        AXES,
    ),
    "11c": _neuron(
        lambda x: 2.0 ** np.arange(len(x))[None] @ _spikes(x / 4),
        lambda: [((4 * x).astype(np.int32),) for (x,) in _currents()],
        ("row", "neuron"),
        tolerance=0,
    ),
}
