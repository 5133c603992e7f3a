"""A caller's function of one array, such as an activation, made fit for any block."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_scan import jaxprs, step
from pallas_scan.sweep import Arrays


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """`f(z, **parameters)`, where each parameter has been spread to the shape of z."""

    on_one: step.Step

    def __call__(self, z: jax.Array, **parameters: jax.Array) -> jax.Array:
        types = self.on_one.inputs
        values = [parameters[f"p{i}"].astype(types[i].dtype) for i in range(len(parameters))]
        f: Callable[..., Any] = self.on_one
        for _ in z.shape:
            f = jax.vmap(f)
        return f(*values, z)[0]


def _trace(f: Callable[..., Any], dtype: Any, name: str) -> tuple[Elementwise, Arrays]:
    rule = f"{name} must map each element on its own, like jnp.tanh"
    probe = jax.ShapeDtypeStruct((2, 3), dtype)
    try:
        traced, out = jax.make_jaxpr(lambda z: f(z), return_shape=True)(probe)
        keeps_shape = getattr(out, "shape", None) == probe.shape
        if keeps_shape:
            on_one, values = step.trace(
                lambda z: f(z).astype(dtype), jax.ShapeDtypeStruct((), dtype)
            )
    except Exception as error:
        raise TypeError(f"{rule}, but tracing {f!r} failed: {error}") from error
    if not keeps_shape or on_one.outputs[0].shape != ():
        raise ValueError(
            f"{rule}, but {f!r} does not keep the shape of its input. "
            "For a parameter per channel, use pallas_scan.fused_scan."
        )
    varying = set(traced.jaxpr.invars)
    for equation in traced.jaxpr.eqns:
        if varying.intersection(jaxprs.variables(equation.invars)):
            varying.update(equation.outvars)
            for inner in jaxprs.equations(traced.jaxpr.replace(eqns=[equation])):
                if jaxprs.mixes_elements(inner.primitive.name):
                    raise ValueError(f"{rule}, but {f!r} uses {inner.primitive.name}.")
    return Elementwise(on_one), {f"p{i}": value for i, value in enumerate(values)}


@functools.cache
def _trace_jaxs_own(f: Callable[..., Any], dtype: Any, name: str) -> tuple[Elementwise, Arrays]:
    with jax.core.eval_context():  # What is cached must belong to no caller's trace.
        return _trace(f, dtype, name)


def trace(f: Callable[..., Any], dtype: Any, name: str) -> tuple[Elementwise, Arrays]:
    """Check `f`, and give it with its parameters. JAX's own functions never change."""
    homes = (getattr(module, getattr(f, "__name__", ""), None) for module in (jax.nn, jnp))
    return (_trace_jaxs_own if any(f is home for home in homes) else _trace)(f, dtype, name)
