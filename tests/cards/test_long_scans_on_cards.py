"""Chunks and checkpoints: what the real compilers make of them, and what that code computes."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_lab.bench import gated, selective
from pallas_lab.diagnosis.analysis.launches import find_calls
from pallas_scan import Config, fused_scan
from pallas_scan.hardware import DEVICES, standing_in
from tests.cards.building import build, emulated, on
from tests.cards.emulating import emulating
from tests.scan import real_scans, steps

mamba = functools.partial(selective.in_order, fused_scan)


def both_passes(f):
    def run(*args):
        y, pull_back = jax.vjp(f, *args[:-1])
        return y, *pull_back(args[-1])

    return run


def mamba_shapes(length, channels, states=16, batch=(), dtype="float32"):
    u, b = (jax.ShapeDtypeStruct((*batch, length, n), dtype) for n in (channels, states))
    a, g = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((channels, states), u.shape))
    return u, u, a, b, b, g


@on("T4 A100", full="L4 H100 B200 RTX_5090")
def test_mambas_gradients_take_little_memory_and_few_launches(card):
    compiled = build(card, both_passes(mamba), *mamba_shapes(1024, 1536), read="fused_scan")
    assert compiled.scratch_bytes <= 64 * 2**20 and compiled.launches <= 20
    assert [code.spilled_bytes for code in compiled.kernels] == [0, 0]


@on("", full="T4")
@pytest.mark.parametrize("length", [1024, 4096])  # In order, and in chunks.
def test_launches_do_not_grow_with_the_states(card, length):
    few, many = (
        build(card, both_passes(mamba), *mamba_shapes(length, 1536, n), read="fused_scan").launches
        for n in (8, 16)
    )
    assert many <= few


@on("A100", full="T4 H100")
def test_a_batch_of_mambas_keeps_no_array_of_states(card):
    shapes = mamba_shapes(2048, 2048, batch=(8,), dtype="bfloat16")
    compiled = build(card, both_passes(jax.vmap(mamba, (0, 0, None, 0, 0))), *shapes)
    states = math.prod(shapes[0].shape) * selective.STATES * 4
    assert compiled.scratch_bytes < states / 8


@on("T4", full="H100")
def test_an_input_that_vmap_does_not_map_is_read_where_it_lies(card):
    f = jax.vmap(jax.vmap(mamba, (0, 0, None, 0, 0)), (0, None, None, None, None))
    u, *others, _ = mamba_shapes(256, 1536, batch=(4,))
    compiled = build(card, f, u.update(shape=(8, *u.shape)), *others)
    assert compiled.scratch_bytes < 4 * math.prod(u.shape)  # Less than one copy of it.


@on("H100")
@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (gated.SCANS["fused_scan"], [jax.ShapeDtypeStruct((65536, 256), "float32")] * 3),
        pytest.param(mamba, mamba_shapes(4096, 1536), marks=pytest.mark.full),
    ],
)
def test_a_long_narrow_scan_has_a_program_for_every_core(card, f, shapes):
    with standing_in(DEVICES[card]):
        calls = find_calls(both_passes(f), *shapes)
    long = [call for call in calls if "join" not in call.name and "in_turn" not in call.name]
    assert [math.prod(call.grid) >= DEVICES[card].cores for call in long] == [True] * 4
    compiled = build(card, both_passes(f), *shapes, read="fused_scan")
    assert not any(code.spilled_bytes for code in compiled.kernels)


@emulated
@on("T4", full="H100")
@pytest.mark.parametrize(
    ("length", "chunks"), [(37, 1), pytest.param(37, 2, marks=pytest.mark.full)]
)
def test_mamba_is_right_on_ragged_shapes(card, length, chunks):
    args, truth = selective.example(length, 200)
    scan = functools.partial(fused_scan, config=Config(chunks=chunks))
    with emulating(card) as launches:
        found = jax.jit(both_passes(functools.partial(selective.in_order, scan)))(*args)
        steps.assert_alike(found, truth)
    assert not any(launch.bank_conflicts for launch in launches)


@emulated
@on("T4", full="H100")
@pytest.mark.parametrize(
    "name", [pytest.param("Mamba's selective scan", marks=pytest.mark.full), "LRU, S4D and S5"]
)
def test_a_linear_scan_is_right_in_chunks(card, name):
    f, args = real_scans.CASES[name](steps=16, lanes=200)
    with emulating(card) as launches:
        steps.compare(f, functools.partial(fused_scan, config=Config(chunks=2)), *args)
    assert sum("join" in launch.name for launch in launches) == 2


@emulated
@on("T4", full="H100")
def test_a_steep_recurrence_takes_its_steps_in_turn(card):
    def f(scan, x):
        return scan(lambda h, x: (2 * h - x,) * 2, x[0], x)

    x = jnp.ones((4096, 128))
    with emulating(card) as launches:
        jax.tree.map(np.testing.assert_array_equal, f(fused_scan, x), f(lax.scan, x))
    assert ["in_turn" in launch.name for launch in launches] == [False, True, False]


@pytest.mark.parametrize(
    "width", [pytest.param(120, marks=on("H100")), pytest.param(8, marks=on("", full="T4"))]
)
def test_a_narrow_mamba_needs_little_more_than_a_wide_one(card, width):
    def loss(rates, dt, u, b, c):
        def step(h, row):
            h = jnp.exp(row[0][:, None] * rates) * h + (row[0] * row[1])[:, None] * row[2]
            return h, (h * row[3]).sum(-1)

        return fused_scan(step, jnp.zeros(rates.shape), (dt, u, b, c))[1].sum()

    shapes = [(width, 16), *[(1024, width)] * 2, *[(1024, 16)] * 2]
    arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    compiled = build(card, jax.grad(loss, range(5)), *arrays, read="")
    assert compiled.scratch_bytes < 4.5 * 2**20 and compiled.launches <= 16  # At 128: 1.5 and 10.
    assert not any(code.spilled_bytes for code in compiled.kernels)
