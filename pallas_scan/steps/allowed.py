"""What a kernel may hold. An operation that is not named here runs as `lax.scan`."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

MAX_PARTS = 64  # The numbers of one array that a lane may hold. Each takes a register.

# An element of the result depends on the same element of each input, and on nothing else.
ELEMENTWISE = frozenset((
    "abs", "add", "add_any", "clamp", "convert_element_type", "div", "fmuladd", "integer_pow",
    "max", "min", "mul", "neg", "one_minus_square", "polynomial", "rem", "select_n", "sign",
    "square", "sub",
    "eq", "ge", "gt", "is_finite", "le", "lt", "ne",
    "and", "not", "or", "shift_left", "shift_right_arithmetic", "xor",
    "ceil", "floor", "reduce_precision", "round",
    "cbrt", "exp", "exp2", "expm1", "log", "log1p", "log2", "logistic", "pow", "rsqrt", "sqrt",
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "sin", "sinh",
    "tan", "tanh",
    "bessel_i0e", "bessel_i1e", "digamma", "erf", "erf_inv", "erfc", "igamma", "igamma_grad_a",
    "igammac", "lgamma", "polygamma", "regularized_incomplete_beta", "zeta",
))  # fmt: skip
# Also elementwise, but they read bit patterns, which change when a kernel widens to 32 bits.
ON_BITS = frozenset((
    "bitcast_convert_type", "clz", "nextafter", "population_count", "shift_right_logical",
))  # fmt: skip
# Operations that return their inputs unchanged.
COPIES = frozenset((
    "copy", "name", "optimization_barrier", "pvary", "reshard", "sharding_constraint",
    "stop_gradient",
))  # fmt: skip
# Operations that change no value, if they add or drop only axes of size 1.
RESHAPES = frozenset(("reduce_sum", "reshape", "squeeze"))
MOVES = COPIES | RESHAPES | {"broadcast_in_dim", "transpose"}
SCATTERS = ("scatter", "scatter_add", "scatter_max", "scatter_min", "scatter_mul", "scatter_sub")

# The parameters that a kernel obeys. Any other must be unset, since it may change the meaning.
_OBEYED = {
    "bitcast_convert_type": "new_dtype",
    "broadcast_in_dim": "shape broadcast_dimensions",
    "concatenate": "dimension",
    "conj": "input_dtype",
    "convert_element_type": "new_dtype",
    "dot_general": "dimension_numbers preferred_element_type",
    "dynamic_slice": "slice_sizes",
    "gather": "dimension_numbers slice_sizes mode fill_value",
    "integer_pow": "y",
    "pad": "padding_config",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reshape": "new_sizes dimensions",
    "round": "rounding_method",
    "slice": "start_indices limit_indices strides",
    "split": "sizes axis",
    "tile": "reps",
    "transpose": "permutation",
    **dict.fromkeys(("argmax", "argmin"), "axes index_dtype"),
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis reverse"),
    **{f"reduce_{how}": "axes" for how in ("and", "max", "min", "or", "prod", "sum")},
    **dict.fromkeys(("rev", "squeeze"), "dimensions"),
    **dict.fromkeys(SCATTERS, "dimension_numbers mode update_jaxpr update_consts"),
    **dict.fromkeys(("stack", "unstack"), "axis"),
}
# Parameters that a kernel may ignore: shardings, and hints that only let XLA go faster.
_CHANGE_NO_VALUE = ("sharding", "out_sharding", "weak_type", "indices_are_sorted", "unique_indices")


def name_of(equation: Any) -> str:
    """Some versions of JAX write "scatter-add"."""
    return equation.primitive.name.replace("-", "_")


def is_known(equation: Any) -> bool:
    """Whether a kernel can be made of this operation, with the right shapes and parameters."""
    return name_of(equation) in {*ELEMENTWISE, *ON_BITS, *_OBEYED}


def _asks_for_nothing(name: str, value: Any) -> bool:
    if name == "accuracy":  # A kernel has one version of each function, so that is its best.
        return not isinstance(value, lax.Tolerance)
    # A kernel multiplies in full float32, which meets any `Precision`, but no named algorithm.
    if name == "precision" and isinstance(value, tuple):
        return all(isinstance(each, lax.Precision) for each in value)
    return value is None or value is lax.AccuracyMode.DEFAULT


def unknown_parameter(equation: Any) -> str | None:
    """The name of a parameter that is set, and that a kernel would ignore."""
    if name_of(equation) in COPIES:
        return None
    known = (*_OBEYED.get(name_of(equation), "").split(), *_CHANGE_NO_VALUE)
    others = {name: value for name, value in equation.params.items() if name not in known}
    return next((n for n, value in others.items() if not _asks_for_nothing(n, value)), None)


def is_real(dtype: Any) -> bool:
    """False for complex numbers, random keys, and the smallest formats."""
    return isinstance(dtype, np.dtype) and (dtype.kind in "biuf" or dtype == jnp.bfloat16)


def long_axes(equation: Any) -> list[int] | None:
    """For one of `RESHAPES`, the input's axes longer than 1, if all come through in order."""
    before, after = (v[0].aval.shape for v in (equation.invars, equation.outvars))
    order = equation.params["dimensions"] if equation.primitive.name == "reshape" else None
    kept = [axis for axis in order or range(len(before)) if before[axis] != 1]
    same = [before[axis] for axis in kept] == [n for n in after if n != 1]
    return kept if same and kept == sorted(kept) else None


def holds(equation: Any) -> bool:
    """Whether a kernel may hold this operation."""
    name = equation.primitive.name
    dtypes: list[Any] = [
        getattr(v.aval, "dtype", None) for v in (*equation.invars, *equation.outvars)
    ]
    if equation.effects or unknown_parameter(equation) or not all(map(is_real, dtypes)):
        return False
    if name in RESHAPES:
        return long_axes(equation) is not None
    if name in ON_BITS or (name == "shift_right_arithmetic" and dtypes[0].kind == "u"):
        return len({dtype.itemsize for dtype in dtypes}) == 1 and dtypes[0].itemsize >= 4
    return name in ELEMENTWISE or name in MOVES
