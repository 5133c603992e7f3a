"""Operations rewritten so that they mean the same on every back end."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_scan import jaxprs
from pallas_scan.hardware import is_traced


def _select(beats: Callable[..., jax.Array], a: Any, b: Any) -> jax.Array:
    """The larger (or smaller) of two values, and NaN if either is NaN."""
    if not is_traced(a):
        a, b = b, a
    if is_traced(b) or np.isnan(b):
        return jnp.where(beats(b, a) | (b != b), b, a)
    return jnp.where(beats(b, a), b, a)  # b is a plain number: one comparison is enough.


_REWRITES: dict[str, Callable[..., jax.Array]] = {
    # Triton's `max` drops NaN, and Mosaic GPU's does not compile for a T4.
    "max": functools.partial(_select, operator.gt),
    "min": functools.partial(_select, operator.lt),
    "add_any": lax.add,  # Autodiff's spelling, which not every back end knows.
}


def _apply(equation: jex.JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    name = equation.primitive.name
    if name in jaxprs.CALLS:  # Inlined, because Triton refuses a `custom_vjp` function.
        return _replay(*jaxprs.called(equation), inputs)
    return [_REWRITES[name](*inputs)] if name in _REWRITES else jaxprs.bind(equation, inputs)


def _replay(jaxpr: jex.Jaxpr, consts: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    if is_traced(consts):
        raise TypeError(
            "activation closes over a traced value, which a kernel cannot capture. "
            "Use a Python number, or backend='xla'."
        )
    return jaxprs.evaluate(jaxpr, [np.asarray(const) for const in consts], args, apply=_apply)


def portable(f: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, so that `jax.nn.relu` and `jnp.clip` need no special spelling."""
    trace = jax.make_jaxpr(f, return_shape=True)

    def rewritten(*args: Any, **named: Any) -> Any:
        traced, shapes = trace(*args, **named)
        outputs = _replay(*jaxprs.opened(traced), jax.tree.leaves((args, named)))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten
