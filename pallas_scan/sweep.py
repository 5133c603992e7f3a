"""A recurrence as a kernel sees it, and the loop that takes a program through time."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_scan.compat import Ref

Arrays = dict[str, jax.Array]
Refs = dict[str, Ref]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    """One pass along time, over named arrays. It is the mathematics, and no more.

    The arrays in `reads` have a time axis, and the rest have the shape of a state.
    `step(t, **values)` gets one step of each, and returns by name the next value of
    everything in `carries` and one step of everything in `writes`.
    """

    name: str
    step: Callable[..., Arrays]
    reads: tuple[str, ...]
    carries: tuple[str, ...]
    writes: dict[str, Any] = dataclasses.field(default_factory=dict)  # The dtype of each.
    returns: tuple[str, ...] = ()  # The carries whose last values are wanted.
    reverse: bool = False
    # Whether a CPU may write over the first of `reads`. Only if that feeds nothing but one
    # value, which is both carried and written: otherwise XLA copies the array at every step.
    in_place: bool = False

    def replace(self, **changes: Any) -> Sweep:
        return dataclasses.replace(self, **changes)

    def shape(self, arrays: Arrays) -> tuple[int, ...]:
        """The shape of every sequence."""
        return arrays[self.reads[0]].shape

    def outputs(self, arrays: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        like = jax.ShapeDtypeStruct
        sequences = {name: like(self.shape(arrays), dtype) for name, dtype in self.writes.items()}
        return sequences | {n: like(arrays[n].shape, arrays[n].dtype) for n in self.returns}


def run_steps(
    load: Callable[[Any], Any],
    step: Callable[[Any, Any, Any], Any],
    state: Any,
    *,
    steps: int,
    ahead: int,
) -> Any:
    """Take `steps` steps, with the next `ahead` rows already on their way.

    A step needs the one before it, but a load needs nothing. So each turn of the
    loop asks for the next run of rows and then works through the last, and memory
    is waited for once per run. The rows cross from one turn to the next because
    a GPU assembler, left free, moves each load down to the step that uses it.
    """
    ahead = min(ahead, steps)
    if not ahead:
        return lax.fori_loop(0, steps, lambda t, state: step(state, t, load(t)), state)

    def fetch(start: Any) -> list[Any]:
        start = jnp.minimum(start, steps - ahead)  # The last run slides back to fit.
        return [load(start + i) for i in range(ahead)]

    def advance(state: Any, start: Any, rows: Sequence[Any]) -> Any:
        for i, row in enumerate(rows):
            state = step(state, start + i, row)
        return state

    def turn(i: jax.Array, carry: Any) -> Any:
        state, rows = carry
        coming = fetch((i + 1) * ahead)
        return advance(state, i * ahead, rows), coming

    zero, (turns, left) = jnp.int32(0), divmod(steps, ahead)
    state, rows = lax.fori_loop(zero, jnp.int32(turns), turn, (state, fetch(zero)))
    return advance(state, jnp.int32(steps - left), rows[ahead - left :])


def run_program(
    sweep: Sweep,
    refs: Refs,
    outs: Refs,
    *,
    steps: int,
    ahead: int,
    index: Callable[..., Any],
    read: Callable[[Ref, Any], jax.Array] = operator.getitem,
    write: Callable[[Ref, Any, jax.Array], None] = operator.setitem,
) -> None:
    """What one program does. `index(t)` is its part of a sequence, and `index()` of a state."""
    fixed = {name: read(ref, index()) for name, ref in refs.items() if name not in sweep.reads}
    carry = {name: fixed.pop(name) for name in sweep.carries}

    def time(i: Any) -> Any:
        return steps - 1 - i if sweep.reverse else i

    def load(i: Any) -> Arrays:
        here = index(time(i))
        return {name: read(refs[name], here) for name in sweep.reads}

    def step(carry: Arrays, i: Any, row: Arrays) -> Arrays:
        t = time(i)
        new = sweep.step(t, **row, **carry, **fixed)
        for name in sweep.writes:
            write(outs[name], index(t), new[name].astype(outs[name].dtype))
        return {name: new[name] for name in carry}

    carry = run_steps(load, step, carry, steps=steps, ahead=pl.cdiv(ahead, len(sweep.reads)))
    for name in sweep.returns:
        write(outs[name], index(), carry[name])
