"""Operations rewritten so that they mean the same on every back end."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_scan import jaxprs
from pallas_scan.elementary import FUNCTIONS, series
from pallas_scan.hardware import is_traced


def _select(beats: Callable[..., jax.Array], a: Any, b: Any) -> jax.Array:
    """The larger (or smaller) of two values, and NaN if either is NaN."""
    if not is_traced(a):
        a, b = b, a
    if is_traced(b) or np.isnan(b):
        return jnp.where(beats(b, a) | (b != b), b, a)
    return jnp.where(beats(b, a), b, a)  # b is a plain number: one comparison is enough.


def _clamp(low: Any, x: Any, high: Any) -> jax.Array:
    return _select(operator.lt, _select(operator.gt, x, low), high)


def _multiply_add(a: Any, b: Any, c: Any) -> jax.Array:
    return a * b + c


def _polynomial(x: Any, *coefficients: Any) -> jax.Array:
    return series(x, coefficients)


def _whole_power(x: Any, n: int) -> jax.Array:
    """Mosaic GPU takes powers from 2 up, and gradients make lower ones."""
    if n < 0:
        return 1 / _whole_power(x, -n)
    if n == 0:
        return jnp.ones_like(x)
    return x if n == 1 else lax.integer_pow(x, n)


def _same(x: jax.Array) -> jax.Array:
    return x


_REWRITES: dict[str, Callable[..., jax.Array]] = {
    # Triton's `max` drops NaN, and Mosaic GPU's does not compile for a T4.
    "max": functools.partial(_select, operator.gt),
    "min": functools.partial(_select, operator.lt),
    "clamp": _clamp,
    # Autodiff's spellings, which not every back end knows. It has done its work by now.
    "add_any": lax.add,
    "copy": _same,
    "fmuladd": _multiply_add,
    "polynomial": _polynomial,
    "stop_gradient": _same,
}


@dataclasses.dataclass(frozen=True)
class _Replay:
    lacks: Collection[str]

    def __call__(self, jaxpr: jex.Jaxpr, consts: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(jaxpr, [np.asarray(c) for c in consts], args, apply=self._apply)

    def _apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name = equation.primitive.name
        if name in jaxprs.CALLS:  # Inlined, because Triton refuses a `custom_vjp` function.
            return self(*jaxprs.called(equation), inputs)
        if name in _REWRITES:
            return [_REWRITES[name](*inputs)]
        if name == "reshape":  # Under a mesh it names a sharding, which Mosaic GPU can refuse.
            equation = equation.replace(params=equation.params | {"sharding": None})
        if name == "integer_pow":
            return [_whole_power(inputs[0], equation.params["y"])]
        if name in self.lacks:
            params = {key: v for key, v in equation.params.items() if key == "rounding_method"}
            wide = [jnp.asarray(value, jnp.float32) for value in inputs]
            return [FUNCTIONS[name](*wide, **params).astype(equation.outvars[0].aval.dtype)]
        if equation.params.get("accuracy"):  # No back end offers a choice.
            equation = equation.replace(params=equation.params | {"accuracy": None})
        return jaxprs.bind(equation, inputs)


def portable(f: Callable[..., Any], lacks: Collection[str] = ()) -> Callable[..., Any]:
    """The same function, without `max`, `min`, custom rules, or what a back end `lacks`."""
    # A new function, since JAX would reuse an old trace of f, whatever has changed in it.
    trace = jax.make_jaxpr(lambda *args, **named: f(*args, **named), return_shape=True)

    def rewritten(*args: Any, **named: Any) -> Any:
        traced, shapes = trace(*args, **named)
        outputs = _Replay(lacks)(*jaxprs.opened(traced), jax.tree.leaves((args, named)))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten
