"""A caller's function, traced once, so that a kernel can be made of it and cached by it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp

from pallas_scan import jaxprs


def is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def _like(aval: Any) -> jax.ShapeDtypeStruct:
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


class Step:
    """A jaxpr whose first inputs are its `parameters`: what the function closed over.

    Two steps are equal if they compute alike, forward and backward. So `jax.jit` compiles once
    for any number of fresh lambdas, and again when a Python number inside one has changed.
    """

    def __init__(self, jaxpr: jex.Jaxpr, parameters: int) -> None:
        self.jaxpr, self.parameters = jaxpr, parameters
        self.inputs: list[Any] = [variable.aval for variable in jaxpr.invars]
        self.outputs: list[Any] = [variable.aval for variable in jaxpr.outvars]
        self._mesh = jax.sharding.get_abstract_mesh()

    def __call__(self, *args: Any) -> list[Any]:
        """Evaluate it at its own shapes, with its own rules of differentiation."""
        return jax.core.eval_jaxpr(self.jaxpr, (), *args)

    def backward(self, inputs: Sequence[int], outputs: Sequence[int]) -> Any:
        """The jaxpr from all inputs and the gradients of `outputs` to the gradients of `inputs`."""

        def pull_back(args: list[Any], gradients: list[Any]) -> Any:
            def chosen(*varied: Any) -> list[Any]:
                results = self(
                    *(dict(enumerate(args)) | dict(zip(inputs, varied, strict=True))).values()
                )
                return [results[i] for i in outputs]

            return jax.vjp(chosen, *(args[i] for i in inputs))[1](gradients)

        with jax.sharding.use_abstract_mesh(self._mesh):
            given = [_like(self.outputs[i]) for i in outputs]
            return jax.make_jaxpr(pull_back)([_like(aval) for aval in self.inputs], given)

    @functools.cached_property
    def custom_backward(self) -> Any:
        """The whole backward jaxpr, if the step has rules that its own jaxpr does not show."""
        if not any(e.primitive.name.startswith("custom_") for e in jaxprs.equations(self.jaxpr)):
            return None
        floats = (
            [i for i, a in enumerate(avals) if is_float(a)] for avals in (self.inputs, self.outputs)
        )
        try:
            return self.backward(*floats)
        except (TypeError, ValueError, NotImplementedError):
            return None  # It has no gradient, and will say so if one is asked for.

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        consts = [str(const.tolist()) for const in jaxprs.opened(self.custom_backward)[1]]
        return self.parameters, str(self.jaxpr), str(self.custom_backward), *consts

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and self._key == other._key


def _stays_inside(equation: Any, outside: Collection[Any]) -> bool:
    """Of what is the same at every step, a kernel keeps broadcasts and sums of plain numbers."""
    results = [variable.aval for variable in equation.outvars]
    if equation.primitive.name == "broadcast_in_dim":
        return results[0].size > equation.invars[0].aval.size or not results[0].ndim
    return not any(v in outside for v in jaxprs.variables(equation.invars)) and not any(
        aval.ndim for aval in results
    )


def trace(f: Callable[..., Any], *args: Any) -> tuple[Step, list[jax.Array]]:
    """Trace `f(*args)`, and compute here whatever does not depend on `args`.

    Returns the rest of the function, and the values of its parameters.
    """
    with jax.disable_jit():  # So that calls are inlined, and short loops unrolled.
        whole, consts = jaxprs.opened(jax.make_jaxpr(lambda *args: f(*args))(*args))
    varying, outside, inner, outer = set(whole.invars), set(whole.constvars), [], []
    for equation in whole.eqns:
        if equation.effects or varying.intersection(jaxprs.variables(equation.invars)):
            varying.update(equation.outvars)
            inner.append(equation)
            continue
        outer.append(equation)
        if _stays_inside(equation, outside):
            inner.append(equation)
        else:
            outside.update(equation.outvars)
    inner, used = jaxprs.needed(inner, whole.outvars)
    parameters = [variable for variable in used if variable in outside]
    before = whole.replace(
        constvars=[], invars=whole.constvars, outvars=parameters,
        eqns=jaxprs.needed(outer, parameters)[0], effects=set(),
    )  # fmt: skip
    rest = whole.replace(constvars=[], invars=[*parameters, *whole.invars], eqns=inner)
    values = jax.core.eval_jaxpr(before, (), *consts)
    return Step(rest, len(parameters)), [jnp.asarray(value) for value in values]
