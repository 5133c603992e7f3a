"""Turn a traced step into a flat list of operations, less those that are the same at every step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_scan import jaxprs
from pallas_scan.compat import scan_inputs
from pallas_scan.hardware import is_traced
from pallas_scan.steps import allowed

MAX_UNROLLED = 1024  # The operations that a step may reach by unrolling its inner loops.
LOOKUPS = ("dynamic_slice", "gather")
_JAX = jax.__path__[0]
_RULES = ("custom_jvp_call", "custom_vjp_call")
_INDICES = {  # For each operation that indexes, which of its inputs are the indices.
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    "gather": slice(1, 2),
    "scatter": slice(1, 2),
}


def is_float(value: Any) -> bool:
    """Whether it can have a gradient. A complex number can."""
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def like(aval: Any, dtype: Any = None) -> jax.ShapeDtypeStruct:
    """What to trace with, for a value of this type."""
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    weak = aval.weak_type and dtype is None
    return jax.ShapeDtypeStruct(aval.shape, dtype or aval.dtype, sharding=sharding, weak_type=weak)


class Step:
    """A jaxpr with no call, branch or rule of differentiation in it. `parameters` come first.

    Nothing is hidden in one, so two are equal if they list the same operations. `jax.jit` then
    compiles once for any number of fresh lambdas, and again when a number inside has changed.
    """

    def __init__(self, jaxpr: jex.Jaxpr, parameters: int) -> None:
        self.jaxpr, self.parameters = jaxpr, parameters
        self.inputs: list[Any] = [variable.aval for variable in jaxpr.invars]
        self.outputs: list[Any] = [variable.aval for variable in jaxpr.outvars]

    def sources(self, output: int | None = None) -> set[int]:
        """The inputs that an output depends on, or that any does."""
        results = self.jaxpr.outvars if output is None else [self.jaxpr.outvars[output]]
        used = jaxprs.needed(self.jaxpr.eqns, results)[1]
        return {i for i, variable in enumerate(self.jaxpr.invars) if variable in used}

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        numbers: dict[Any, int] = {}

        def named(atoms: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(
                (np.asarray(a.val).tobytes(), a.aval)
                if isinstance(a, jex.Literal)
                else (numbers.setdefault(a, len(numbers)), a.aval)
                for a in atoms
            )

        inputs = named(self.jaxpr.invars)
        operations = [
            (e.primitive, tuple(e.params.items()), named(e.invars), named(e.outvars))
            for e in self.jaxpr.eqns
        ]
        return self.parameters, inputs, *operations, named(self.jaxpr.outvars)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and self._key == other._key


class _Inliner:
    """Copy a jaxpr's operations into one list, with calls opened and short loops unrolled.

    The copies keep their lines of source, for messages. With `keep_rules`, a function that has
    its own rule of differentiation stays closed, and so does a `cond`. They must, until JAX has
    differentiated them: the gradient of a branch that is not taken may be NaN.
    """

    def __init__(self, keep_rules: bool, given: dict[jex.Var, Any]) -> None:
        self.keep_rules, self.given = keep_rules, given
        self.equations: list[jex.JaxprEqn] = []
        self.consts: dict[jex.Var, Any] = {}

    def inline(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr, consts = jaxprs.opened(closed)
        held = [self._hold(v.aval, c) for v, c in zip(jaxpr.constvars, consts, strict=True)]
        return jaxprs.evaluate(jaxpr, held, args, apply=self._apply, literal=lambda atom: atom)

    def _hold(self, aval: Any, const: Any) -> Any:
        if not (aval.shape or is_traced(const)) and allowed.is_real(aval.dtype):
            return jex.Literal(np.asarray(const), aval)
        self.consts[variable := jex.Var(aval)] = const
        return variable

    def _call(self, f: Callable[..., Any], *args: Any) -> Any:
        (result,) = self.inline(jax.make_jaxpr(f)(*(like(a.aval) for a in args)), args)
        return result

    def _open(self, equation: Any, inputs: list[Any]) -> list[Any]:
        """What one of JAX's own functions does is put down to the line that calls it."""
        closed, first = (
            equation.params.get("jaxpr", equation.params.get("call_jaxpr")),
            len(self.equations),
        )
        results = self.inline(closed, inputs)
        if (jaxprs.opened(closed)[0].debug_info.func_filename or _JAX).startswith(_JAX):
            opened = self.equations[first:]
            self.equations[first:] = [e.replace(source_info=equation.source_info) for e in opened]
        return results

    def _unroll(self, equation: Any, inputs: list[Any]) -> list[Any]:
        consts, carry, xs = scan_inputs(equation.params, inputs)
        order, ys = slice(None, None, -1 if equation.params["reverse"] else 1), []
        for turn in range(equation.params["length"])[order]:
            pick = functools.partial(lax.index_in_dim, index=turn, keepdims=False)
            now = [self._call(pick, x) for x in xs]
            results = self.inline(equation.params["jaxpr"], [*consts, *carry, *now])
            carry = results[: len(carry)]
            ys.append(results[len(carry) :])
        stacked = (self._call(lambda *y: jnp.stack(y), *y) for y in zip(*ys[order], strict=True))
        return [*carry, *stacked]

    def _worked_out(self, index: Any) -> Any:
        """An index as a literal, if it is known already. `h.at[0]` computes its 0 in the step."""
        if isinstance(index, jex.Literal):
            return index
        operations, used = jaxprs.needed(self.equations, [index])
        made, values = {v for e in operations for v in e.outvars}, self.given | self.consts
        leaves = [variable for variable in used if variable not in made]
        if any(e.effects for e in operations) or any(v not in values for v in leaves):
            return index
        if is_traced([values[variable] for variable in leaves]):
            return index
        with jax.core.eval_context():
            for equation in operations:
                inputs = [
                    a.val if isinstance(a, jex.Literal) else values[a] for a in equation.invars
                ]
                values.update(zip(equation.outvars, jaxprs.bind(equation, inputs), strict=True))
        return jex.Literal(np.asarray(values[index], index.aval.dtype), index.aval)

    def _apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if indices := _INDICES.get("scatter" if name.startswith("scatter") else name):
            inputs[indices] = map(self._worked_out, inputs[indices])
        if params.get("branches_platforms") == (("mosaic",), None):  # As in `jnp.diagonal`.
            return self.inline(params["branches"][1], inputs[1:])
        if name in jaxprs.CALLS and not (self.keep_rules and name in _RULES):
            return self._open(equation, inputs)
        if name == "scan" and not params["length"]:
            carry = scan_inputs(params, inputs)[1]
            return [*carry, *map(self._zeros, equation.outvars[len(carry) :])]
        if name == "scan" and len(self.equations) + _size(equation) <= MAX_UNROLLED:
            return self._unroll(equation, inputs)
        if name == "cond" and not (self.keep_rules or params.get("branches_platforms")):
            branches = [self.inline(branch, inputs[1:]) for branch in params["branches"]]
            return [self._call(lax.select_n, inputs[0], *x) for x in zip(*branches, strict=True)]
        if name == "cond" and not params.get("branches_platforms"):
            equation, inputs = self._with_lookups_first(equation, inputs)
        # Placeholders for residuals that only the other branch saves.
        if name in ("empty", "empty2"):
            return [self._zeros(equation.outvars[0])]
        if name == "argmax" and (flags := self._stacked_flags(inputs[0], params["axes"])):
            return [self._call(functools.partial(_first_true, equation.outvars[0].aval), *flags)]
        outputs = [jex.Var(variable.aval) for variable in equation.outvars]
        self.equations.append(equation.replace(invars=inputs, outvars=outputs))
        return outputs

    def _with_lookups_first(self, equation: Any, inputs: list[Any]) -> tuple[Any, list[Any]]:
        """Move each `a[t]` out of the branches of a `cond`, to where `lookups.py` can find it.

        That is safe for a branch that is not taken: the index is clamped, and the gradient is zero.
        """
        opened, moved = [], list[Any]()
        for branch in equation.params["branches"]:
            inner, refs = _Inliner(True, {}), jaxprs.opened(branch)[0].invars
            outputs = inner.inline(branch, refs)
            lookups = [e for e in inner.equations if _can_go_first(e, inner, refs)]
            results = [lookup.outvars[0] for lookup in lookups]
            for_lookups = jaxprs.needed([e for e in inner.equations if not e.effects], results)[0]
            given = [*inner.consts, *refs]
            first = jaxprs.build(jaxprs.opened(branch)[0], given, for_lookups, results)
            moved += self.inline(first, [*inner.consts, *inputs[1:]])
            self.consts |= inner.consts
            opened.append((branch, inner, refs, results, outputs))
        if not moved:
            return equation, inputs
        extra = [v for _, inner, _, results, _ in opened for v in (*inner.consts, *results)]
        consts = {v for _, inner, *_ in opened for v in inner.consts}
        branches = []
        for branch, inner, refs, results, outputs in opened:
            rest = [e for e in inner.equations if not set(e.outvars) & set(results)]
            rest = jaxprs.needed(rest, outputs)[0]
            jaxpr = jaxprs.build(jaxprs.opened(branch)[0], [*refs, *extra], rest, outputs)
            branches.append(jex.ClosedJaxpr(jaxpr, ()))
        found = iter(moved)
        operands = [v if v in consts else next(found) for v in extra]
        params = equation.params | {"branches": tuple(branches)}
        return equation.replace(params=params), [*inputs, *operands]

    def _stacked_flags(self, variable: Any, axes: Sequence[int]) -> Sequence[Any]:
        """`jnp.select` stacks its conditions, only to ask which is the first that holds."""
        for made in self.equations[-1:]:
            is_stack = made.primitive.name in ("stack", "concatenate") and made.outvars == [
                variable
            ]
            axis = made.params.get("axis", made.params.get("dimension"))
            if is_stack and (axis,) == tuple(axes) and variable.aval.dtype == bool:
                return made.invars if len(made.invars) == variable.aval.shape[axis] else ()
        return ()

    def _zeros(self, variable: Any) -> Any:
        return self._call(lambda: jnp.zeros(variable.aval.shape, variable.aval.dtype))


