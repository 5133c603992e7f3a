"""Cut a step's arrays into parts, until what is left of each axis is lanes that never meet.

Take a state of (1536, 16) that the step sums over its last axis. Cut into 16 parts of (1536, 1),
that sum is 15 additions, element by element. A state of (32, 256) that the step splits in half
becomes two parts of (32, 128). A complex array becomes twice as many real parts.

`widths.py` finds the widest parts that will do. This file writes the step again, in parts.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from pallas_scan.plan import Refused
from pallas_scan.steps import pairs
from pallas_scan.steps.pairs import Pair
from pallas_scan.steps.parts import Parts, is_complex
from pallas_scan.steps.trace import Step, flatten
from pallas_scan.steps.widths import ARRANGING, REDUCTIONS, Operation, Widths, shape_of, simplified

MAX_OPERATIONS = 8192  # In an unpacked step. This bounds the time to compile.


def _grid(shape: Sequence[int], part_at: Callable[[Any], Any]) -> np.ndarray:
    grid = np.empty(shape, object)
    for place in np.ndindex(*shape):
        grid[place] = part_at(place)
    return grid


def _filled(part: Any, parts: Parts) -> Any:
    """A part that is a known number, as an array."""
    if not isinstance(part, np.generic):
        return part
    halves: Any = (part.real, part.imag) if is_complex(parts) else (part,)
    arrays = [lax.broadcast(half, parts.widths) for half in halves]
    return Pair(*arrays) if is_complex(parts) else arrays[0]


def _elementwise(primitive: Any, params: Any, args: Sequence[Any], *, is_complex: bool) -> Any:
    if is_complex:
        return pairs.RULES[primitive.name](*args, **params)
    if primitive.name == "convert_element_type":  # Parts have no sharding.
        return lax.convert_element_type(args[0], params["new_dtype"])
    return primitive.bind(*args, **params)


def _in_parts(operation: Operation, grids: list[np.ndarray], parts_of: Any) -> np.ndarray:
    """An operation on grids of parts. A part is an array, a `Pair` of them, or a known number."""
    primitive, params = operation.equation.primitive, operation.equation.params
    name, result, first = primitive.name, parts_of(operation.result), grids[0]
    inputs = [parts_of(value) for value in operation.inputs]
    any_complex = any(map(is_complex, (*inputs, result)))

    def moved(move: Callable[[Any], Any]) -> np.ndarray:
        def one(part: Any) -> Any:
            return part if isinstance(part, np.generic) else jax.tree.map(move, part)

        return _grid(first.shape, lambda place: one(first[place]))

    if not math.prod(result.grid):
        return np.empty(result.grid, object)
    if name == "slice":
        ends = zip(params["start_indices"], params["limit_indices"], inputs[0].widths, strict=True)
        index: Any = (*(slice(a // width, b // width) for a, b, width in ends), ...)
        return first[index]
    if name == "concatenate":
        return np.concatenate(grids, params["dimension"])
    if name == "transpose":
        order = params["permutation"]
        return moved(lambda part: lax.transpose(part, order)).transpose(order)
    if name in ("reshape", "squeeze"):
        return moved(lambda part: lax.reshape(part, result.widths)).reshape(result.grid)
    if name == "broadcast_in_dim":
        axes = params["broadcast_dimensions"]
        grid = moved(lambda part: lax.broadcast_in_dim(part, result.widths, axes))
        new = tuple(axis for axis in range(len(result.shape)) if axis not in axes)
        return np.broadcast_to(np.expand_dims(grid, new), result.grid)
    if name in REDUCTIONS:
        axes, blank = params["axes"], {"out_dtype": None} if name == "reduce_prod" else {}
        rows = np.moveaxis(first, axes, range(-len(axes), 0)).reshape(*result.grid, -1)

        def combine(*two: Any) -> Any:
            return _elementwise(REDUCTIONS[name], blank, two, is_complex=any_complex)

        def reduced(place: Any) -> Any:
            total = functools.reduce(combine, (_filled(part, inputs[0]) for part in rows[place]))
            # Only a gradient's sum can have lanes left to add. `prove.py` judges that.
            finish = lax.reduce_sum if name == "reduce_sum" else lax.squeeze
            return jax.tree.map(lambda part: finish(part, axes), total)

        return _grid(result.grid, reduced)
    grids = [np.broadcast_to(grid, result.grid) for grid in grids]

    def computed(place: Any) -> Any:
        args = [grid[place] for grid in grids]
        if name == "select_n" and isinstance(args[0], np.generic):
            return args[1 + int(args[0])]
        args = list(map(_filled, args, inputs))
        part = _elementwise(primitive, params, args, is_complex=any_complex)
        # A real or imaginary half may be a scalar, so broadcast both to the part's shape.
        return jax.tree.map(lambda half: jnp.broadcast_to(half, result.widths), part)

    return _grid(result.grid, computed)


def unpack(
    step: Step, carries: int, *, may_sum: bool, at_least: Mapping[int, Parts]
) -> tuple[Step, tuple[Parts, ...], tuple[Parts, ...]]:
    """The step on parts, and how each of its inputs and outputs was cut.

    `may_sum` is for a backward step, whose sums over lanes need no cut. `at_least` has cuts for
    some of the inputs.

    Raises:
        MixesLanes: An array would have more than `MAX_PARTS` parts.
        Refused: The step holds something that no kernel can.
    """
    (operations, outputs), inputs, widths = simplified(step), step.jaxpr.invars, Widths()
    for operation in operations:
        widths.follow(operation, may_sum=may_sum)
    for old, new in zip(inputs[step.parameters :], outputs[:carries], strict=False):
        widths.join(new, old, range(len(shape_of(old))), None)
    for i, parts in at_least.items():
        for axis, width in enumerate(parts.widths):
            widths.cut(inputs[i], axis, width, None)
    parts_of = functools.cache(widths.settle([*inputs, *outputs]))

    def describe(value: Any) -> Parts:
        return parts_of(value) if isinstance(value, jex.Var) else parts_of.__wrapped__(value)

    arithmetic = (o.result for o in operations if o.equation.primitive.name not in ARRANGING)
    if sum(math.prod(describe(result).grid) for result in arithmetic) > MAX_OPERATIONS:
        raise Refused(f"once unpacked, the step has over {MAX_OPERATIONS} operations")
    given = [describe(value) for value in inputs]
    returned = [*given[step.parameters :][:carries], *map(describe, outputs[carries:])]

    def unpacked(*arrays: Any) -> list[Any]:
        rest = iter(arrays)

        def taken(parts: Parts) -> np.ndarray:
            if is_complex(parts):
                return _grid(parts.grid, lambda _: Pair(next(rest), next(rest)))
            return _grid(parts.grid, lambda _: next(rest))

        known = dict(zip(inputs, map(taken, given), strict=True))

        def grid_of(value: Any) -> np.ndarray:
            is_constant = not isinstance(value, jex.Var)
            return _grid(value.shape, value.__getitem__) if is_constant else known[value]

        for operation in operations:
            with source_info_util.user_context(operation.origin.source_info.traceback):
                grids = list(map(grid_of, operation.inputs))
                known[operation.result] = _in_parts(operation, grids, describe)
        results = zip(map(grid_of, outputs), returned, strict=True)
        return [_filled(part, parts) for grid, parts in results for part in grid.flat]

    types = list(itertools.chain.from_iterable(parts.types for parts in given))
    parameters = sum(len(parts.types) for parts in given[: step.parameters])
    return flatten(jax.make_jaxpr(unpacked)(*types), parameters)[0], tuple(given), tuple(returned)
