"""Prove that programs which store to the same elements store equal values, and so do not race."""

from __future__ import annotations

from typing import Any

import jax.extend.core as jex
import numpy as np

from pallas_lab.diagnosis.analysis.boxes import Boxes, Cover
from pallas_lab.diagnosis.analysis.footprint import Access, Footprint, in_array
from pallas_lab.diagnosis.analysis.launches import Call
from pallas_lab.diagnosis.analysis.tracing import is_plain_jax
from pallas_scan import jaxprs


def _differ_in_a_window(call: Call, footprint: Footprint) -> bool:
    """Whether a pointwise body works on one window for each program, as `indrnn`'s last block does.

    A program's window is the span that all its accesses share: on the last axis, and perhaps on the
    first. For (rows, time, lanes) that is its lanes, or its rows and lanes. Programs that make the
    same accesses on the other axes, in the same order, are a family.
    """
    count = len(call.programs)
    live = [access for access in footprint.accesses if len(access.local)]
    if any((np.bincount(a.local.program) != len(a.local) // count).any() for a in live):
        return False
    if any(len(a.local) % count or not a.local.low.shape[1] for a in live):
        return False
    spans = [np.stack([a.local.low, a.local.high], -1) for a in live]
    spans = [span.reshape(count, -1, *span.shape[1:]) for span in spans]  # Program, turn, axis, end
    ends = [-1, 0] if min(span.shape[2] for span in spans) > 1 else [-1]
    agreed = [i for i in ends if all((s[:, :, i] == spans[0][:, :1, i]).all() for s in spans)]
    if -1 not in agreed:
        return False
    window = spans[0][:, 0, agreed].reshape(count, -1)
    everything = np.hstack([np.delete(span, agreed, 2).reshape(count, -1) for span in spans])
    _, family = np.unique(everything, axis=0, return_inverse=True)
    if len(np.unique(np.c_[family, window], axis=0)) < count:
        return False  # Two programs do the very same work, which nobody intends.
    # Programs of different families do different work, so they must not meet.
    for index, operand in enumerate(call.operands):
        writes = [a for a in live if a.operand == index and a.writes]
        boxes = in_array(writes, call.starts(operand))
        if Cover(Boxes(family[boxes.program], boxes.low, boxes.high), operand.shape).shared.any():
            return False
    return True


def _stores_only_what_it_just_loaded(jaxpr: Any) -> bool:
    """Whether each stored value comes, element by element, from loads in the same turn."""
    loaded: set[Any] = set()  # Such values. A carry or an index is none.
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        given = [v for v in equation.invars if not isinstance(v, jex.Literal)]
        is_elementwise = is_plain_jax(equation) and not jaxprs.mixes_elements(name)
        inner = list(jex.jaxprs_in_params(equation.params))
        if not all(map(_stores_only_what_it_just_loaded, inner)):
            return False
        if name == "swap" and equation.invars[1] not in loaded:
            return False
        if name == "get" or (is_elementwise and not inner and given and loaded.issuperset(given)):
            loaded.update(equation.outvars)
    return True


def _in_order(accesses: list[Access], rank: int) -> np.ndarray:
    """A row for each access, with its program and its box, as each program makes them."""
    boxes = Boxes.join([access.local for access in accesses], rank)
    when = np.concatenate([access.when for access in accesses])
    return np.c_[boxes.program, boxes.low, boxes.high][np.lexsort((when, boxes.program))]


def _maps_a_pipelines_tiles(call: Call, footprint: Footprint) -> bool:
    """Whether each step stores a function of its tiles alone, at the place that they came from."""
    by_hand = [a for a in footprint.accesses if not a.pipelined and len(a.local)]
    stores, loads = [a for a in by_hand if a.writes], [a for a in by_hand if not a.writes]
    if [store.primitive for store in stores] != ["swap"]:
        return False
    rank = stores[0].local.low.shape[1]
    stored = _in_order(stores, rank)
    for load in loads:
        buffer = footprint.refs[load.operand]
        fetches = [a for a in footprint.accesses if a.partner == load.operand and not a.writes]
        is_a_whole_tile = (load.local.high - load.local.low == (1, *buffer.shape[1:])).all()
        if not (buffer.stages == "input" and is_a_whole_tile):
            return False
        if fetches[0].local.low.shape[1] != rank:
            return False
        if not np.array_equal(_in_order(fetches, rank), stored):
            return False
    return _stores_only_what_it_just_loaded(call.body)


def is_harmless(call: Call, footprint: Footprint) -> bool:
    """Either proof needs a kernel that never loads an output or stores to an input."""
    if call.aliases or footprint.opaque or not all(o.is_whole for o in call.operands):
        return False
    for access in footprint.accesses:
        ref = footprint.refs[access.operand]
        is_input = access.operand < len(call.operands) and not ref.is_output
        if ref.stages != "input" and (access.writes if is_input else access.reads):
            return False
    if any(access.pipelined for access in footprint.accesses):
        return _maps_a_pipelines_tiles(call, footprint)
    return footprint.pointwise and _differ_in_a_window(call, footprint)
