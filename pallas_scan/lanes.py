"""Prove that the lanes of a step never meet, and find where each array lies across them."""

from __future__ import annotations

import dataclasses
import itertools
import linecache
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from pallas_scan import jaxprs
from pallas_scan.lanewise import MOVES, REARRANGING, is_elementwise, is_supported
from pallas_scan.plan import Refused
from pallas_scan.step import Step

_LINEAR = ("add", "add_any", "sub", "neg", "mul", "div", "select_n", "convert_element_type")
Axes = tuple[int | None, ...]  # A label for each axis of a value. One of size 1 has None.


def _name(equation: Any) -> str:
    """An operation, and the line of the caller's code that it comes from."""
    where = source_info_util.summarize(equation.source_info)
    found = re.match(r"(.*):(\d+):\d+ ", where)
    line = linecache.getline(found[1], int(found[2])).strip() if found else ""
    return f"`{equation.primitive.name}` at {where}" + (f", in `{line}`" if line else "")


def _mixing(equation: Any) -> ValueError:
    return ValueError(
        f"The step mixes lanes, with {_name(equation)}. Each element of the state must depend "
        "only on the same element of the inputs. Do that for all steps at once, before or after "
        "the scan, or use lax.scan."
    )


class _Labels:
    """Give two axes one label when an operation lines them up."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._parent: list[int] = []
        self.values: list[Axes] = []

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

    def follow(self, closed: Any, inputs: Sequence[Axes]) -> list[Axes]:
        jaxpr, consts = jaxprs.opened(closed)
        if any(jnp.ndim(const) for const in consts):
            raise Refused("a function inside the step holds an array of its own")
        return jaxprs.evaluate(
            jaxpr, [()] * len(consts), inputs, apply=self._apply, literal=lambda _: ()
        )

    def _apply(self, equation: Any, inputs: list[Axes]) -> Sequence[Axes]:
        name, params = equation.primitive.name, equation.params
        if name in jaxprs.CALLS:
            return self.follow(params.get("jaxpr", params.get("call_jaxpr")), inputs)
        if name == "cond":
            results, *others = (self.follow(branch, inputs[1:]) for branch in params["branches"])
            pairs = [pair for other in others for pair in zip(results, other, strict=True)]
        elif name == "broadcast_in_dim":
            results = [self.fresh(params["shape"])]
            pairs = [
                (tuple(results[0][axis] for axis in params["broadcast_dimensions"]), inputs[0])
            ]
        elif name in MOVES and is_supported(equation):
            before, after = (v[0].aval.shape for v in (equation.invars, equation.outvars))
            order = (
                params.get("permutation") or params.get("dimensions") if name != "squeeze" else None
            )
            kept = [axis for axis in order or range(len(before)) if before[axis] != 1]
            if kept != sorted(kept) or [before[axis] for axis in kept] != [
                n for n in after if n != 1
            ]:
                raise _mixing(equation)
            labels = (inputs[0][axis] for axis in kept)
            return [tuple(None if n == 1 else next(labels) for n in after)]
        elif jaxprs.mixes_elements(name) or name.startswith(REARRANGING):
            raise _mixing(equation)
        elif is_elementwise(equation) and is_supported(equation):
            results = [self.fresh(equation.outvars[0].aval.shape)]
            pairs = [(results[0], axes) for axes in inputs]
        else:
            raise Refused(f"no kernel can be made of {_name(equation)}")
        if not all(self.join(*pair) for pair in pairs):
            raise _mixing(equation)
        return results


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shape of all the lanes, and for each axis of each value the axis of that it lies on."""

    shape: tuple[int, ...]
    inputs: tuple[Axes, ...]
    outputs: tuple[Axes, ...]

    def lift(self, array: jax.Array, axes: Axes) -> jax.Array:
        """Lay an array across the lanes, with 1 for an axis that it lacks. Time stays first."""
        lead = array.ndim - len(axes)
        array = lax.squeeze(array, [lead + i for i, axis in enumerate(axes) if axis is None])
        present = [axis for axis in axes if axis is not None]
        array = jnp.moveaxis(
            array, range(lead, array.ndim), [lead + sorted(present).index(a) for a in present]
        )
        array = lax.expand_dims(
            array, [lead + a for a in range(len(self.shape)) if a not in present]
        )
        short = [
            (0, n - m if m > 1 else 0) for m, n in zip(array.shape[lead:], self.shape, strict=True)
        ]
        return (
            jnp.pad(array, [(0, 0)] * lead + short, "edge") if any(n for _, n in short) else array
        )

    def lower(self, array: jax.Array, axes: Axes, shape: Sequence[int]) -> jax.Array:
        """Undo `lift`. Lanes along an axis that the value lacks all hold the same."""
        lead = array.ndim - len(self.shape)
        sizes = {axis: n for axis, n in zip(axes, shape, strict=True) if axis is not None}
        ends = [*array.shape[:lead], *(sizes.get(axis, 1) for axis in range(len(self.shape)))]
        if tuple(ends) != array.shape:
            array = _corner(array, ends)
        array = lax.squeeze(array, [lead + a for a in range(len(self.shape)) if a not in sizes])
        array = jnp.moveaxis(
            array, [lead + sorted(sizes).index(a) for a in sizes], range(lead, array.ndim)
        )
        array = lax.expand_dims(array, [lead + i for i, axis in enumerate(axes) if axis is None])
        return jnp.broadcast_to(array, (*array.shape[:lead], *shape))


def _corner(array: jax.Array, ends: Sequence[int]) -> jax.Array:
    """JAX will not slice an axis that is sharded, so gather any that we cut."""
    sharding = jax.typeof(array).sharding
    spec = [
        axis if n == end else None
        for axis, n, end in zip(sharding.spec, array.shape, ends, strict=True)
    ]
    if spec != list(sharding.spec):
        array = jax.sharding.reshard(array, sharding.update(spec=jax.P(*spec)))
    return lax.slice(array, [0] * array.ndim, ends)


def layout_of(step: Step, carries: int) -> Layout:
    """For a step from (parameters, carries, rows) to (carries, rows).

    Raises:
        ValueError: Its lanes meet.
        Refused: They may not, but no kernel can be made of it.
    """
    labels = _Labels()
    inputs = [labels.fresh(aval.shape) for aval in step.inputs]
    outputs = labels.follow(step.jaxpr, inputs)
    for old, new in zip(inputs[step.parameters :], outputs[:carries], strict=False):
        if not labels.join(old, new):
            raise ValueError("The step mixes lanes: a carry comes back with its axes exchanged.")

    # Values that never meet have different labels, but can share lanes. Count from the last axis.
    together = [set(labels.settled(value)) for value in labels.values]
    place: dict[int | None, int] = {}
    for value in sorted(map(labels.settled, inputs), key=len, reverse=True):
        for label in (
            label for label in reversed(value) if label is not None and label not in place
        ):
            taken = {place.get(other) for group in together if label in group for other in group}
            place[label] = next(i for i in itertools.count() if i not in taken)
    rank = max(place.values(), default=0) + 1
    shape = [1] * rank
    for label in (label for label in place if label is not None):
        shape[-1 - place[label]] = max(shape[-1 - place[label]], labels.sizes[label])

    def placed(values: Sequence[Axes]) -> tuple[Axes, ...]:
        return tuple(
            tuple(
                rank - 1 - place[label] if label in place else None for label in labels.settled(v)
            )
            for v in values
        )

    layout = Layout(tuple(shape), placed(inputs), placed(outputs))
    if step.custom_backward is not None:
        _check_backward(step, layout)
    return layout


def _check_backward(step: Step, layout: Layout) -> None:
    """A backward kernel leaves sums over lanes for the end, so what follows one must be linear.

    JAX's own rules always are, but a `custom_vjp` may do anything. Each value is marked as
    "primal", as a "gradient" of one lane, or as one lane's "share" of a sum.
    """

    def follow(closed: Any, inputs: Sequence[str]) -> list[str]:
        jaxpr, consts = jaxprs.opened(closed)
        if any(jnp.ndim(const) for const in consts):
            raise Refused("a rule of differentiation in the step closes over an array")
        primal = ["primal"] * len(consts)
        return jaxprs.evaluate(jaxpr, primal, inputs, apply=apply, literal=lambda _: "primal")

    def apply(equation: Any, inputs: list[str]) -> Sequence[str]:
        name, params = equation.primitive.name, equation.params
        if name in jaxprs.CALLS:
            return follow(params.get("jaxpr", params.get("call_jaxpr")), inputs)
        if name == "cond":
            return [
                max(kinds, key=order.index)
                for kinds in zip(*(follow(b, inputs[1:]) for b in params["branches"]), strict=True)
            ]
        kind = max(inputs, key=order.index, default="primal")
        before = min(
            (v.aval.size for v, k in zip(equation.invars, inputs, strict=True) if k == kind),
            default=1,
        )
        after = equation.outvars[0].aval.size if equation.outvars else 0
        if name == "reduce_sum" and (before == after or kind != "primal"):
            return [kind if before == after else "share"]
        sound = is_supported(equation) and (name in MOVES or is_elementwise(equation))
        if name in ("transpose", "reshape"):
            shapes = (
                [n for n in v[0].aval.shape if n != 1] for v in (equation.invars, equation.outvars)
            )
            sound = next(shapes) == next(shapes) and (
                name == "reshape" or equation.outvars[0].aval.shape.count(1) > 0
            )
        if kind == "share":
            shares = [k == "share" for k in inputs]
            linear = {
                "mul": not all(shares),
                "div": not shares[-1],
                "add": all(shares),
                "sub": all(shares),
            }
            sound &= before == after and (name in MOVES or linear.get(name, name in _LINEAR))
        if not sound:
            raise Refused(
                f"a rule of differentiation in the step mixes lanes, with {_name(equation)}"
            )
        return [kind]

    order = ("primal", "gradient", "share")
    gradients = [
        "gradient" if aval.size >= math.prod(layout.shape) else "share"
        for aval in step.outputs
        if jnp.issubdtype(aval.dtype, jnp.floating)
    ]
    follow(step.custom_backward, ["primal"] * len(step.inputs) + gradients)
