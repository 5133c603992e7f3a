"""What a lesson is told about its device, and standing in for one."""

import os

import jax
import jax.numpy as jnp
import pytest

from indrnn_kernels import indrnn
from pallas_lab import current_device, devices, lower_for
from pallas_lab.diagnosis.analysis.launches import find_calls
from pallas_scan import hardware, trial

pytestmark = pytest.mark.each_jax
pytest.importorskip("absl")
OLD, NEW = (0, 10, 2), (0, 11, 2)
X, WHH = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((4, 128), (128,)))


@pytest.mark.parametrize(
    ("key", "version", "route"),
    [
        ("cpu", NEW, None),
        ("T4", OLD, None),
        ("T4", NEW, "mosaic_gpu"),
        ("A100", OLD, None),
        ("H100", OLD, "mosaic_gpu"),
        ("v5e", NEW, "mosaic_tpu"),
    ],
)
def test_lesson_options(simulate, capsys, key, version, route):
    simulate(key, version)
    device = current_device()
    assert device.route == route
    assert ("interpreted, because" in repr(device)) == (route is None)
    assert device.runs_mosaic_gpu() == (route == "mosaic_gpu")
    capsys.readouterr()
    assert device.cannot(gpu="no room", tpu="no room") == (key != "cpu")
    assert ("no room" in capsys.readouterr().out) == (key != "cpu")
    assert device.pick("Size", cpu="cpu", gpu="gpu", tpu="tpu") == device.kind
    assert capsys.readouterr().out.startswith("Size on this")


@pytest.fixture
def trials(monkeypatch):
    """The trials that have been started, on a JAX that is new enough for a T4."""
    started = []
    monkeypatch.setattr(trial, "run_python", lambda *arguments, **_: started.append(arguments))
    monkeypatch.setattr("jax.__version_info__", NEW)
    trial.outcome.cache_clear()
    return started


def state():
    from jax.experimental.mosaic.gpu import core, utils

    return (
        dict(os.environ),
        repr(current_device()),
        jax.config.jax_default_device,
        jax.sharding.get_abstract_mesh(),
        [getattr(module, "_infer_arch", None) for module in (core, utils)],
    )


@pytest.mark.parametrize("key", ["T4", "A100", "v5e"])
def test_simulate_starts_no_trial_and_leaves_nothing_behind(trials, key):
    before = state()
    trials.clear()
    with pytest.raises(ZeroDivisionError), devices.simulate(key):
        assert current_device().name == hardware.DEVICES[key].name
        raise ZeroDivisionError
    assert (trials, state()) == ([], before)


def test_no_choice_outlives_simulate_in_a_jit_cache():
    jitted = jax.jit(lambda x, whh: indrnn(x, whh))

    def kernels():
        return [call.name for call in find_calls(jitted, X, WHH)]

    here = kernels()
    for key, kernel in (("H100", "indrnn_mosaic_gpu"), ("v5e", "indrnn_mosaic_tpu")):
        with devices.simulate(key):
            assert kernels() == [kernel]
        assert kernels() == here
    assert jitted(jnp.ones(X.shape), jnp.ones(WHH.shape))[-1, 0] == 4


def test_lowering_for_an_absent_t4_changes_nothing(trials):
    before, seen = state(), []
    trials.clear()
    lower_for("T4", lambda x: seen.append(current_device().backends) or x, X)
    assert (seen, trials, state()) == ([("mosaic_gpu",)], [], before)


def test_an_unknown_target_is_named():
    with pytest.raises(ValueError, match=r"target must be one of .*'T4'.*got 'K80'"):
        devices.simulate("K80").__enter__()


@pytest.mark.parametrize(
    ("key", "wgmma", "tma", "shared_bytes"),
    [
        ("A10G", False, False, 101_376),
        ("H100", True, True, 232_448),
        ("RTX 5090", False, True, 101_376),
    ],
)
def test_only_hopper_has_wgmma_and_later_cards_keep_the_tma(
    simulate, key, wgmma, tma, shared_bytes
):
    simulate(key)
    device = current_device()
    assert device.runs_mosaic_gpu(needs_hopper=True) == wgmma
    assert device.runs_mosaic_gpu(needs_tma=True) == device.has_tma == tma
    assert hardware.device_for().local_bytes == shared_bytes
