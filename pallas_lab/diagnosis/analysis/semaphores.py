"""Whether each wait of a TPU kernel has a copy to wait for. If not, the kernel never ends.

This steps through the integer arithmetic in Python, so it suits only small kernels.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pallas_lab.diagnosis.analysis.launches import Call, CannotTell, cpu
from pallas_lab.diagnosis.analysis.tracing import is_plain_jax
from pallas_scan import jaxprs
from pallas_scan.compat import scan_inputs

MAX_TURNS = 1000


class _Unknown:
    """A Ref, or data. Each is equal only to itself."""


class _Stuck(Exception):
    pass


def _known(value: Any) -> Any:
    if isinstance(value, _Unknown):
        raise CannotTell("its copies depend on data")
    return value


class _Run:
    def __init__(self, call: Call) -> None:
        self.call, self.ids = call, np.zeros(len(call.grid), np.int32)
        self.on_their_way: collections.Counter[Any] = collections.Counter()  # Elements in flight.

    def jaxpr(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr, _ = jaxprs.opened(closed)
        consts, count = len(jaxpr.constvars), len(jaxpr.constvars) + len(jaxpr.invars)
        args = [*(_Unknown() for _ in range(count - len(args))), *args]
        return jaxprs.evaluate(jaxpr, args[:consts], args[consts:], apply=self.apply)

    def copy(self, equation: Any, inputs: list[Any]) -> None:
        tree = equation.params["tree"]
        size = math.prod(tree.unflatten([v.aval for v in equation.invars])[1].shape)
        semaphore = tree.unflatten(inputs)[2]
        place = jax.tree.leaves(getattr(semaphore, "transforms", ()))
        key = (getattr(semaphore, "ref", semaphore), *(int(_known(i)) for i in place))
        self.on_their_way[key] += size if equation.primitive.name == "dma_start" else -size
        if self.on_their_way[key] < 0:
            raise _Stuck(equation)

    def apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        unknown = [_Unknown() for _ in equation.outvars]
        if name in ("dma_start", "dma_wait"):
            self.copy(equation, inputs)
        elif name in ("program_id", "num_programs"):
            numbers = self.ids if name == "program_id" else self.call.grid
            return [np.int32(numbers[self.call.axes[params["axis"]]])]
        elif name == "cond":
            return self.jaxpr(params["branches"][int(_known(inputs[0]))], inputs[1:])
        elif name == "scan":
            consts, carry, rows = scan_inputs(params, inputs)
            for _ in range(params["length"]):
                row = [_Unknown() for _ in rows]
                carry = self.jaxpr(params["jaxpr"], consts + carry + row)[: len(carry)]
            return carry + unknown[len(carry) :]
        elif name == "while":
            a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry = inputs[b:]
            for _ in range(MAX_TURNS):
                if not _known(*self.jaxpr(params["cond_jaxpr"], inputs[:a] + carry)):
                    return carry
                carry = self.jaxpr(params["body_jaxpr"], inputs[a:b] + carry)
            raise CannotTell("one of its loops does not seem to end")
        elif name == "run_scoped":
            return self.jaxpr(
                params["jaxpr"], inputs + [_Unknown() for _ in params["jaxpr"].invars]
            )
        elif name in jaxprs.CALLS:
            return self.jaxpr(jaxprs.called(equation)[0], inputs)
        elif is_plain_jax(equation) and not (equation.effects or _Unknown in map(type, inputs)):
            return jaxprs.bind(equation, inputs)
        return unknown


def endless_wait(call: Call) -> Any:
    """The first wait for a copy that was not started, or None if none is certain."""
    if not any(equation.primitive.name == "dma_wait" for equation in jaxprs.equations(call.body)):
        return None
    try:
        run, refs = _Run(call), [_Unknown() for _ in call.body.invars]
        with jax.default_device(cpu()):
            for ids in call.programs:
                run.ids = ids
                run.jaxpr(call.body, refs)
    except _Stuck as stuck:
        return stuck.args[0]
    except CannotTell:
        pass
    return None
