"""Join a scan's kernel and the backward scan of `steps/derive.py` in a `custom_vjp`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import custom_batching, lax
from jax.custom_derivatives import SymbolicZero

from pallas_scan import dispatch
from pallas_scan.fused import checkpoints
from pallas_scan.fused.launch import launch, launch_replaying, launch_with_checkpoints
from pallas_scan.plan import Refused
from pallas_scan.shapes import typed_as
from pallas_scan.steps.derive import Flow, active, backward_scan, find_flow, forward_scan
from pallas_scan.steps.refusals import about_a_rule
from pallas_scan.steps.scan import Kernel, Scan, kernel_for
from pallas_scan.steps.trace import flatten, is_float


def _run(scan: Scan, arrays: Sequence[Any]) -> list[jax.Array]:
    """As a kernel if it is proved, and else as `lax.scan`."""
    try:
        kernel = kernel_for(scan)
    except Refused as reason:
        dispatch.without_kernel(scan.plan, about_a_rule(reason))
        results = scan.plainly(arrays)
        return results if scan.gradient_xs is not None else batched_with(results, arrays)
    return launch(kernel, arrays)


@custom_batching.custom_vmap
def batched_with(results: list[jax.Array], arrays: Sequence[Any]) -> list[jax.Array]:
    """The same results. Under `vmap` each gets a batch axis if an array has one, as from a kernel.

    JAX would count the gradient of a result that had none once for each member of the batch.
    """
    return results


@batched_with.def_vmap
def _(size: int, batched: Any, results: list[jax.Array], arrays: Sequence[Any]) -> Any:
    wide = [x if b else lax.broadcast(x, (size,)) for x, b in zip(results, batched[0], strict=True)]
    return batched_with(wide, arrays), [True] * len(wide)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def differentiable(scan: Scan, kernel: Kernel, arrays: list[jax.Array]) -> list[jax.Array]:
    """The last carries and the stacked ys, from the scan's kernel."""
    return launch(kernel, arrays)


def what_to_keep(scan: Scan, kernel: Kernel, primals: list[Any]) -> tuple[Flow, list[int]]:
    """Where gradients can go, and the carries and the xs that the backward step then reads."""
    wanted = {
        i: jax.typeof(p.value) for i, p in enumerate(primals) if p.perturbed and is_float(p.value)
    }
    flow = find_flow(scan, wanted)
    backward = backward_scan(scan, kernel, flow, *active(scan, flow, range(len(scan.outputs))))
    step, _ = flatten(backward.step, scan.parameter_count)
    shift = step.parameters + backward.carry_count - scan.parameter_count
    return flow, [i for i in (*scan.carries, *scan.xs) if i + shift in step.sources()]


def _forward_rule(scan: Scan, kernel: Kernel, primals: list[Any]) -> Any:
    arrays = [primal.value for primal in primals]
    return forward_pass(scan, kernel, arrays, *what_to_keep(scan, kernel, primals))


def forward_pass(scan: Scan, kernel: Kernel, arrays: list[Any], flow: Flow, read: list[int]) -> Any:
    """The results, and for `backward_rule`, the parameters and what it will `read`."""
    count = len(scan.outputs)
    saved = [i for i in read if i in scan.carries]
    if checkpoints.are_worth_it(scan, kernel, saved):
        with contextlib.suppress(Refused):  # A `custom_vjp`'s forward rule may be refused.
            forward = kernel_for(forward_scan(scan, flow.varied, []))
            results, kept_states = launch_with_checkpoints(forward, arrays)
            return results, (dict(enumerate(arrays)), flow, kept_states)
    results = _run(forward_scan(scan, flow.varied, saved), arrays)
    kept = {i: arrays[i] for i in (*scan.parameters, *read)}
    return results[:count], (kept | dict(zip(saved, results[count:], strict=True)), flow, [])


def _from_checkpoints(
    scan: Scan, flow: Flow, backward: Scan, arrays: list[Any], earlier: list[Any], states: list[Any]
) -> list[jax.Array]:
    """The backward scan, where `arrays` lacks the carries that went into each forward step."""
    with contextlib.suppress(Refused):
        forward, kernel = kernel_for(forward_scan(scan, flow.varied, [])), kernel_for(backward)
        if replay := checkpoints.replay_for(scan, forward, backward, kernel):
            return launch_replaying(kernel, arrays, replay, earlier, states)
    every_state = _run(forward_scan(scan, flow.varied, scan.carries), earlier)[len(scan.outputs) :]
    first = backward.xs.start
    return _run(backward, [*arrays[:first], *every_state, *arrays[first + scan.carry_count :]])


def nonzero(cotangents: list[Any]) -> dict[int, jax.Array]:
    """The gradients of the results that are used, by position."""
    return {
        i: g for i, g in enumerate(cotangents) if not isinstance(g, SymbolicZero) and is_float(g)
    }


def backward_rule(scan: Scan, kernel: Kernel, residuals: Any, cotangents: list[Any]) -> Any:
    kept, flow, states = residuals
    earlier = list(kept.values())
    if states:  # Then the carries that were kept are only those that the scan started from.
        kept = {i: array for i, array in kept.items() if i not in scan.carries}
    given = nonzero(cotangents)
    inputs, outputs = active(scan, flow, given)
    carries, parameters, xs = (
        [i for i in inputs if i in group] for group in (scan.carries, scan.parameters, scan.xs)
    )
    arrays = [
        *(kept[i] for i in scan.parameters),
        *(given.get(i) for i in outputs if i < scan.carry_count),
        *(None for _ in parameters),  # Their sums start at zero.
        *(kept.get(i) for i in (*scan.carries, *scan.xs)),
        *(given[i] for i in outputs if i >= scan.carry_count),
    ]
    results: list[jax.Array] = []
    if inputs:
        backward = backward_scan(scan, kernel, flow, inputs, outputs)
        if states:
            results = _from_checkpoints(scan, flow, backward, arrays, earlier, states)
        else:
            results = _run(backward, arrays)
    found = dict(zip([*carries, *parameters, *xs], results, strict=True))
    gradients = {i: typed_as(found[i], aval) for i, aval in flow.wanted if i in found}
    return ([gradients.get(i) for i in range(len(scan.inputs))],)


differentiable.defvjp(_forward_rule, backward_rule, symbolic_zeros=True)
