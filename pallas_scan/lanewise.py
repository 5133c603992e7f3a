"""Evaluate a jaxpr whose lanes never meet on any block of them.

Every value is then a block or a single number, so broadcasts and reshapes have nothing to
do. Nor has a sum over lanes, which only a gradient holds: each lane keeps its own share.
Back ends differ in their narrow types, so those are held in 32 bits, and rounded by hand.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_scan import jaxprs

MOVES = (
    "broadcast_in_dim", "copy", "optimization_barrier", "pvary", "reshape", "reshard",
    "sharding_constraint", "squeeze", "stop_gradient", "transpose", "name",
)  # fmt: skip
REARRANGING = (
    "concatenate", "dynamic_", "fft", "pad", "scatter", "select_and_", "split", "stack", "tile",
    "top_k", "unstack",
)  # fmt: skip
_NOT_ELEMENTWISE = (
    *REARRANGING, "all_", "axis_index", "iota", "pmax", "pmin", "ppermute", "psum", "rng_", "scan",
    "while",
)  # fmt: skip


def container(dtype: Any) -> np.dtype:
    """The dtype that holds a value of this one between steps."""
    if np.dtype(dtype).itemsize >= 4:
        return np.dtype(dtype)
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def is_real(dtype: Any) -> bool:
    """False for complex numbers, random keys, and the smallest formats."""
    return isinstance(dtype, np.dtype) and (dtype.kind in "biuf" or dtype == jnp.bfloat16)


def is_supported(equation: Any) -> bool:
    """Whether it has one result and no effects, and works on real numbers or booleans."""
    dtypes = [variable.aval.dtype for variable in (*equation.invars, *equation.outvars)]
    if not all(map(is_real, dtypes)):
        return False
    sees_bits = equation.primitive.name in (
        "bitcast_convert_type",
        "clz",
        "population_count",
        "nextafter",
        "shift_right_logical",
    )
    narrow = any(dtype.itemsize < 4 for dtype in dtypes)
    return len(equation.outvars) == 1 and not equation.effects and not (sees_bits and narrow)


def is_elementwise(equation: Any) -> bool:
    name = equation.primitive.name
    in_lax = hasattr(lax, f"{name}_p") or name == "add_any"
    return in_lax and not jaxprs.mixes_elements(name) and not name.startswith(_NOT_ELEMENTWISE)


def _as(value: Any, dtype: Any) -> Any:
    """Convert to what holds this dtype inside a step, losing what it would lose."""
    dtype, wide = np.dtype(dtype), container(dtype)
    if dtype == np.bool_:
        return value if value.dtype == bool else value != 0
    if value.dtype == np.bool_:
        return value.astype(np.int32).astype(wide)
    if dtype == wide or value.dtype == dtype:
        return value.astype(wide)
    if wide == np.float32:
        return value.astype(wide).astype(dtype).astype(wide)
    bits = 8 * dtype.itemsize
    value = value.astype(wide)
    return value & (2**bits - 1) if dtype.kind == "u" else (value << 32 - bits) >> 32 - bits


def _select(which: Any, cases: Sequence[Any]) -> Any:
    chosen = cases[0]
    for i, case in enumerate(cases[1:], 1):
        taken = which if which.dtype == bool else which == i
        is_boolean = case.dtype == bool  # A TPU cannot select between those.
        chosen = (
            (taken & case) | (~taken & chosen) if is_boolean else jnp.where(taken, case, chosen)
        )
    return chosen


def _apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    name = equation.primitive.name
    if name in jaxprs.CALLS:
        return _run(*jaxprs.called(equation), inputs)
    if name == "cond":
        branches = [_run(*jaxprs.opened(b), inputs[1:]) for b in equation.params["branches"]]
        return [_select(inputs[0], cases) for cases in zip(*branches, strict=True)]
    if name in MOVES or name == "reduce_sum":
        return inputs
    if name == "select_n":
        return [_select(inputs[0], inputs[1:])]
    (result,) = inputs if name == "convert_element_type" else jaxprs.bind(equation, inputs)
    return [_as(result, equation.outvars[0].aval.dtype)]


def _constant(value: Any, dtype: Any) -> Any:
    value = np.asarray(value).astype(dtype)
    return (value if dtype == np.bool_ else value.astype(container(dtype)))[()]


def _run(jaxpr: Any, consts: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    def literal(atom: Any) -> Any:
        return _constant(atom.val, atom.aval.dtype)

    known = [_constant(const, const.dtype) for const in consts]
    return jaxprs.evaluate(jaxpr, known, args, apply=_apply, literal=literal)


def evaluate(closed: Any, args: Sequence[Any]) -> list[jax.Array]:
    """The results in their containers. An argument that none of them needs may be None."""
    jaxpr, consts = jaxprs.opened(closed)
    live = jaxpr.replace(eqns=jaxprs.needed(jaxpr.eqns, jaxpr.outvars)[0])

    def held(value: Any, dtype: Any) -> Any:
        return _as(value, dtype) if dtype == np.bool_ else value.astype(container(dtype))

    pairs: Any = zip(args, jaxpr.invars, strict=True)
    results = _run(live, consts, [a if a is None else held(a, v.aval.dtype) for a, v in pairs])
    return [jnp.asarray(_as(result, container(result.dtype))) for result in results]
