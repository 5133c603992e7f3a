"""What the real compilers make of `fused_scan`, and what that code computes."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from indrnn_kernels import Config, indrnn, indrnn_scan
from pallas_lab.bench import selective
from pallas_lab.compilers.compiler import Compiled
from pallas_lab.measure.reference import example
from pallas_scan import fused_scan
from pallas_scan.hardware import SECTOR, WARP
from tests.cards.building import (
    MIN_LOADS_IN_FLIGHT,
    build,
    emulated,
    kernel_count,
    on,
)
from tests.cards.emulating import emulating
from tests.scan import arithmetic, random_steps, real_scans, steps

_MOST_TRAFFIC = 1.1
_HARD_SEEDS = range(80, 90)
# The sequences that a kernel must read or write: forward alone, forward for gradients, backward.
_SEQUENCES = {"gated": (3, 4, 6), "spiking": (2, 4, 5), "returns": (3, 4, 5)}


def _both_passes(f: Callable[..., Any], scan: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        results, pull_back = jax.vjp(functools.partial(f, scan), *args)
        return results, pull_back(results)

    return run


def _long_step(scan: Callable[..., Any], x: jax.Array) -> Any:
    """Eight states, which need registers that the loads ahead must leave them."""

    def step(states: list[jax.Array], row: jax.Array) -> Any:
        inputs = zip(states, [row, *states], strict=False)
        states = [jax.nn.sigmoid(h) * jnp.tanh(below) + 0.5 * h for h, below in inputs]
        return states, states[-1]

    return scan(step, [x[0]] * 8, x)[1]


def _returns_of_transitions(scan: Callable[..., Any], rewards: Any, observations: Any) -> Any:
    def step(total: jax.Array, transition: Any) -> Any:
        return (transition[0] + 0.99 * total,) * 2

    return scan(step, rewards[0], (rewards, observations), reverse=True)[1]


def _require_kernels(what: str, compiled: Compiled, count: int, loads: int = 0) -> None:
    found = kernel_count(compiled)
    assert found == count, f"{what} has {found} kernels, not {count}"
    for code in compiled.kernels:
        assert not code.spilled_bytes, f"{what} spills"
        # A kernel too short to load ahead may have no loop, and every kernel starts with a barrier.
        assert not (loads and code.barriers), f"{what} has a barrier in its loop"
        assert code.loads_in_flight >= loads, f"{what} has {code.loads_in_flight} loads in flight"


RECURRENCES = pytest.mark.parametrize("name", _SEQUENCES)
REAL_SCANS = pytest.mark.parametrize("name", real_scans.CASES)
compiled_for_all = on("T4 v5e", full="L4 A100 H100 v6e")
for_each_gpu = on("T4", full="L4 A100 H100 B200 RTX_5090")
_build = functools.partial(build, read="fused_scan")


@compiled_for_all
@RECURRENCES
def test_one_kernel_each_way_that_loads_ahead(card, name):
    f, args = steps.recurrences(1000, 1000)[name]
    forward = _build(card, functools.partial(f, fused_scan), *args)
    assert forward.launches <= 1
    _require_kernels(name, forward, 1, MIN_LOADS_IN_FLIGHT)
    _require_kernels(name, _build(card, _both_passes(f, fused_scan), *args), 2, MIN_LOADS_IN_FLIGHT)


@compiled_for_all
def test_an_unread_input_takes_no_memory_and_a_long_step_does_not_spill(card):
    x, unread = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((1000, 1000), (1000, 1000, 64)))
    returns = _build(card, functools.partial(_returns_of_transitions, fused_scan), x, unread)
    assert returns.scratch_bytes < 2**20
    _require_kernels("A long step", _build(card, _both_passes(_long_step, fused_scan), x), 2)


@compiled_for_all
@pytest.mark.parametrize("shape", [(1000, 1000), (4, 1000, 128)])
def test_indrnn_is_one_launch(card, shape):
    assert build(card, indrnn, *example(shape), read="indrnn").launches <= 1


def _odd_step(seed):
    """A step, its arguments and a tolerance."""
    if seed is None:
        return steps.mixed_types, steps.mixed_arguments("bfloat16"), 2**-6
    return *steps.random_scan(seed), 1e-4


@on("v5e", full="H100 v6e")
@pytest.mark.parametrize("seed", [None, 100, 101, 103])
def test_odd_steps_compile(card, seed):
    f, args, _ = _odd_step(seed)
    leaves, tree = jax.tree.flatten(args)

    def run(*leaves):
        return steps.with_gradients(f, fused_scan, *jax.tree.unflatten(tree, leaves))

    _require_kernels(f.__name__, _build(card, run, *leaves), 2)


@emulated
@for_each_gpu
@pytest.mark.parametrize("seed", [None, 100, 101, 103])
def test_odd_steps_are_right(card, seed):
    f, args, tolerance = _odd_step(seed)
    with emulating(card) as launches:
        steps.compare(f, fused_scan, *args, tolerance=tolerance)
    assert len(launches) == 2


@emulated
@for_each_gpu
@RECURRENCES
def test_values_and_traffic(card, name):
    f, args = steps.recurrences(1000, 1000)[name]
    with emulating(card) as launches:
        steps.assert_alike(f(fused_scan, *args), f(lax.scan, *args))
        steps.compare(f, fused_scan, *args)
    for launch, sequences in zip(launches, _SEQUENCES[name], strict=True):
        assert 1 <= launch.sectors * SECTOR / (sequences * args[0].nbytes) <= _MOST_TRAFFIC


@emulated
@for_each_gpu
def test_arithmetic_on_special_values(card):
    problems = [arithmetic.problem(dtype) for dtype in arithmetic.TABLE]
    with emulating(card) as launches:
        for problem in problems:
            arithmetic.check(fused_scan, *problem, backend="mosaic_gpu")
    assert len(launches) == len(problems)


@emulated
@for_each_gpu
def test_hard_steps(card):
    """Each is a kernel forward. Some have a rule that leaves their gradient to `lax.scan`."""
    with emulating(card) as launches, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not a plain sum")
        for seed in _HARD_SEEDS:
            f, args = random_steps.hard_scan(seed)
            steps.compare(f, fused_scan, *args)
    assert len(launches) > len(_HARD_SEEDS)


@on("v5e", full="T4 L4 A100 H100 v6e")
@REAL_SCANS
def test_a_well_known_scan_is_two_kernels(card, name):
    f, args = real_scans.CASES[name](steps=100, lanes=1024)
    _require_kernels(name, _build(card, _both_passes(f, fused_scan), *args), 2)


@emulated
@for_each_gpu
@REAL_SCANS
def test_a_well_known_scan_is_right(card, name):
    f, args = real_scans.CASES[name](steps=11, lanes=200)
    with emulating(card) as launches:
        steps.compare(f, fused_scan, *args)
    assert len(launches) == 2


@emulated
@for_each_gpu
def test_mambas_traffic(card):
    with emulating(card) as launches:
        args, truth = selective.example(256, 256)
        steps.assert_alike(selective.in_order(fused_scan, *args[:-1]), truth[0])
    # Each warp also reads a sector for each of the 32 numbers that all channels share at a step.
    sequences, shared = 3 * args[0].nbytes, 256 * (256 // WARP) * 2 * selective.STATES * SECTOR
    ratio = (launches[0].sectors * SECTOR - shared) / sequences
    assert 1 <= ratio <= 1.25, f"Mamba moves {ratio:.2f}× its sequences"


def _activations(f: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """Both passes of a version of the IndRNN, with each elementwise function of `jax.nn`."""

    def run(activation: Any, f: Any, x: jax.Array, whh: jax.Array) -> jax.Array:
        return f(3 * x, whh, activation=activation)

    return {n: _both_passes(functools.partial(run, a), f) for n, a in steps.activations().items()}


_SHORT_LOOP = functools.partial(indrnn, config=Config(ahead=1))


@on("", full="H100 v5e v6e")
def test_every_activation_compiles(card):
    for name, f in _activations(_SHORT_LOOP).items():
        _require_kernels(name, build(card, f, *example((2, 3, 128)), read="indrnn"), 2)


@emulated
@on("", full="T4 L4 A100 H100 B200 RTX_5090")
def test_every_activation_is_right(card):
    args, references = example((2, 3, 128)), _activations(indrnn_scan)
    with emulating(card) as launches:
        for name, f in _activations(_SHORT_LOOP).items():
            steps.assert_alike(jax.jit(f)(*args), jax.jit(references[name])(*args))
    assert len(launches) == 2 * len(references)
