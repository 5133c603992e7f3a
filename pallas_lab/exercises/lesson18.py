"""The checks for lesson 18."""

from __future__ import annotations

import numpy as np

from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import Exercise, equals, normal

EPSILON = 1e-6


def _layer_norm(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64)
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + EPSILON)


def _with_padding(x: np.ndarray) -> np.ndarray:
    mean, width = x.mean(axis=1, keepdims=True), x.shape[1]
    return (x - mean) / np.sqrt(x.var(axis=1, keepdims=True) + mean**2 * (-width % 128) / width)


def _lost_to_rounding(result: np.ndarray, x: np.ndarray) -> bool:
    return x.mean() > 50 and 1e-4 < np.abs(result - _layer_norm(x)).max() < 0.05


def _is_mosaic_gpu(call: Call) -> str | None:
    if call.equation.primitive.name == "pallas_call":
        return "The values are right, but the kernel should be a `plgpu.kernel`. Use `launch`."
    return None


EXERCISES = {
    "18a": Exercise(
        lambda x: np.maximum(x, 0),
        lambda: [normal((8, 64)), normal((4, 45)), normal((13, 70))],
        targets=("gpu",),
        emulated_on="H100",
    ),
    "18b": Exercise(
        lambda x: np.cumsum(x.astype(np.float64), axis=1),
        lambda: [normal((1, 128)), normal((3, 128))],
        targets=("gpu",),
        emulated_on="H100",
    ),
    "18c": Exercise(
        _layer_norm,
        lambda: [(normal((2, n))[0] + mean,) for n, mean in ((256, 2), (200, 2), (10, 100))],
        targets=("gpu",),
        emulated_on="H100",
        rule=_is_mosaic_gpu,
        one_launch=True,
        assumes={"EPSILON": 1e-6},
        causes={
            "The padding has got into the variance. Once the mean is subtracted it is no "
            "longer zero, so mask it.": equals(_with_padding),
            "The variance is divided by `width - 1`. LayerNorm divides by the width.": equals(
                lambda x: _layer_norm(x) * np.sqrt(1 - 1 / x.shape[1]), within=5e-5
            ),
            "They are off by only a little, as when `mean(x²) - mean(x)²` loses the "
            "variance to rounding. Subtract the mean first, and then square.": _lost_to_rounding,
            "The padding has got into a mean. Divide your sums by the true width.": equals(
                lambda x: _layer_norm(np.pad(x, [(0, 0), (0, -x.shape[1] % 128)]))[:, : x.shape[1]]
            ),
        },
    ),
}
