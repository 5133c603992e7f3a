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
from jax.experimental import pallas as pl

from pallas_scan import jaxprs
from pallas_scan.compat import scan_inputs
from pallas_scan.hardware import is_traced
from pallas_scan.indices import from_the_start
from pallas_scan.steps.formulas import FUNCTIONS, series

_TOP = np.int32(2**31 - 1)  # The largest int32. Read as a float32, its bits are a NaN.
_SIGNS = {"reduce_max": 1, "reduce_min": -1}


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
    # Mosaic GPU's `max` does not compile for a T4.
    "max": functools.partial(_select, operator.gt),
    "min": functools.partial(_select, operator.lt),
    "clamp": _clamp,
    # Primitives that autodiff leaves behind, and that some back ends lack.
    "add_any": lax.add,
    "copy": _same,
    "fmuladd": _multiply_add,
    "polynomial": _polynomial,
    "stop_gradient": _same,
}


def _reduce_in_integers(x: jax.Array, *, axes: Sequence[int], sign: int) -> jax.Array:
    """A float's maximum, or with `sign=-1` its minimum, from an integer's. See lesson 18."""

    def flip(bits: jax.Array) -> jax.Array:
        return jnp.where(bits < 0, bits ^ _TOP, bits)

    wide = sign * x.astype(jnp.float32)
    keys = jnp.where(wide != wide, _TOP, flip(lax.bitcast_convert_type(wide, jnp.int32)))
    largest = lax.bitcast_convert_type(flip(lax.reduce_max(keys, axes)), jnp.float32)
    return (sign * largest).astype(x.dtype)


def _saturating_cast(x: Any, dtype: Any) -> jax.Array:
    """JAX casts a float that is out of range to the nearest integer there is, and NaN to 0."""
    x, limits = jnp.asarray(x, jnp.float32), np.iinfo(dtype)
    wide = np.dtype(dtype if limits.bits == 32 else np.int32).type
    whole = jnp.where(x >= float(limits.max), wide(limits.max), x.astype(wide))
    whole = jnp.where(x <= float(limits.min), wide(limits.min), whole)
    return jnp.where(x != x, wide(0), whole).astype(dtype)


def casts_to_integer(equation: Any) -> bool:
    """Whether an operation turns a float into an integer."""
    return (
        equation.primitive.name == "convert_element_type"
        and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)
        and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.integer)
    )


def _divide(a: Any, b: Any) -> jax.Array:
    """For integers. JAX makes a / 0 all ones, and lets the most negative number / -1 wrap.

    A compiler may assume that neither happens, and then drop the caller's own guard.
    """
    a, b = jnp.broadcast_arrays(a, b)
    dtype = jnp.result_type(a, b)
    ones = ~np.zeros((), dtype)
    is_special = (b == 0) | (b == ones) if dtype.kind == "i" else b == 0
    quotient = lax.div(a, jnp.where(is_special, dtype.type(1), b))
    return jnp.where(b == 0, ones, jnp.where(is_special, 0 - quotient, quotient))


def _remainder(a: Any, b: Any) -> jax.Array:
    return a - _divide(a, b) * b


def _shift(shift: Callable[..., jax.Array], x: Any, by: Any) -> jax.Array:
    """JAX shifts every bit out for an amount past the width, which a compiler leaves undefined."""
    x, by = jnp.broadcast_arrays(x, by)  # Mosaic GPU does not always do that itself.
    dtype = jnp.result_type(x)
    last = dtype.type(8 * dtype.itemsize - 1)
    inside = (by >= 0) & (by <= last)
    shifted = shift(x, jnp.where(inside, by, last))
    return (
        shifted
        if shift is lax.shift_right_arithmetic
        else jnp.where(inside, shifted, dtype.type(0))
    )


def _sign(x: jax.Array) -> jax.Array:
    """Zero and NaN are their own signs."""
    one = jnp.ones_like(x)
    return jnp.where(x > 0, one, jnp.where(x < 0, -one, x))


# Integer operations that compilers disagree on, unless the second operand is a safe constant.
_GUARDED: dict[str, Callable[..., jax.Array]] = {
    "div": _divide,
    "rem": _remainder,
    **{
        name: functools.partial(_shift, getattr(lax, name))
        for name in ("shift_left", "shift_right_arithmetic", "shift_right_logical")
    },
}
# What each compiler does in its own way at the extremes.
EXTREMES = ("convert_element_type", "sign", *_GUARDED)


def _is_safe(equation: Any) -> bool:
    second = equation.invars[1]
    most = 8 * second.aval.dtype.itemsize if "shift" in equation.primitive.name else np.inf
    return isinstance(second, jex.Literal) and 0 < second.val < most


def _with_its_sign(x: jax.Array) -> jax.Array:
    """Mosaic GPU's lowering by lane takes `jnp.where(c, -1, x)` for unsigned. The cure is free."""
    return x.astype(f"u{x.dtype.itemsize}").astype(x.dtype)


def _in_float32(f: Callable[..., jax.Array], dtype: Any, *inputs: Any) -> jax.Array:
    return f(*(jnp.asarray(value, jnp.float32) for value in inputs)).astype(dtype)


