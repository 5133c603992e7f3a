"""Explain an error that a kernel raises while it is traced, and find the line that raised it."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
import traceback
from typing import Any

import jax
import numpy as np

from pallas_lab.diagnosis import divisions
from pallas_lab.diagnosis.source import function_at, readers_frames, readers_line, syntax

_STATIC = ("shape", "dtype", "ndim", "size")
_WHILE_TRACING = "That was while tracing, so no compiler has seen the kernel yet."
_NOT_A_VALUE = "A Ref is a place in memory, and not a value. Load from it first, as in"
_ABOUT_AN_OPERAND = r"Ref[<{]|AbstractRef|TransformedRef|array ref|operand|between|scalar arguments"
_DEVICE_QUERY = re.compile(r"devices\(.*\)|get_default_device|cuda_versions|core_count")
# A pattern in what `_facts` says of an error, and what to do. The first match wins.
_FIXES = {
    r"only supports input-only": "Before Hopper a pipeline can only fetch. Drop `out_specs`, and "
    "store to the output's own Ref in each step.",
    r"provably in bounds": "Before Hopper a copy cannot hang over an edge. Pad the array to whole "
    "blocks.",
    r"TPU device kind|TPU version": "This asks which TPU it is on, so give a TPU as the target.",
    r"Only interpret mode|CPU.*mosaic_gpu|mpmd_map.*cpu": "This device has no compiler for that "
    "launch. Use `lab.pallas_call`, or call a `plgpu.kernel` inside "
    "`with plgpu.force_gpu_interpret_mode():`.",
    r"Triton support is only": "A plain `pl.pallas_call` goes to Triton. Launch with "
    "`lab.pallas_call`, which takes the same arguments.",
    r"unbound axis name": "`lax.axis_index` takes one of a `plgpu.kernel`'s `grid_names`. With "
    "`lab.pallas_call`, use `pl.program_id(axis)`, where the axis is a number.",
    r"pallas_call\(\).*('grid_names'|'out_type'|'scratch_types'|'out_shape')": "`lab.pallas_call` "
    "takes the kernel and `out_shape=`. `out_type=` and `grid_names=` belong to another launch.",
    r"argument.*'(out_shape|out_type|in_specs|out_specs)'": "`plgpu.kernel` takes `out_type=`, "
    "`grid=` and `grid_names=`, and has no BlockSpecs. Those belong to `lab.pallas_call`.",
    r"Invalid out_shape|'(int|tuple)' object has no attribute '(shape|dtype)'": "`out_shape` needs "
    "a dtype too. Write `jax.ShapeDtypeStruct(shape, x.dtype)`.",
    r"returned a value of type <class '.*([Ff]unction|partial)": "A launch gives back a function. "
    "Call that on the arrays, as in `lab.pallas_call(kernel, out_shape=out_shape)(x)`.",
    r"captur": "The kernel or an index map uses an array from the enclosing function. A kernel "
    "can reach only its Refs: pass the array as one more input.",
    r"Invalid dtype for": "A store does not convert. Write `value.astype(out_ref.dtype)`, or "
    "change the dtype in `out_shape`.",
    r"Invalid shape for.* at `\w+\[(\.\.\.|:)\] =.* by position": "That stores "
    "to the whole Ref, which all the programs share. Store to this program's own part of it, as in "
    "`out_ref[pl.ds(i, 1)] = value`.",
    r"Invalid shape for|Incompatible shapes for broadcasting": "A value must have the shape of "
    "the place where it is stored, or of what it is combined with. Print the `.shape` of "
    "the value and of the Ref, and check `out_shape`.",
    r"should return None|must return None|returns? a PyTree": "A kernel returns nothing. "
    "Store the result, as in `out_ref[...] = result`.",
    r"'AbstractRef' object|TransformedRef('|s cannot)|(got|pass) a Ref|with shape Ref[<{]|"
    r"[Mm]utable array ref": f"{_NOT_A_VALUE} `x_ref[...]`.",
    r"_IndexUpdateRef": "That `.at[...]` is on a value, and only a Ref's gives a part of it. To "
    "keep a Ref, write `ref.at[...]`, since `ref[...]` loads.",
    r"TracerBoolConversionError.* at `(el)?if ": "Python's `if` needs a value while tracing. "
    "Choose between values with `jnp.where`, or guard a store with `pl.when`.",
    r"TracerBoolConversionError.* in \[(\]|'__bool__')": "Python's `if`, `and` and `or` need a "
    "value while tracing. Choose with `jnp.where`.",
    r"DShapedArray|size=\w*Trace|dynamic.*size|[Ss]hapes must be.*Trace": "A size must be known "
    "while tracing, and only a start may be traced. `pl.ds` takes a start and a size, and not a "
    "start and a stop: row `i` is `pl.ds(i, 1)`.",
    r"TracerBoolConversionError.*'from_slice'|[Ss]lice.*Tracer": "A traced number cannot end a "
    "Python slice. Use `pl.ds(start, size)`.",
    r"TracerIntegerConversionError": "A traced number cannot end a Python slice or a `range`. "
    "For a slice, use `pl.ds(start, size)`. For a loop, use `lax.fori_loop`.",
    r"TracerArrayConversionError": "NumPy cannot compute on a traced value. Use `jnp`.",
    r"JAX arrays are immutable": "Only a Ref can be stored to. Assign to `out_ref[...]`.",
    r"Index map function": "An index map returns one block index for each axis of the array.",
    r"Block shape for": "A block shape has one size for each axis of the array.",
    r"positional argument.*to_block_mapping.*prefetching": "An index map takes one argument for "
    "each axis of the grid. The prefetched Refs come after those.",
    r"positional argument.*to_block_mapping": "An index map takes one argument for each axis of "
    "the grid.",
    r"positional argument.*'(_trace_kernel_to_jaxpr|kernel_body)'": "A kernel takes one Ref for "
    "each input, then one for each output, and then any others that its launch asks for.",
    r"[Pp]ytree for `(in|out)_specs`": "Give one BlockSpec for each input and each output.",
    r"carry.*(equal types|same pytree)|carry (input|output)": "A loop must return its carry with "
    "the shape and dtype that it started with.",
    r"[Oo]ut.of.bound": "A fixed index or slice must lie inside the Ref. Print its `.shape`, "
    "which may be that of a part of the array.",
}


def summary(error: BaseException, limit: int = 400) -> str:
    """An error's type and first paragraph, without the paths of this machine."""
    text = str(error).strip()
    if "Traceback (most recent call last)" in text:  # An interpreter's error, wrapped by XLA.
        text = text.splitlines()[-1]
    message = " ".join(text.split("\n\n")[0].split())
    message = re.sub(r" at \S+:\d+| Please file an issue.*", "", message)
    named = message if re.match(r"\w+Error: ", message) else f"{type(error).__name__}: {message}"
    return textwrap.shorten(named, limit, placeholder=" …").rstrip(":")


