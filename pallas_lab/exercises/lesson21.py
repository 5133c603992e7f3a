"""The checks for lesson 21."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import Exercise, equals, exact_product, normal, uses_tensor_cores
from pallas_scan import jaxprs
from pallas_scan.shapes import round_up

DEPTH = 64
_NO_FENCE = (
    "The TMA may read the tile too soon. Put `plgpu.commit_smem()` between the store and the copy."
)
_NO_WAIT = (
    "The program may end before its copy does. End with `plgpu.wait_smem_to_gmem(0)`, where the "
    "number says how many copies may still be running."
)


def _cases(*sizes: tuple[int, int, int]) -> Callable[[], list[tuple[Any, ...]]]:
    return lambda: [tuple(np.float16(x / 4) for x in normal((m, k), (k, n))) for m, k, n in sizes]


def _stores_safely(call: Call) -> str | None:
    """The order of the kernel's operations shows these mistakes, even with no emulator."""
    if "copy_smem_to_gmem" not in call.primitives:
        return "The values are right, but they should go out with `plgpu.copy_smem_to_gmem`."
    needs_fence, group_is_open, groups_running = False, False, 0
    for equation in jaxprs.equations(call.body):
        name = equation.primitive.name
        if name in ("swap", "store"):
            needs_fence = True
        elif name == "commit_smem":
            needs_fence = False
        elif name == "copy_smem_to_gmem":
            if needs_fence:
                return _NO_FENCE
            group_is_open = True
        elif name == "wait_smem_to_gmem":
            # JAX 0.10 passes the count as an operand, and later versions as a parameter.
            operands: Any = equation.invars
            allowed = operands[0].val if operands else equation.params["n"]
            groups_running = min(groups_running, allowed)
        if name == "commit_group" or equation.params.get("commit_group"):
            group_is_open, groups_running = False, groups_running + 1
    if group_is_open:
        return "No wait covers a copy whose group is never closed. Leave `commit_group` on."
    return _NO_WAIT if groups_running else None


def _without_tails(a: np.ndarray, b: np.ndarray, padded_to: int) -> np.ndarray:
    """The product if each quarter of the sum stops at its last whole step."""
    quarter = round_up(len(b), padded_to) // 4
    kept = np.arange(len(b)) % quarter < quarter - quarter % DEPTH
    return exact_product(a[:, kept], b[kept])


def _drops_tails(result: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
    too_little = (1, DEPTH, 2 * DEPTH)
    return any(equals(partial(_without_tails, padded_to=n))(result, a, b) for n in too_little)


def _has_four_programs(call: Call) -> str | None:
    if len(call.programs) != 4:
        return f"The values are right, but it should take 4 programs, not {len(call.programs)}."
    return uses_tensor_cores(call)


_on_hopper = partial(
    Exercise,
    expected=exact_product,
    targets=("H100",),
    emulated_on="H100",
    dtype="float32",
    one_launch=True,
    partly_checked=True,
    assumes={"TILE": 128, "DEPTH": DEPTH},
)
EXERCISES = {
    "21a": _on_hopper(cases=_cases((384, 64, 256), (256, 128, 384))),
    "21b": _on_hopper(
        cases=_cases((128, 64, 128), (256, 128, 128)),
        rule=_stores_safely,
    ),
    "21c": _on_hopper(
        cases=_cases((128, 256, 128), (128, 600, 128)),
        rule=_has_four_programs,
        computes_outside=True,
        causes={
            "`tile_product` takes only whole steps of `DEPTH`, so each quarter has lost its end. "
            "Pad `k` to a multiple of `4 * DEPTH`.": _drops_tails
        },
    ),
}