def _rewrite_for(equation: Any, lacks: Collection[str]) -> Callable[..., jax.Array] | None:
    """A function of an operation's inputs to use in its place, if it needs one."""
    name, params = equation.primitive.name, equation.params
    if name == "integer_pow" and params["y"] < 2:
        return functools.partial(_whole_power, n=params["y"])
    if name not in lacks:
        return _REWRITES.get(name)
    dtype = equation.outvars[0].aval.dtype
    if name in FUNCTIONS:
        how = {key: value for key, value in params.items() if key == "rounding_method"}
        return functools.partial(_in_float32, functools.partial(FUNCTIONS[name], **how), dtype)
    if name in _SIGNS and jnp.issubdtype(dtype, jnp.floating):
        return functools.partial(_reduce_in_integers, axes=params["axes"], sign=_SIGNS[name])
    if name in _GUARDED and dtype.kind in "iu" and not _is_safe(equation):
        return _GUARDED[name]
    if name == "sign" and jnp.issubdtype(dtype, jnp.floating):
        return _sign
    if casts_to_integer(equation):
        return functools.partial(_saturating_cast, dtype=dtype)
    return None


def _placed(index: Any, size: int) -> Any:
    """One axis of a Ref's index, which is a number, an array or a slice."""
    if isinstance(index, pl.Slice):
        return pl.Slice(from_the_start(index.start, size), index.size, index.stride)
    return from_the_start(index, size)


def _access(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    """A load or a store. A GPU's compiler would take `ref[-1]` for the row before the first."""
    first = len(inputs) - equation.params["tree"].num_leaves
    transforms = tuple(
        dataclasses.replace(t, indices=tuple(map(_placed, t.indices, t.shape)))
        if hasattr(t, "indices")
        else t
        for t in equation.params["tree"].unflatten(inputs[first:])
    )
    leaves, tree = jax.tree.flatten(transforms)
    return jaxprs.bind(equation, [*inputs[:first], *leaves], tree=tree)


@dataclasses.dataclass(frozen=True)
class _Replay:
    """Carry out a jaxpr's operations again, each in its portable form."""

    lacks: Collection[str]

    def __call__(self, jaxpr: jex.Jaxpr, consts: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        known = [c if is_traced(c) else np.asarray(c) for c in consts]
        return jaxprs.evaluate(jaxpr, known, args, apply=self._apply)

    def _function(self, closed: Any) -> Callable[..., list[Any]]:
        return lambda *args: self(*jaxprs.opened(closed), args)

    def _scan(self, params: Any, inputs: list[Any]) -> Sequence[Any]:
        consts, start, rows = scan_inputs(params, inputs)

        def step(carry: list[Any], row: list[Any]) -> Any:
            results = self._function(params["jaxpr"])(*consts, *carry, *row)
            return results[: len(start)], results[len(start) :]

        how = (params[name] for name in ("length", "reverse", "unroll"))
        last, stacked = lax.scan(step, start, rows, *how)
        return [*last, *stacked]

    def _while(self, params: Any, inputs: list[Any]) -> Sequence[Any]:
        a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: self._function(params["cond_jaxpr"])(*inputs[:a], *carry)[0],
            lambda carry: self._function(params["body_jaxpr"])(*inputs[a:b], *carry),
            inputs[b:],
        )

    def _apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if name in jaxprs.CALLS:  # Inlined, so that what it holds is rewritten too.
            return self(*jaxprs.called(equation), inputs)
        if name == "scan":
            return self._scan(params, inputs)
        if name == "while":
            return self._while(params, inputs)
        if name == "cond" and not params.get("branches_platforms"):
            branches = [
                functools.partial(self._function(b), *inputs[1:]) for b in params["branches"]
            ]
            return lax.switch(inputs[0], branches)
        if name in ("get", "swap", "addupdate"):
            return _access(equation, inputs)
        if rewrite := _rewrite_for(equation, self.lacks):
            # A rewrite is made of selects, which may need mending in their turn.
            return [portable(rewrite, {"select_n"} & set(self.lacks))(*inputs)]
        if name == "select_n" and name in self.lacks and equation.outvars[0].aval.dtype.kind == "i":
            return [_with_its_sign(*jaxprs.bind(equation, inputs))]
        if name == "reshape":  # Under a mesh it names a sharding, which Mosaic GPU can refuse.
            return jaxprs.bind(equation, inputs, sharding=None)
        if params.get("accuracy"):  # No back end offers a choice.
            return jaxprs.bind(equation, inputs, accuracy=None)
        return jaxprs.bind(equation, inputs)


def portable(f: Callable[..., Any], lacks: Collection[str] = ()) -> Callable[..., Any]:
    """The same function, without `max`, `min`, custom rules, or what a back end `lacks`.

    It may be one step of a recurrence, on arrays, or a whole kernel, on Refs.
    """
    if isinstance(f, functools.partial):  # It stays outermost, where JAX looks for a name in it.
        return functools.partial(portable(f.func, lacks), *f.args, **f.keywords)

    @functools.wraps(f)
    def rewritten(*args: Any, **named: Any) -> Any:
        # The arguments are closed over, since a sliced Ref cannot be passed to a traced function.
        traced, shapes = jax.make_jaxpr(lambda: f(*args, **named), return_shape=True)()
        outputs = _Replay(lacks)(*jaxprs.opened(traced), ())
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten
