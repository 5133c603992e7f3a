"""Derive both sweeps of a scan from its step, and join them with a `custom_vjp`.

Arrays go by position. The step's inputs are "in0", "in1", ...: its parameters, its carries
and then its rows. Its outputs are "out0", ...: the carries again, and then the rows it gives.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from pallas_scan import jaxprs, lanewise
from pallas_scan.dispatch import run
from pallas_scan.plan import Plan
from pallas_scan.shapes import sum_to
from pallas_scan.step import Step, is_float
from pallas_scan.sweep import Arrays, Sweep


@dataclasses.dataclass(frozen=True)
class Scan:
    """All that is settled before tracing, so that it can be one static argument."""

    plan: Plan
    step: Step
    carry_count: int
    steps: int
    reverse: bool

    @property
    def parameters(self) -> range:
        return range(self.step.parameters)

    @property
    def carries(self) -> range:
        return range(self.step.parameters, self.step.parameters + self.carry_count)

    @property
    def rows(self) -> range:
        return range(self.carries.stop, len(self.step.inputs))

    @property
    def results(self) -> range:
        """The outputs that are stacked."""
        return range(self.carry_count, len(self.step.outputs))

    def sweep(self, *, name: str, jaxpr: Any, **fields: Any) -> Sweep:
        operations = sum(1 for _ in jaxprs.equations(jaxprs.opened(jaxpr)[0]))
        return Sweep(name=name, steps=self.steps, foreign=True, operations=operations, **fields)


def _names(prefix: str, positions: Collection[int]) -> tuple[str, ...]:
    return tuple(f"{prefix}{i}" for i in positions)


def forward_sweep(scan: Scan, saved: Collection[int]) -> Sweep:
    """Take the step, and also write the `saved` carries as they went into it."""
    inputs, outputs = scan.step.inputs, scan.step.outputs

    def step(t: Any, **values: jax.Array) -> Arrays:
        new = lanewise.evaluate(scan.step.jaxpr, [values[f"in{i}"] for i in range(len(inputs))])
        carries = {f"in{i}": value for i, value in zip(scan.carries, new, strict=False)}
        results = {f"out{i}": new[i] for i in scan.results}
        return carries | results | {f"saved{i}": values[f"in{i}"] for i in saved}

    return scan.sweep(
        name="fused_scan",
        jaxpr=scan.step.jaxpr,
        step=step,
        reads=_names("in", scan.rows),
        carries=_names("in", scan.carries),
        writes={f"out{i}": outputs[i].dtype for i in scan.results}
        | {f"saved{i}": inputs[i].dtype for i in saved},
        returns=_names("in", scan.carries),
        reverse=scan.reverse,
    )


def backward_step(scan: Scan, pull_back: Any, inputs: Sequence[int], outputs: Sequence[int]) -> Any:
    """One step against the flow of time. `pull_back` is `jax.vjp` of the step, as a jaxpr."""

    def step(t: Any, **values: jax.Array) -> Arrays:
        # What the step was given then: its parameters, its saved carries and its rows.
        primals = [values.get(f"in{i}") for i in range(len(scan.step.inputs))]
        # What reaches its outputs: a carry's gradient from the next step, a row's from outside.
        arriving = [
            values[f"d{scan.carries[i]}" if i < scan.carry_count else f"g{i}"] for i in outputs
        ]
        gradients = lanewise.evaluate(pull_back, [*primals, *arriving])
        # A carry's gradient is carried on, a row's is written, and a parameter's adds up.
        return {
            f"d{i}": values[f"d{i}"] + gradient if i in scan.parameters else gradient
            for i, gradient in zip(inputs, gradients, strict=True)
        }

    return step


def _active(
    scan: Scan, varied: Collection[int], used: Collection[int]
) -> tuple[list[int], list[int]]:
    """The inputs and outputs that lie between a `varied` input and a `used` output.

    Leaving out the rest saves their traffic, and keeps a zero from meeting an infinite slope.
    """
    jaxpr, first = scan.step.jaxpr, scan.carries.start
    sources = {}
    for i, variable in enumerate(jaxpr.outvars):
        needs = jaxprs.needed(jaxpr.eqns, [variable])[1]
        if is_float(variable.aval):
            sources[i] = {k for k, v in enumerate(jaxpr.invars) if v in needs and is_float(v.aval)}
    varied, used = set(varied), set(used) & sources.keys()
    for _ in scan.carries:  # Each pass reaches at least one more carry.
        varied |= {first + i for i, s in sources.items() if i < scan.carry_count and s & varied}
        used |= {k - first for i in used for k in sources[i] if k in scan.carries}
    carries = [k for k in scan.carries if k in varied and k - first in used]
    outputs = [k - first for k in carries] + [
        i for i in scan.results if i in used and sources[i] & varied
    ]
    others = {k for i in outputs for k in sources[i] & varied if k not in scan.carries}
    return sorted([*carries, *others]), outputs


def _needed(pull_back: Any, count: int) -> list[int]:
    """The step's inputs that its gradient depends on."""
    jaxpr, _ = jaxprs.opened(pull_back)
    needs = jaxprs.needed(jaxpr.eqns, jaxpr.outvars)[1]
    return [i for i, variable in enumerate(jaxpr.invars[:count]) if variable in needs]


