"""When a CPU leaves a scan to `lax.scan`. Its kernel is only another loop, and can be slower."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_scan import jaxprs
from pallas_scan.compat import small_loops_are_quadratic
from pallas_scan.fused import gradient
from pallas_scan.fused.launch import launch
from pallas_scan.steps.derive import varying
from pallas_scan.steps.scan import Kernel, Scan

_LONG, _NARROW = 100, 128  # In steps, and in lanes.


def is_slower(scan: Scan, kernel: Kernel) -> bool:
    """Whether `lax.scan` is the better choice for both passes.

    A long, narrow scan is mostly the cost of its loop, and XLA's own is often the cheaper. The same
    holds for an unpacked step: XLA loops once over a small axis, where we would unroll it.
    """
    is_long = scan.length >= _LONG
    if small_loops_are_quadratic():  # Then `lax.scan` is, unless its state is large.
        state = sum(scan.inputs[i].size for i in scan.carries)
        return kernel.is_unpacked and not (is_long and state < _NARROW)
    return kernel.is_unpacked or (is_long and math.prod(kernel.layout.shape) < _NARROW)


def _bytes(types: Sequence[Any]) -> int:
    return sum(aval.size * aval.dtype.itemsize for aval in types)


def _saved_by_lax_scan(scan: Scan, plainly: Callable[..., Any], values: Sequence[Any]) -> int:
    """The bytes for each step that it writes only for the sake of its backward pass."""
    traced, _ = jaxprs.opened(jax.make_jaxpr(functools.partial(jax.vjp, plainly))(*values))
    # Name each array by the value that a step writes to it, since XLA merges two that are alike.
    written = {
        array: value
        for equation in traced.eqns
        if equation.primitive.name == "scan"
        for array, value in zip(equation.outvars, jaxprs.called(equation)[0].outvars, strict=True)
    }
    results, residuals = (
        set(jaxprs.variables([written[v] for v in jaxprs.variables(part) if v in written]))
        for part in (traced.outvars[: len(scan.outputs)], traced.outvars[len(scan.outputs) :])
    )
    return _bytes([value.aval for value in residuals - results])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def with_the_leaner_gradient(scan: Scan, kernel: Kernel, arrays: list[jax.Array]) -> list[Any]:
    """The kernel, unless it is differentiated and would save more than `lax.scan` does.

    The kernel saves the carries that went into each step. `lax.scan` saves the step's slopes, which
    can be fewer. That depends on what is differentiated, so only the rule can make the choice.
    """
    return launch(kernel, arrays)


def _forward_rule(scan: Scan, kernel: Kernel, primals: list[Any]) -> Any:
    arrays, (flow, read) = [p.value for p in primals], gradient.what_to_keep(scan, kernel, primals)
    saved = _bytes([scan.inputs[i] for i in read if i in scan.carries])
    plainly, values = varying(lambda *a: scan.plainly(a), arrays, [i for i, _ in flow.wanted])
    if not saved or saved <= _saved_by_lax_scan(scan, plainly, values):
        results, residuals = gradient.forward_pass(scan, kernel, arrays, flow, read)
        return results, (residuals, None)
    results, linear_map = jax.linearize(plainly, *values)
    return gradient.batched_with(results, arrays), (None, (flow, linear_map, values))


def _backward_rule(scan: Scan, kernel: Kernel, residuals: Any, cotangents: list[Any]) -> Any:
    of_the_kernel, of_lax_scan = residuals
    if of_lax_scan is None:
        return gradient.backward_rule(scan, kernel, of_the_kernel, cotangents)
    (flow, linear_map, values), given = of_lax_scan, gradient.nonzero(cotangents)

    def used(*changes: jax.Array) -> dict[int, jax.Array]:
        """An unused result is left out, since its zero gradient times an infinite slope is NaN."""
        return {i: change for i, change in enumerate(linear_map(*changes)) if i in given}

    found = dict(zip(dict(flow.wanted), jax.linear_transpose(used, *values)(given), strict=True))
    return ([found.get(i) for i in range(len(scan.inputs))],)


with_the_leaner_gradient.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
