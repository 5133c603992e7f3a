"""Run a sample of a table of cases by default, and all of it with --full."""

import random

import pytest


def sampled(versions, cases, *, each):
    """Parameters for every version with every case, of which `each` per version run by default.

    The cases are shuffled with a fixed seed and dealt in turn, so none repeats before all are used.
    """
    deck = random.Random(0).sample(range(len(cases)), len(cases))
    parameters = []
    for turn, version in enumerate(versions):
        hand = {deck[(turn * each + i) % len(deck)] for i in range(each)}
        for number, case in enumerate(cases):
            values = case if isinstance(case, tuple) else (case,)
            marks = () if number in hand else pytest.mark.full
            parameters.append(pytest.param(version, *values, marks=marks))
    return parameters
