"""The gradient of a scan is one more scan, against the flow of time.

JAX differentiates the step as the caller wrote it, with all its rules. What comes out is then
flattened and proved like any other step, and runs as `lax.scan` if it is not proved.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from pallas_scan.steps import replay
from pallas_scan.steps.scan import Kernel, Scan
from pallas_scan.steps.trace import flatten, like


def backward_step(scan: Scan, pull_back: Any, inputs: Sequence[int], outputs: Sequence[int]) -> Any:
    """One step backward, from the gradients of these `outputs` to those of these `inputs`."""

    def step(parameters: Any, d_carries: Any, sums: Any, carries: Any, xs: Any, d_ys: Any) -> Any:
        # Take the step again, from what went into it, and pull the gradients back through it.
        arriving = dict(zip(outputs, [*d_carries, *d_ys], strict=True))
        d = pull_back([*parameters, *carries, *xs], arriving)

        d_parameters = [d[i] for i in inputs if i in scan.parameters]
        return (
            [d[i] for i in inputs if i in scan.carries],  # Carried on to the step before.
            [total + part for total, part in zip(sums, d_parameters, strict=True)],  # Added up.
            [d[i] for i in inputs if i in scan.xs],  # Written out.
        )

    return step


def varying(
    f: Callable[..., list[Any]], args: Sequence[Any], varied: Sequence[int]
) -> tuple[Any, list[Any]]:
    """`f` as a function of its `varied` arguments alone, and their values."""

    def restricted(*values: Any) -> list[Any]:
        return f(*(dict(enumerate(args)) | dict(zip(varied, values, strict=True))).values())

    return restricted, [args[i] for i in varied]


def _pull_back(scan: Scan, varied: Sequence[int], args: Any, arriving: Any) -> dict[int, Any]:
    """`jax.vjp` of the step, with gradients by position."""
    step, values = varying(scan.take_step, args, varied)

    def chosen(*values: Any) -> list[Any]:
        results = step(*values)
        return [results[i] for i in arriving]

    _, pull_back = jax.vjp(chosen, *values)
    return dict(zip(varied, pull_back(list(arriving.values())), strict=True))


def _traced(scan: Scan, f: Callable[..., Any], *args: Any) -> Any:
    with jax.sharding.use_abstract_mesh(scan.mesh):
        return jax.make_jaxpr(f)(*args)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Flow:
    """Where a change in the inputs that are being differentiated can go."""

    varied: tuple[int, ...]  # The differentiated inputs, and the carries that depend on them.
    sources: tuple[frozenset[int], ...]  # For each output, the varied inputs that can change it.
    wanted: tuple[tuple[int, Any], ...]  # Each input being differentiated, and its type.


def find_flow(scan: Scan, wanted: dict[int, Any]) -> Flow:
    """It follows slopes and not values, so a carry that only decides a `where` is left out.

    That saves its traffic, and keeps its zero gradient from meeting an infinite slope.
    """
    types, varied = [like(aval) for aval in scan.inputs], sorted(wanted)

    def slopes(args: Any, tangents: Any) -> Any:
        return jax.jvp(*varying(scan.take_step, args, varied), tangents)[1]

    while True:
        step, _ = flatten(_traced(scan, slopes, types, [types[i] for i in varied]), 0)
        first = len(step.inputs) - len(varied)
        sources = tuple(
            frozenset(varied[k - first] for k in step.sources(i) if k >= first)
            for i in range(len(step.outputs))
        )
        reached = {i for i, found in zip(scan.carries, sources, strict=False) if found}
        if reached <= set(varied):
            return Flow(tuple(varied), sources, tuple(wanted.items()))
        varied = sorted({*varied, *reached})


def active(scan: Scan, flow: Flow, used: Collection[int]) -> tuple[list[int], list[int]]:
    """The inputs and the outputs through which a gradient comes back from the `used` outputs."""
    first = scan.carries.start
    outputs = {
        i for i in used if flow.sources[i] or (i < scan.carry_count and first + i in flow.varied)
    }
    for _ in scan.carries:  # Each pass reaches at least one more carry.
        outputs |= {k - first for i in outputs for k in flow.sources[i] if k in scan.carries}
    inputs = {first + i for i in outputs if i < scan.carry_count}
    return sorted(inputs.union(*(flow.sources[i] for i in outputs))), sorted(outputs)


def forward_scan(scan: Scan, varied: Sequence[int], saved: Sequence[int]) -> Scan:
    """The scan as it runs under `jax.grad`, where a rule's own forward pass gives the value.

    It also writes out the `saved` carries, as they went into each step.
    """

    def step(*args: Any) -> list[Any]:
        f, values = varying(scan.take_step, args, varied)
        return [*jax.vjp(f, *values)[0], *(args[i] for i in saved)]

    return scan.replace(step=_traced(scan, step, *map(like, scan.inputs)))


def backward_scan(
    scan: Scan, kernel: Kernel, flow: Flow, inputs: Sequence[int], outputs: Sequence[int]
) -> Scan:
    types = scan.inputs
    d_carries = [like(types[i], types[i].dtype) for i in inputs if i in scan.carries]
    sums = [
        like(types[i], replay.container(types[i].dtype)) for i in inputs if i in scan.parameters
    ]
    d_ys = [like(scan.outputs[i]) for i in outputs if i >= scan.carry_count]
    parameters, carries, xs = (
        [like(types[i]) for i in group] for group in (scan.parameters, scan.carries, scan.xs)
    )
    step = backward_step(scan, functools.partial(_pull_back, scan, flow.varied), inputs, outputs)
    cut = [*kernel.inputs[: scan.parameter_count], *kernel.inputs[kernel.parameter_count :]]
    cuts = [
        *(cut[i] for i in scan.parameters),
        *(cut[i] for group in (scan.carries, scan.parameters) for i in inputs if i in group),
        *cut[scan.parameter_count :],
        *(kernel.outputs[i] for i in outputs if i >= scan.carry_count),
    ]
    return scan.replace(
        cuts=dict(enumerate(cuts)),
        step=_traced(scan, step, parameters, d_carries, sums, carries, xs, d_ys),
        carry_count=len(d_carries) + len(sums),
        reverse=not scan.reverse,
        gradient_xs=len(d_ys),
    )
