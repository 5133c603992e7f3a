"""Pick out the kernels in a traced function, as the device at hand would launch them."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core as jex

from pallas_lab.devices import find_target, simulate
from pallas_lab.launcher import ROUTE
from pallas_scan import hardware, jaxprs


def is_launch(equation: Any) -> bool:
    return equation.primitive.name in jaxprs.LAUNCHES


def is_plain_jax(equation: Any) -> bool:
    """False for an operation that only a kernel compiler knows."""
    name = equation.primitive.name
    return hasattr(jax.lax, f"{name}_p") or name in ("broadcast_to", "add_any")


def inner_jaxprs(equation: Any) -> list[Any]:
    """The jaxprs inside an operation. Of `where_it_runs`, only the one for the device."""
    if not (platforms := equation.params.get("branches_platforms")):
        return list(jex.jaxprs_in_params(equation.params))
    branches = [jaxprs.opened(branch)[0] for branch in equation.params["branches"]]
    for branch in branches:
        if any(route_of(inner) for inner in equations(branch)):
            return [branch]  # `lab.pallas_call` as it was written, with its BlockSpecs.
    here = hardware.device_for().platform
    return [next(b for b, p in zip(branches, platforms, strict=True) if p is None or here in p)]


def route_of(equation: Any) -> str | None:
    """For `lab.pallas_call` on an accelerator: its back end, or "refused: " and the reason."""
    return dict(equation.params.get("metadata") or {}).get(ROUTE) if is_launch(equation) else None


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation, however deep in `jit`, loops and custom derivatives, but not in kernels."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in () if is_launch(equation) else inner_jaxprs(equation):
            yield from equations(inner)


def kernel_equations(jaxpr: Any) -> Iterator[Any]:
    return filter(is_launch, equations(jaxpr))


def launches_on_accelerator(jaxpr: Any) -> Iterator[Any]:
    """The kernels as they would really be launched, without their stand-ins for a CPU."""
    for equation in jaxpr.eqns:
        if is_launch(equation):
            yield equation
        elif equation.params.get("branches_platforms"):
            yield from launches_on_accelerator(jaxprs.opened(equation.params["branches"][-1])[0])
        else:
            for inner in jex.jaxprs_in_params(equation.params):
                yield from launches_on_accelerator(inner)


class Interpreted(Exception):
    """A kernel would not be compiled on the target, so there is no machine code to look at."""


def trace_natively(target: str, f: Callable[..., Any], *args: Any) -> Any:
    """`jax.jit(f).trace(*args)` for the target. Raises `Interpreted` if a kernel would be."""
    with simulate(target), contextlib.redirect_stdout(io.StringIO()) as printed:
        traced = jax.jit(lambda *args: f(*args)).trace(*args)
    if any(e.params["interpret"] for e in launches_on_accelerator(jaxprs.opened(traced.jaxpr)[0])):
        said = re.search(r"Interpreted[^:]*: (.*)", printed.getvalue())
        reason = said[1] if said else "it is launched with `interpret=`, or needs another GPU."
        raise Interpreted(f"A kernel would be interpreted on {find_target(target).name}: {reason}")
    return traced
