"""Execute what `lab.pallas_call` makes of a kernel, and as a control, one that JAX gets wrong."""

from __future__ import annotations

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import pallas_lab as lab
from pallas_lab.compilers import jobs
from pallas_lab.compilers.emulator import machine
from pallas_lab.compilers.emulator.hook import Emulation, playing
from pallas_lab.flash import trial_cases as flash_cases
from pallas_lab.measure.reference import example
from pallas_scan import trial_cases
from pallas_scan.blockspecs import grids
from pallas_scan.compat import Ref, pallas_module
from tests.cards.building import emulated, on
from tests.cards.emulating import emulating
from tests.scan import bodies

pytestmark = emulated


@on("T4", full="L4 A100 H100 B200")
def test_a_body_that_needs_a_rewrite_is_native_and_right(card):
    cases = [bodies.launch(name) for name in bodies.BODIES]
    with emulating(card) as launches:
        for f, expected in cases:
            bodies.check(f(bodies.X), expected)
    assert len(launches) == len(cases), f"Only {len(launches)} bodies ran natively"


def _through_a_pipeline(x: np.ndarray) -> jax.Array:
    """Copy x in tiles of (8, 128), each of which a pipeline fetches into shared memory."""
    plgpu = pallas_module("mosaic_gpu")

    def kernel(x_ref: Ref, out_ref: Ref) -> None:
        def step(index: tuple[jax.Array, ...], tile_ref: Ref) -> None:
            out_ref[pl.ds(8 * index[0], 8), pl.ds(128 * index[1], 128)] = tile_ref[...]

        tiles = plgpu.BlockSpec((8, 128), lambda i, j: (i, j))
        grid = (x.shape[0] // 8, x.shape[1] // 128)
        plgpu.emit_pipeline(step, grid=grid, in_specs=[tiles])(x_ref)

    return plgpu.kernel(kernel, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@on("A100")
def test_jaxs_strided_copy_comes_out_wrong(card):
    """Before Hopper, JAX copies a strided tile as if it were contiguous, and it compiles."""
    with emulating(card):
        contiguous, _ = example((32, 128))
        np.testing.assert_array_equal(_through_a_pipeline(contiguous), contiguous)
        strided, _ = example((32, 256))
        right = np.array_equal(_through_a_pipeline(strided), strided)
    assert not right, "The strided copy is right: JAX has mended it, or the emulator is blind"


@on("T4 H100", full="A100 L4")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("case", "count"),
    [(trial_cases.launches, 1), (trial_cases.scans, 8), (flash_cases.mma_attention_kernels, 5)],
)
def test_each_trial_passes_on_a_card_that_works(card, case, count):
    with emulating(card) as launches:
        case()
    assert len(launches) == count


@on("H100")
def test_the_trial_of_wgmma_passes_on_a_card_that_works(card):
    with emulating(card) as launches:
        flash_cases.wgmma_attention_kernels()
    assert sum(launch.copies_in_flight > 0 for launch in launches) == 4


ROW, ROWS = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((128,), (4, 128)))
EACH_ROW = pl.BlockSpec((None, 128), lambda i: (i, 0))


def copy(x_ref, out_ref):
    out_ref[...] = x_ref[...]


@on("T4", full="H100")
@pytest.mark.parametrize(
    ("dtype", "index"), [("uint8", 200), ("uint16", 40_000), ("int8", -3), ("int32", -1)]
)
def test_an_index_means_what_it_does_in_numpy(card, dtype, index):
    def look_up(table_ref, index_ref, out_ref):
        out_ref[...] = jnp.full(128, table_ref[1, index_ref[0]])

    table = np.arange(2**17, dtype="float32").reshape(2, -1)
    with emulating(card) as launches:
        found = np.asarray(lab.pallas_call(look_up, ROW)(table, np.array([index], dtype)))
    assert launches and found[0] == table[1, index]


@on("T4", full="H100")
@pytest.mark.parametrize("block", [lambda i: -1, lambda i: -1 - i])
def test_an_index_map_means_what_it_does_in_the_interpreter(card, block):
    x, _ = example((2, 256 * 128))
    blocks = pl.BlockSpec((None, 128), lambda i: (1, block(i)))
    f = lab.pallas_call(copy, ROWS, grid=(4,), in_specs=[blocks], out_specs=EACH_ROW)
    with emulating(card) as launches:
        found = np.asarray(f(x))
    rows = [int(block(np.int32(i))) for i in range(4)]
    assert launches and (found == x[1].reshape(256, 128)[rows]).all()


