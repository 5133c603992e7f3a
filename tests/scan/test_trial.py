"""The trial of a family of kernels on a device. `tests/cards` runs the cases on emulated ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_lab as lab
from indrnn_kernels import indrnn
from pallas_lab import flash
from pallas_lab.diagnosis.analysis.launches import trace
from pallas_scan import children, hardware, trial, trial_cases
from pallas_scan.compat import jax_is_before
from tests.marks import needs_mma, needs_new_jax

X, WHH = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((4, 128), (128,)))
Q = jax.ShapeDtypeStruct((1, 64, 1, 64), "float16")
T4, H100 = hardware.DEVICES["T4"], hardware.DEVICES["H100"]
OLDER_CARDS = ("T4", "A100", "L4")
CARD_WORKS = f"print({trial.DEVICE_WORKS!r}, flush=True)\n"
FAILS_IN_JAX = """
import jax
def f(x): raise ValueError("no such instruction")
jax.jit(f)(1)
"""


@pytest.fixture
def trials(monkeypatch, tmp_path):
    """Where each trial was made, on a machine that has every device. All of them pass."""
    started = []

    def run_python(*arguments, **options):
        started.append("child")
        return children.run_python(*arguments, **options)

    monkeypatch.setattr(trial, "run_python", run_python)
    monkeypatch.setattr(trial, "local_device", lambda name: jax.devices("cpu")[0])
    monkeypatch.setattr(trial, "PROGRAM", CARD_WORKS)
    in_this_process(monkeypatch, lambda: started.append("here"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    trial.outcome.cache_clear()
    jax.clear_caches()
    yield started
    trial.outcome.cache_clear()
    jax.clear_caches()


def in_this_process(monkeypatch, case):
    for name in ("launches", "scans"):
        monkeypatch.setattr(trial_cases, name, case)
    for kind in ("mma", "wgmma"):
        monkeypatch.setattr(f"pallas_lab.flash.trial_cases.{kind}_attention_kernels", case)


def in_a_new_process(device, family=trial.SCANS):
    trial.outcome.cache_clear()
    return trial.why_failed(device, family)


def copy(x):
    return lab.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...]), X)(x)


@pytest.mark.parametrize(
    "key",
    [*(pytest.param(key, marks=needs_new_jax) for key in OLDER_CARDS), "H100", "RTX 5090", "v5e"],
)
def test_each_family_is_tried_once_and_only_an_older_card_has_a_child(trials, simulate, key):
    simulate(key)
    calls = [(indrnn, X, WHH), (copy, X)]
    if key != "v5e" and not jax_is_before(0, 11):
        calls.append((flash.attention, Q, Q, Q))
    for count, (f, *args) in enumerate(calls, 1):
        assert len(trace(f, *args)[1]) == len(trace(f, *args)[1]) == 1
        assert trials == ["child" if key in OLDER_CARDS else "here"] * count


@pytest.mark.parametrize(
    ("key", "f", "args"), [("T4", indrnn, (X, WHH)), ("H100", flash.attention, (Q, Q, Q))]
)
def test_kernels_that_need_a_newer_jax_are_not_tried(trials, simulate, key, f, args):
    simulate(key, (0, 10, 2))
    with pytest.warns(RuntimeWarning, match="in place of a kernel.*JAX 0.11 or newer"):
        assert trace(f, *args)[1] == []
    assert trials == []


@pytest.mark.parametrize(
    ("key", "f", "args"),
    [
        ("v5e", indrnn, (X, WHH)),
        ("H100", indrnn, (X, WHH)),
        pytest.param("H100", flash.attention, (Q, Q, Q), marks=needs_mma),
    ],
)
def test_wrong_values_give_xla_and_one_warning(trials, simulate, monkeypatch, key, f, args):
    def wrong():  # It has real numbers to compare, though its caller is being traced.
        trial.compare(jnp.ones(2) * np.array([1, np.nan]), jnp.ones(2), 0.1)

    in_this_process(monkeypatch, wrong)
    simulate(key)
    with pytest.warns(RuntimeWarning, match="failed a trial.*a result is out by nan") as warned:
        assert trace(f, *args)[1] == trace(f, *args)[1] == []
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("program", "said"),
    [
        ("import os; os._exit(134)", "exit status 134"),
        ("raise SystemExit('wrong numbers')", "wrong numbers"),
        pytest.param(FAILS_IN_JAX, "ValueError: no such instruction", id="under jit"),
    ],
)
def test_a_failure_is_remembered_and_lax_scan_runs(trials, simulate, monkeypatch, program, said):
    monkeypatch.setattr(trial, "PROGRAM", CARD_WORKS + program)
    assert f"({said})" in in_a_new_process(T4)
    trial.outcome.cache_clear()
    simulate("T4", (0, 11, 2))
    with pytest.warns(RuntimeWarning, match=f"using lax.scan.*{said}.*delete .* to try again"):
        assert trace(indrnn, X, WHH)[1] == []
    assert len(trials) == 1


def test_a_pass_is_remembered_for_one_card_and_one_jax(trials, monkeypatch):
    assert (in_a_new_process(T4), in_a_new_process(T4), len(trials)) == (None, None, 1)
    assert (in_a_new_process(hardware.DEVICES["L4"]), len(trials)) == (None, 2)
    monkeypatch.setattr(jax, "__version__", "1.2.3")
    assert (in_a_new_process(T4), len(trials)) == (None, 3)


@pytest.mark.parametrize("program", ["raise SystemExit('busy')", "import time; time.sleep(60)"])
def test_a_card_that_could_not_be_tried_is_tried_again(trials, monkeypatch, program):
    with monkeypatch.context() as busy:
        busy.setattr(trial, "PROGRAM", program)
        busy.setattr(trial, "TIME_LIMIT", 0.5)
        assert "could not be tried" in in_a_new_process(T4)
    assert in_a_new_process(T4) is None


def test_a_trial_that_ran_out_of_memory_is_made_again(trials, monkeypatch):
    def full():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Failed to allocate")

    with monkeypatch.context() as briefly:
        in_this_process(briefly, full)
        briefly.setattr(trial, "PROGRAM", CARD_WORKS + "exit('CUDA_ERROR_OUT_OF_MEMORY')")
        assert all("could not be tried" in in_a_new_process(card) for card in (T4, H100))
    assert in_a_new_process(T4) is in_a_new_process(H100) is None


@pytest.mark.parametrize("kept", [b"", b"pas", b"\xff\x00"])
def test_an_unreadable_verdict_is_tried_again(trials, kept):
    in_a_new_process(H100)
    (path,) = trial.cache_folder().iterdir()
    path.write_bytes(kept)
    assert (in_a_new_process(H100), in_a_new_process(H100), len(trials)) == (None, None, 2)


def test_the_childs_program_runs_a_family(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert trial.DEVICE_WORKS in children.run_python("-c", trial.PROGRAM, "cpu", trial.SCANS)
    with pytest.raises(children.ChildFailed, match="a CPU has no Pallas compiler"):
        children.run_python("-c", trial.PROGRAM, "cpu", trial.LAUNCHES)


def test_a_home_that_cannot_be_written_to_stops_nothing(trials, tmp_path):
    (tmp_path / "pallas-lab").touch()
    assert in_a_new_process(T4) is None
