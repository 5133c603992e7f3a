"""Why no kernel can be made of a step, in the caller's terms, and what the caller can do."""

from __future__ import annotations

import linecache
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.extend import source_info_util

from pallas_scan import jaxprs
from pallas_scan.plan import Refused
from pallas_scan.steps import allowed
from pallas_scan.steps.trace import Step

_PACKAGE = str(Path(__file__).parents[1])
_REARRANGING = (
    "concatenate", "dynamic_", "fft", "pad", "scatter", "select_and_", "split", "stack", "tile",
    "top_k", "unstack",
)  # fmt: skip


def named(equation: Any) -> str:
    """An operation, and the line of the caller's code that it comes from."""
    where = source_info_util.summarize(equation.source_info)
    found = re.match(r"(.*):(\d+):\d+ ", where)
    if not found or found[1].startswith(_PACKAGE):
        return f"`{equation.primitive.name}`"
    line = linecache.getline(found[1], int(found[2])).strip()
    return f"`{equation.primitive.name}` at {where}" + (f", in `{line}`" if line else "")


class MixesLanes(Refused):
    """An element of a result depends on another lane's, through these operations."""

    def __init__(self, *equations: Any, array: Any = None) -> None:
        self.equations, self.advice = equations, ""
        self.array = array  # The variable that has too many numbers for a lane to hold.

    def __str__(self) -> str:
        if not self.equations:
            return "since it returns a carry with its axes exchanged"
        return f"with {named(self.equations[0])}"

    def advise(self, step: Step, carries: int, names: Mapping[Any, str]) -> None:
        """Name the operation that is hardest to move out of the step, and say whether it can be."""
        jaxpr = step.jaxpr
        state = set(jaxpr.invars[step.parameters :][:carries])
        feeding = jaxprs.needed(jaxpr.eqns, jaxpr.outvars[:carries])[0]

        def hardness(equation: Any) -> int:
            if state.isdisjoint(jaxprs.needed(jaxpr.eqns, equation.invars)[1]):
                return 0
            return 2 if any(equation.outvars == e.outvars for e in feeding) else 1

        worst = sorted(self.equations, key=hardness, reverse=True)[:1]
        what_to_do = (
            "This operation does not use the carry, so do it for all steps at once, before the "
            "scan.",
            "No later step uses this operation's result, so return its inputs from the step, and "
            "do it after the scan.",
            "This operation depends on the carry and feeds the next one, so it cannot be moved "
            "before or after the scan. Use lax.scan, or pass backend='xla'.",
        )[hardness(worst[0]) if worst else 2]
        self.advice = (
            f"The step mixes lanes, {MixesLanes(*worst)}. A lane is one independent channel of "
            f"the scan. It can hold up to {allowed.MAX_PARTS} numbers of an array, and this "
            "operation would combine more than that of "
            f"{self._culprit(step, carries, names)}. {what_to_do}"
        )

    def _culprit(self, step: Step, carries: int, names: Mapping[Any, str]) -> str:
        """The array that is too large, by the caller's name for it, or else by its role."""
        inputs, array = step.jaxpr.invars, self.array
        if array is None:
            operands = [v for e in self.equations for v in jaxprs.variables(e.invars)]
            array = max(operands or inputs, key=lambda variable: variable.aval.size)
        role = (
            "a result of the step"
            if array in jaxprs.variables(step.jaxpr.outvars)
            else "a value inside the step"
        )
        if array in inputs:
            place = inputs.index(array) - step.parameters
            role = "a carry" if 0 <= place < carries else "an input"
            role = "an array that the step closes over" if place < 0 else role
        return f"{names.get(array, role)}, which is {array.aval.dtype}{list(array.aval.shape)}"


def refusal(equation: Any) -> Refused:
    """Why a kernel may not hold an operation."""
    name, where = equation.primitive.name, named(equation)
    types = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if equation.effects:
        return Refused(f"the step has a side effect, such as a print or a store to a Ref: {where}")
    if odd := [aval.dtype for aval in types if not allowed.is_real(aval.dtype)]:
        return Refused(f"the kernels do not support {odd[0]} values, as in {where}")
    if name == "scan":
        return Refused(
            f"an inner loop has too many iterations to unroll, {equation.params['length']}: {where}"
        )
    if name == "while":
        return Refused(f"an inner loop has no fixed number of iterations: {where}")
    if allowed.is_known(equation) and (parameter := allowed.unknown_parameter(equation)):
        return Refused(
            f"the kernels do not support `{parameter}={equation.params[parameter]}`, in {where}"
        )
    mixes = name in allowed.RESHAPES or jaxprs.mixes_elements(name) or name.startswith(_REARRANGING)
    return MixesLanes(equation) if mixes else Refused(f"the kernels do not support {where}")


def about_a_rule(reason: Refused) -> Refused:
    """The step itself is proved, so what stops its gradient is in a derivative rule."""
    how = "mixes lanes," if isinstance(reason, MixesLanes) else "cannot be a kernel:"
    return Refused(f"a derivative rule (JVP or VJP) in the step {how} {reason}")
