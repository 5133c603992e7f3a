"""The checks for lesson 15."""

from __future__ import annotations

import numpy as np

from pallas_lab.diagnosis.analysis.footprint import follow
from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import (
    STARTS_AT_ZERO,
    Exercise,
    normal,
    product_tolerance,
    underflows,
)


def _attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    allowed = np.tri(len(q)) - np.tri(len(q), k=-100)
    allowed[:, :4] = np.tri(len(q), 4)
    weights = allowed * np.exp(q.astype(np.float64) @ k.T / 8)
    return weights @ v / weights.sum(axis=1, keepdims=True)


def _ragged(steps: int, *lengths: int) -> tuple[np.ndarray, np.ndarray]:
    (x,), sizes = normal((len(lengths), steps, 128)), np.array(lengths, np.int32)
    x[np.arange(steps) >= sizes[:, None]] = np.nan
    return x, sizes


def _far_apart() -> tuple[np.ndarray]:
    """Rows far above and below zero, and two whose pieces of 128 differ by hundreds."""
    x = 3 * normal((16, 384))[0] + np.array([200, -300] * 8, np.float32)[:, None]
    x[0, :128] -= 400
    x[2, 128:] -= 400
    return (x,)


def _reads_in_pieces(call: Call) -> str | None:
    reads = [a.local for a in follow(call).accesses if a.operand == 0]
    widest = max(((r.high - r.low)[:, -1].max(initial=0) for r in reads), default=0)
    if widest > 128:
        return f"The values are right, but it reads {widest} columns at a time, not 128."
    return None


def _skips_padding(call: Call) -> str | None:
    if call.tables and call.operands[0].block[1] == 8:
        starts = call.starts(call.operands[0])
        if (starts[:, 1] < call.tables[0][starts[:, 0]]).all():
            return None
    return (
        "The values are right, but it should prefetch `lengths`, and load only blocks of 8 steps "
        "that hold data."
    )


EXERCISES = {
    "15a": Exercise(
        _attention,
        lambda: [normal(*[(length, 64)] * 3) for length in (64, 128)],
        ("query", "feature"),
        tolerance=product_tolerance(),
        assumes={"BLOCK": 64, "WINDOW": 100},
    ),
    "15b": Exercise(
        lambda x: np.logaddexp.reduce(x.astype(np.float64), axis=1, keepdims=True),
        lambda: [normal((8, 128)), _far_apart()],
        rule=_reads_in_pieces,
        causes={STARTS_AT_ZERO: underflows},
    ),
    "15c": Exercise(
        lambda x, _: np.nansum(x, axis=1, keepdims=True),
        lambda: [_ragged(16, 16, 8), _ragged(131, 1, 131, 13)],
        ("sequence", "row", "channel"),
        ("tpu",),
        rule=_skips_padding,
        partly_checked=True,
    ),
}
