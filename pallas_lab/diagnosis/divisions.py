"""Find the `/` that made an index, a size or a grid into a float.

JAX objects only where the number is used, in many wordings, and often with no line of the reader's.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from pallas_lab.diagnosis.source import functions_used_by, readers_line

_COMPLAINTS = (
    r"'float' object cannot be",
    r"integer data type 'f'",
    r"([Gg]rid|[Ss]hapes?|[Ss]lice|[Ss]ize)\b[^`]*[(\[ ]\d+\.\d+[,)\]]",
    r"[Ii]nd(ex|ices)[^`]*(type ~?|is a )float",
    r"fori_loop[^`]*float",
    r"shape=\([^`]*ShapedArray\(float",
    r"\bsize=(\d+\.\d|\w*Trace[^,]*float)",  # In a `pl.ds`.
    r"lax\.min requires[^`]*got int32, float32",  # The grid of a pipeline, on JAX 0.10.
)
RULE = "An index or a size must be an integer, and `/` always gives a float. Divide with `//`."
# Calls that give an integer for integers, and those that give one for anything.
_KEEP_INTEGERS = {"abs", "axis_index", "cdiv", "max", "maximum", "min", "minimum"}
_MAKE_INTEGERS = {"ceil", "int", "len", "num_programs", "program_id", "round"}


def _called(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "attr", getattr(node.func, "id", ""))


def _is_data(node: ast.AST, data: set[str]) -> bool:
    """Whether an expression plainly holds a float or an array, given the names that do."""
    if _called(node) in _MAKE_INTEGERS or isinstance(node, ast.Attribute):
        return False
    return (
        (isinstance(node, ast.Constant) and isinstance(node.value, float | type(...)))
        or (isinstance(node, ast.Name) and node.id in data)
        or _called(node) not in (None, *_KEEP_INTEGERS)
        or any(_is_data(child, data) for child in ast.iter_child_nodes(node))
    )


def _divisions_of_integers(nodes: list[ast.AST]) -> Iterator[ast.BinOp]:
    data: set[str] = set()
    for statement in sorted(
        (n for n in nodes if isinstance(n, ast.Assign)), key=lambda n: n.lineno
    ):
        if _is_data(statement.value, data):
            names = (name for target in statement.targets for name in ast.walk(target))
            data |= {n.id for n in names if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
    meant: set[ast.AST] = set()  # The parts of what is rounded, or is arithmetic on floats.
    for node in nodes:
        is_arithmetic = isinstance(node, ast.BinOp) and _is_data(node, data)
        if is_arithmetic or _called(node) in _MAKE_INTEGERS:
            meant.update(_operands(node))
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
            meant.update(_operands(node.right))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and node not in meant:
            yield node


def _operands(node: ast.AST) -> Iterator[ast.AST]:
    """An expression and what it is worked out from, but not the indices of its loads."""
    yield node
    if not isinstance(node, ast.Subscript):
        for child in ast.iter_child_nodes(node):
            yield from _operands(child)


def is_about_a_float(complaint: str) -> bool:
    """Whether an error or a finding says that a float stands where an integer must."""
    return bool(re.search("|".join(_COMPLAINTS), complaint))


def blame(complaint: str, f: Any) -> str | None:
    """The reader's lines that divide with `/`, if that is what a complaint about `f` comes from."""
    if not is_about_a_float(complaint):
        return None
    lines = [
        readers_line(file, number)
        for file, nodes in functions_used_by(f)
        for number in sorted({node.lineno for node in _divisions_of_integers(nodes)})
    ]
    places = " and ".join(dict.fromkeys(f"{line}," for line in lines if line))
    return f"On {places} integers are divided with `/`. {RULE}" if places else None