def _can_go_first(equation: Any, branch: _Inliner, inputs: Sequence[Any]) -> bool:
    """Whether an operation looks up one of a branch's inputs, at indices with no side effect."""
    if equation.primitive.name not in LOOKUPS:
        return False
    (table, *indices), earlier = equation.invars, branch.equations
    is_given = any(table is variable for variable in (*inputs, *branch.consts))
    return is_given and not any(e.effects for e in jaxprs.needed(earlier, indices)[0])


def _first_true(result: Any, *flags: jax.Array) -> jax.Array:
    first = jnp.zeros(result.shape, result.dtype)
    for i, flag in reversed(list(enumerate(flags))):
        first = jnp.where(flag.reshape(result.shape), i, first)
    return first


def _size(equation: Any) -> int:
    """About how many operations one becomes, when it is unrolled."""
    inner = [_size(e) for jaxpr in jex.jaxprs_in_params(equation.params) for e in jaxpr.eqns]
    turns = equation.params["length"] if equation.primitive.name == "scan" else 1
    return turns * max(sum(inner), 1)


def _split(
    closed: Any, parameters: int, *, keep_rules: bool, values: Sequence[Any] = ()
) -> tuple[Callable[..., list[Any]], jex.Jaxpr]:
    """A step in two parts: what is worked out once from its parameters, and the rest.

    The rest takes the parameters, then the results of the first part, then the other inputs.
    """
    whole = jaxprs.opened(closed)[0]
    inliner = _Inliner(keep_rules, dict(zip(whole.invars, values, strict=False)))
    outputs = inliner.inline(closed, whole.invars)
    fixed, others = whole.invars[:parameters], whole.invars[parameters:]
    varying, outside, inner, outer = set(others), {*fixed, *inliner.consts}, [], []
    for equation in jaxprs.needed(inliner.equations, outputs)[0]:
        varies = equation.effects or varying.intersection(jaxprs.variables(equation.invars))
        if varies or (keep_rules and _has_own_gradient(equation)):
            varying.update(equation.outvars)
            inner.append(equation)
            continue
        outer.append(equation)
        if _is_not_worth_an_array(equation, outside) if keep_rules else allowed.holds(equation):
            inner.append(equation)
        else:
            outside.update(equation.outvars)
    inner, used = jaxprs.needed(inner, outputs)
    passed = [variable for variable in used if variable in outside and variable not in fixed]
    outer = jaxprs.needed(outer, passed)[0]
    first = jaxprs.build(whole, [*inliner.consts, *fixed], outer, passed)
    rest = jaxprs.build(whole, [*fixed, *passed, *others], inner, outputs)
    return functools.partial(jax.core.eval_jaxpr, first, (), *inliner.consts.values()), rest


