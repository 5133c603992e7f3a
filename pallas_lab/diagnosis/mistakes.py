"""Explain an error that a kernel raises while it is traced, and find the line that raised it."""

from __future__ import annotations

import re
import sysconfig
import traceback
from pathlib import Path

import jax

from pallas_lab import display

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    str(Path(jax.__file__).parent.parent),
    *(str(Path(__file__).parents[2] / name) for name in ("pallas_lab", "pallas_scan")),
)
# A pattern of the error's type and text, and what to do about it. The first match wins.
_FIXES = {
    r"captur": "The kernel or an index map uses an array from the enclosing function. A kernel "
    "can reach only its Refs: pass the array as one more input.",
    r"Invalid dtype for": "A store does not convert. Write `value.astype(out_ref.dtype)`, or "
    "change the dtype in `out_shape`.",
    r"Invalid shape for|Incompatible shapes for broadcasting": "A value must have the shape of "
    "the place where it is stored, or of what it is combined with. Print both shapes, and "
    "check `out_shape` and the blocks.",
    r"should return None|must return None|returns? a PyTree": "A kernel returns nothing. "
    "Store the result, as in `out_ref[...] = result`.",
    r"AbstractRef|TransformedRef|Ref[<{]|[Mm]utable array ref": "A Ref is a place in memory, and "
    "not a value. Load from it first, as in `x_ref[...]`.",
    r"TracerBoolConversionError": "Python's `if`, `and` and `or` need a value while tracing. "
    "Choose with `jnp.where`, or guard stores with `pl.when`.",
    r"TracerIntegerConversionError|[Ss]lice.*(static|Tracer|traced)|(static|[Dd]ynamic).*slice": (
        "A traced number cannot end a Python slice or a `range`. Use `pl.ds(start, size)` and "
        "`lax.fori_loop`."
    ),
    r"TracerArrayConversionError": "NumPy cannot compute on a traced value. Use `jnp`.",
    r"JAX arrays are immutable": "Only a Ref can be stored to. Assign to `out_ref[...]`.",
    r"Index map function": "An index map returns one block index for each axis of the array.",
    r"Block shape for": "A block shape has one size for each axis of the array.",
    r"<lambda>\(\) (takes|missing)": "An index map takes one argument for each axis of the grid, "
    "and then the prefetched Refs, if any.",
    r"positional argument": "A kernel takes one Ref for each input, then each output, then each "
    "scratch buffer.",
    r"[Pp]ytree for `(in|out)_specs`": "Give one BlockSpec for each input and each output.",
    r"carry.*(equal types|same pytree)|carry (input|output)": "A loop must return its carry with "
    "the shape and dtype that it started with.",
    r"[Oo]ut.of.bound": "A fixed index or slice must lie inside the Ref, which is the block and "
    "not the whole array.",
}


def readers_line(error: BaseException) -> str | None:
    """The innermost line of the traceback that belongs to no library, as Markdown."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    if not own:
        return None
    where = f"Line {own[-1].lineno}, in `{own[-1].name}`"
    return f"{where}, `{own[-1].line}`," if own[-1].line else f"{where},"


def explain(error: BaseException) -> str:
    """Where it went wrong, what JAX said, and the usual fix."""
    text = f"{type(error).__name__}: {error}"
    fixes = (fix for pattern, fix in _FIXES.items() if re.search(pattern, text, re.DOTALL))
    fix = next(fixes, "No device is at fault: the same happens with `interpret=True`.")
    said = display.summary(error, 240).replace("`", "'")
    return f"{readers_line(error) or 'It'} raised `{said}`. {fix}"
