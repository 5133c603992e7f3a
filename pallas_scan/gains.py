"""The gain of a linear step, without the rounding that would bias a slow recurrence.

In `h + a * (x - h)` the gain is `1 - a`. For a small `a`, float32 rounds that by far more than it
rounds `a`, and the same error comes back at every step. So we keep a gain in two parts: how many
times the state is added as it is, and all the rest.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_scan import jaxprs
from pallas_scan.sweep import Arrays

_SIGNS = {"add": (1, 1), "add_any": (1, 1), "sub": (1, -1), "neg": (-1,)}
_UNCHANGED = ("broadcast_in_dim", "convert_element_type", "copy", "reshape")


@dataclasses.dataclass(frozen=True)
class Gain:
    whole: int
    rest: Any

    def less(self, number: int) -> jax.Array:
        """The gain minus a whole number. If that is its own, nothing is rounded."""
        return self.rest if number == self.whole else self.rest + (self.whole - number)


def _as_gain(value: Any) -> Gain:
    return value if isinstance(value, Gain) else Gain(0, value)


def _apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    name, gains = equation.primitive.name, list(map(_as_gain, inputs))
    if name in jaxprs.CALLS:
        return jaxprs.evaluate(*jaxprs.called(equation), inputs, apply=_apply)
    whole, operands = 0, [gain.less(0) for gain in gains]
    if name in (*_SIGNS, *_UNCHANGED):
        whole = sum(
            sign * gain.whole for sign, gain in zip(_SIGNS.get(name, [1]), gains, strict=False)
        )
        operands = [gain.rest for gain in gains]
    elif name == "select_n":
        whole = max(gain.whole for gain in gains[1:])
        operands = [inputs[0], *(gain.less(whole) for gain in gains[1:])]
    results = jaxprs.bind(equation, operands)
    return [Gain(whole, result) for result in results] if whole else results


def of_step(
    advance: Callable[[Arrays], Arrays], states: Arrays, moved: Collection[str]
) -> tuple[Arrays, dict[str, Gain]]:
    """The next states, and by how much each changes when the `moved` ones change by 1."""
    new, linear = jax.linearize(advance, states)
    traced, names = jax.make_jaxpr(linear)(states), sorted(states)
    nudges = [Gain(int(name in moved), jnp.zeros_like(states[name])) for name in names]
    slopes = jaxprs.evaluate(*jaxprs.opened(traced), nudges, apply=_apply)
    return new, dict(zip(sorted(new), map(_as_gain, slopes), strict=True))
