"""The default blocks, a user's own, and the autotuner."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from indrnn_kernels import Config, indrnn
from pallas_lab import autotune, diagnose, indrnn_reference, tune
from pallas_lab.diagnosis.analysis.launches import cpu, find_calls
from pallas_lab.measure import tuning
from pallas_lab.measure.reference import example
from pallas_scan import dispatch
from pallas_scan.backends import BACKENDS
from pallas_scan.compat import small_loops_are_quadratic
from pallas_scan.hardware import CPU, DEVICES
from pallas_scan.plan import Plan

pytest.importorskip("absl")
NARROW_ROWS = 12 if small_loops_are_quadratic() else 6  # There a step costs more, so it takes all.


@pytest.mark.parametrize(
    ("key", "backend", "shape", "dtype", "expected"),
    [
        # Few lanes: far ahead.
        ("H100", "mosaic_gpu", (1, 1000, 1000), "float32", Config(rows=1, lanes=128, ahead=32)),
        # The same problem fills a T4's bus, and not an H100's.
        ("T4", "mosaic_gpu", (32, 1000, 128), "float32", Config(rows=1, lanes=128, ahead=16)),
        ("H100", "mosaic_gpu", (32, 1000, 128), "float32", Config(rows=1, lanes=128, ahead=32)),
        ("A100", "mosaic_gpu", (32, 2048, 2048), "bfloat16", Config(rows=1, lanes=256, ahead=16)),
        ("H100", "mosaic_gpu", (32, 2048, 2047), "bfloat16", Config(rows=1, lanes=128, ahead=16)),
        # Narrow: several sequences to a program.
        ("H100", "mosaic_gpu", (4096, 100, 24), "float32", Config(rows=8, lanes=16, ahead=8)),
        (
            "v5e",
            "mosaic_tpu",
            (32, 2048, 2048),
            "float32",
            Config(rows=8, lanes=512, ahead=8, steps=64),
        ),
        (
            "v5e",
            "mosaic_tpu",
            (1, 10**6, 128),
            "float32",
            Config(rows=8, lanes=128, ahead=8, steps=2048),
        ),
        ("cpu", "cpu", (12, 1000, 4), "float32", Config(rows=NARROW_ROWS, lanes=4)),
    ],
)
def test_the_default_follows_shape_dtype_and_device(key, backend, shape, dtype, expected):
    plan = Plan(backend=BACKENDS[backend], device=DEVICES.get(key, CPU), time_axis=1)
    assert dispatch.blocks(plan, shape, jnp.dtype(dtype)) == expected


@pytest.mark.parametrize(
    ("backend", "config", "grid"),
    [
        ("mosaic_gpu", Config(lanes=64, ahead=100), (6,)),
        ("mosaic_gpu", Config(), (4,)),
        ("mosaic_gpu", Config(rows=32, lanes=8, ahead=1), (3,)),
        ("mosaic_tpu", Config(lanes=128, steps=8, ahead=2), (1, 1, 2)),
    ],
)
def test_a_config_changes_the_grid_and_not_the_result(backend, config, grid):
    if backend == "mosaic_gpu" and jax.default_backend() == "tpu":
        pytest.skip("Mosaic GPU's interpreter does not run on a TPU")
    x, whh = example((11, 13, 20))
    f = functools.partial(indrnn, backend=backend, config=config)
    assert [call.grid for call in find_calls(f, x, whh)] == [grid]
    np.testing.assert_allclose(f(x, whh), indrnn_reference(x, whh), 1e-5, 1e-5)


@pytest.mark.parametrize("config", [Config(rows=5, lanes=7), Config(rows=1, lanes=1000)])
def test_cpu_blocks_that_do_not_divide(config):
    x, whh = jax.device_put(example((12, 2, 5, 20)), cpu())
    before = np.array(x)
    np.testing.assert_allclose(indrnn(x, whh, config=config), indrnn_reference(x, whh), 1e-5, 1e-5)
    np.testing.assert_array_equal(x, before)


def test_narrow_ragged_blocks_are_sound_forward_and_backward():
    gradient = jax.grad(lambda x, whh: indrnn(x, whh, backend="mosaic_gpu").sum(), (0, 1))
    assert diagnose(gradient, *example((11, 5, 20))) == []


@pytest.mark.parametrize(
    ("backend", "fields", "message"),
    [
        ("mosaic_gpu", {"lanes": 0}, "config.lanes must be at least 1, got 0"),
        ("mosaic_gpu", {"ahead": 2.0}, "config.ahead must be an integer"),
        ("mosaic_gpu", {"ahead": 1000}, "config.ahead must be at most 256, got 1000"),
        ("mosaic_gpu", {"lanes": 96}, "config.lanes must be a power of two on a GPU, got 96"),
        ("mosaic_gpu", {"rows": 3}, "config.rows must be a power of two"),
        ("mosaic_gpu", {"steps": 8}, "config.steps does not apply to mosaic_gpu, which takes rows"),
        ("mosaic_gpu", {"rows": 1, "lanes": 64}, "config.lanes must be 128 or 256.*got 64"),
        ("mosaic_gpu", {"lanes": 256}, "config.lanes must be 128.*256 of 1001 wide"),
        ("mosaic_tpu", {"lanes": 64}, "config.lanes must be a multiple of 128 on a TPU, got 64"),
        ("mosaic_tpu", {"steps": 12}, "config.steps must be a multiple of 8"),
        ("mosaic_tpu", {"steps": 1024}, "MiB of a TPU's 14. Lower config.rows"),
        ("xla", {"ahead": 8}, "config.ahead does not apply to xla"),
    ],
)
def test_an_illegal_config_is_refused_by_name(backend, fields, message):
    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((8, 2000, 1001), (1001,)))
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda x, w: indrnn(x, w, backend=backend, config=Config(**fields)), *shapes)


def test_time_first_fills_a_tpus_sublanes_whatever_the_config():
    x, whh = example((2048, 16, 512))
    for config in (None, Config(steps=512, lanes=512)):
        f = functools.partial(indrnn, seq_dim=0, backend="mosaic_tpu", config=config)
        (call,) = find_calls(f, x, whh)
        assert call.operands[-1].shape == x.shape and call.operands[-1].block[1:] == (8, 512)


def test_tune_takes_any_function_of_a_config(capsys):
    def double(width, x):
        if width == 0:
            raise ValueError("no room")
        return (x.reshape(-1, width) * (3 if width == 3 else 2)).ravel()

    x = np.arange(12, dtype=np.float32)
    assert tune(double, [0, 3, 4], x, expected=2 * x, seconds=0) == 4
    printed = capsys.readouterr().out
    assert "Skipped 0: ValueError: no room" in printed and "3 is wrong at" in printed
    assert "Plot:" in printed
    assert tune(lambda c, x: c["k"] * x, [{"k": 1}, {"k": 2}], x, seconds=0) == {"k": 1}
    with pytest.raises(ValueError, match="candidates is empty"):
        tune(double, [], x)


def test_autotune_skips_what_fails_and_what_is_wrong(monkeypatch, capsys):
    good, broken, wrong = (Config(rows=n, lanes=4) for n in (1, 2, 4))
    x, whh = example((4, 6, 4))
    right = jnp.asarray(indrnn_reference(x, whh), "float32")

    def pretend_indrnn(x, whh, *, config, **_):
        if config == broken:
            raise RuntimeError("no room")
        return jnp.zeros_like(x) if config == wrong else right

    monkeypatch.setattr(tuning, "indrnn", pretend_indrnn)
    monkeypatch.setattr(tuning, "candidates", lambda *_: [broken, wrong, good])
    assert autotune(x, whh, seconds=0) == good
    printed = capsys.readouterr().out
    assert "no room" in printed and "is wrong at" in printed
    monkeypatch.setattr(tuning, "candidates", lambda *_: [broken, wrong])
    with pytest.raises(RuntimeError, match="No config worked"):
        autotune(x, whh, seconds=0)


def test_autotune_returns_a_config_that_works(capsys):
    x, whh = example((6, 2, 8))
    config = autotune(x, whh, activation=jnp.tanh, seq_dim=0, seconds=0)
    expected = indrnn_reference(x, whh, activation=np.tanh, seq_dim=0)
    np.testing.assert_allclose(
        indrnn(x, whh, None, jnp.tanh, 0, config=config), expected, 1e-5, 1e-5
    )
    assert "Heat map" in capsys.readouterr().out


def test_autotune_will_not_time_an_interpreter(simulate, capsys):
    simulate("cpu")
    with pytest.raises(ValueError, match="would be interpreted"):
        autotune(*example((2, 4, 8)), backend="mosaic_gpu")
    assert autotune(*example((2, 4, 8)), backend="xla") == Config()
    assert "nothing to tune" in capsys.readouterr().out


@pytest.mark.parametrize("key", ["A100", "H100", "v5e"])
def test_candidates_are_legal_distinct_and_start_with_the_default(key):
    shape = (64, 2000, 1001)
    plan = Plan(backend=BACKENDS[f"mosaic_{DEVICES[key].kind}"], device=DEVICES[key], time_axis=1)
    configs = tuning.candidates(plan, shape, np.float32)
    blocks = [dispatch.blocks(plan.replace(config=c), shape, np.float32) for c in configs]
    assert len(set(blocks)) == len(blocks) > 3
    assert blocks[0] == dispatch.blocks(plan, shape, np.float32)
