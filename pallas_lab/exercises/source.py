"""A solution's text, as a lesson would write it."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any


def without_annotations(function: Callable[..., Any]) -> str:
    """Lessons import no types. Cutting them out of the text keeps its comments and layout."""
    source = textwrap.dedent(inspect.getsource(function))
    annotations = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.arg) and node.annotation:
            annotations.append((b":", node.annotation))
        elif isinstance(node, ast.FunctionDef) and node.returns:
            annotations.append((b" ->", node.returns))
    lines = source.encode().splitlines(keepends=True)  # Python counts columns in bytes.
    for sign, node in sorted(annotations, key=lambda pair: -pair[1].col_offset):
        line = lines[node.lineno - 1]
        start = line.rindex(sign, 0, node.col_offset)
        lines[node.lineno - 1] = line[:start] + line[node.end_col_offset :]
    return b"".join(lines).decode()