def _forward(scan: Scan, arrays: Sequence[jax.Array], saved: Collection[int]) -> Any:
    out = run(scan.plan, forward_sweep(scan, saved), **{f"in{i}": a for i, a in enumerate(arrays)})
    outputs = [out[name] for name in (*_names("in", scan.carries), *_names("out", scan.results))]
    return outputs, {i: out[f"saved{i}"] for i in saved}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def differentiable(scan: Scan, arrays: list[jax.Array]) -> list[jax.Array]:
    """The last carries and the stacked rows, from inputs that lie across the lanes."""
    return _forward(scan, arrays, ())[0]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Varied:
    """The inputs whose gradients are wanted, and the type of each."""

    types: tuple[tuple[int, Any], ...]


def _forward_rule(scan: Scan, primals: list[Any]) -> Any:
    arrays = [primal.value for primal in primals]
    varied = {
        i: jax.typeof(p.value) for i, p in enumerate(primals) if p.perturbed and is_float(p.value)
    }
    active = _active(scan, varied, range(len(scan.step.outputs)))
    needed = _needed(scan.step.backward(*active), len(arrays))
    outputs, saved = _forward(scan, arrays, [i for i in needed if i in scan.carries])
    return outputs, ({i: saved.get(i, arrays[i]) for i in needed}, _Varied(tuple(varied.items())))


def _backward_rule(scan: Scan, residuals: Any, cotangents: list[Any]) -> Any:
    kept, varied = residuals[0], dict(residuals[1].types)
    given = {
        i: g for i, g in enumerate(cotangents) if not isinstance(g, SymbolicZero) and is_float(g)
    }
    inputs, outputs = _active(scan, varied, given)
    if not inputs or not given.keys() & outputs:
        return ([None] * len(scan.step.inputs),)
    pull_back = scan.step.backward(inputs, outputs)
    needed = _needed(pull_back, len(scan.step.inputs))
    arrays = {f"in{i}": kept[i] for i in needed} | {
        f"d{scan.carries[i]}" if i < scan.carry_count else f"g{i}": given[i]
        for i in outputs
        if i in given
    }
    sums = {
        f"d{i}": lanewise.container(scan.step.inputs[i].dtype) for i in inputs if i not in scan.rows
    }
    sweep = scan.sweep(
        name="fused_scan_backward",
        jaxpr=pull_back,
        step=backward_step(scan, pull_back, inputs, outputs),
        reads=_names("g", [i for i in outputs if i in scan.results])
        + _names("in", [i for i in needed if i not in scan.parameters]),
        carries=tuple(sums),
        starts={name: np.zeros((), dtype) for name, dtype in sums.items() if name not in arrays},
        writes={f"d{i}": scan.step.inputs[i].dtype for i in inputs if i in scan.rows},
        returns=_names("d", [i for i in inputs if i in varied and i not in scan.rows]),
        reverse=not scan.reverse,
    )
    out = run(scan.plan, sweep, **arrays)
    wanted = [i for i in inputs if i in varied]
    return (
        [
            sum_to(out[f"d{i}"], varied[i]) if i in wanted else None
            for i in range(len(scan.step.inputs))
        ],
    )


differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