def with_its_text(explanation: str, error: BaseException) -> str:
    """For an error in another process, which has no traceback here: add what a summary left out."""
    text = str(error).strip()
    if " ".join(text.split()).replace("`", "'") in explanation.replace("`", "'"):
        return explanation
    return f"{explanation}\n\nThe whole error was {type(error).__name__}: {text}"


def _kernel_named_by(error: BaseException, pattern: str) -> tuple[str, list[ast.AST]]:
    """The file and the syntax of the kernel, where JAX objects to it only at the launch."""
    if not (found := re.search(rf" at (.+):(\d+) {pattern}", str(error))):
        return "", []
    return found[1], function_at(found[1], int(found[2]))


def why_never_stored(body: Any, name: str, *, is_shared: bool) -> str:
    """What to say of an output that the kernel with this jaxpr has no store to.

    `is_shared` says that every program gets the whole of it, so that none may store to it all.
    """
    fix = f"Write `{name}[...] = value`."
    if is_shared:
        fix = f"Store to this program's own part of it, as in `{name}[pl.ds(start, size)] = value`."
    file, start = body.debug_info.func_filename or "", body.debug_info.func_lineno or 0
    for node in function_at(file, start):
        rebinds = isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
        if rebinds and (line := readers_line(file, getattr(node, "lineno", None))):
            return f"On {line}, `=` only gives the name to another value. {fix}"
    where = f" on {line}," if (line := readers_line(file, start)) else ""
    return f"The kernel{where} never stores to it. {fix}"


def _ref_as_a_value(error: BaseException) -> str | None:
    """Where the line that failed does arithmetic on a Ref."""
    if not (frames := readers_frames(error)) or not re.search(_ABOUT_AN_OPERAND, str(error)):
        return None
    frame, number = frames[-1]
    in_a_call = "scalar arguments" in str(error)  # A kernel's own helpers may rightly take a Ref.
    arithmetic = ast.Call if in_a_call else (ast.BinOp, ast.UnaryOp, ast.Compare)
    for node in (n for n in syntax(frame.f_code.co_filename) if isinstance(n, arithmetic)):
        for name in (n for n in ast.iter_child_nodes(node) if isinstance(n, ast.Name)):
            value = frame.f_locals.get(name.id)
            if name.lineno == number and "Ref" in type(getattr(value, "aval", value)).__name__:
                line = readers_line(frame.f_code.co_filename, number)
                return f"On {line}, `{name.id}` has no index. {_NOT_A_VALUE} `{name.id}[...]`."
    return None


