"""A caller's function of one array, such as an activation, proved as a scan's step is."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_scan import jaxprs
from pallas_scan.plan import Refused
from pallas_scan.steps import replay
from pallas_scan.steps.prove import layout_of
from pallas_scan.steps.refusals import MixesLanes, about_a_rule
from pallas_scan.steps.trace import Step, flatten, hoist, is_float, like
from pallas_scan.sweep import Arrays

_RULE = "activation must map each element on its own, like jnp.tanh"


class DiffersByLane(Refused):
    def __str__(self) -> str:
        return "the activation closes over an array, so it is not the same for every channel"


@dataclasses.dataclass(frozen=True)
class Activation:
    """`f(z, **parameters)` on any block of lanes, with each parameter spread to the shape of z."""

    forward: Step  # From (parameters, z) to h.
    both_ways: Step  # From (parameters, z, dh) to (h, dz, the float parameters' gradients).

    def __call__(self, z: jax.Array, **parameters: jax.Array) -> jax.Array:
        return _apply(self, [parameters[f"p{i}"] for i in range(len(parameters))], z)


def _block(value: jax.Array, z: jax.Array) -> jax.Array:
    return jnp.broadcast_to(value, z.shape).astype(z.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(f: Activation, parameters: list[jax.Array], z: jax.Array) -> jax.Array:
    return _block(replay.evaluate(f.forward, [*parameters, z], [0])[0], z)


def _forward_rule(f: Activation, parameters: list[jax.Array], z: jax.Array) -> Any:
    (h,) = replay.evaluate(f.both_ways, [*parameters, z, None], [0])
    return _block(h, z), (parameters, z)


def _backward_rule(f: Activation, residuals: Any, dh: jax.Array) -> Any:
    parameters, z = residuals
    found = replay.evaluate(f.both_ways, [*parameters, z, dh], range(1, len(f.both_ways.outputs)))
    dz, *shares = (_block(gradient, z) for gradient in found)
    return [shares.pop(0) if is_float(p) else None for p in parameters], dz


_apply.defvjp(_forward_rule, _backward_rule)


def _proved(closed: Any, parameters: int, carries: int, gradients: Any = ((), ())) -> Step:
    step, _ = flatten(closed, parameters)
    if step.parameters > parameters or any(aval.size > 1 for aval in step.inputs[:parameters]):
        raise DiffersByLane
    layout_of(step, carries, gradients)
    return step


def _both_ways(jaxpr: Any) -> Step:
    *types, state = (like(variable.aval) for variable in jaxpr.invars)
    learned = [i for i, aval in enumerate(types) if is_float(aval)]

    def step(parameters: list[Any], z: Any, dh: Any) -> Any:
        def f(z: Any, *values: Any) -> Any:
            given = dict(enumerate(parameters)) | dict(zip(learned, values, strict=True))
            return jax.core.eval_jaxpr(jaxpr, (), *given.values(), z)[0]

        h, pull_back = jax.vjp(f, z, *(parameters[i] for i in learned))
        return h, pull_back(dh)

    try:
        closed = jax.make_jaxpr(step)(types, state, state)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise Refused(f"JAX cannot differentiate the activation ({error})") from error
    gradients = [len(types) + 1], range(1, len(closed.out_avals))
    try:
        return _proved(closed, len(types), 2, gradients)
    except Refused as reason:
        raise about_a_rule(reason) from None


def _trace(f: Callable[..., Any], shape: Sequence[int], dtype: Any) -> tuple[Activation, Arrays]:
    def typed(z: jax.Array) -> Any:
        return jax.tree.map(lambda h: h.astype(dtype), f(z))

    try:
        closed, out = jax.make_jaxpr(typed, return_shape=True)(jax.ShapeDtypeStruct(shape, dtype))
    except Exception as error:
        raise TypeError(f"{_RULE}, but tracing {f!r} failed: {error}") from error
    if getattr(out, "shape", None) != shape:
        raise ValueError(f"{_RULE}, but {f!r} does not keep the shape of its input.")
    whole, consts = jaxprs.opened(closed)
    if whole.effects:
        raise Refused("the activation has a side effect, such as a print")
    inputs = [*whole.constvars, *whole.invars]
    jaxpr, values = hoist(jaxprs.build(whole, inputs, whole.eqns, whole.outvars), consts)
    try:
        forward = _proved(jaxpr, len(values), 1)
    except MixesLanes as how:
        raise ValueError(f"{_RULE}, but {f!r} mixes lanes, {how}.") from None
    parameters = {f"p{i}": jnp.asarray(value) for i, value in enumerate(values)}
    return Activation(forward, _both_ways(jaxpr)), parameters


@functools.lru_cache(maxsize=256)
def _trace_jaxs_own(f: Any, shape: Sequence[int], dtype: Any) -> tuple[Activation, Arrays]:
    with jax.core.eval_context():  # What is cached must belong to no caller's trace.
        return _trace(f, shape, dtype)


def trace_activation(f: Any, shape: Sequence[int], dtype: Any) -> tuple[Activation, Arrays]:
    """`f` as it is now, on states of this shape, and the single numbers that it closes over.

    Raises:
        TypeError, ValueError: It is no elementwise function.
        Refused: It may be, but no kernel can be made of it.
    """
    homes = (getattr(module, getattr(f, "__name__", ""), None) for module in (jax.nn, jnp))
    never_changes = any(f is home for home in homes)
    return (_trace_jaxs_own if never_changes else _trace)(f, tuple(shape), dtype)
