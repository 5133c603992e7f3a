"""`fused_scan`: check a step, lay its arrays across the lanes, and run it as one kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_scan import dispatch, hardware, jaxprs
from pallas_scan.compat import scan_inputs
from pallas_scan.fused import on_cpu
from pallas_scan.fused.gradient import differentiable
from pallas_scan.plan import Config, Plan, Refused
from pallas_scan.reverse_only import explained, reverse_only
from pallas_scan.steps import lookups, trace
from pallas_scan.steps.parts import is_complex
from pallas_scan.steps.refusals import MixesLanes
from pallas_scan.steps.scan import Scan, kernel_for

Carry = TypeVar("Carry")


def fused_scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    backend: Literal["auto", "mosaic_gpu", "mosaic_tpu", "xla"] = "auto",
    interpret: bool | None = None,
    config: Config | None = None,
) -> tuple[Carry, Any]:
    """What `lax.scan` returns, from one kernel, for a step whose channels are independent.

        def step(h, x):
            h = decay * h + x
            return h, h

        last, states = fused_scan(step, jnp.zeros(128), xs)

    Gradients reach `init`, `xs` and all that `f` closes over, through a second kernel.

    Args:
        f: The step, which maps `(carry, x)` to `(carry, y)`. It must treat each channel on its
            own, except that it may mix a small axis, such as the 16 states of a channel in Mamba.
            Arrays that it closes over may broadcast against the carry.
        init: The first carry, as an array or a pytree of arrays.
        xs: The inputs, as an array or a pytree of arrays, with time on the first axis. One step's
            slice may broadcast against the carry.
        length: The number of steps. It is needed only if `xs` is None.
        reverse: Whether to run from the last step to the first.
        unroll: Passed to `lax.scan`, where that runs. A kernel is unrolled by `config.ahead`.
        backend: "auto" chooses for the device. If the step cannot be a kernel there, it runs
            `lax.scan` and warns once. A named back end runs, or raises an error that says why
            not. "xla" is `lax.scan`, which also has forward-mode and second derivatives.
        interpret: None runs the kernel natively where the device can, and interprets
            it elsewhere. False also lets you compile for a device that is absent.
        config: Block sizes, in place of those that suit the step, the shape and the device.

    Raises:
        ValueError: The step mixes more than 64 numbers of an array. The message names the
            operation and its line.
    """
    if not isinstance(reverse, bool | np.bool_):
        raise TypeError(f"reverse must be True or False (static under jax.jit), got {reverse!r}.")

    # A new function, since JAX would reuse an old trace of f, whatever has changed in it.
    step = functools.wraps(f)(lambda *args: f(*args)) if callable(f) else f
    plain = functools.partial(lax.scan, step, init, xs, length, bool(reverse), unroll)
    plan_for = functools.partial(
        dispatch.make_plan,
        caller="fused_scan",
        time_axis=0,
        backend=backend,
        interpret=interpret,
        config=config,
    )
    if backend == "xla":
        plan_for(dtype=None)  # Only to check the options.
        return plain()

    def apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
        if equation.primitive.name != "scan":
            return jaxprs.bind(equation, inputs)
        names, may_decline = _names(equation, init, xs), interpret is config is None
        results = _fused(equation, inputs, plan_for, names, cpu_may_decline=may_decline)
        return jaxprs.bind(equation, inputs) if results is None else results

    # `lax.scan` checks the arguments and traces the step. We replace the loop that it leaves.
    traced, shapes = jax.make_jaxpr(lambda: plain(), return_shape=True)()
    results = jaxprs.evaluate(*jaxprs.opened(traced), (), apply=apply)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, results))


def _names(equation: Any, init: Any, xs: Any) -> dict[Any, str]:
    """The caller's name for each of the step's carries and xs."""
    variables = scan_inputs(equation.params, jaxprs.opened(equation.params["jaxpr"])[0].invars)
    names = {}
    for part, (argument, tree) in enumerate((("init", init), ("xs", xs)), 1):
        leaves = jax.tree.leaves_with_path(tree)
        if len(leaves) == len(variables[part]):  # JAX drops a carry that never changes.
            for variable, (path, _) in zip(variables[part], leaves, strict=True):
                names[variable] = f"`{argument}{jax.tree_util.keystr(path)}`"
    return names


def _fused(
    equation: Any,
    inputs: list[Any],
    plan_for: Callable[..., Plan],
    names: dict[Any, str],
    *,
    cpu_may_decline: bool,
) -> list[jax.Array] | None:
    """The results of a `scan` operation from a kernel, or None if it is left to `lax.scan`."""
    params, types = equation.params, [variable.aval for variable in equation.outvars]
    if equation.effects:
        reason = Refused("the step has a side effect, such as a print or a store to a Ref")
        dispatch.without_kernel(plan_for(dtype=np.dtype(np.float32)), reason)
        return None
    consts, init, xs = scan_inputs(params, inputs)
    step: Any
    step, parameters = trace.hoist(params["jaxpr"], consts)
    given = zip([*parameters, *init, *xs], (v.aval.dtype for v in step.invars), strict=True)
    arrays = [
        a if dtype == getattr(a, "dtype", None) else jnp.asarray(a, dtype) for a, dtype in given
    ]
    scan = Scan(
        step=step,
        parameter_count=len(parameters),
        carry_count=len(init),
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
        plan=plan_for(dtype=None, backend="xla", config=None),  # Until we know what the step reads.
        mesh=jax.sharding.get_abstract_mesh(),
        names=names,
        untraced=frozenset(i for i, start in enumerate(init) if not hardware.is_traced(start)),
    )
    run = functools.partial(_run, plan_for=plan_for, cpu_may_decline=cpu_may_decline)
    if not (scan.length and types):
        return None
    scan, arrays = lookups.as_inputs(scan, arrays, lambda *it: run(*it) or it[0].plainly(it[1]))
    if (results := run(scan, arrays)) is None:
        return None
    return [_weak(a) if aval.weak_type else a for a, aval in zip(results, types, strict=True)]


def _without_unread(scan: Scan, arrays: Sequence[Any]) -> tuple[Scan, list[jax.Array]]:
    step = scan.step
    used = jaxprs.needed(step.eqns, step.outvars)[1]
    read = [i for i, variable in enumerate(step.invars) if i in scan.carries or variable in used]
    step = jaxprs.build(step, [step.invars[i] for i in read], step.eqns, step.outvars)
    scan = scan.replace(step=step, parameter_count=sum(i in scan.parameters for i in read))
    return scan, [jnp.asarray(arrays[i]) for i in read]


def _run(
    scan: Scan, arrays: Sequence[Any], *, plan_for: Callable[..., Plan], cpu_may_decline: bool
) -> list[jax.Array] | None:
    scan, arrays = _without_unread(scan, arrays)
    values = [*arrays, *scan.outputs]
    dtypes = [jnp.finfo(a.dtype).dtype if is_complex(a) else a.dtype for a in values]
    plan = plan_for(*arrays, dtype=max(dtypes, key=lambda dtype: dtype.itemsize))
    is_empty = not all(a.size for a in values) or len(arrays) == scan.parameter_count
    if plan.backend is dispatch.XLA or is_empty:
        return None
    scan = scan.replace(plan=plan)
    try:
        kernel = kernel_for(scan)
    except MixesLanes as how:
        raise ValueError(how.advice) from None
    except Refused as reason:
        dispatch.without_kernel(plan, reason)
        return None
    may_decline = plan.backend is dispatch.CPU and cpu_may_decline
    if may_decline and on_cpu.is_slower(scan, kernel):
        return None
    run = on_cpu.with_the_leaner_gradient if may_decline else differentiable
    with explained():
        results = run(scan, kernel, reverse_only(arrays))
    for i, _ in kernel.counters:  # Under `vmap`, JAX must be told that these have no gradient.
        results[i] = lax.stop_gradient(results[i])
    return results


def _weak(array: jax.Array) -> jax.Array:
    """A value that came from Python's numbers takes the dtype of whatever it meets."""
    return lax.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=True, sharding=None
    )