def reading_a_block_spec(error: BaseException) -> dict[str, Any] | None:
    """JAX's local variables, if the error came while it checked a BlockSpec or traced its map."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((dict(f.f_locals) for f in frames if f.f_code.co_name == "to_block_mapping"), None)


def _place(error: BaseException) -> str:
    """The start of a sentence that blames the reader's line, which may not be the one running."""
    file, nodes = _kernel_named_by(error, "should return None")
    lines = [readers_line(file, n.lineno) for n in nodes if isinstance(n, ast.Return)]
    if (mapping := reading_a_block_spec(error)) and "positional argument" in str(error):
        index_map = mapping["self"].index_map
        code = getattr(getattr(index_map, "index_map", index_map), "__code__", None)
        lines.append(code and readers_line(code.co_filename, code.co_firstlineno))
    for line in filter(None, lines):
        return f"Because of {line}, it"
    for frame, number in readers_frames(error)[-1:]:
        return f"In `{frame.f_code.co_name}`, {readers_line(frame.f_code.co_filename, number)},"
    return "It"


def _captured(error: BaseException) -> str | None:
    """Where the kernel names an array from outside it."""
    file, nodes = _kernel_named_by(error, "captures constants")
    names = [n for n in nodes if isinstance(n, ast.Name)]
    own = {n.arg for n in nodes if isinstance(n, ast.arg)}
    own |= {n.id for n in names if isinstance(n.ctx, ast.Store)}
    only_sizes = [n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr in _STATIC]
    only_sizes += [a for n in nodes if isinstance(n, ast.Call) for a in n.args if _is_len(n)]
    scope: dict[str, object] = {}
    for frame, _ in readers_frames(error):
        scope |= {**frame.f_globals, **frame.f_locals}
    for name in sorted(names, key=lambda n: (n.lineno, n.col_offset)):
        outside = name.id not in own and isinstance(scope.get(name.id), jax.Array | np.ndarray)
        if outside and name not in only_sizes and (line := readers_line(file, name.lineno)):
            fix = "pass the array as one more input"
            if f"{name.id}_ref" in own:
                fix = f"load it with `{name.id}_ref[...]`"
            return (
                f"On {line}, the kernel captures `{name.id}`, an array from outside it. "
                f"A kernel can reach only its Refs: {fix}."
            )
    return None


def _is_len(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Name) and call.func.id == "len"


def as_a_body(f: Any) -> str | None:
    """What to say if a function that failed is, by its parameters' names, a kernel's body."""
    if not any(name.endswith("_ref") for name in inspect.signature(f).parameters):
        return None
    return (
        f"`{getattr(f, '__name__', 'This')}` takes Refs, so it is a kernel's body. Pass the "
        "function that launches it, which also has the grid and the blocks."
    )


def asks_the_device(error: BaseException) -> bool:
    """Whether the line that failed wants a fact about a real device, which is not here."""
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return bool(_DEVICE_QUERY.search(line)) or "Unknown backend" in str(error)


def _facts(error: BaseException) -> str:
    """The error, the calls below the reader's line, that line, and two facts of the kernel.

    Those are whether it asks for its position in the grid, and whether it prefetches.
    """
    frames, line = [frame for frame, _ in traceback.walk_tb(error.__traceback__)], ""
    for readers, number in readers_frames(error)[-1:]:
        frames = frames[frames.index(readers) + 1 :]
        line = (readers_line(readers.f_code.co_filename, number) or "").partition(", ")[2]
        line += " by position" * bool({"program_id", "axis_index"} & {*readers.f_code.co_names})
    callers = [frame.f_code.co_name for frame in frames]
    given = (reading_a_block_spec(error) or {}).get("index_map_avals", ())
    prefetching = " prefetching" * any("Ref" in type(aval).__name__ for aval in given)
    return f"{type(error).__name__}: {complaint(error)} in {callers} at {line}{prefetching}"


def complaint(error: BaseException) -> str:
    """An error's text, with JAX's local variables where the text leaves out the culprit.

    A bare assertion has no text. From JAX 0.12.2, a slice with a bad size is only "non-shaped".
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    says_too_little = not str(error) or "non-shaped array" in str(error)
    return f"{error} {frames[-1].f_locals}" if frames and says_too_little else str(error)


def explain(error: BaseException, f: Any, otherwise: str = _WHILE_TRACING) -> str:
    """Where `f` went wrong, what JAX said, and the usual fix if there is one."""
    known = _captured(error) or _ref_as_a_value(error)
    if known := known or divisions.blame(complaint(error), f):
        return known
    facts = _facts(error)
    fixes = (fix for pattern, fix in _FIXES.items() if re.search(pattern, facts, re.DOTALL))
    said = summary(error, 240).replace("`", "'")
    fix = divisions.RULE if divisions.is_about_a_float(complaint(error)) else next(fixes, otherwise)
    return f"{_place(error)} raised `{said}`. {fix}".rstrip()
