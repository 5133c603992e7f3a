"""Read and evaluate a jaxpr, the list of operations that JAX makes by tracing a function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.extend.core as jex

# Operations that only run another jaxpr on their inputs.
CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_MIXING = ("reduce_", "cum", "arg", "dot_", "conv_", "sort", "rev", "slice", "gather")


def mixes_elements(name: str) -> bool:
    """Whether an element of this primitive's result can depend on its neighbours."""
    return name.startswith(_MIXING) and name != "reduce_precision"


def opened(jaxpr: Any) -> tuple[jex.Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants, whether or not this JAX keeps the two together."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def called(equation: jex.JaxprEqn) -> tuple[jex.Jaxpr, Sequence[Any]]:
    """The jaxpr that one of `CALLS` runs, and its constants."""
    return opened(equation.params.get("jaxpr", equation.params.get("call_jaxpr")))


def equations(jaxpr: jex.Jaxpr) -> Iterator[jex.JaxprEqn]:
    """Every operation, however deep in calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jex.jaxprs_in_params(equation.params):
            yield from equations(inner)


def bind(equation: jex.JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    """Carry out one operation, as JAX would."""
    if equation.primitive.name in CALLS:
        return evaluate(*called(equation), inputs)
    result = equation.primitive.bind(*inputs, **equation.params)
    return result if equation.primitive.multiple_results else [result]


def _value_of(literal: jex.Literal) -> Any:
    return literal.val


def evaluate(
    jaxpr: jex.Jaxpr,
    consts: Sequence[Any],
    args: Sequence[Any],
    *,
    apply: Callable[[jex.JaxprEqn, list[Any]], Sequence[Any]] = bind,
    literal: Callable[[jex.Literal], Any] = _value_of,
) -> list[Any]:
    """Go through a jaxpr in order. `apply` gives each operation's outputs from its inputs."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))

    def read(atom: Any) -> Any:
        return literal(atom) if isinstance(atom, jex.Literal) else values[atom]

    for equation in jaxpr.eqns:
        outputs = apply(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
