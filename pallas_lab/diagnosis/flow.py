"""Faults in what flows where: undefined values that reach a result."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from pallas_lab.diagnosis.analysis.footprint import Footprint
from pallas_lab.diagnosis.analysis.launches import Call, CannotTell
from pallas_lab.diagnosis.analysis.undefined import Leak, leaks
from pallas_lab.diagnosis.findings import Finding, Kind, unanalysed

_Fault = tuple[Kind, str, str]  # What is the case, and what to do.
_IN_A_CARRY = (
    "On Mosaic GPU give each step an output block of its own. To accumulate, use `init_carry` or "
    "scratch memory, and store the total after the pipeline."
)
_FAULTS: dict[str, _Fault] = {
    "unwritten": (
        "gap",
        "{source} is read before it is written",
        "Outputs and scratch memory do not start as zeros. Initialise it first. If programs "
        "accumulate in turn, do so under `pl.when(pl.program_id(axis) == 0)`, where `axis` is "
        "the one that they differ in.",
    ),
    "padding": (
        "overhang",
        "The last blocks of {source} hang over its edge, where they hold garbage",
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
    "dropped": (
        "gap",
        "Steps of a pipeline share a block of {source}, and only the first of them is stored",
        _IN_A_CARRY,
    ),
}
_AWAIT = (
    "Call `plgpu.wgmma_wait(0)` first. Or end each step of a pipeline with `plgpu.wgmma_wait(n)`, "
    "for its `n` products, and also give its BlockSpecs `delay_release=1`."
)
_BUFFER_ON_TPU: _Fault = (
    "gap",
    "Part of {source} is read or stored that the block's own steps have not written",
    "A pipeline never loads an output's block, and keeps it only while consecutive steps share "
    "it. Write all of it in the first of those, and accumulate over the last axis of the grid.",
)
_BUFFER_ON_GPU: _Fault = (
    "gap",
    "Part of {source} is read or stored that the same step has not written",
    f"A pipeline's output buffer does not last from one step to the next. {_IN_A_CARRY}",
)
_NOT_LOADED: _Fault = (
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


def _finding(call: Call, footprint: Footprint, leak: Leak, on_tpu: bool) -> Finding:
    reaches = "an index or a condition"
    if leak.output:
        place = ", ".join(map(str, leak.first))
        reaches = f"{leak.count:,} elements of `{leak.output.name}`, such as `[{place}]`"
    if leak.source is None:
        return unanalysed(f"whether undefined values reach {reaches}", "that depends on the data")
    source = footprint.refs[leak.source]
    if leak.cause == "in use":
        fact = f"`{source.name}` is written to while a `wgmma` may still be reading it."
        return Finding("race", f"{fact} {_AWAIT}")
    if leak.cause == "unawaited":
        doubt = f"No wait shows that a `wgmma` is done with `{source.name}` before it is refilled."
        return Finding("unanalysed", f"{doubt} {_AWAIT}")
    kind, fact, fix = _FAULTS[leak.cause]
    if leak.cause == "unwritten" and leak.source in call.aliases:
        kind, fact, fix = _NOT_LOADED
    elif leak.cause == "unwritten" and source.stages:
        kind, fact, fix = _BUFFER_ON_TPU if on_tpu else _BUFFER_ON_GPU
    elif leak.cause == "unwritten" and not on_tpu:
        fix = "Outputs and scratch memory do not start as zeros. Each program must write first."
    fact = fact.format(source=f"`{source.name}`")
    return Finding(kind, f"{fact}. That reaches {reaches}. {fix}")


def examine(call: Call, footprint: Footprint, on_tpu: bool, gaps: set[int]) -> Iterator[Finding]:
    """`gaps` are the outputs that are already known to be unwritten in part."""
    try:
        found = leaks(call, footprint, on_tpu=on_tpu) if _may_leak(call, footprint, on_tpu) else []
    except CannotTell as reason:
        yield unanalysed(f"whether `{call.name}` uses undefined values", reason)
        return
    # A store that depends on data is already reported as unanalysed, so make no claim about it
    # here.
    unsure = {a.operand for a in footprint.accesses if a.writes and not a.certain}
    guarded = {a.operand for a in footprint.accesses if a.reads and not a.certain}
    for leak in found:
        if leak.cause == "padding" and leak.source in guarded:  # Data may keep it from being read.
            leak = dataclasses.replace(leak, source=None)
        if leak.cause != "unwritten" or leak.source not in gaps | unsure | footprint.opaque_writes:
            yield _finding(call, footprint, leak, on_tpu)
