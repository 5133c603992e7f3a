"""The checks for lesson 20."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_lab.exercises.exercise import Exercise, equals, normal, uses_tensor_cores
from pallas_scan.compat import jax_is_before

BLOCK, PAGE = 64, 16


def _scores(q: np.ndarray, k: np.ndarray) -> np.ndarray:
    return np.einsum("bqhd,bkhd->bhqk", q, k, dtype=np.float64) / 8


def _biased(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    query, key = np.indices((q.shape[1],) * 2)
    weights = np.exp(_scores(q, k) - 0.125 * np.abs(query - key)) * (key <= query)
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)


def _examine_the_scores(f: Any) -> str | None:
    """Try the reader's `adjust` alone. A softmax ignores what is added to a whole row."""
    if not (adjust := getattr(f, "keywords", {}).get("adjust")):
        return None
    query, key = jnp.indices((BLOCK, BLOCK))
    row = np.asarray(adjust(jnp.zeros((BLOCK, BLOCK)), query, key))[4]
    if row[4] == -np.inf:
        return "Your scores hide a query's own key, which it should see."
    if row[5] > row[4] - 100:
        return f"Your scores do not mask later keys: from 0, query 4 and key 5 get {row[5]:g}."
    if not np.isclose(change := row[3] - row[4], -0.125):
        return f"Your score changes by {change:g} for a key one position behind, not by -0.125."
    return None


def _relu(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.einsum("bhqk,bkhd->bqhd", np.maximum(_scores(q, k), 0), v) / q.shape[1]


def _counted_twice(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    again = slice(q.shape[1] - BLOCK, (q.shape[1] - 1) // BLOCK * BLOCK)
    return _relu(q, k, v) + _relu(q, k[:, again], v[:, again])


def _grouped(x: np.ndarray, w: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.einsum("rk,rkn->rn", x, np.repeat(w, sizes, axis=0), dtype=np.float64)


def _heads() -> list[tuple[Any, ...]]:
    return [tuple(map(np.float16, normal(*[s] * 3))) for s in ((1, 128, 1, 64), (1, 150, 2, 64))]


def _groups() -> list[tuple[Any, ...]]:
    every = ([64, 64], [20, 0, 50, 5, 117, 0])
    arrays = [normal((sum(sizes), 64), (len(sizes), 64, 64)) for sizes in every]
    return [
        (np.float16(x), np.float16(w / 8), np.array(sizes, "i4"))
        for (x, w), sizes in zip(arrays, every, strict=True)
    ]


def _paged(*arrays: np.ndarray, sees: Any = lambda length: length, in_order: bool = False) -> Any:
    q, k, v, table, lengths = arrays
    results = []
    for queries, pages, length in zip(q.astype(np.float64), table, lengths, strict=True):
        pages = np.arange(len(pages)) if in_order else pages
        keys, values = (pool[pages].reshape(-1, 64)[: sees(length)] for pool in (k, v))
        weights = np.exp(queries @ keys.T / 8)
        results.append(weights @ values / weights.sum(axis=1, keepdims=True))
    return np.stack(results)


def _pools() -> list[tuple[Any, ...]]:
    """Whole steps first. Then lengths that end inside a page, and a pool in no order."""
    cases = []
    for lengths, width in (([64], 4), ([150, 1, 81], 12)):
        count = len(lengths) * width
        table = np.random.default_rng(0).permutation(count).reshape(-1, width)
        arrays = normal((len(lengths), 8, 64), (count, PAGE, 64), (count, PAGE, 64))
        cases.append((*map(np.float16, arrays), np.int32(table), np.array(lengths, "int32")))
    return cases


_on_a_t4 = partial(
    Exercise,
    targets=() if jax_is_before(0, 11) else ("T4",),  # That JAX has no Mosaic GPU for a T4.
    tolerance=2**-9,
    rule=uses_tensor_cores,
    emulated_on="T4",
    partly_checked=True,
)
_AXES = ("sequence", "position", "head", "channel")
EXERCISES = {
    "20a": _on_a_t4(
        _biased,
        _heads,
        _AXES,
        examine=_examine_the_scores,
    ),
    "20b": _on_a_t4(
        _relu,
        _heads,
        _AXES,
        causes={
            "The last block's keys overlap and count twice. Hide those before `BLOCK * j`.": equals(
                _counted_twice, within=2e-3
            ),
            "The result has not been divided by the length.": equals(
                lambda q, k, v: _relu(q, k, v) * q.shape[1], within=0.05
            ),
            "The ReLU is missing: negative scores count too.": equals(
                lambda q, k, v: _relu(q, k, v) - _relu(-q, k, v), within=2e-3
            ),
            "Only the last block of keys counts. Add to the carry.": equals(
                lambda q, k, v: _relu(q, k[:, -BLOCK:], v[:, -BLOCK:]), within=2e-3
            ),
        },
    ),
    "20c": _on_a_t4(
        _grouped,
        _groups,
        avoids=("gather",),
    ),
    "20d": _on_a_t4(
        _paged,
        _pools,
        ("sequence", "head", "channel"),
        avoids=("gather",),
        causes={
            "Keys past the sequence's length count too. Hide their scores.": equals(
                partial(_paged, sees=lambda length: length + -length % BLOCK), within=4e-3
            ),
            "It sees one key too many. The last real key is at `length - 1`.": equals(
                partial(_paged, sees=lambda length: length + 1), within=4e-3
            ),
            "It takes the pool's pages in order. Look each one up in `table_ref`.": equals(
                partial(_paged, in_order=True), within=4e-3
            ),
        },
    ),
}
