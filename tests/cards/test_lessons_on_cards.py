"""Rehearse each lesson for a device, and hold it to what docs/support.md says of it there."""

import pytest

from pallas_scan.compat import jax_is_before
from tests.cards.building import on
from tests.cards.rehearsal import rehearse
from tools import lessons

# The lessons whose own kernels, and whose exercises' solutions, are all native on each card.
NATIVE = {1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 13, 17, 18, 20, 22, 23}
WHOLLY_NATIVE = {"T4": NATIVE, "A100": NATIVE, "H100": NATIVE | {19, 21}}
# The lessons that have no native kernel on a device.
INTERPRETED = {
    "T4": {12, 15, 16, 21},
    "A100": {12, 15, 16, 21},
    "A10G": set(),
    "H100": {15, 16},
    "B200": set(),
    "RTX 5090": set(),
    "v5e": {18, 19, 20, 21, 23},
}
# Without --full, one lesson is rehearsed for each way in which a kernel reaches a compiler.
BY_DEFAULT = {
    3: "T4",  # BlockSpecs, which `lab.pallas_call` turns into slices.
    4: "v5e",  # BlockSpecs on a TPU.
    12: "v5e",  # Copies and semaphores by hand.
    16: "v5e",  # Prefetched scalars.
    18: "T4",  # `plgpu.kernel`, with shared memory and both lowerings.
    20: "T4",  # `mma`.
    21: "H100",  # The TMA, `wgmma` and several warpgroups.
    23: "T4",  # A Ref that is updated in place.
}
ALSO_IN_FULL = {12: "B200 RTX_5090", 18: "B200", 19: "A10G B200 RTX_5090", 20: "B200", 23: "B200"}


def case(path):
    number = int(path.name[:2])
    targets = on(BY_DEFAULT.get(number, ""), f"T4 A100 H100 v5e {ALSO_IN_FULL.get(number, '')}")
    return pytest.param(path, number, id=path.stem, marks=targets)


@pytest.mark.parametrize(("path", "number"), list(map(case, lessons())))
def test_lesson(card, path, number, request):
    done = rehearse(path, card, remake=request.config.getoption("--full"))
    if card != "v5e" and jax_is_before(0, 11):
        return  # Its own assertions have passed, but this JAX has less that is native.
    assert bool(done.tally.compiled) == (number not in INTERPRETED[card])
    if card in ("T4", "H100") and number not in (10, 14):
        assert bool(done.tally.emulated) == bool(done.tally.compiled)
    if number in WHOLLY_NATIVE.get(card, ()):
        assert done.native_in_cells and done.tally.emulated
        assert done.interpreted_exercises == []
