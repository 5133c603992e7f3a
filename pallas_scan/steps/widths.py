"""Reduce a step to a few kinds of operation, and find the widest parts that they allow."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
from jax import lax

from pallas_scan import jaxprs
from pallas_scan.steps import allowed, pairs, simplify
from pallas_scan.steps.allowed import MAX_PARTS
from pallas_scan.steps.parts import Parts, is_complex
from pallas_scan.steps.refusals import MixesLanes, refusal
from pallas_scan.steps.trace import Step, is_float

_MOST_INSIDE = 8 * MAX_PARTS  # The products of two 8 by 8 matrices, before they are added up.
REDUCTIONS = {
    "reduce_and": lax.and_p,
    "reduce_max": lax.max_p,
    "reduce_min": lax.min_p,
    "reduce_or": lax.or_p,
    "reduce_prod": lax.mul_p,
    "reduce_sum": lax.add_p,
}
ARRANGING = ("broadcast_in_dim", "concatenate", "reshape", "slice", "squeeze", "transpose")


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """One of the few kinds that `simplify.py` leaves."""

    equation: Any
    origin: Any  # The caller's operation that it is part of.
    inputs: list[Any]  # Each is a variable or a constant array.
    result: jex.Var


def simplified(step: Step) -> tuple[list[Operation], list[Any]]:
    """A step's operations and its outputs."""
    operations: list[Operation] = []

    def add(origin: Any, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name = equation.primitive.name
        if name in jaxprs.CALLS:
            return inline(origin, *jaxprs.called(equation), inputs)
        if name in allowed.COPIES:
            return inputs
        operations.append(Operation(equation, origin, inputs, jex.Var(equation.outvars[0].aval)))
        if not _can_unpack(equation):
            raise refusal(equation if equation.primitive is origin.primitive else origin)
        return [operations[-1].result]

    def inline(origin: Any, jaxpr: Any, consts: Any, inputs: list[Any]) -> list[Any]:
        apply = functools.partial(add, origin)
        return jaxprs.evaluate(
            jaxpr, list(map(np.asarray, consts)), inputs, apply=apply, literal=_array
        )

    def rewritten(origin: Any, inputs: list[Any]) -> Sequence[Any]:
        rule = simplify.rule_for(origin)
        if rule is None:
            return add(origin, origin, inputs)
        if allowed.unknown_parameter(origin):
            raise refusal(origin)
        unknown = {i: x for i, x in enumerate(inputs) if not isinstance(x, np.ndarray)}
        types = {i: jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for i, x in unknown.items()}
        try:
            closed = jax.make_jaxpr(lambda xs: rule(*(dict(enumerate(inputs)) | xs).values()))(
                types
            )
        except simplify.TooLong:
            raise MixesLanes(origin) from None
        return inline(origin, *jaxprs.opened(closed), list(unknown.values()))

    outputs = jaxprs.evaluate(step.jaxpr, (), step.jaxpr.invars, apply=rewritten, literal=_array)
    return operations, outputs


def _array(literal: Any) -> np.ndarray:
    return np.asarray(literal.val).astype(literal.aval.dtype)


def shape_of(value: Any) -> tuple[int, ...]:
    return getattr(value, "aval", value).shape


def _can_unpack(equation: Any) -> bool:
    name, types = equation.primitive.name, [v.aval for v in (*equation.invars, *equation.outvars)]
    if equation.effects or not all(allowed.is_real(t.dtype) or is_complex(t) for t in types):
        return False
    if allowed.unknown_parameter(equation):
        return False
    if name in REDUCTIONS:
        return types[0].size > 0 and (
            name in ("reduce_sum", "reduce_prod") or not is_complex(types[0])
        )
    if any(map(is_complex, types)):
        return name in (*pairs.RULES, *ARRANGING)
    return name in ARRANGING or allowed.holds(equation)


class Widths:
    """Axes that an operation lines up must be cut alike, so they form a group with one width.

    That is the largest number which divides their lengths, and every place where one is cut.
    """

    def __init__(self) -> None:
        self._parent: dict[Any, Any] = {}
        self._cuts: list[tuple[Any, int, Any]] = []  # An axis, a place, the operation to blame.
        self._values: dict[Any, Any] = {}  # Each value, and the operation that made it.

    def _group(self, axis: Any) -> Any:
        while (parent := self._parent.get(axis, axis)) != axis:
            self._parent[axis] = axis = self._parent.get(parent, parent)
        return axis

    def _axes(self, value: Any) -> dict[int, Any]:
        """Those longer than 1. An axis is named by its variable and its number."""
        is_variable = isinstance(value, jex.Var)
        return {i: (value, i) for i, n in enumerate(shape_of(value)) if n > 1 and is_variable}

    def cut(self, value: Any, axis: int, at: int, origin: Any) -> None:
        if axis in self._axes(value):
            self._cuts.append(((value, axis), at, origin))

    def join(self, a: Any, b: Any, axes: Sequence[Any], origin: Any) -> None:
        """Line up axis i of `a` with `axes[i]` of `b`. A constant is held number by number."""
        for i, j in enumerate(axes):
            if j is None or min(shape_of(a)[i], shape_of(b)[j]) <= 1:
                continue
            if not isinstance(a, jex.Var):
                self.cut(b, j, 1, origin)
            else:
                self._parent[self._group((a, i))] = self._group((b, j))

    def follow(self, operation: Operation, *, may_sum: bool) -> None:
        name, params = operation.equation.primitive.name, operation.equation.params
        result, origin, first = operation.result, operation.origin, operation.inputs[0]
        self._values[result] = origin
        axes: Sequence[Any] = range(len(shape_of(result)))
        if name == "broadcast_in_dim":
            axes = params["broadcast_dimensions"]
        elif name == "transpose":
            axes = np.argsort(params["permutation"]).tolist()
        elif name in ("reshape", "squeeze"):
            axes = self._reshaped(first, result, origin)
        elif name == "slice":
            for axis, ends in enumerate(
                zip(params["start_indices"], params["limit_indices"], strict=True)
            ):
                self.cut(first, axis, math.gcd(*ends), origin)
        elif name == "concatenate":
            lengths = (shape_of(x)[params["dimension"]] for x in operation.inputs)
            self.cut(result, params["dimension"], math.gcd(*lengths), origin)
        elif name in REDUCTIONS:
            kept = iter(axes)
            axes = [
                None if i in params["axes"] else next(kept) for i in range(len(shape_of(first)))
            ]
            if not (may_sum and name == "reduce_sum" and is_float(result.aval)):
                for axis in params["axes"]:
                    self.cut(first, axis, 1, origin)
        for value in operation.inputs:
            self.join(value, result, axes[: len(shape_of(value))], origin)

    def _reshaped(self, before: Any, after: Any, origin: Any) -> list[int | None]:
        """Where axes are merged or divided, only the last of each run can stay wider than 1."""
        ends = [
            {math.prod(shape[: i + 1]): i for i, n in enumerate(shape) if n > 1}
            for shape in (shape_of(before), shape_of(after))
        ]
        for value, own, other in ((before, *ends), (after, *ends[::-1])):
            for end, axis in own.items():
                if end not in other:
                    self.cut(value, axis, 1, origin)
        goes_to = {axis: ends[1].get(end) for end, axis in ends[0].items()}
        return [goes_to.get(axis) for axis in range(len(shape_of(before)))]

    def settle(self, held: Sequence[Any]) -> Callable[[Any], Parts]:
        """The parts of any value. `held` is what a lane keeps, loads or stores."""
        values = dict.fromkeys(v for v in held if isinstance(v, jex.Var)) | self._values
        for value, origin in values.items():  # Lanes meet if one value has a group on two axes.
            groups = {axis: self._group(name) for axis, name in self._axes(value).items()}
            for axis, group in groups.items():
                if list(groups.values()).count(group) > 1:
                    self.cut(value, axis, 1, origin)
        widths: dict[Any, int] = {}
        lengths = [
            (n, shape_of(v)[axis], None) for v in values for axis, n in self._axes(v).items()
        ]
        for axis, at, _ in (*lengths, *self._cuts):
            widths[self._group(axis)] = math.gcd(widths.get(self._group(axis), 0), at)

        def parts(value: Any) -> Parts:
            found = {axis: widths[self._group(name)] for axis, name in self._axes(value).items()}
            shape = shape_of(value)
            dtype = getattr(value, "aval", value).dtype
            return Parts(shape, dtype, tuple(found.get(axis, 1) for axis in range(len(shape))))

        for limit, limited in ((MAX_PARTS, held), (_MOST_INSIDE, values)):
            for value in limited:
                if math.prod(parts(value).grid) > limit:
                    array = value if isinstance(value, jex.Var) else None
                    raise MixesLanes(*self._to_blame(value, parts(value)), array=array)
        return parts

    def _to_blame(self, value: Any, parts: Parts) -> list[Any]:
        """The operations that cut this value's most divided axis the most finely."""
        group = self._group((value, int(np.argmax(parts.grid))))
        cuts = [(at, origin) for axis, at, origin in self._cuts if self._group(axis) == group]
        finest = min((at for at, origin in cuts if at and origin), default=0)
        return [origin for at, origin in cuts if at == finest and origin]
