"""Solutions and checks for lesson 11."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_lab.exercises.exercise import Exercise, Ref, by_columns, normal

DECAY = 0.5


def subtracting_kernel(x_ref: Ref, out_ref: Ref) -> None:
    def step(t: Array, kept: Array) -> Array:
        v = DECAY * kept + x_ref[pl.ds(t, 1)]
        out_ref[pl.ds(t, 1)] = spikes = (v > 1).astype(v.dtype)
        return v - spikes

    lax.fori_loop(0, x_ref.shape[0], step, jnp.zeros((1, 128)))


def tiring_kernel(x_ref: Ref, out_ref: Ref) -> None:
    def step(t: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        kept, a = carry
        v = DECAY * kept + x_ref[pl.ds(t, 1)]
        out_ref[pl.ds(t, 1)] = spikes = (v > 1 + a).astype(v.dtype)
        return v * (1 - spikes), DECAY * a + spikes

    lax.fori_loop(0, x_ref.shape[0], step, (jnp.zeros((1, 128)), jnp.zeros((1, 128))))


def packing_kernel(x_ref: Ref, out_ref: Ref) -> None:
    def step(t: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        kept, word = carry
        v = DECAY * kept + x_ref[pl.ds(t, 1)].astype(jnp.float32) / 4
        fired = v > 1
        return jnp.where(fired, 0.0, v), word | (fired.astype(jnp.int32) << t)

    start = (jnp.zeros((1, 128)), jnp.zeros((1, 128), jnp.int32))
    _, out_ref[...] = lax.fori_loop(0, x_ref.shape[0], step, start)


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
EXERCISES = {
    "11a": Exercise(
        functools.partial(by_columns, subtracting_kernel),
        functools.partial(_spikes, subtract=True),
        _currents,
        AXES,
        shown=subtracting_kernel,
    ),
    "11b": Exercise(
        functools.partial(by_columns, tiring_kernel),
        functools.partial(_spikes, tire=True),
        _currents,
        AXES,
        shown=tiring_kernel,
    ),
    "11c": Exercise(
        functools.partial(by_columns, packing_kernel, out_steps=1),
        lambda x: 2.0 ** np.arange(len(x))[None] @ _spikes(x / 4),
        lambda: [((4 * x).astype(np.int32),) for (x,) in _currents()],
        ("row", "neuron"),
        tolerance=0,
        shown=packing_kernel,
    ),
}
