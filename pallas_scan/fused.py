"""`fused_scan`: check a step, lay its arrays across the lanes, and run it as one kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_scan import derive, dispatch, lanewise
from pallas_scan.lanes import Layout, layout_of
from pallas_scan.plan import Config, Refused
from pallas_scan.reverse_only import explained, reverse_only
from pallas_scan.step import trace

Carry = TypeVar("Carry")
# On a CPU a long, narrow scan is mostly the cost of its loop, and XLA's own is often the cheaper.
_LONG, _NARROW = 100, 128


def fused_scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    backend: Literal["auto", "triton", "mosaic_gpu", "mosaic_tpu", "xla"] = "auto",
    interpret: bool | None = None,
    config: Config | None = None,
) -> tuple[Carry, Any]:
    """What `lax.scan` returns, from one kernel, for a step whose lanes never meet.

        def step(h, x):
            h = decay * h + x
            return h, h

        last, states = fused_scan(step, jnp.zeros(128), xs)

    Gradients reach `init`, `xs` and all that `f` closes over, through a second kernel.

    Args:
        f, init, xs, length, reverse: As for `lax.scan`. Arrays may broadcast against
            the state, as a weight per channel or a number per time step does.
        backend: "auto" suits the device, and is `lax.scan`, with one warning, for a step
            that cannot be a kernel there. A named back end runs or says why not. "xla" is
            `lax.scan`, and the one with forward-mode and second derivatives.
        interpret: None runs the kernel natively where the device can, and interprets
            it elsewhere. False also lets you compile for a device that is absent.
        config: Block sizes, in place of those that suit the step, the shape and the device.

    Raises:
        ValueError: The step mixes lanes. The message names the operation and its line.
    """
    if not isinstance(reverse, bool | np.bool_):
        raise TypeError(f"reverse must be True or False (static under jax.jit), got {reverse!r}.")

    def plain() -> tuple[Carry, Any]:  # A new function, since JAX would reuse an old trace of f.
        return lax.scan(lambda carry, x: f(carry, x), init, xs, length, bool(reverse))

    carry_types, row_types = jax.eval_shape(plain)  # It checks the arguments as only it can.
    results, tree = jax.tree.flatten((carry_types, row_types))
    xs = jax.tree.map(jnp.asarray, xs)
    starts, rows = jax.tree.leaves(init), jax.tree.leaves(xs)
    steps = len(rows[0]) if rows else int(length or 0)
    if not steps or not results or not all(a.size for a in (*results, *rows)):
        return plain()

    step, parameters = trace(f, carry_types, jax.eval_shape(_first_rows, xs))
    starts = [jnp.asarray(a, like.dtype) for a, like in zip(starts, results, strict=False)]
    arrays = [*parameters, *starts, *rows]
    dtypes = [a.dtype for a in (*arrays, *results)]
    plan = dispatch.make_plan(
        *arrays,
        dtype=max(dtypes, key=lambda dtype: dtype.itemsize),
        caller="fused_scan",
        time_axis=0,
        backend=backend,
        interpret=interpret,
        config=config,
    )
    try:
        layout = layout_of(step, len(starts))
        if odd := [dtype for dtype in dtypes if not lanewise.is_real(dtype)]:
            raise Refused(f"no kernel takes {odd[0]} arrays")
    except Refused as reason:
        plan = dispatch.without_kernel(plan, reason)
    if plan.backend is dispatch.XLA:
        return plain()
    left_to_us = plan.backend is dispatch.CPU and interpret is None and config is None
    if left_to_us and steps >= _LONG and math.prod(layout.shape) < _NARROW:
        return plain()
    scan = derive.Scan(plan, step, len(starts), steps, bool(reverse))
    with explained():
        return jax.tree.unflatten(tree, _fused(scan, layout, arrays))


def _first_rows(xs: Any) -> Any:
    return jax.tree.map(lambda x: x[0], xs)


def _unit_axes(scan: derive.Scan, layout: Layout) -> tuple[int, ...]:
    """The axes of size 1 to keep, from the end. A CPU would copy a result to give them back."""
    shape = scan.step.outputs[-1].shape
    if scan.plan.backend is not dispatch.CPU or tuple(n for n in shape if n > 1) != layout.shape:
        return ()
    return tuple(axis - len(shape) for axis, n in enumerate(shape) if n == 1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fused(scan: derive.Scan, layout: Layout, arrays: list[jax.Array]) -> list[jax.Array]:
    lifted = [layout.lift(a, axes) for a, axes in zip(arrays, layout.inputs, strict=True)]
    for i in (*scan.parameters, *scan.carries):
        lifted[i] = lifted[i].astype(lanewise.container(lifted[i].dtype))
    for i in scan.carries:
        lifted[i] = jnp.broadcast_to(lifted[i], layout.shape)
    units = _unit_axes(scan, layout)
    results = derive.differentiable(scan, reverse_only([jnp.expand_dims(a, units) for a in lifted]))
    results = [jnp.squeeze(a, units) for a in results]
    return [
        layout.lower(result, axes, like.shape).astype(like.dtype)
        for result, axes, like in zip(results, layout.outputs, scan.step.outputs, strict=True)
    ]