def _has_own_gradient(equation: Any) -> bool:
    """A `custom_vjp` may clip a gradient, say. That differs if it is done once, on the total."""
    inner = (e for j in jex.jaxprs_in_params(equation.params) for e in jaxprs.equations(j))
    return any(e.primitive.name == "custom_vjp_call" for e in (equation, *inner))


def _is_not_worth_an_array(equation: Any, outside: Collection[Any]) -> bool:
    """A kernel keeps a broadcast, and arithmetic on plain numbers, though they never change.

    It does those for nothing. Done beforehand, each would be one more array for it to load.
    """
    results = [variable.aval for variable in equation.outvars]
    if equation.primitive.name == "broadcast_in_dim":
        return results[0].size > equation.invars[0].aval.size or not results[0].ndim
    from_numbers = not any(v in outside for v in jaxprs.variables(equation.invars))
    return from_numbers and allowed.holds(equation) and not results[0].ndim


def hoist(closed: Any, parameters: Sequence[Any]) -> tuple[jex.Jaxpr, list[Any]]:
    """Move what does not depend on the carry or `xs` out of the loop.

    Returns the rest of the step, which JAX can still differentiate, and its new parameters.
    """
    first, rest = _split(closed, len(parameters), keep_rules=True, values=parameters)
    values = [*parameters, *first(*parameters)]
    used = jaxprs.needed(rest.eqns, rest.outvars)[1]
    kept = [i for i in range(len(values)) if rest.invars[i] in used]
    inputs = [*(rest.invars[i] for i in kept), *rest.invars[len(values) :]]
    return jaxprs.build(rest, inputs, rest.eqns, rest.outvars), [values[i] for i in kept]


def flatten(closed: Any, parameters: int) -> tuple[Step, Callable[..., list[Any]]]:
    """Open up all that is left in a step, now that nobody will differentiate it.

    Opening may bring out more that never changes and that no kernel can hold, such as an
    `arange` in a branch. Those values become further parameters, and the function gives them.
    """
    first, rest = _split(closed, parameters, keep_rules=False)
    others = len(jaxprs.opened(closed)[0].invars) - parameters
    return Step(rest, len(rest.invars) - others), first
