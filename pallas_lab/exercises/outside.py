"""Whether an answer leaves its work to a kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax.extend.core as jex
import jax.numpy as jnp

from pallas_lab.diagnosis.analysis.tracing import inner_jaxprs, is_launch, kernel_equations
from pallas_lab.exercises.exercise import REORDERINGS, Exercise

# Outside the kernel an answer may move, pad and cut its inputs, but not compute with them.
_MOVES = (
    "broadcast_in_dim", "convert_element_type", "copy", "device_put", "pad", "reshape", "slice",
    "squeeze", "transpose", "psum", "ppermute", *REORDERINGS,
)  # fmt: skip


def _work(jaxpr: Any, sources: Sequence[Any], *, enter_launches: bool) -> Iterator[str]:
    """The operations outside kernels on whatever comes from `sources`, or from a kernel.

    Without `enter_launches`, a function that launches a kernel is passed over whole, as what
    `fused_scan` does around its kernel is not the reader's doing.
    """
    derived = set(sources)
    for equation in jaxpr.eqns:
        name, launches = equation.primitive.name, _launches(equation)
        flags = [not isinstance(v, jex.Literal) and v in derived for v in equation.invars]
        if any(flags) or launches:
            derived.update(equation.outvars)
        if is_launch(equation) or (launches and not enter_launches):
            continue
        inners = [] if name.startswith("scatter") else inner_jaxprs(equation)
        if any(flags) and not inners:
            yield name
        for inner in inners:
            given = [*inner.constvars, *inner.invars]
            one_for_one = len(given) == len(flags) and name not in ("scan", "while")
            each = flags if one_for_one else [any(flags)] * len(given)
            inside = [v for v, flag in zip(given, each, strict=True) if flag]
            yield from _work(inner, inside, enter_launches=enter_launches)


def _launches(equation: Any) -> bool:
    inner = jex.jaxprs_in_params(equation.params)
    return is_launch(equation) or any(any(kernel_equations(j)) for j in inner)


def why_not_a_kernel(exercise: Exercise, jaxpr: Any) -> str | None:
    if not jaxpr.outvars:
        return "Your function returns nothing. Put `return` before its launch."
    from_kernel: set[Any] = set()
    for equation in jaxpr.eqns:
        used = {v for v in equation.invars if not isinstance(v, jex.Literal)}
        if _launches(equation) or used & from_kernel:
            from_kernel.update(equation.outvars)
    if not any(not isinstance(v, jex.Literal) and v in from_kernel for v in jaxpr.outvars):
        return "The result does not come from a Pallas kernel."
    # Integers are lengths and orders, from which an answer may work out tables.
    values = [v for v in jaxpr.invars if not jnp.issubdtype(v.aval.dtype, jnp.integer)]
    for name in _work(jaxpr, values, enter_launches=not exercise.computes_outside):
        if name in exercise.avoids:
            return f"Do without the `{name}` outside the kernel. The hints say how."
        if not (name in _MOVES or exercise.computes_outside):
            return f"`{name}` happens outside the kernel. Move it inside, if the task needs it."
    return None
