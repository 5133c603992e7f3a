"""Whether each wait at a TPU's semaphore or a GPU's barrier pairs up with a copy or an arrival.

This steps through the integer arithmetic in Python, so it suits only small kernels.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import pallas as pl

from pallas_lab.diagnosis.analysis.launches import Call, CannotTell, cpu
from pallas_lab.diagnosis.analysis.tracing import is_plain_jax
from pallas_scan import jaxprs
from pallas_scan.compat import scan_inputs

MAX_TURNS = 1000
_AT_A_BARRIER = ("barrier_wait", "barrier_arrive", "copy_gmem_to_smem")


class _Unknown:
    """A Ref, or data. Each is equal only to itself."""


class Unpaired(Exception):
    """A wait that nothing answers, or a copy that nothing waits for."""

    def __init__(self, equation: Any) -> None:
        self.equation = equation

    @property
    def is_a_wait(self) -> bool:
        return self.equation.primitive.name.endswith("_wait")


def _is_a_barrier(aval: Any) -> bool:
    return hasattr(getattr(aval, "dtype", None), "num_arrivals")


def _known(value: Any) -> Any:
    if isinstance(value, _Unknown):
        raise CannotTell("its copies depend on data")
    return value


class _Visit(NamedTuple):
    """An arrival at a barrier, or a wait there."""

    barrier: tuple[Any, ...]
    arrivals: int  # In each round.
    equation: Any


def _take_turns(warpgroups: list[collections.deque[_Visit]]) -> None:
    """Let each go as far as it can, until all are done. A warpgroup's nth wait needs n rounds."""
    arrived: collections.Counter[Any] = collections.Counter()
    waited: collections.Counter[Any] = collections.Counter()

    copies: list[tuple[_Visit, int]] = []  # Each, and the rounds that are over when it starts.

    def goes_on(number: int, visit: _Visit) -> bool:
        if visit.equation.primitive.name == "copy_gmem_to_smem":
            copies.append((visit, arrived[visit.barrier] // visit.arrivals))
        if visit.equation.primitive.name != "barrier_wait":
            arrived[visit.barrier] += 1
        elif arrived[visit.barrier] // visit.arrivals > waited[number, visit.barrier]:
            waited[number, visit.barrier] += 1
        else:
            return False
        return True

    while left := sum(map(len, warpgroups)):
        for number, visits in enumerate(warpgroups):
            while visits and goes_on(number, visits[0]):
                visits.popleft()
        if sum(map(len, warpgroups)) == left:
            raise Unpaired(next(filter(None, warpgroups))[0].equation)
    for copy, rounds in copies:
        if all(waited[number, copy.barrier] <= rounds for number in range(len(warpgroups))):
            raise Unpaired(copy.equation)


class _Run:
    def __init__(self, call: Call) -> None:
        self.call, self.ids = call, np.zeros(len(call.grid), np.int32)
        self.on_their_way: collections.Counter[Any] = collections.Counter()  # Elements in flight.
        self.last_started: dict[Any, Any] = {}
        self.visits: collections.deque[_Visit] = collections.deque()
        # A program's warpgroups share the Refs of a scope, which are new each time that it opens.
        self.scoped: dict[Any, _Unknown] = collections.defaultdict(_Unknown)
        self.opened: collections.Counter[Any] = collections.Counter()

    def warpgroup(self, ids: np.ndarray, refs: list[_Unknown]) -> collections.deque[_Visit]:
        """Follow one to its end, as if no barrier held it up."""
        self.ids, self.visits, self.opened = ids, collections.deque(), collections.Counter()
        self.jaxpr(self.call.body, refs)
        return self.visits

    def visit(self, equation: Any, inputs: list[Any], at: int) -> None:
        """The barrier is input `at`, and its index comes last."""
        params = equation.params
        tree = params.get("barrier_transforms_treedef", params.get("transforms_treedef"))
        is_special = params.get("has_user_predicate") or params.get("collective_axes")
        if equation.primitive.name not in _AT_A_BARRIER or is_special:
            raise CannotTell("it has another use for a barrier")
        steps = tree.unflatten(inputs[len(inputs) - tree.num_leaves :]) if tree else ()
        index = steps[0].indices if steps else (0,)
        if len(steps) > 1 or any(isinstance(i, pl.Slice) for i in index):
            raise CannotTell("it takes a slice of its barriers")
        barrier = (inputs[at], *(int(_known(i)) for i in index))
        self.visits.append(_Visit(barrier, equation.invars[at].aval.dtype.num_arrivals, equation))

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
            raise Unpaired(equation)
        if equation.primitive.name == "dma_start":
            self.last_started[key] = equation

    def apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        unknown = [_Unknown() for _ in equation.outvars]
        if name in ("dma_start", "dma_wait"):
            self.copy(equation, inputs)
        elif name == "axis_index" and isinstance(params["axis_name"], str):
            axis = self.call.axes.get(params["axis_name"])
            return unknown if axis is None else [np.int32(self.ids[axis])]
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
            self.opened.update(own := params["jaxpr"].invars)
            refs = [self.scoped[ref, self.opened[ref]] for ref in own]
            return self.jaxpr(params["jaxpr"], inputs + refs)
        elif name in jaxprs.CALLS:
            return self.jaxpr(jaxprs.called(equation)[0], inputs)
        elif barriers := [i for i, v in enumerate(equation.invars) if _is_a_barrier(v.aval)]:
            self.visit(equation, inputs, barriers[0])
        elif is_plain_jax(equation) and not (equation.effects or _Unknown in map(type, inputs)):
            return jaxprs.bind(equation, inputs)
        return unknown


def pair_up_waits(call: Call) -> None:
    """Follow every program, and match its waits with its copies and arrivals.

    Raises:
        Unpaired: At the first wait that nothing answers, or a copy that nothing waits for.
        CannotTell: The kernel branches on its data, or uses a barrier in a way not followed here.
    """
    if not call.primitives & {"dma_start", "dma_wait", "barrier_wait", "copy_gmem_to_smem"}:
        return
    run, refs = _Run(call), [_Unknown() for _ in call.body.invars]
    with jax.default_device(cpu()):
        for first in range(0, len(call.programs), call.threads):
            team = call.programs[first : first + call.threads]
            _take_turns([run.warpgroup(ids, refs) for ids in team])
    for semaphore in +run.on_their_way:
        raise Unpaired(run.last_started[semaphore])
