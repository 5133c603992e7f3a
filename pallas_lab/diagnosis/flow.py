"""Faults in what flows where: undefined values that reach a result."""

from __future__ import annotations

from collections.abc import Iterator

from pallas_lab.analysis.footprint import Footprint
from pallas_lab.analysis.launches import Call, CannotTell
from pallas_lab.analysis.undefined import Leak, leaks
from pallas_lab.diagnosis.findings import Finding, Kind, unanalysed

_FAULTS: dict[str, tuple[Kind, str, str]] = {
    "unwritten": (
        "gap",
        "{source} is read before it is written",
        "Outputs and scratch memory do not start as zeros. Initialise it first. If programs "
        "accumulate in turn, do so under `pl.when(pl.program_id(axis) == 0)`, where `axis` is "
        "the one that they differ in.",
    ),
    "padding": (
        "overhang",
        "The last blocks of {source} hang over its edge, where a TPU holds garbage",
        "Replace the padding with `jnp.where` before you sum or multiply across it, since zero "
        "times garbage may be NaN. Or pad the array to whole blocks.",
    ),
    "masked": (
        "overhang",
        "A masked load of {source} has no `other=`, so what it leaves out is garbage",
        "Pass `other=`, with a value that does no harm.",
    ),
    "parallel": (
        "race",
        "{source} carries a value from one program to the next along a parallel grid axis, and "
        "the next may run first, or on another core",
        'Mark that axis `"arbitrary"` in `dimension_semantics`, or initialise it in every program.',
    ),
    "overwritten": (
        "race",
        "{source} shares its memory with an output, and a program reads a block of it that an "
        "earlier one has written",
        "Give both the same index map, or drop `input_output_aliases`.",
    ),
}
_NOT_LOADED = (
    "gap",
    "{source} shares its memory with an input, but a TPU does not load an output's block, and "
    "stores all of it",
    "Copy the input's block to it first, or write every element.",
)


def _may_leak(call: Call, footprint: Footprint, on_tpu: bool) -> bool:
    """Following values takes a second, so first see whether any can be undefined."""
    if call.aliases:
        return True
    for access in (access for access in footprint.accesses if access.reads):
        ref = footprint.refs[access.operand]
        is_input = access.operand < len(call.operands) and not ref.is_output
        if not is_input or access.leaves_garbage:
            return True
        if on_tpu and (call.starts(ref) + ref.block > ref.shape).any():
            return True
    return False


def _finding(call: Call, leak: Leak) -> Finding:
    reaches = "an index or a condition"
    if leak.output:
        place = ", ".join(map(str, leak.first))
        reaches = f"{leak.count:,} elements of `{leak.output.name}`, such as `[{place}]`"
    if leak.source is None:
        return unanalysed(f"whether undefined values reach {reaches}", "that depends on the data")
    aliased = any(call.operands[i] is leak.source for i in call.aliases)
    kind, fact, fix = _NOT_LOADED if aliased and leak.cause == "unwritten" else _FAULTS[leak.cause]
    fact = fact.format(source=f"`{leak.source.name}`")
    return Finding(kind, f"{fact}. That reaches {reaches}. {fix}")  # type: ignore[arg-type]


def examine(call: Call, footprint: Footprint, on_tpu: bool, gaps: set[str]) -> Iterator[Finding]:
    """`gaps` names the outputs that are already known to be unwritten in part."""
    try:
        found = leaks(call, on_tpu=on_tpu) if _may_leak(call, footprint, on_tpu) else []
    except CannotTell as reason:
        yield unanalysed(f"whether `{call.name}` uses undefined values", reason)
        return
    for leak in found:
        if not (leak.source and leak.cause == "unwritten" and leak.source.name in gaps):
            yield _finding(call, leak)
