"""Rehearse each lesson for a device, and hold it to what docs/support.md says of it there."""

import re

import jax
import pytest

from pallas_scan.compat import jax_is_before
from tests.cards.building import on
from tests.cards.rehearsal import rehearse
from tools import ROOT, lessons

# The lessons whose own kernels, and whose exercises' solutions, are all native on each card.
NATIVE = {1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 13, 17, 18, 20, 22, 23}
WHOLLY_NATIVE = {"T4": NATIVE, "A100": NATIVE, "H100": NATIVE | {19, 21}}
# The lessons that have no native kernel on a device.
INTERPRETED = {
    "T4": {12, 15, 16, 21},
    "A100": {12, 15, 16, 21},
    "A10G": set(),
    "H100": {15, 16},
    "RTX 5090": set(),
    "v5e": {18, 19, 20, 21, 23},
}
# Without --full, a lesson is rehearsed for a T4, or else for devices that run its kernels.
# Lesson 10 trains for minutes, with kernels that other tests cover.
BY_DEFAULT = {4: "T4 v5e", 10: "", 12: "H100 v5e", 14: "v5e", 15: "v5e", 16: "v5e", 21: "H100"}
ALSO_IN_FULL = {12: "RTX_5090", 19: "A10G RTX_5090"}


def documented():
    """How many of its native kernels a lesson's rehearsal emulates, by the lesson and the card."""
    page = (ROOT / "docs/support.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\| (\d\d) \| (\w+) \| (\d+ of \d+) \|", page)
    assert rows
    return {(int(number), card): said for number, card, said in rows}


def case(path):
    number = int(path.name[:2])
    targets = on(BY_DEFAULT.get(number, "T4"), f"T4 A100 H100 v5e {ALSO_IN_FULL.get(number, '')}")
    return pytest.param(path, number, id=path.stem, marks=targets)


@pytest.mark.parametrize(("path", "number"), list(map(case, lessons())))
def test_lesson(card, path, number, request):
    done = rehearse(path, card, remake=request.config.getoption("--full"))
    if card != "v5e" and jax_is_before(0, 11):
        return  # Its own assertions have passed, but this JAX has less that is native.
    assert bool(done.tally.compiled) == (number not in INTERPRETED[card])
    if (said := documented().get((number, card))) and jax.__version__ == "0.12.1":
        assert said == f"{done.tally.emulated} of {done.tally.compiled}", "see docs/support.md"
    if number in WHOLLY_NATIVE.get(card, ()):
        assert done.native_in_cells and done.tally.emulated
        assert done.interpreted_exercises == []
