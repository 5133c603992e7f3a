"""The values of a kernel's prefetched scalars, so that data-dependent blocks can be followed.

Only the operations that lead to those scalars are evaluated, and never a kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np

from pallas_lab.diagnosis.analysis.tracing import equations, inner_jaxprs, is_launch
from pallas_scan import jaxprs

Lazy = Callable[[], Any]
PAST_THE_END = 2**20  # What reading outside a table gives, so that it shows as out of bounds.


class Unknown(Exception):
    """A value comes from a shape with no data, a kernel or a loop's carry."""


def unknown() -> Any:
    raise Unknown


def _evaluate(equation: Any, inputs: Sequence[Lazy]) -> Sequence[Any]:
    inner = (e for jaxpr in jex.jaxprs_in_params(equation.params) for e in equations(jaxpr))
    if is_launch(equation) or equation.effects or any(map(is_launch, inner)):
        raise Unknown
    return jaxprs.bind(equation, [value() for value in inputs])


def _item(outputs: Lazy, i: int) -> Any:
    return outputs()[i]


def launches(
    jaxpr: Any, consts: Sequence[Any], args: Sequence[Lazy]
) -> list[tuple[Any, list[Lazy], list[bool]]]:
    """Each kernel in a jaxpr, a function that computes each input, and which outputs are used."""
    found, used = [], jaxprs.needed(jaxpr.eqns, jaxpr.outvars)[1]

    def literal(atom: jex.Literal) -> Lazy:
        return functools.partial(jnp.asarray, atom.val, getattr(atom.aval, "dtype", None))

    def apply(equation: Any, inputs: list[Lazy]) -> list[Lazy]:
        if is_launch(equation):
            found.append((equation, inputs, [output in used for output in equation.outvars]))
        elif equation.primitive.name in jaxprs.CALLS:
            found.extend(launches(*jaxprs.called(equation), inputs))
        else:
            given = {"cond": inputs[1:], "custom_vmap_call": inputs}.get(
                equation.primitive.name, []
            )
            for inner in inner_jaxprs(equation):
                found.extend(launches(*jaxprs.opened(inner), given))
        outputs = functools.cache(functools.partial(_evaluate, equation, inputs))
        return [functools.partial(_item, outputs, i) for i in range(len(equation.outvars))]

    known = [
        unknown if isinstance(x, jax.Ref) else functools.partial(jnp.asarray, x) for x in consts
    ]
    jaxprs.evaluate(
        jaxpr,
        known or [unknown] * len(jaxpr.constvars),
        args or [unknown] * len(jaxpr.invars),
        apply=apply,
        literal=literal,
    )
    return found


def values(inputs: Sequence[Lazy]) -> tuple[Any, ...] | None:
    """Some of a kernel's inputs, or None if they cannot be known."""
    try:
        return tuple(np.asarray(value()) for value in inputs)
    except Unknown:
        return None


def look_up(table: Any, indexers: Sequence[Any], value_of: Any = lambda index: index) -> Any:
    """One scalar of a table, or None if the indexers ask for anything else."""
    indices = [value_of(i) for indexer in indexers for i in getattr(indexer, "indices", [None])]
    if len(indices) != table.ndim or not all(
        isinstance(i, int) or getattr(i, "shape", None) == () for i in indices
    ):
        return None
    return (
        jnp.asarray(table)
        .at[tuple(indices)]
        .get(mode="fill", fill_value=PAST_THE_END, wrap_negative_indices=False)
    )
