"""The stand-in for a host with an accelerator, in which `tests/cards` rehearses the lessons."""

import functools
import json

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

import pallas_lab as lab
from pallas_lab.compilers.emulator.hook import playing
from tests.cards import rehearsal, stand_in
from tests.cards.emulating import emulating

OPENING = """
import jax, numpy as np, pallas_lab as lab
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

def kernel(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]

x = np.ones((8, 128), np.float32)
host = jax.devices("cpu")[0]
shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
double = pl.pallas_call(kernel, shape)
"""


@pytest.fixture(autouse=True)
def only_on_a_cpu():
    if jax.default_backend() != "cpu":
        pytest.skip("the CPU plays the accelerator")


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    """Rehearse cells for a v5e, on which every kernel doubles. Returns how many were launched."""
    launched = []

    def doubling(x):
        launched.append(x)
        return [2 * np.asarray(x)]

    def rehearse(*sources, skipped=()):
        cells = [
            {"cell_type": "code", "source": source, "metadata": {"tags": tags}}
            for group, tags in (([OPENING, *sources], []), (skipped, ["skip-rehearsal"]))
            for source in group
        ]
        lesson = tmp_path / "01_planted.ipynb"
        lesson.write_text(json.dumps({"cells": cells}))
        rehearsal.rehearse(lesson, "v5e", remake=False)
        return len(launched)

    monkeypatch.setattr(stand_in, "_Native", lambda *_: doubling)
    monkeypatch.setattr(rehearsal.exercises, "of_lesson", lambda number: {})
    return rehearse


def test_a_native_kernel_runs_on_the_accelerator_and_a_tagged_cell_does_not_run(rehearse):
    cell = "assert lab.current_device().kind == 'tpu' and (double(x) == 2).all()"
    assert rehearse(cell, skipped=["1 / 0"]) == 1
    assert lab.current_device().kind == "cpu" and len(jax.devices()) > 1


@pytest.mark.parametrize(
    "cell",
    [
        "jax.jit(double)(jax.device_put(x, host))",
        "with jax.default_device('cpu'): double(x)",
        "with jax.default_device(host): double(x)",
        "mesh = jax.sharding.Mesh(jax.devices('cpu')[:2], 'rows')\n"
        "split = jax.shard_map(double, mesh=mesh, in_specs=jax.P('rows'), out_specs=jax.P('rows'),"
        " check_vma=False)\n"
        "with jax.set_mesh(mesh): jax.jit(split)(np.vstack([x, x]))",
    ],
    ids=["committed", "by name", "by default", "over a mesh"],
)
def test_a_native_kernel_on_the_hosts_cpu_fails_as_on_a_real_host(rehearse, cell):
    with pytest.raises(ValueError, match="Only interpret mode is supported"):
        rehearse("double(x)", cell)


def test_the_courses_launcher_follows_its_arrays(rehearse):
    call = "assert (jax.jit(lab.pallas_call(kernel, shape))({}) == 2).all()"
    assert rehearse(call.format("jax.device_put(x, host)")) == 0
    assert rehearse(call.format("x")) == 1


def test_an_interpreter_with_callbacks_fails_on_the_accelerator(rehearse):
    with pytest.raises(RuntimeError, match="JAX tests only on a CPU"):
        rehearse("pl.pallas_call(kernel, shape, interpret=pltpu.InterpretParams())(x)")


def test_a_record_of_other_code_fails_although_a_reader_could_go_on(rehearse):
    with pytest.raises(AssertionError, match="05-ahead is missing or out of date"):
        rehearse(
            "with lab.if_compiled(): lab.compile_reports('T4', {'': abs}, x, record='05-ahead')"
        )


def test_a_race_is_still_verified(rehearse):
    with pytest.raises(AssertionError, match="mine is wrong"):
        rehearse("lab.race({'mine': double}, x, expected=3 * x)")


def test_a_mosaic_gpu_kernel_that_is_too_long_to_emulate_gets_the_quick_interpreter():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + pl.program_id(1)

    x, calls = np.random.default_rng(0).random((16, 384), np.float32), []
    tiles = pl.BlockSpec((8, 128), lambda i, j: (i, j))
    with playing("H100", lambda call: calls.append(call) or (lambda x: [x])):
        params = pytest.importorskip("jax.experimental.pallas.mosaic_gpu").CompilerParams()
        options = {"in_specs": [tiles], "out_specs": tiles, "compiler_params": params}
        jax.jit(lab.pallas_call(kernel, x, grid=(2, 3), **options)).lower(x)
    (result,) = jax.jit(functools.partial(stand_in._as_pallas_call, *calls))(x)
    np.testing.assert_array_equal(result, x + np.float32(np.arange(384) // 128))


def test_only_a_gpu_is_emulated():
    with pytest.raises(ValueError, match="got 'v5e'"), emulating("v5e"):
        pass
