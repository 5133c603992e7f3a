"""The checks for lesson 19."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import (
    Exercise,
    equals,
    exact_product,
    normal,
    products,
    uses_tensor_cores,
)
from pallas_scan import jaxprs

TILE, DEPTH = 128, 64


def _cases(*cases: tuple[tuple[int, int], ...]) -> Callable[[], list[tuple[Any, ...]]]:
    return lambda: [tuple((a / 4).astype(jnp.bfloat16) for a in normal(*case)) for case in cases]


def _triangular(a: np.ndarray, b: np.ndarray, first: int = 1, each: int = TILE) -> np.ndarray:
    rows, columns = np.indices(a.shape)
    return exact_product(np.where(columns < (first + rows // TILE) * each, a, 0), b)


def _gated(x: np.ndarray, w: np.ndarray, v: np.ndarray) -> np.ndarray:
    gate = exact_product(x, w)
    return gate / (1 + np.exp(-gate)) * exact_product(x, v)


def _normalised(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    total = exact_product(a, b)
    return total / np.sqrt(np.mean(total**2, axis=1, keepdims=True) + 1e-6)


def _has_one_pipeline(call: Call) -> str | None:
    """A pipeline of one step may have no loop."""
    loops = (e for e in jaxprs.equations(call.body) if e.primitive.name in ("scan", "while"))
    bodies = (jaxprs.opened(e.params.get("jaxpr", e.params.get("body_jaxpr")))[0] for e in loops)
    if max(map(products, bodies), default=0) == 1:
        return "The values are right, but `x` is fetched twice. Do both products in one step."
    return None


_on_hopper = partial(
    Exercise,
    targets=("H100",),
    emulated_on="H100",
    dtype="float32",
    one_launch=True,
    assumes={"TILE": TILE, "DEPTH": DEPTH},
)
EXERCISES = {
    "19a": _on_hopper(
        _triangular,
        _cases(((256, 256), (256, 128)), ((384, 384), (384, 256))),
        causes={
            "Too few steps: a tile is `TILE` wide, and a step takes only `DEPTH` of it.": equals(
                partial(_triangular, each=DEPTH)
            ),
            "It stops short of the diagonal. Row `i` has `i + 1` tiles that count.": equals(
                partial(_triangular, first=0)
            ),
        },
    ),
    "19b": _on_hopper(
        _gated,
        _cases(((128, 64), (64, 64), (64, 64)), ((256, 256), (256, 128), (256, 128))),
        rule=_has_one_pipeline,
    ),
    "19c": _on_hopper(
        _normalised,
        _cases(((128, 128), (128, 128)), ((200, 150), (150, 100)), ((5, 3), (3, 7))),
        rule=uses_tensor_cores,
        causes={
            "The mean counts the padding. Divide by the true width.": equals(
                lambda a, b: _normalised(a, b) * np.sqrt(TILE / b.shape[1])
            )
        },
    ),
}
