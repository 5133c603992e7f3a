"""The emulator must notice a barrier or a wait that is deleted from a sound kernel."""

from __future__ import annotations

import dataclasses
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

import pallas_lab as lab
from pallas_lab.compilers import jobs
from pallas_lab.compilers.emulator import Fault, Unsupported, hook
from pallas_scan.compat import Ref, pallas_module
from pallas_scan.hardware import AMPERE, DEVICES, HOPPER
from tests.cards.building import (
    emulated,
    on,
)
from tests.course.manual import examples
from tools import ROOT

pytestmark = emulated
X = np.arange(4 * 128 * 32, dtype=np.float32).reshape(4, 128, 32)
_BARRIER, _WAIT = r"\bbar(?:rier)?\.sync[^;]*;", r"\bcp\.async\.wait_\w+[^;]*;"


def _launch(kernel: Callable[..., None], x: Any, shape: Any, *tiles: Any, **params: Any) -> Any:
    plgpu = pallas_module("mosaic_gpu")
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(shape, x.dtype),
        scratch_types=[plgpu.SMEM(tile, x.dtype) for tile in tiles],
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, **params
        ),
    )(x)


def transposes(x: Any, **params: Any) -> Any:
    """A tile is stored, loaded by other warps, and stored again."""

    def kernel(x_ref: Ref, out_ref: Ref, tile_ref: Ref) -> None:
        @pl.loop(0, len(x))
        def _(i: Any) -> None:
            tile_ref[...] = x_ref[i]
            columns = jax.lax.fori_loop(0, 32, lambda c, s: s + tile_ref[:, c], 0 * x_ref[i, :, 0])
            out_ref[i] = columns

    return _launch(kernel, x, x.shape[:2], x.shape[1:], **params)


def sums(x: Any) -> Any:
    """The warps trade their totals."""

    def kernel(x_ref: Ref, out_ref: Ref) -> None:
        @pl.loop(0, len(x))
        def _(i: Any) -> None:
            out_ref[i] = jnp.full(128, x_ref[i].sum())

    return _launch(kernel, x, x.shape[:2])


def pipelined(x: Any, fenced: bool = False) -> Any:
    """Tiles arrive by asynchronous copies."""
    plgpu = pallas_module("mosaic_gpu")

    def kernel(x_ref: Ref, out_ref: Ref) -> None:
        def step(index: Any, tile_ref: Ref) -> None:
            out_ref[index[0]] = tile_ref[:, 1]
            if fenced:
                plgpu.commit_smem()

        tiles = plgpu.BlockSpec((128, 32), lambda i: (i, 0))
        plgpu.emit_pipeline(step, grid=(len(x),), in_specs=[tiles], max_concurrent_steps=2)(x_ref)

    return _launch(kernel, x.reshape(-1, 32), x.shape[:2])


def _faults_without(card: str, f: Callable[..., Any], pattern: str) -> list[str]:
    """Delete each such instruction in turn, and give the faults that follow.

    The compiler puts in more barriers than it needs. One whose loss does no harm stays out, so
    that it cannot cover for the next.
    """
    faults = []

    def prepare(call: hook.Call) -> hook.Runner:
        emulation = hook.Emulation(card, call)

        def run(*inputs: Any) -> Any:
            outputs, _ = emulation.run(*inputs)
            for found in reversed(list(re.finditer(pattern, emulation.kernel.ptx))):
                sound = emulation.kernel
                without = sound.ptx[: found.start()] + sound.ptx[found.end() :]
                emulation.kernel = dataclasses.replace(sound, ptx=without)
                try:
                    np.testing.assert_array_equal(emulation.run(*inputs)[0], outputs)
                except Fault as fault:
                    faults.append(str(fault))
                    emulation.kernel = sound
            return outputs

        return run

    with hook.playing(card, prepare):
        jax.block_until_ready(jax.jit(f)(X))
    return faults


def _require_refused(kind: type[Exception], message: str, *call: Any) -> None:
    with lab.expect_error(kind, message):
        lab.emulate(*call)


@on("T4")
def test_emulate_as_a_reader_calls_it(card, monkeypatch):
    monkeypatch.setenv(jobs.ENVIRONMENT, sys.prefix)
    run = lab.emulate("T4", transposes, X)
    np.testing.assert_array_equal(run.result, X.sum(axis=2))
    assert run.launches[0].bank_conflicts, "Each column's load should queue"
    unsafe = functools.partial(transposes, unsafe_no_auto_barriers=True)
    _require_refused(Fault, r"`tile_ref`.*no barrier between", "T4", unsafe, X)
    _require_refused(Fault, "no proxy fence", "H100", pipelined, X)
    fenced = functools.partial(pipelined, fenced=True)
    assert lab.emulate("H100", fenced, X).launches[0].copies_in_flight > 1
    six = lab.pallas_call(lambda x, out: out.set(x[...]), jax.ShapeDtypeStruct((6,), X.dtype))
    _require_refused(Unsupported, "would be interpreted", "T4", six, X[0, 0, :6])


@on("T4 A100")
def test_each_deleted_barrier_or_wait_is_harmless_or_found(card):
    both_ways = ("stored, with no barrier", "loaded, with no barrier")
    trials: list[Any] = [(transposes, _BARRIER, both_ways), (sums, _BARRIER, both_ways)]
    if AMPERE <= DEVICES[card].capability < HOPPER:
        trials += [(pipelined, _BARRIER, both_ways), (pipelined, _WAIT, ("before the wait",))]
    for f, pattern, expected in trials:
        faults = _faults_without(card, f, pattern)
        found = all(any(kind in fault for fault in faults) for kind in expected)
        assert found, f"Without {pattern} in `{f.__name__}`, the faults are {faults}"


@on("T4")
def test_the_manuals_examples_that_need_the_compilers(card, monkeypatch):
    monkeypatch.setenv(jobs.ENVIRONMENT, sys.prefix)
    found = [text for page in ROOT.glob("docs/*.md") for text in examples(page)]
    emulating = [text for text in found if ".emulate(" in text and "import pytest" not in text]
    assert emulating
    for example in emulating:
        exec(example, {"__name__": "__main__"})
