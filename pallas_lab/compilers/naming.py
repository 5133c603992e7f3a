"""Find out what a kernel's source calls each of its arrays and scratch buffers.

Machine code has only addresses, and JAX keeps few names. A Ref goes by the parameter that receives
it. Where that is hidden, as by `*refs` or a pipeline, it goes by its name on a line that uses it.
"""

from __future__ import annotations

import ast
import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.extend.core as jex
from jax._src import source_info_util

from pallas_lab.compilers.emulator import hook
from pallas_lab.compilers.emulator.launch import Scratch
from pallas_lab.diagnosis.analysis.launches import Call, Operand, allocated, is_a_ref
from pallas_lab.diagnosis.analysis.touches import is_pipelined
from pallas_lab.diagnosis.source import function_at, syntax
from pallas_scan import jaxprs
from pallas_scan.shapes import round_up

_SCRATCH_ALIGNMENT = 1024  # Mosaic GPU stacks scratch buffers in order, this far apart.
_TAKE_REFS_FIRST = ("load", "store", "wgmma", "copy_", "atomic_")


def _refs(variables: Sequence[Any]) -> list[Any]:
    return [variable for variable in variables if is_a_ref(variable)]


def _base(node: ast.expr) -> str | None:
    """`tiles` for `tiles.at[k][...]`, and `ring.tiles` for `ring.tiles[k]`."""
    while isinstance(node, ast.Subscript) or (
        isinstance(node, ast.Attribute) and node.attr == "at"
    ):
        node = node.value
    return ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else None


class _Uses:
    """One walk through a kernel. A Ref is known by the variable in which it first appears."""

    def __init__(self, body: Any) -> None:
        self._syntax = functools.cache(syntax)
        self.names: dict[Any, str] = {}
        self.lines: dict[Any, set[tuple[str, int]]] = collections.defaultdict(set)
        self.pipelined: set[Any] = set()
        self.scratch: dict[Any, tuple[Operand, range]] = {}
        self._walk(body, {}, 0)

    def _as_written(self, frame: Any) -> Iterator[str | None]:
        """The first operands of the expression that made an operation."""
        place = frame.start_line, frame.start_column, frame.end_line, frame.end_column
        for node in self._syntax(frame.file_name):
            if not isinstance(node, ast.Subscript | ast.Call):
                continue
            if (node.lineno, node.col_offset, node.end_lineno, node.end_col_offset) != place:
                continue
            if isinstance(node, ast.Subscript):
                yield _base(node)
            elif ast.unparse(node.func).rpartition(".")[2].startswith(_TAKE_REFS_FIRST):
                yield from map(_base, node.args)

    def _note(self, equation: Any, origins: dict[Any, Any]) -> None:
        operands = [origins.get(v, v) if is_a_ref(v) else None for v in equation.invars]
        if is_pipelined(equation):
            self.pipelined.update(operands)
        if not (frame := source_info_util.user_frame(equation.source_info.traceback)):
            return
        for ref in filter(None, operands):
            self.lines[ref].add((frame.file_name, frame.start_line))
        if any(ref and ref not in self.names for ref in operands):
            for ref, name in zip(operands, self._as_written(frame), strict=False):
                if ref and name:
                    self.names.setdefault(ref, name)

    def _allocate(self, equation: Any, start: int) -> int:
        for variable, buffer in allocated(equation).items():
            if buffer.memory_space == "smem" and buffer.holds_numbers:
                size = math.prod(buffer.shape) * jax.dtypes.itemsize_bits(buffer.dtype) // 8
                self.scratch[variable] = buffer, range(start, start + size)
                start += round_up(size, _SCRATCH_ALIGNMENT)
        return start

    def _walk(self, jaxpr: Any, origins: dict[Any, Any], start: int) -> None:
        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            inner = list(jex.jaxprs_in_params(params))
            if not inner:
                self._note(equation, origins)
            end = self._allocate(equation, start) if name == "run_scoped" else start
            for body in inner:
                given = equation.invars
                if name == "while" and body is jaxprs.opened(params["body_jaxpr"])[0]:
                    given = given[params["cond_nconsts"] :]
                pairs = zip(_refs([*body.constvars, *body.invars]), _refs(given), strict=False)
                self._walk(body, {new: origins.get(old, old) for new, old in pairs}, end)


def _parameters(call: Call) -> tuple[str, ...]:
    """The parameters that receive a kernel's arrays, or nothing if its definition hides them.

    `plgpu.kernel` wraps the kernel and keeps only its line, so the names are read from there.
    """
    wrapped = [e for e in call.body.eqns if e.primitive.name == "run_scoped"]
    if call.has_blocks or not wrapped:
        return tuple(operand.name for operand in call.operands)
    source = wrapped[0].params["jaxpr"].debug_info
    for node in function_at(source.func_filename or "", source.func_lineno or 0)[:1]:
        if isinstance(node, ast.FunctionDef):
            written = [argument.arg for argument in node.args.args]
            count, scratch = len(call.operands), len(allocated(wrapped[0]))
            if len(written) == count + scratch or (node.args.vararg and len(written) == count):
                return tuple(written[:count])
    return ()


def names(described: Sequence[Call], launch: hook.Call) -> dict[str, Any]:
    """A `Kernel`'s `names` and `scratch`. `described` has the kernels as the user wrote them."""
    body = jaxprs.opened(launch.params.get("jaxpr") or launch.params["jaxprs"][0])[0]
    uses, arrays = _Uses(body), [*launch.inputs, *launch.outputs]
    types = [(array.shape, array.dtype) for array in arrays]
    alike = [c for c in described if [(o.shape, o.dtype) for o in c.operands] == types]
    alike = [c for c in alike if c.name == launch.params["name"]] or alike
    declared = {_parameters(call) for call in alike}
    found = declared.pop() if len(declared) == 1 else ()
    if not found:
        used = dict(enumerate(uses.names.get(ref) for ref in body.invars))
        for given, output in dict(launch.params["input_output_aliases"]).items():
            used[given] = used.get(given) or used.get(len(launch.inputs) + output)
        found = tuple(used.get(i) or f"array {i}" for i in range(len(arrays)))
        found = tuple(n if n not in found[:i] else f"{n} {i}" for i, n in enumerate(found))
    scratch = [
        Scratch(name, span, frozenset(uses.lines[ref]), ref in uses.pipelined)
        for ref, (buffer, span) in uses.scratch.items()
        if (name := uses.names.get(ref) if buffer.name == "scratch" else buffer.name)
    ]
    return {"names": found, "scratch": tuple(scratch)}
