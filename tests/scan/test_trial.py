"""The trial of a family of kernels on a device. `tests/cards` runs the cases on emulated ones."""

import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import pallas_lab as lab
from indrnn_kernels import indrnn
from pallas_lab import flash
from pallas_lab.diagnosis.analysis.launches import trace
from pallas_scan import children, hardware, trial, trial_cases
from pallas_scan.compat import jax_is_before, pallas_module
from tests.marks import needs_mma, needs_new_jax
from tools import ROOT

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


@pytest.mark.each_jax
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


@pytest.mark.each_jax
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
    with pytest.warns(RuntimeWarning, match="failed a trial.*a result is wrong by nan") as warned:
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


def test_a_pass_is_remembered_for_one_card_jax_and_driver(trials, monkeypatch, tmp_path):
    assert (in_a_new_process(T4), in_a_new_process(T4), len(trials)) == (None, None, 1)
    assert (in_a_new_process(hardware.DEVICES["L4"]), len(trials)) == (None, 2)
    monkeypatch.setattr(jax, "__version__", "1.2.3")
    assert (in_a_new_process(T4), len(trials)) == (None, 3)
    monkeypatch.setattr(trial, "NVIDIA_DRIVER", tmp_path / "version")
    for version, count in (("580.1", 4), ("580.1", 4), ("590.2", 5)):
        trial.NVIDIA_DRIVER.write_text(version)
        assert (in_a_new_process(T4), len(trials)) == (None, count)


@pytest.mark.parametrize("kernels", ["pallas_scan/sweep.py", "pallas_lab/tensor_cores.py"])
def test_a_verdict_does_not_outlive_the_code_that_it_tried(trials, monkeypatch, tmp_path, kernels):
    package, family = Path(kernels).parent, "pallas_lab.flash.trial_cases:mma_attention_kernels"
    in_a_new_process(H100, family)
    shutil.copytree(ROOT / package, tmp_path / package)
    monkeypatch.setattr(f"{package}.__path__", [str(tmp_path / package)])
    assert (in_a_new_process(H100, family), len(trials)) == (None, 1)
    with (tmp_path / kernels).open("a") as source:
        source.write("CHANGED = True")
    assert (in_a_new_process(H100, family), len(trials)) == (None, 2)


USERS_SETTINGS = {
    "JAX_TRANSFER_GUARD": "disallow_explicit",
    "JAX_NUMPY_DTYPE_PROMOTION": "strict",
    "JAX_NUMPY_RANK_PROMOTION": "raise",
    "JAX_ENABLE_X64": "1",
    "JAX_DEBUG_INFS": "1",
    "JAX_DISABLE_JIT": "1",
    "JAX_DEFAULT_MATMUL_PRECISION": "bfloat16",
}
# A CPU plays the card. The user's worker outlives the main thread, and has no home directory.
AS_A_SERVER = """
import dataclasses, os, pwd, threading
import jax
from pallas_scan import hardware, trial

def nobody(uid): raise KeyError(uid)
pwd.getpwuid = nobody
card = dataclasses.replace(hardware.DEVICES["H100"], name="cpu")

def work():
    threading.main_thread().join()
    print(trial.why_failed(card, trial.SCANS), jax.config.jax_numpy_dtype_promotion)

threading.Thread(target=work).start()
"""


@pytest.mark.each_jax
@pytest.mark.skipif(sys.platform == "win32", reason="it has no `pwd`")
def test_a_trial_passes_whatever_the_user_has_set_with_no_home_and_no_main_thread():
    homeless = {"HOME": None, "XDG_CACHE_HOME": None, "JAX_PLATFORMS": "cpu"}
    said = children.run_python("-c", AS_A_SERVER, environment=USERS_SETTINGS | homeless)
    if (3, 12) <= sys.version_info < (3, 12, 3):  # These can start no thread by then.
        assert "could not be tried" in said
    else:
        assert said == "None strict\n"


@pytest.mark.each_jax
def test_a_forced_interpreter_does_not_take_the_cards_place(trials, monkeypatch):
    def natively():
        pl.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...]), X)(np.ones(X.shape, "f"))

    in_this_process(monkeypatch, natively)
    pltpu = pallas_module("tpu")
    pltpu.set_tpu_interpret_mode(pltpu.InterpretParams())
    try:
        assert "Only interpret mode is supported on CPU" in in_a_new_process(H100)
    finally:
        pltpu.set_tpu_interpret_mode(None)


def test_threads_share_one_trial(trials, monkeypatch):
    in_this_process(monkeypatch, lambda: (trials.append("here"), time.sleep(0.2)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(trial.why_failed, [H100] * 4, [trial.SCANS] * 4)) == [None] * 4
    assert trials == ["here"]


@pytest.mark.parametrize("card", [T4, H100], ids=["in a child", "in a thread"])
def test_a_trial_that_hangs_on_the_card_has_failed(trials, monkeypatch, card):
    released = threading.Event()
    in_this_process(monkeypatch, lambda: (trials.append("here"), released.wait()))
    monkeypatch.setattr(trial, "PROGRAM", CARD_WORKS + "import time; time.sleep(60)")
    monkeypatch.setattr(trial, "TIME_LIMIT", 2)
    reasons = in_a_new_process(card), in_a_new_process(card)
    released.set()
    assert all("failed a trial" in r and "no answer in 2 s" in r for r in reasons)
    assert len(trials) == 1


def test_a_warning_that_the_user_made_an_error_is_no_verdict(trials, monkeypatch):
    with monkeypatch.context() as strictly:
        strictly.setattr(trial, "PROGRAM", CARD_WORKS + "import warnings; warnings.warn('old')")
        strictly.setenv("PYTHONWARNINGS", "error")
        assert "could not be tried" in in_a_new_process(T4)
    assert in_a_new_process(T4) is None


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
    said = children.run_python("-c", trial.PROGRAM, "cpu", trial.SCANS, environment=USERS_SETTINGS)
    assert trial.DEVICE_WORKS in said
    with pytest.raises(children.ChildFailed, match="a CPU has no Pallas compiler"):
        children.run_python("-c", trial.PROGRAM, "cpu", trial.LAUNCHES)


def test_a_home_that_cannot_be_written_to_stops_nothing(trials, tmp_path):
    (tmp_path / "pallas-lab").touch()
    assert in_a_new_process(T4) is None
