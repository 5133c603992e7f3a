"""Say what to do when a kernel meets forward mode or a second derivative, which it lacks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import jax.extend.core as jex
from jax.interpreters import ad, batching, mlir

from pallas_scan.hardware import is_traced

_INSTEAD = "pass backend='xla' to a scan, or implementation='xla' to attention"


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        f"The kernels have no forward-mode derivative (jvp, jacfwd). For it, {_INSTEAD}."
    )


def _refuse_a_second(*_: Any) -> NoReturn:
    raise NotImplementedError(
        f"The kernels give first derivatives in reverse mode only. For others, {_INSTEAD}."
    )


def not_differentiable(launch: Callable[..., Any]) -> Callable[..., Any]:
    """For a launch inside the rules of a `custom_vjp`, which only a second derivative reaches."""
    guarded = jax.custom_jvp(launch)
    guarded.defjvp(_refuse_a_second)
    return guarded


# Reverse mode transposes a tangent's operations away, and only forward mode runs them.
_tangent = jex.Primitive("reverse_mode_only")
_tangent.def_abstract_eval(lambda aval: aval)
_tangent.def_impl(_refuse)
mlir.register_lowering(_tangent, _refuse)
batching.defvectorized(_tangent)
ad.deflinear2(_tangent, lambda cotangent, _: [cotangent])


@jax.custom_jvp
def _identity(x: jax.Array) -> jax.Array:
    return x


_identity.defjvp(lambda primals, tangents: (_identity(*primals), _tangent.bind(*tangents)))


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Under `jacfwd`, JAX objects to the `custom_vjp` before any tangent is run."""
    try:
        yield
    except TypeError as error:
        if "forward-mode autodiff" not in str(error):
            raise
        _refuse()


def reverse_only(arrays: Any) -> Any:
    """The same arrays, for a function with a `custom_vjp`."""

    def guarded(array: jax.Array) -> jax.Array:
        # Jitted, since JAX trips if a `custom_jvp` is handed a NumPy array from under `vmap`.
        return jax.jit(_identity)(array) if is_traced(array) and array.dtype.kind in "fV" else array

    return jax.tree.map(guarded, arrays)
