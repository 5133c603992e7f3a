"""A digest of a job's code and shapes, which ties a record to what it was made from.

It must come out the same with every supported Python and JAX, so it reads source, and neither
bytecode nor a jaxpr. It follows each function to the globals and closed-over values that it uses.
Of the course's own library it takes the files that make kernels, whole. Comments, docstrings and
layout do not count. Nor do the values in an argument of floats, since a record keeps no result.
"""

from __future__ import annotations

import ast
import dataclasses
import dis
import enum
import functools
import hashlib
import linecache
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallas_lab.devices import CurrentDevice

_ROOT = Path(__file__).parents[2]
# The digest of the library with which `make records` last found every record to be true.
RECORDED_LIBRARY = Path(__file__).parent / "records/library.txt"
AS_RECORDED = "the recorded library"
COURSE = ("indrnn_kernels", "pallas_lab", "pallas_scan")
_MAKE_KERNELS = (
    "indrnn_kernels.py",
    "pallas_scan/**/*.py",
    "pallas_lab/flash/*.py",
    "pallas_lab/launcher.py",
    "pallas_lab/tensor_cores.py",
)
_LIBRARIES = {"jax", "jaxlib", "ml_dtypes", "numpy", *sys.stdlib_module_names}
JITTED: Any = type(jax.jit(abs))


class Unknown(Exception):
    """A job uses something whose code cannot be read, so no record can be shown to match it."""


def _is_prose(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _syntax(node: Any) -> Any:
    """A syntax tree as nested lists, without the empty fields that newer Pythons add."""
    if isinstance(node, list):
        return [_syntax(item) for item in node if not _is_prose(item)]
    if isinstance(node, ast.JoinedStr):  # Some Pythons leave empty pieces in an f-string.
        return [_syntax(piece) for piece in node.values if getattr(piece, "value", None) != ""]
    if isinstance(node, ast.AST):
        fields = ((name, value) for name, value in ast.iter_fields(node) if value not in (None, []))
        return [type(node).__name__, *((name, _syntax(value)) for name, value in fields)]
    return node


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@functools.cache
def _digest_of_source(source: bytes) -> str:
    return _digest(_syntax(ast.parse(source)))


def library_digest() -> str:
    paths = (path for pattern in _MAKE_KERNELS for path in _ROOT.glob(pattern))
    return _digest(sorted(_digest_of_source(path.read_bytes()) for path in paths))


def _library() -> str:
    """A record does not hold the library's digest, so an edit to the library rewrites one file."""
    digest = library_digest()
    return AS_RECORDED if digest == RECORDED_LIBRARY.read_text().strip() else digest


def behaviour(code: Any) -> Any:
    if not isinstance(code, types.CodeType):
        return repr(code)
    names = code.co_names, code.co_varnames, code.co_freevars
    return code.co_code, names, list(map(behaviour, code.co_consts))


def _compiles_to(statements: list[ast.stmt], wanted: types.CodeType) -> bool:
    waiting = [compile(ast.Module(statements, []), "", "exec", dont_inherit=True)]
    for code in waiting:
        waiting += [c for c in code.co_consts if isinstance(c, types.CodeType)]
    place = wanted.co_name, wanted.co_firstlineno
    here = (code for code in waiting if (code.co_name, code.co_firstlineno) == place)
    return behaviour(wanted) in map(behaviour, here)


def _source_of(code: types.CodeType) -> ast.Module:
    """A function's file or cell, unless that has been edited since the function was made."""
    linecache.checkcache(code.co_filename)
    tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    ways = [tree.body, *([statement] for statement in tree.body)]  # Jupyter takes one at a time.
    if not any(_compiles_to(statements, code) for statements in ways):
        raise Unknown(f"the source of `{code.co_name}`")
    return tree


def _definition(code: types.CodeType) -> ast.AST:
    """A function's syntax. Lambdas that start on one line are told apart by where they end."""
    tree = _source_of(code)
    spans = [(p[1], p[3]) for p in code.co_positions() if p[1] is not None and p[3]]
    candidates = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(n.lineno for n in node.decorator_list)]) == code.co_firstlineno:
                return node
        elif isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            end = node.end_lineno, node.end_col_offset
            if code.co_name == "<lambda>" and all(span <= end for span in spans):
                candidates.append((end, node))
    if not candidates:
        raise Unknown(f"the source of `{code.co_name}`")
    return min(candidates, key=lambda candidate: candidate[0])[1]


