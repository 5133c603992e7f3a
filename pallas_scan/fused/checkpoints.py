"""Keep a large state only once in a while, and work it out again in the backward pass."""

from __future__ import annotations

from collections.abc import Collection

from pallas_scan.fused.launch import Replay
from pallas_scan.steps.parts import places
from pallas_scan.steps.scan import Kernel, Scan


def _position(scan: Scan, kernel: Kernel, array: int) -> int:
    """Where one of a scan's arrays is among its kernel's, which may have more parameters."""
    return (
        array if array in scan.parameters else array + kernel.parameter_count - scan.parameter_count
    )


def are_worth_it(scan: Scan, kernel: Kernel, saved: Collection[int]) -> bool:
    """Whether to keep checkpoints, in place of the `saved` carries at every step.

    Saving every step is quicker, so we do that until it is over twice what a lane reads anyway.
    """
    state = sum(kernel.inputs[_position(scan, kernel, i)].count for i in saved)
    lanes, used = len(kernel.layout.shape) - 1, kernel.step.sources()
    reads = sum(i >= kernel.carries.stop and lanes in kernel.layout.inputs[i] for i in used)
    return kernel.plan.backend.saves_memory and state > 2 * max(reads, 1) and scan.length >= 8


def replay_for(scan: Scan, forward: Kernel, backward: Scan, kernel: Kernel) -> Replay | None:
    """None if the two kernels do not cut the carries alike, or lay them across other lanes."""
    twins, used = [], kernel.step.sources()
    for array in range(len(scan.inputs)):
        later = array if array in scan.parameters else array + backward.carry_count
        i, j = _position(scan, forward, array), _position(backward, kernel, later)
        ours, theirs = places(forward.inputs)[i], places(kernel.inputs)[j]
        pairs = [(a, b) for a, b in zip(ours, theirs, strict=False) if b in used]
        alike = all(forward.layout.inputs[a] == kernel.layout.inputs[b] for a, b in pairs)
        if alike and forward.inputs[i] == kernel.inputs[j]:
            twins += pairs
        elif array in scan.carries and used.intersection(theirs):
            return None
    return Replay(forward, tuple(twins)) if forward.layout.shape == kernel.layout.shape else None
