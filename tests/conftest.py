"""Settings for every test.

Importing this must not start JAX's back end: a TPU serves one process, so pytest would hold the
chip against the notebooks that it runs.
"""

import collections
import contextlib
import gc
import itertools
import os

# Where libtpu is installed but no TPU is, it would otherwise query a cloud metadata server.
if os.environ.get("JAX_PLATFORMS") != "tpu":
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Tests start child processes.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # For sharding.

import jax
import pytest

from pallas_lab import devices
from pallas_scan import dispatch, hardware
from pallas_scan.plan import DISABLE

# Those that ask what this JAX has, or use parts of Mosaic GPU that `compat.py` has to supply.
LESSONS_FOR_EACH_JAX = ("19", "20", "21", "23")
OTHER_DEVICES = {
    "cpu": hardware.CPU,
    "V100": hardware.Device("Tesla V100", "cuda", (7, 0)),
    "MI300": hardware.Device("AMD Instinct MI300X", "rocm"),
}


def pytest_addoption(parser):
    add = parser.addoption
    add("--full", action="store_true", help="also run what `full` and `sample` leave out")
    add("--card", help="run tests/cards for this target, in an environment that has the compilers")


def pytest_configure(config):
    if config.getoption("--card"):
        # The emulator's callbacks call JAX.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        jax.config.update("jax_num_cpu_devices", 5)  # One plays the accelerator, and four the host.


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "cards" and not config.getoption("--card") else None


def is_sampled(case, number, *, every=None, also=()):
    """The rule of the marker `sample`, for the case with this id and this place in its table."""
    return (every is not None and number % every == 0) or case.startswith(also)


@pytest.hookimpl(tryfirst=True)  # Before `-k` and `-m`, so that they do not change a sample.
def pytest_collection_modifyitems(config, items):
    card, full = config.getoption("--card"), config.getoption("--full")
    numbers = collections.defaultdict(itertools.count)

    def is_wanted(item):
        if item.get_closest_marker("full") and not full:
            return False
        if (sample := item.get_closest_marker("sample")) and not full:
            return is_sampled(item.callspec.id, next(numbers[item.function]), **sample.kwargs)
        if targets := item.get_closest_marker("cards"):
            by_default, in_full = targets.args
            return card in by_default or (full and card in in_full)
        return True

    for item in items:
        if item.path.suffix == ".ipynb" and item.path.name[:2] in LESSONS_FOR_EACH_JAX:
            item.add_marker("each_jax")
    wanted = {item: is_wanted(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = filter(wanted.get, items)


def pytest_collection_finish():
    """Tracing makes millions of objects, and each full collection would walk all of JAX again."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def may_lack_a_record(monkeypatch):
    """CI holds the lessons to their records. A test may edit one on purpose."""
    monkeypatch.delenv("PALLAS_LAB_NEEDS_RECORDS", raising=False)


@pytest.fixture(scope="session", autouse=True)
def compile_quickly(request):
    """The arrays are tiny, so on a CPU compiling takes most of the time."""
    if jax.default_backend() == "cpu" and not request.config.getoption("--card"):
        jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def missing():
    """Stop a test that lacks something from `make extras`. CI installs those, so there it fails."""
    return pytest.fail if os.environ.get("PALLAS_LAB_NEEDS_EXTRAS") else pytest.skip


@pytest.fixture
def simulate(monkeypatch):
    """Enter `devices.simulate` for the rest of a test, with another JAX or a back end off."""
    with contextlib.ExitStack() as stack:

        def simulate(key, jax_version=None, *, without=""):
            monkeypatch.setenv(DISABLE, without)
            if jax_version:
                monkeypatch.setattr("jax.__version_info__", jax_version)
            dispatch.warn_once.cache_clear()
            stack.enter_context(devices.simulate(OTHER_DEVICES.get(key, key)))

        yield simulate
