"""A scan over lists of arrays, and the kernel that is made of it once its step is proved."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_scan import jaxprs
from pallas_scan.plan import Plan, Refused
from pallas_scan.steps import prove
from pallas_scan.steps.layout import Layout
from pallas_scan.steps.parts import Parts, is_complex, places
from pallas_scan.steps.refusals import MixesLanes
from pallas_scan.steps.trace import Step, flatten, is_float
from pallas_scan.steps.unpack import unpack


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Scan:
    """`step` is a jaxpr from (parameters, carries, xs) to (carries, ys), each in a flat list."""

    step: Any
    parameter_count: int
    carry_count: int
    length: int
    reverse: bool
    unroll: int
    plan: Plan
    mesh: Any  # The one under which the step was traced.
    # A backward scan's carries and results are gradients, and so are the last of its xs.
    gradient_xs: int | None = None
    # The carries that start from a plain number or array, with no transformation around it.
    untraced: frozenset[int] = frozenset()
    # How the forward scan unpacked each input. Its backward scan unpacks it at least as finely.
    cuts: Mapping[int, Parts] = dataclasses.field(default_factory=dict)
    # For messages, what the caller calls some of the step's inputs, such as "`init['h']`".
    names: Mapping[Any, str] = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> Scan:
        return dataclasses.replace(self, **changes)

    @property
    def inputs(self) -> list[Any]:
        return [variable.aval for variable in jaxprs.opened(self.step)[0].invars]

    @property
    def outputs(self) -> list[Any]:
        return [variable.aval for variable in jaxprs.opened(self.step)[0].outvars]

    @property
    def parameters(self) -> range:
        return range(self.parameter_count)

    @property
    def carries(self) -> range:
        return range(self.parameter_count, self.parameter_count + self.carry_count)

    @property
    def xs(self) -> range:
        return range(self.carries.stop, len(self.inputs))

    def take_step(self, *args: Any) -> list[Any]:
        """The step at its own shapes, with its own rules of differentiation."""
        return jax.core.eval_jaxpr(*jaxprs.opened(self.step), *args)

    def plainly(self, arrays: Sequence[Any]) -> list[jax.Array]:
        """As `lax.scan`. None stands for zeros, as it does for a kernel."""
        types, first = self.inputs, self.carries.start

        def filled(values: Sequence[Any], start: int) -> list[Any]:
            pairs = zip(values, types[start:], strict=False)
            return [jnp.zeros_like(aval) if a is None else a for a, aval in pairs]

        def step(carry: list[Any], x: list[Any]) -> Any:
            results = self.take_step(*filled([*arrays[:first], *carry, *x], 0))
            return results[: self.carry_count], results[self.carry_count :]

        init, xs = filled(arrays[first : self.xs.start], first), list(arrays[self.xs.start :])
        last, ys = lax.scan(step, init, xs, self.length, self.reverse, self.unroll)
        return [*last, *ys]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """A scan whose step is proved. It is hashable, so that `jax.jit` can cache by it."""

    step: Step  # It takes and returns the parts of the scan's arrays.
    inputs: tuple[Parts, ...]
    outputs: tuple[Parts, ...]
    parameter_count: int  # Counts whole arrays. `step.parameters` counts their unpacked parts.
    layout: Layout
    carries: range  # The positions of the carries among the step's inputs.
    # The inputs that are gradients. If there are any, so are the outputs.
    gradients: frozenset[int]
    length: int
    reverse: bool
    plan: Plan
    counters: tuple[tuple[int, frozenset[int]], ...]  # See `_counters`.
    more_parameters: Callable[..., list[Any]] = dataclasses.field(compare=False)

    @property
    def is_unpacked(self) -> bool:
        return any(parts.count > 1 for parts in (*self.inputs, *self.outputs))


def _counters(step: Step, scan: Scan) -> tuple[tuple[int, frozenset[int]], ...]:
    """The outputs that no gradient can reach, each with the inputs that it depends on over time.

    Under `vmap`, one of these has no batch axis unless such an input has. The other outputs
    always get one: JAX would count the gradient of one that had none once for each member.
    """
    first, found = step.parameters, []
    direct = [step.sources(i) for i in range(len(step.outputs))]
    for i, sources in enumerate(direct):
        reached = sources | ({first + i} if i < scan.carry_count else set())
        for _ in range(scan.carry_count):
            reached = reached.union(
                *(direct[k - first] for k in reached if 0 <= k - first < scan.carry_count)
            )
        traced = any(is_float(step.inputs[k]) and k - first not in scan.untraced for k in reached)
        if not (traced and is_float(step.outputs[i])):
            found.append((i, frozenset(reached)))
    return tuple(found)


def kernel_for(scan: Scan) -> Kernel:
    """Raises `Refused` unless the step is proved, as it stands or once it is unpacked."""
    with jax.sharding.use_abstract_mesh(scan.mesh):
        whole, more_parameters = flatten(scan.step, scan.parameter_count)
    first, is_backward = whole.parameters, scan.gradient_xs is not None

    def proved(step: Step, inputs: tuple[Parts, ...], outputs: tuple[Parts, ...]) -> Kernel:
        count = sum(parts.count for parts in outputs[: scan.carry_count])
        carries = range(step.parameters, step.parameters + count)
        gradients: tuple[Collection[int], Collection[int]] = ((), ())
        if scan.gradient_xs is not None:
            last = places(inputs)[len(inputs) - scan.gradient_xs :]
            gradients = ([*carries, *itertools.chain(*last)], range(len(step.outputs)))
        return Kernel(
            step=step,
            inputs=inputs,
            outputs=outputs,
            parameter_count=first,
            layout=prove.layout_of(step, count, gradients),
            carries=carries,
            gradients=frozenset(gradients[0]),
            length=scan.length,
            reverse=scan.reverse,
            plan=scan.plan,
            counters=() if is_backward else _counters(whole, scan),
            more_parameters=more_parameters,
        )

    if not any(parts.count > 1 for parts in scan.cuts.values()):
        with contextlib.suppress(Refused):
            types = (whole.inputs, whole.outputs)
            if not any(map(is_complex, itertools.chain(*types))):
                return proved(whole, *(tuple(map(Parts.whole, avals)) for avals in types))
    added = first - scan.parameter_count
    cuts = {i if i in scan.parameters else i + added: parts for i, parts in scan.cuts.items()}
    try:
        with jax.sharding.use_abstract_mesh(scan.mesh):
            return proved(*unpack(whole, scan.carry_count, may_sum=is_backward, at_least=cuts))
    except MixesLanes as how:
        how.advise(whole, scan.carry_count, scan.names)
        raise
