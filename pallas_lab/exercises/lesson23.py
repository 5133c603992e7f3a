"""The checks for lesson 23."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import (
    STARTS_AT_ZERO,
    Exercise,
    equals,
    exact_product,
    normal,
    overflows,
    underflows,
)

_FOUR_BIT_SHAPES = (64, 128), (192, 384)


def _quantised(rows: int, columns: int, levels: int) -> tuple[np.ndarray, ...]:
    """A vector, whole numbers that use their whole range, their scales and a bias."""
    x, scales, bias = normal((rows,), (columns,), (columns,))
    w = np.random.default_rng(0).integers(-levels, levels, (rows, columns), np.int8)
    return x, w, scales / (levels * 8), bias


def _product(x: np.ndarray, w: np.ndarray, scales: np.ndarray, bias: Any = 0) -> np.ndarray:
    return exact_product(x, w) * scales + bias


def _takes_packed_weights(call: Call) -> str | None:
    inputs = [operand for operand in call.operands if not operand.is_output]
    matrix = max(inputs, key=lambda operand: math.prod(operand.shape))
    given = math.prod(matrix.shape) * matrix.dtype.itemsize
    if matrix.dtype.kind == "f" or 2 * given not in map(math.prod, _FOUR_BIT_SHAPES):
        return "The values are right, but the kernel should be given two weights in each byte."
    return None


def _rows(rows: int, vocabulary: int, shift: int = 0) -> tuple[np.ndarray, ...]:
    """The logits rise along even rows and fall along odd ones, so the maximum has to move."""
    (logits,), slope = normal((rows, vocabulary)), np.linspace(0, shift, vocabulary, dtype="f4")
    logits[::2] += slope
    logits[1::2] -= slope + shift
    targets = vocabulary - 1 - 1237 * np.arange(rows, dtype=np.int32) % vocabulary
    targets[-1] %= 128  # The first row's is in the last piece, and the last row's in the first.
    return logits, targets


def _loss(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    chosen = logits[np.arange(len(logits)), targets]
    return np.logaddexp.reduce(logits.astype(np.float64), axis=1) - chosen


_on_a_t4 = partial(Exercise, targets=("gpu",), emulated_on="T4", axes=("column",))
EXERCISES = {
    "23a": _on_a_t4(
        _product,
        lambda: [_quantised(*shape, 128) for shape in ((64, 128), (576, 320))],
        partly_checked=True,
        computes_outside=True,
        causes={
            "Each part has added the bias. Let only part 0 add it.": equals(
                lambda x, w, scales, bias: _product(x, w, scales, len(x) // 64 * bias)
            )
        },
    ),
    "23b": _on_a_t4(
        _product,
        lambda: [_quantised(*shape, 8)[:3] for shape in _FOUR_BIT_SHAPES],
        rule=_takes_packed_weights,
        partly_checked=True,
        computes_outside=True,
        one_launch=True,
    ),
    "23c": _on_a_t4(
        _loss,
        lambda: [_rows(3, 384), _rows(2, 50_304, 120)],
        axes=("row",),
        partly_checked=True,
        causes={
            STARTS_AT_ZERO: underflows,
            "`exp` is out of range. Subtract the running maximum first.": overflows,
        },
    ),
}
