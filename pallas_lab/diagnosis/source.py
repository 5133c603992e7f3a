"""The reader's own source: which lines are theirs, and the syntax of their functions."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import re
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import jax

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    str(Path(jax.__file__).parent.parent),
    *(str(Path(__file__).parents[2] / name) for name in ("pallas_lab", "pallas_scan")),
)


def is_a_librarys(file: str) -> bool:
    """The compilers' process also meets code from the JAX of the course's own environment."""
    return file.startswith(_LIBRARIES) or bool(re.search(r"-packages.jax\b", file))


def readers_line(file: str | None, number: int | None) -> str | None:
    """A line of source as Markdown, unless it is a library's."""
    if not (file and number) or is_a_librarys(file):
        return None
    text = linecache.getline(file, number).strip()
    return f"line {number}, `{text}`" if text else f"line {number}"


def line_of(equation: Any) -> str | None:
    """The reader's innermost line among those that led to an operation of a jaxpr."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    return next(filter(None, (readers_line(x.file_name, x.line_num) for x in frames)), None)


def readers_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Generated code, such as a dataclass's, has no file of its own, so its module's counts."""
    return [
        (frame, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if not is_a_librarys(frame.f_code.co_filename)
        and not is_a_librarys(str(frame.f_globals.get("__file__")))
    ]


def syntax(file: str) -> list[ast.AST]:
    """Every node of a file or a cell."""
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:  # A cell with IPython's magics.
        return []


def function_at(file: str, line: int) -> list[ast.AST]:
    """Every node of the function or lambda that starts on a line. A decorator counts."""
    for node in syntax(file):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            starts = (node, *getattr(node, "decorator_list", ()))
            if any(start.lineno == line for start in starts):
                return list(ast.walk(node))
    return []


def functions_used_by(f: Any) -> list[tuple[str, list[ast.AST]]]:
    """The file and the nodes of each function of the reader's that `f` may call, and its own."""
    found, waiting, seen = [], [f], set()
    for value in waiting:
        if not callable(value) or id(value) in seen:
            continue
        seen.add(id(value))
        waiting.append(getattr(value, "__wrapped__", None))
        if isinstance(value, functools.partial):
            waiting += [value.func, *value.args, *value.keywords.values()]
        elif inspect.isfunction(value):
            waiting += inspect.getclosurevars(value).nonlocals.values()
            if not is_a_librarys(file := value.__code__.co_filename):
                nodes = function_at(file, value.__code__.co_firstlineno)
                found.append((file, nodes))
                waiting += [value.__globals__.get(n.id) for n in nodes if isinstance(n, ast.Name)]
    return found