def numbering(grid):
    def kernel(x_ref, out_ref):
        place = sum(10**axis * pl.program_id(axis) for axis in range(len(grid)))
        out_ref[...] = x_ref[...] + place.astype("float32")

    own = pl.BlockSpec((*[None] * len(grid), 128), lambda *ids: (*ids, 0))
    out = jax.ShapeDtypeStruct((*grid, 128), "float32")
    return lab.pallas_call(kernel, out, grid=grid, out_specs=own)


@on("T4")
@pytest.mark.parametrize(("grid", "batch"), [((5, 2), 1), ((3, 2, 2, 3), 2), ((2,), 6)])
def test_a_grid_past_the_limit_is_launched_as_one_axis(card, monkeypatch, grid, batch):
    """With a small limit, since the emulator cannot hold 65,536 programs."""
    monkeypatch.setattr(grids, "GRID_LIMITS", (1000, 4, 4))
    monkeypatch.setattr(machine, "GRID_LIMITS", (1000, 4, 4))
    x = np.arange(batch * 128, dtype="float32").reshape(batch, 128)
    expected = np.asarray(jax.vmap(numbering(grid))(x))
    with emulating(card) as launches:
        np.testing.assert_array_equal(jax.vmap(numbering(grid))(x), expected)
    assert len(launches) == 1


@on("T4")
@pytest.mark.parametrize(
    ("grid", "batch"), [((300, 300, 2, 2), 1), ((2, 70_000), 1), ((2,), 70_000)]
)
def test_a_long_grid_compiles_to_a_legal_launch(card, grid, batch):
    made = []
    with playing(card, lambda call: made.append(Emulation(card, call)) or (lambda x: None)):
        jax.jit(jax.vmap(numbering(grid))).lower(np.ones((batch, 128), "float32"))
    (launch,) = made
    assert (
        np.prod(launch.kernel.grid) == batch * np.prod(grid) and max(launch.kernel.grid[1:]) < 2**16
    )


def running_sum(x_ref, out_ref):
    i = pl.program_id(0)
    x_ref[i + 1] = out_ref[i] = x_ref[i] + x_ref[i + 1]


def adding_up(x_ref, out_ref):
    out_ref[...] += x_ref[pl.program_id(0)]


def storing_twice(x_ref, out_ref):
    out_ref[0:128] = x_ref[0]
    out_ref[32:160] = -x_ref[0]


@on("T4")
@pytest.mark.parametrize(
    ("kernel", "shape", "grid", "parties", "verdict"),
    [
        (running_sum, (4, 128), 4, r"program \d .* program \d", "race"),
        (adding_up, (128,), 4, r"program \d .* program \d", "race"),
        (storing_twice, (160,), 1, r"warp \d .* warp \d", "unanalysed"),
    ],
)
def test_a_race_is_found_and_never_called_sound(card, kernel, shape, grid, parties, verdict):
    params = pallas_module("mosaic_gpu").CompilerParams(unsafe_no_auto_barriers=grid == 1)
    out, (x, _) = jax.ShapeDtypeStruct(shape, "float32"), example((5, 128))
    f = lab.pallas_call(kernel, out, grid=(grid,), compiler_params=params)
    assert verdict in [finding.kind for finding in lab.diagnose(f, x, target=card)]
    with emulating(card), lab.expect_error(Exception, f"Fault: .*{parties}"):
        np.asarray(f(x))


@on("T4")
def test_a_report_takes_a_pytree_and_counts_each_loops_own_turns(card, monkeypatch):
    def two_loops(arrays):
        x = lab.pallas_call(copy, ROW)(arrays["x"])
        x = jax.lax.fori_loop(0, 1000, lambda _, x: jnp.sin(x), x)
        return jax.lax.fori_loop(0, 7, lambda _, x: jnp.cos(x), x)

    monkeypatch.setenv(jobs.ENVIRONMENT, sys.prefix)
    once, again = lab.compile_reports(card, {"a": two_loops, "b": two_loops}, {"x": ROW}).values()
    assert {row[1] for row in once.rows} == {"1", "1,000", "7"}
    assert once.rows == again.rows and any(row[0] == "`copy`" and row[2] for row in once.rows)
