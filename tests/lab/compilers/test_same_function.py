"""A child process gets the function as this process would trace it, or the job is refused."""

import importlib
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_lab.compilers import jobs
from pallas_lab.compilers.emulator import Unsupported

pytestmark = pytest.mark.each_jax
SOURCES = {
    "my_settings": """
        import threading

        LOCK, SCALE, TABLE = threading.Lock(), 2, {"shift": 0}
    """,
    "my_kernels": """
        import dataclasses
        import functools

        import jax
        import my_settings

        OWN = 2

        class Options:
            scale = 2

        def helper(x): return 2 * x
        def own_constant(x): return OWN * x
        def other_module(x): return my_settings.SCALE * x + my_settings.TABLE["shift"]
        def of_a_class(x): return Options.scale * x
        def replaced_function(x): return helper(x)
        def edited_on_disk(x): return 3 * x

        @functools.partial(jax.jit, static_argnums=1)
        def jitted(x, n=1): return sum([OWN * x] * n)

        @functools.cache
        def make(): return lambda x: OWN * x
        def from_a_cache(x): return make()(x)

        def imports_as_it_runs(x):
            from my_settings import SCALE
            return SCALE * x

        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Pair:
            a: jax.Array
            b: jax.Array

        def takes_a_pytree(x): return sum(jax.tree.leaves(Pair(x, 2 * x)))
    """,
}
X = np.float32([1, 5])


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    for name, source in SOURCES.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    with monkeypatch.context() as briefly:  # An editable install need not be on the path.
        briefly.syspath_prepend(tmp_path)
        module = importlib.import_module("my_kernels")
    yield module
    for name in SOURCES:
        del sys.modules[name]


def in_a_child(*functions, x=X):
    def work(target, functions, args):
        return {"values": [np.asarray(f(*args)) for f in functions.values()]}

    return jobs.live(Path(sys.executable), work, "cpu", dict(enumerate(functions)), (x,))["values"]


def test_whatever_has_changed_since_the_import_reaches_the_child(kernels):
    jobs.traces.describe("cpu", kernels.jitted, (X,))  # As an earlier job would have.
    kernels.OWN = kernels.Options.scale = 3
    kernels.my_settings.SCALE, kernels.my_settings.TABLE["shift"] = 3, np.float32([0, 0])
    kernels.helper = lambda x: 3 * x
    file = Path(kernels.__file__)
    file.write_text(file.read_text().replace("return 3 * x", "return 400 * x"))
    names = "own_constant other_module of_a_class replaced_function edited_on_disk from_a_cache"
    functions = [getattr(kernels, name) for name in names.split()]
    for value in in_a_child(*functions, lambda x: kernels.jitted(x, 3) / 3, kernels.jitted):
        np.testing.assert_array_equal(value, 3 * X)


def test_a_class_that_registers_itself_with_jax_still_works(kernels):
    np.testing.assert_array_equal(in_a_child(kernels.takes_a_pytree, jnp.abs), [3 * X, X])


@pytest.mark.parametrize("has_this_jax", [True, False])
def test_jaxs_settings_reach_the_child(monkeypatch, has_this_jax):
    monkeypatch.setattr(jobs, "_has_this_jax", lambda python: has_this_jax)
    with jax.enable_x64(), jax.disable_jit():
        (value,) = in_a_child(lambda x: jnp.asarray(x) + 2.0**-40, x=np.float64(1))
    assert value == 1 + 2.0**-40


@pytest.mark.parametrize("has_this_jax", [True, pytest.param(False, marks=pytest.mark.full)])
def test_what_cannot_be_sent_is_refused_with_the_difference(kernels, monkeypatch, has_this_jax):
    monkeypatch.setattr(jobs, "_has_this_jax", lambda python: has_this_jax)
    kernels.my_settings.SCALE = 3
    with pytest.raises(Unsupported, match=r"`return SCALE \* x`.*3.0 in this process, and 2.0 in"):
        in_a_child(kernels.imports_as_it_runs)


def test_what_a_printed_jaxpr_leaves_out_is_compared():
    def launch(table, block):
        spec = jax.experimental.pallas.BlockSpec((1,), lambda i: (block,))
        call = jax.experimental.pallas.pallas_call(
            lambda x, out: out.set(x[...]), X[:1], grid=(1,), in_specs=[spec], interpret=True
        )
        return jobs.traces.describe("cpu", lambda x: call(x * table), (X,))

    assert launch(X, 0) == launch(X.copy(), 0)
    assert launch(X, 0) != launch(X, 1) and launch(X, 0) != launch(X + 1, 0)


def test_a_closed_over_ref_is_refused():
    ref = jax.new_ref(X)
    with pytest.raises(Unsupported, match="must be an argument"):
        in_a_child(lambda x: x + ref[...])
