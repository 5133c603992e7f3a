"""When a CPU leaves a scan to `lax.scan`. Its kernel is only another loop, and can be slower."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from pallas_scan import jaxprs
from pallas_scan.compat import small_loops_are_quadratic
from pallas_scan.fused.gradient import differentiable, read_backward
from pallas_scan.steps.derive import find_flow, varying
from pallas_scan.steps.scan import Kernel, Scan
from pallas_scan.steps.trace import is_float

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


def _saved_by_lax_scan(scan: Scan, arrays: Sequence[Any], varied: Sequence[int]) -> int:
    """The bytes for each step that it writes only for the sake of its backward pass."""
    f, values = varying(lambda *arrays: scan.plainly(arrays), arrays, varied)
    traced, _ = jaxprs.opened(jax.make_jaxpr(functools.partial(jax.vjp, f))(*values))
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


def _saves_more(scan: Scan, kernel: Kernel, arrays: Sequence[Any], varied: Sequence[int]) -> bool:
    flow = find_flow(scan, {i: jax.typeof(arrays[i]) for i in varied})
    saved = [scan.inputs[i] for i in read_backward(scan, kernel, flow) if i in scan.carries]
    return bool(saved) and _bytes(saved) > _saved_by_lax_scan(scan, arrays, varied)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def with_the_leaner_gradient(scan: Scan, kernel: Kernel, arrays: list[jax.Array]) -> list[Any]:
    """The kernel, unless it is differentiated and would save more than `lax.scan` does.

    The kernel saves the carries that went into each step. `lax.scan` saves the step's slopes, which
    can be fewer. That depends on what is differentiated, so only a rule can make the choice.
    """
    return differentiable(scan, kernel, arrays)


@functools.partial(with_the_leaner_gradient.defjvp, symbolic_zeros=True)
def _(scan: Scan, kernel: Kernel, primals: Any, tangents: Any) -> Any:
    (arrays,), (changes,) = primals, tangents
    varied = [i for i, t in enumerate(changes) if not isinstance(t, SymbolicZero) and is_float(t)]
    run: Any = functools.partial(differentiable, scan, kernel)
    if _saves_more(scan, kernel, arrays, varied):
        run = scan.plainly
    f, values = varying(lambda *arrays: run(list(arrays)), arrays, varied)
    results, slopes = jax.linearize(f, *values)  # `jax.jvp` would save a copy of an output.
    return results, slopes(*(changes[i] for i in varied))
