"""What the check of an exercise consists of. Its solution is in `solutions.md`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import numpy as np

from pallas_lab.diagnosis.analysis.footprint import follow
from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.measure.reference import example
from pallas_scan import jaxprs
from pallas_scan.compat import jax_is_before

# Operations that only rearrange. An answer may use them outside its kernel, unless they are the
# task.
REORDERINGS = (
    "concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "rev", "scatter", "select_n",
    "split", "stack", "tile", "unstack",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Exercise:
    expected: Callable[..., np.ndarray]  # In NumPy, from the same arguments.
    cases: Callable[[], list[tuple[Any, ...]]]  # The simplest first.
    axes: tuple[str, ...] = ("row", "column")  # What to call the axes of the result.
    targets: tuple[Literal["gpu", "tpu", "T4", "H100"], ...] = ("gpu", "tpu")
    rule: Callable[[Call], str | None] = lambda call: None  # Anything else that the task asks.
    tolerance: float = 1e-4
    partly_checked: bool = False  # Whether `diagnose` has to leave something unanalysed.
    computes_outside: bool = False  # Whether some of the arithmetic may be outside the kernel.
    avoids: tuple[str, ...] = ()  # Operations that the task rules out there.
    dtype: str | None = None  # Of the result, if not that of the first argument.
    one_launch: bool = False  # Whether the task allows only one.
    emulated_on: str | None = None  # The card on which to emulate an answer, given the compilers.
    # The lesson's constants that a right answer uses, with the values that the check expects.
    assumes: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # Likely causes of wrong values, each with a test of the result and the arguments.
    causes: Mapping[str, Callable[..., bool]] = dataclasses.field(default_factory=dict)
    examine: Callable[[Any], str | None] = lambda f: None  # Finds a cause in a wrong answer itself.


def product_tolerance() -> float:
    """An accelerator multiplies matrices in reduced precision."""
    return 1e-4 if jax.default_backend() == "cpu" else 5e-2


def equals(wrong: Callable[..., np.ndarray], within: float = 1e-4) -> Callable[..., bool]:
    """A test for `causes`: the result is what this mistaken function gives."""
    return lambda result, *args: np.allclose(result, wrong(*args), within, within)


def overflows(result: np.ndarray, x: np.ndarray, *_: Any) -> bool:
    """A test for `causes`: the result is not finite, and `exp(x)` is out of float32's range."""
    return not np.isfinite(result).all() and np.abs(x).max() > 80


def underflows(result: np.ndarray, x: np.ndarray, *_: Any) -> bool:
    """A test for `causes`: only the rows of `x` that are far below zero have no finite result."""
    is_lost, top = ~np.isfinite(result).reshape(len(x), -1).all(axis=1), x.max(axis=1)
    return bool(is_lost.any() and (top[is_lost] < -80).all() and (top > 80).any())


STARTS_AT_ZERO = (
    "A running maximum that starts at 0 stays there in a row of negative numbers. Start it from "
    "the first value that you load, or from a number below them all."
)


def normal(*shapes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal(shape, np.float32) for shape in shapes)


def exact_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.astype(np.float64) @ b.astype(np.float64)


def has_blocks(*block: int) -> Callable[[Call], str | None]:
    """A rule: the output is cut into blocks that end in these sizes."""

    def rule(call: Call) -> str | None:
        found = call.operands[-1].block[-len(block) :]
        if not call.has_blocks:
            return "The values are right, but this task is about BlockSpecs. Use `lab.pallas_call`."
        if found != block:
            wanted, got = (" × ".join(map(str, sizes)) for sizes in (block, found))
            what = f"be {wanted} wide" if len(block) == 1 else f"end in {wanted}"
            return f"The values are right, but the output's blocks should {what}, not {got}."
        return None

    return rule


def has_grid(grid_for: Callable[..., tuple[int, ...]]) -> Callable[[Call], str | None]:
    """A rule: the grid is this function of the output's shape."""

    def rule(call: Call) -> str | None:
        if call.grid != (grid := grid_for(*call.operands[-1].shape)):
            return f"The values are right, but the grid should be {grid}, not {call.grid}."
        return None

    return rule


def loads_ahead(count: int, width: int = 128) -> Callable[[Call], str | None]:
    """A rule: blocks of this width, and so many rows loaded before any is stored."""

    def rule(call: Call) -> str | None:
        ahead = most = 0
        for access in follow(call).accesses:
            if access.writes:
                ahead = 0
            elif access.operand == 0 and len(access.local):
                ahead += int(access.local.high[0, 0] - access.local.low[0, 0])
                most = max(most, ahead)
        if most < min(count, call.operands[0].shape[0]):
            return f"The values are right, but it loads rows {most} at a time, not {count}."
        return has_blocks(width)(call)

    return rule


def stores_once(call: Call) -> str | None:
    """A rule: a row of 128 for each program, which is not stored again at every step."""
    writes = [a.local for a in follow(call).accesses if a.writes and a.operand < len(call.operands)]
    rows = sum(int((w.high - w.low).prod(axis=1).sum()) for w in writes) // 128
    if rows > 2 * len(call.programs):  # It may clear the output first.
        return "The values are right, but it stores at every step. Store once, after the loop."
    return has_blocks(1, 128)(call)


def products(jaxpr: Any) -> int:
    """How many go through the tensor cores. `lab.mma` is inline on a T4, and plain in JAX 0.10."""
    names = {"mma", "wgmma_ref", "dot_general" if jax_is_before(0, 11) else "inline_mgpu"}
    return sum(e.primitive.name in names for e in jaxprs.equations(jaxpr))


def uses_tensor_cores(call: Call) -> str | None:
    """A rule."""
    if not products(call.body):
        return "The values are right, but the product should go through the tensor cores."
    return None


def sequences(*shapes: tuple[int, ...]) -> Callable[[], list[tuple[Any, ...]]]:
    """Cases of `(x, whh)`."""
    return lambda: [example(shape) for shape in shapes]
