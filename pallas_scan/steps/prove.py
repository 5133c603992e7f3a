"""Prove that the lanes of a step never meet, and find where each value lies across them.

A backward step gets the same proof. It may also add up lanes, which is the gradient of a
broadcast. A kernel leaves such sums for the end, so the proof shows that it may.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.extend.core as jex
import numpy as np

from pallas_scan.plan import Refused
from pallas_scan.steps import allowed
from pallas_scan.steps.layout import Axes, Layout
from pallas_scan.steps.refusals import MixesLanes, named, refusal
from pallas_scan.steps.trace import Step, is_float

_NOT_A_SUM = "channels share a value, and its gradient is not a plain sum over those channels"


class _Labels:
    """Each axis of each value gets a label, and axes that an operation lines up share one.

    Lanes meet if two axes of one value come to share a label, as in `h[:, None] * h`.
    """

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._parent: list[int] = []
        self.values: list[Axes] = []
        self._of: dict[Any, Axes] = {}

    def fresh(self, shape: Sequence[int]) -> Axes:
        first = len(self.sizes)
        self.sizes += shape
        self._parent += range(first, len(self.sizes))
        self.values.append(tuple(None if n == 1 else first + i for i, n in enumerate(shape)))
        return self.values[-1]

    def settled(self, axes: Axes) -> Axes:
        def root(label: int) -> int:
            return label if self._parent[label] == label else root(self._parent[label])

        return tuple(None if label is None else root(label) for label in axes)

    def join(self, a: Axes, b: Axes) -> bool:
        """Line up two values, and say whether every value still has distinct axes."""
        changed = False
        for pair in zip(a, b, strict=False):
            first, second = self.settled(pair)
            if first is not None and second is not None and first != second:
                self._parent[max(first, second)], changed = min(first, second), True
        labelled = ([n for n in self.settled(v) if n is not None] for v in self.values)
        return not changed or all(len(set(axes)) == len(axes) for axes in labelled)

    def of(self, atom: Any) -> Axes:
        return () if isinstance(atom, jex.Literal) else self.settled(self._of[atom])

    def follow(self, step: Step, *, may_sum: bool) -> None:
        inputs = [self.fresh(aval.shape) for aval in step.inputs]
        self._of = dict(zip(step.jaxpr.invars, inputs, strict=True))
        for equation in step.jaxpr.eqns:
            results = self._results(equation, [self.of(atom) for atom in equation.invars], may_sum)
            self._of.update(zip(equation.outvars, results, strict=True))

    def _results(self, equation: Any, inputs: list[Axes], may_sum: bool) -> Sequence[Axes]:
        name, params = equation.primitive.name, equation.params
        if name == "reduce_sum" and may_sum and is_float(equation.outvars[0].aval):
            return [tuple(n for axis, n in enumerate(inputs[0]) if axis not in params["axes"])]
        if not allowed.holds(equation):
            raise refusal(equation)
        if name in allowed.COPIES:
            return inputs
        if name == "transpose":  # Each number stays in its lane, and only the axes' order changes.
            return [tuple(inputs[0][axis] for axis in params["permutation"])]
        shape = equation.outvars[0].aval.shape
        if name in allowed.RESHAPES:
            labels = (label for label in inputs[0] if label is not None)
            return [tuple(None if n == 1 else next(labels) for n in shape)]
        result = lined_up = self.fresh(shape)
        if name == "broadcast_in_dim":
            lined_up = tuple(result[axis] for axis in params["broadcast_dimensions"])
        if not all(self.join(lined_up, axes) for axes in inputs):
            raise MixesLanes(equation)
        return [result]

    def places(self, inputs: Sequence[Axes]) -> tuple[tuple[int, ...], dict[int | None, int]]:
        """The shape of the lanes, and the axis of it for each label that an input has.

        Values that never meet have different labels, but can share an axis. As in broadcasting,
        last axes go together.
        """
        together = [set(self.settled(value)) for value in self.values]
        from_the_end: dict[int, int] = {}
        for label in (n for v in sorted(inputs, key=len, reverse=True) for n in reversed(v)):
            if label is not None and label not in from_the_end:
                others = {other for group in together if label in group for other in group}
                taken = {place for other, place in from_the_end.items() if other in others}
                from_the_end[label] = next(i for i in itertools.count() if i not in taken)
        shape = [1] * (max(from_the_end.values(), default=0) + 1)
        for label, place in from_the_end.items():
            shape[-1 - place] = max(shape[-1 - place], self.sizes[label])
        return tuple(shape), {label: len(shape) - 1 - n for label, n in from_the_end.items()}


class _Meaning(NamedTuple):
    """How a value is spread over lanes that it has no axis for.

    With a state of (batch, channels), a weight of (channels,) is `copies`: every row holds it. Its
    gradient is `shares`: the rows must be added up. A value with every axis is both, as is zero.
    """

    copies: bool  # Each holds the true value.
    shares: bool  # They add up to the true value.


def _check_sums(
    step: Step,
    labels: _Labels,
    shape: Sequence[int],
    places: dict[int | None, int],
    gradients: tuple[Collection[int], Collection[int]],
) -> None:
    """Check that nothing but linear operations stand between a sum over lanes and the results.

    JAX's own rules are linear, but a `custom_vjp` may do anything. Clipping each lane's share
    is not clipping their sum, and a term that it adds would be counted once for every lane.
    """
    known: dict[Any, _Meaning] = {}

    def axes(atom: Any) -> set[int]:
        return {label for label in labels.of(atom) if label is not None}

    def fills_the_lanes(atom: Any) -> bool:
        spanned = {
            places[n] for n in axes(atom) & places.keys() if labels.sizes[n] == shape[places[n]]
        }
        return all(n == 1 or axis in spanned for axis, n in enumerate(shape))

    def meaning(atom: Any) -> _Meaning:
        if isinstance(atom, jex.Literal):
            found = _Meaning(True, not np.any(atom.val))
        else:
            found = known[atom]
        return _Meaning(True, True) if any(found) and fills_the_lanes(atom) else found

    def result_of(equation: Any) -> _Meaning:
        name, atoms, result = equation.primitive.name, equation.invars, equation.outvars[0]
        if name == "reduce_sum" and (summed := axes(atoms[0]) - axes(result)):
            return _Meaning(False, meaning(atoms[0]).shares and summed <= places.keys())
        copies = [meaning(atom).copies for atom in atoms]
        is_zero = [all(meaning(atom)) and not fills_the_lanes(atom) for atom in atoms]
        shares = [
            zero or (meaning(atom).shares and axes(atom) == axes(result))
            for atom, zero in zip(atoms, is_zero, strict=True)
        ]
        if name in ("add", "add_any", "sub", "neg", "convert_element_type", *allowed.MOVES):
            linear = all(shares)
        elif name == "select_n":
            linear = copies[0] and all(shares[1:])
        elif name in ("mul", "div"):
            linear = (shares[0] and copies[1]) or (name == "mul" and shares[1] and copies[0])
        else:
            linear = False
        return _Meaning(all(copies), linear and is_float(result.aval))

    for i, variable in enumerate(step.jaxpr.invars):
        known[variable] = _Meaning(i not in gradients[0], i in gradients[0])
    for equation in step.jaxpr.eqns:
        if equation.primitive.name in allowed.COPIES:
            known.update(zip(equation.outvars, map(meaning, equation.invars), strict=True))
        elif any(found := result_of(equation)):
            known[equation.outvars[0]] = found
        else:
            raise Refused(f"{_NOT_A_SUM}, at {named(equation)}")
    for i, atom in enumerate(step.jaxpr.outvars):
        if not (meaning(atom).shares if i in gradients[1] else meaning(atom).copies):
            raise Refused(_NOT_A_SUM)


def layout_of(
    step: Step, carries: int, gradients: tuple[Collection[int], Collection[int]] = ((), ())
) -> Layout:
    """For a step from (parameters, carries, xs) to (carries, ys).

    `gradients` numbers the inputs and the outputs that are gradients, if it is a backward step.

    Raises:
        MixesLanes: Its lanes meet.
        Refused: They may not, but that is not proved.
    """
    labels, jaxpr, is_backward = _Labels(), step.jaxpr, bool(gradients[1])
    labels.follow(step, may_sum=is_backward)
    used = step.sources() | set(range(step.parameters, step.parameters + carries))
    for aval in (*(step.inputs[i] for i in used), *step.outputs):
        if not allowed.is_real(aval.dtype):
            raise Refused(f"no kernel takes {aval.dtype} arrays")
    for old, new in zip(jaxpr.invars[step.parameters :], jaxpr.outvars[:carries], strict=False):
        if not labels.join(labels.of(old), labels.of(new)):
            raise MixesLanes
    shape, places = labels.places([labels.of(jaxpr.invars[i]) for i in sorted(used)])
    if is_backward:
        _check_sums(step, labels, shape, places, gradients)

    def placed(atoms: Sequence[Any]) -> tuple[Axes, ...]:
        return tuple(tuple(map(places.get, labels.of(atom))) for atom in atoms)

    return Layout(shape, placed(jaxpr.invars), placed(jaxpr.outvars))
