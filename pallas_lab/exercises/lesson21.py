"""The checks for lesson 21."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.exercises.exercise import Exercise, exact_product, normal, uses_tensor_cores
from pallas_scan import jaxprs


def _cases(*sizes: tuple[int, int, int]) -> Callable[[], list[tuple[Any, ...]]]:
    return lambda: [tuple(np.float16(x / 4) for x in normal((m, k), (k, n))) for m, k, n in sizes]


def _stores_safely(call: Call) -> str | None:
    """No interpreter sees these mistakes, so look at the order of the kernel's operations."""
    names = [e.primitive.name for e in jaxprs.equations(call.body)]
    if "copy_smem_to_gmem" not in names:
        return "The values are right, but they should go out with `plgpu.copy_smem_to_gmem`."
    copy = names.index("copy_smem_to_gmem")
    store = max(i for i, name in enumerate(names[:copy]) if name in ("swap", "store"))
    if "commit_smem" not in names[store:copy]:
        return "The TMA may read the tile too soon. Put `plgpu.commit_smem()` before the copy."
    if "wait_smem_to_gmem" not in names[copy:]:
        return "The program may end before its copy does. Add `plgpu.wait_smem_to_gmem(0)`."
    return None


def _has_four_programs(call: Call) -> str | None:
    if len(call.programs) != 4:
        return f"The values are right, but it should take 4 programs, not {len(call.programs)}."
    return uses_tensor_cores(call)


_on_hopper = partial(
    Exercise,
    expected=exact_product,
    targets=("H100",),
    dtype="float32",
    one_launch=True,
    partly_checked=True,
)
EXERCISES = {
    "21a": _on_hopper(cases=_cases((256, 64, 256), (256, 128, 384))),
    "21b": _on_hopper(
        cases=_cases((128, 64, 128), (256, 128, 128)),
        rule=_stores_safely,
    ),
    "21c": _on_hopper(
        cases=_cases((128, 256, 128), (128, 600, 128)),
        rule=_has_four_programs,
        computes_outside=True,
    ),
}