def global_names(code: types.CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from global_names(constant)


def _package(value: Any) -> str:
    module = (
        value.__name__
        if isinstance(value, types.ModuleType)
        else getattr(value, "__module__", type(value).__module__)
    )
    return str(module).partition(".")[0]


class _Reader:
    def __init__(self) -> None:
        self._open: list[Any] = []  # The functions being read, which may call each other.

    def _function(self, f: types.FunctionType) -> Any:
        if f in self._open:
            return "the function at depth", self._open.index(f)
        self._open.append(f)
        cells = (cell.cell_contents for cell in f.__closure__ or ())
        uses = dict(zip(f.__code__.co_freevars, cells, strict=True))
        if f.__globals__.get("__name__", "").partition(".")[0] in COURSE:
            source: Any = _library()
        else:
            source = _syntax(_definition(f.__code__))
            uses |= {n: f.__globals__[n] for n in global_names(f.__code__) if n in f.__globals__}
        described = (
            f.__name__,
            source,
            self.read([dict(sorted(uses.items())), f.__defaults__, f.__kwdefaults__]),
        )
        self._open.pop()
        return described

    def _fields(self, value: Any) -> Any:
        """Those of a dataclass that are set. A newer JAX has more, and another default lowering."""
        given = {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if field.name == "lowering_semantics" or not _is_default(field, value)
        }
        return type(value).__name__, self.read(dict(sorted(given.items())))

    def read(self, value: Any) -> Any:
        """A description in plain Python values, which have one `repr` everywhere."""
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, np.generic):
            return str(value.dtype), value.item()
        if value is None or isinstance(value, int | float | complex | str | bytes | slice | range):
            return value
        if isinstance(value, Mapping):
            return [(self.read(key), self.read(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [self.read(item) for item in value]
        if isinstance(value, np.ndarray | jax.Array):
            return value.shape, str(value.dtype), _digest(np.asarray(value).tobytes())
        if isinstance(value, jax.ShapeDtypeStruct | jax.core.ShapedArray):
            return value.shape, str(value.dtype)
        if isinstance(value, np.dtype | type(jax.numpy.float32)):
            return str(np.dtype(value))
        if isinstance(value, functools.partial):
            return self.read([value.func, value.args, value.keywords])
        if isinstance(value, CurrentDevice):  # It answers for the target, whatever is here.
            return "device"
        if isinstance(value, jax.P):
            return self.read(tuple(value))
        return self._code(value)

    def _code(self, value: Any) -> Any:
        """A function, class or module, or an object of JAX's."""
        is_named = isinstance(value, types.ModuleType) or hasattr(value, "__name__")
        if is_named and _package(value) in _LIBRARIES and _is_importable(value):
            return value.__name__.rpartition(".")[2]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, jax.custom_vjp):
            return self.read([value.fun, value.fwd, value.bwd, value.nondiff_argnums])
        if isinstance(value, JITTED):
            return self.read(value.__wrapped__)
        if is_named and _package(value) in COURSE:
            return value.__name__, _library()
        if dataclasses.is_dataclass(value) and _package(type(value)) in (*_LIBRARIES, *COURSE):
            return self._fields(value)
        raise Unknown(f"a {type(value).__name__}")


def _is_importable(value: Any) -> bool:
    """False for a function that a library has wrapped round the caller's, as `jax.vmap` does."""
    if isinstance(value, types.ModuleType):
        return True
    homes = (sys.modules.get(getattr(value, "__module__", "")), jax.numpy, np)
    return any(getattr(home, value.__name__, None) is value for home in homes)


def _is_default(field: dataclasses.Field[Any], value: Any) -> bool:
    held = getattr(value, field.name)
    return held is None or held in ((), {}) or held == field.default


def fingerprint(target: str, functions: Any, args: Any, *options: Any) -> str | None:
    """None if the code cannot all be read."""

    def shape_only(leaf: Any) -> Any:
        is_float = hasattr(leaf, "shape") and jax.numpy.issubdtype(leaf.dtype, np.inexact)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_float else leaf

    try:
        return _digest(_Reader().read([target, functions, jax.tree.map(shape_only, args), options]))
    except (Unknown, SyntaxError, ValueError):
        return None
