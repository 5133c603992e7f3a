"""Hold `diagnose` against the real compilers, and against the emulator's run of their code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import pytest

from pallas_lab import diagnose
from pallas_lab.compilers.compiler import compile_for
from pallas_lab.diagnosis.mistakes import summary
from pallas_lab.show import display
from pallas_scan.hardware import AMPERE, DEVICES, HOPPER
from tests.cards.building import (
    emulated,
    has_compiler,
    on,
)
from tests.cards.emulating import emulating
from tests.lab.diagnosis import random_kernels
from tests.lab.diagnosis.gallery import GALLERY, TPU_LIMITS
from tests.lab.diagnosis.gallery_mosaic import MOSAIC_GALLERY
from tests.lab.diagnosis.gallery_pipelines import PIPELINES

_REFUSALS = {"illegal_block", "too_large", "unsupported"}
# LLVM ends the process on an instruction that the card lacks, so these cannot be put to it.
_FATAL_BEFORE = {"copy": AMPERE, "wgmma": HOPPER, "bulk": HOPPER}


def _refusal(card: str, f: Callable[..., Any], args: Sequence[Any]) -> str | None:
    try:
        compile_for(card, f, *args)
    except Exception as error:
        return summary(error)
    return None


def _fault(f: Callable[..., Any], x: np.ndarray, expected: np.ndarray | None) -> str | None:
    """What goes wrong under `emulate`. What the emulator itself lacks is no verdict."""
    try:
        with display.errors_shown_once():
            output = np.asarray(jax.jit(f)(x))
    except Exception as error:
        if "Unsupported: the emulator" in str(error):
            raise
        return summary(error)
    return None if expected is None or np.array_equal(output, expected) else "wrong values"


def _agree(name: str, card: str, f: Any, args: Sequence[Any], trouble: str | None) -> None:
    findings = diagnose(f, *args, target=card)
    refuses = any(finding.kind in _REFUSALS for finding in findings)
    assert refuses == bool(trouble), f"{name} on {card}: {trouble or 'it works'}, but {findings!r}"


@on("v5e")
def test_diagnose_refuses_what_a_tpus_compiler_does(card):
    if not has_compiler(card):
        pytest.skip("needs libtpu, which TPU_COMPILER=1 installs")
    chosen = {n: case for n, case in PIPELINES.items() if n.startswith(("tpu thin", "tpu narrow"))}
    for name, (f, args, *_) in (GALLERY | TPU_LIMITS | chosen).items():
        _agree(name, card, f, args, _refusal(card, f, args))


@emulated
@on("T4", full="A100 H100")
def test_diagnose_refuses_what_goes_wrong_on_a_card(card):
    """Before Hopper the emulator runs each kernel too, since a copy can compile and be wrong."""
    capability = DEVICES[card].capability
    with emulating(card) if capability < HOPPER else contextlib.nullcontext():
        for name, (f, args, failing) in MOSAIC_GALLERY.items():
            if capability < _FATAL_BEFORE.get(name.split()[0], ()):
                continue
            if capability < HOPPER:
                x = np.arange(args[0].size).reshape(args[0].shape).astype(args[0].dtype)
                trouble = _fault(f, x, x if name.startswith("copy") else None)
            else:
                trouble = _refusal(card, f, args)
            assert bool(trouble) == (card in failing), f"{name}: {trouble or 'it works'}"
            _agree(name, card, f, args, trouble)


@emulated
@on("A100")
@pytest.mark.parametrize("seed", range(random_kernels.seeds(random_kernels.gpu_sum)))
def test_diagnose_agrees_with_the_emulator_on_mutations(card, seed):
    case, choices = random_kernels.draw(random_kernels.gpu_sum, seed)
    with emulating(card):
        fault = _fault(case.launch(False), case.x, case.expected)
    random_kernels.judge(case, choices, fault, card)
