"""Write down what a function traces to, so that two processes can tell whether they agree.

A printed jaxpr would not do. It leaves out index maps and the values of constants.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import itertools
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pallas_lab.compilers.fingerprints import behaviour, global_names
from pallas_lab.devices import simulate
from pallas_lab.diagnosis.analysis.launches import traced_arrays
from pallas_lab.diagnosis.mistakes import summary
from pallas_lab.diagnosis.source import line_of
from pallas_scan import compat, hardware, jaxprs

_afresh = jax.make_user_context(0)  # With a new value, nothing comes from JAX's caches of traces.
_serial_numbers = itertools.count(1)
_ONLY_FOR_MESSAGES = ("debug_info", "origin")
_PLAIN = bool | int | float | str | tuple


@dataclasses.dataclass(frozen=True)
class Operation:
    """One step of a trace. Only its `parts` are compared."""

    parts: tuple[str, ...]
    line: str | None = dataclasses.field(default=None, compare=False)
    error: str = dataclasses.field(default="", compare=False)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _function(f: types.FunctionType) -> str:
    """Some run only when the kernel is lowered, as that of `plgpu.inline_mgpu` does."""
    uses = [f.__globals__.get(name) for name in global_names(f.__code__)]
    plain = [_text(value, []) for value in uses if isinstance(value, _PLAIN)]
    return f"{f.__name__} #{_digest(_text(behaviour(f.__code__)[:2], []).encode())} {plain}"


def _text(value: Any, inner: list[Any]) -> str:
    """A parameter or a constant. Any jaxprs in it are added to `inner`."""
    if hasattr(value, "eqns"):
        inner.append(value)
        return "a jaxpr"
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return str(jax.typeof(value))
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        if array.ndim:
            return f"{array.dtype}{list(array.shape)} #{_digest(array.tobytes())}"
        return str(array.item())
    if isinstance(value, Mapping):
        return str(sorted(f"{_text(k, inner)}: {_text(v, inner)}" for k, v in value.items()))
    if isinstance(value, set | frozenset):
        return str(sorted(_text(item, inner) for item in value))
    if isinstance(value, list | tuple):
        return f"({', '.join(_text(item, inner) for item in value)})"
    if isinstance(value, types.FunctionType):
        return _function(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [f.name for f in dataclasses.fields(value) if f.name not in _ONLY_FOR_MESSAGES]
        fields = ", ".join(f"{name}={_text(getattr(value, name), inner)}" for name in names)
        return f"{type(value).__name__}({fields})"
    if callable(value) and not isinstance(value, type | np.dtype):
        return type(value).__name__
    return re.sub(r" at 0x\w+", "", repr(value))


def _operations(closed: Any, line: str | None = None) -> Iterator[Operation]:
    jaxpr, constants = jaxprs.opened(closed)
    numbers: dict[Any, int] = {}

    def atoms(values: Sequence[Any]) -> list[str]:
        return [
            _text(v.val, [])
            if hasattr(v, "val")
            else f"{v.aval} #{numbers.setdefault(v, len(numbers))}"
            for v in values
        ]

    given = atoms([*jaxpr.constvars, *jaxpr.invars])
    yield Operation(("the inputs", *given, *(_text(value, []) for value in constants)), line)
    for equation in jaxpr.eqns:
        name, inner, params = equation.primitive.name, list[Any](), equation.params
        if name == "jit":  # Its shardings and donations do not reach the child.
            params = {"jaxpr": params["jaxpr"]}
        options = [f"{key}={_text(value, inner)}" for key, value in sorted(params.items())]
        here = line_of(equation) or line
        yield Operation(
            (f"`{name}`", *atoms(equation.invars), *options, *atoms(equation.outvars)), here
        )
        for body in inner:
            yield from _operations(body, here)
    yield Operation(("the outputs", *atoms(jaxpr.outvars)), line)


def _trace(f: Callable[..., Any], args: Any) -> list[Operation]:
    on_arrays, arrays = traced_arrays(f, args)
    try:
        closed = jax.make_jaxpr(on_arrays)(arrays)
    except Exception as error:
        return [failure(error)]
    return list(_operations(closed))


def failure(error: Exception) -> Operation:
    return Operation(("an error", type(error).__name__), error=summary(error))


def describe(target: str, functions: Any = (), args: Any = (), *_: Any) -> list[Operation]:
    """What a job's function, or each of a dict of them, traces to for this target."""
    with (
        simulate(hardware.CPU if target == "cpu" else target),
        compat.default_settings(keeping=compat.tracing_settings()),
        compat.with_a_cuda_version(),
        _afresh(next(_serial_numbers)),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        every = functions.values() if isinstance(functions, dict) else filter(None, [functions])
        return [operation for f in every for operation in _trace(f, args)]


def _agreement(ours: Sequence[Any], theirs: Sequence[Any]) -> int:
    """How many items at the start are equal."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(ours), len(theirs)))


def difference(ours: list[Operation], attempts: list[list[Operation]]) -> str:
    """A sentence on where the child's best attempt first departs from this process's trace."""
    theirs = max(attempts, key=lambda attempt: _agreement(ours, attempt))
    first = _agreement(ours, theirs)
    here, there = ours[first], theirs[first]
    where = f"At {here.line}, tracing" if here.line else "Tracing"
    if here.error or there.error:
        said = (f"raises `{x.error}`" if x.error else "succeeds" for x in (here, there))
        return f"{where} {next(said)} in this process, and {next(said)} in that one."
    part = _agreement(here.parts, there.parts)
    a, b = ("".join(x.parts[part : part + 1])[:300] or "nothing" for x in (here, there))
    what = f"{here.parts[0]} " if part else ""
    return f"{where} gives {what}{a} in this process, and {b} in that one."
