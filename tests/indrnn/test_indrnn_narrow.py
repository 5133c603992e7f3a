"""Long, narrow sequences on a CPU, where one JAX makes a small loop take quadratic time.

Speed is the benchmark's business. This holds that no loop which writes an array is compiled as a
small one, and that the workaround costs no copy.
"""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from indrnn_kernels import indrnn, indrnn_parallel, indrnn_scan
from pallas_lab.measure.reference import gradient_example
from pallas_scan import fused_scan
from pallas_scan.compat import small_loops_are_quadratic

pytestmark = pytest.mark.skipif(not small_loops_are_quadratic(), reason="needs JAX 0.11.1")


def by_fused_scan(x, whh):
    def step(h, row):
        return (jax.nn.relu(row + whh * h),) * 2

    return fused_scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def both_passes(f, x, whh, g):
    states, pull_back = jax.vjp(f, x, whh)
    return states, *pull_back(g)


def slow_operations(text):
    """Of long arrays: the writes inside XLA's small calls, and the copies inside any loop."""
    bodies = dict(re.findall(r"(?ms)^(%\S+) .*?\{$(.*?)^\}", text))

    def inside(name):
        called = bodies.keys() & set(re.findall(r"%[\w.-]+", bodies[name]))
        return bodies[name] + "".join(map(inside, called))

    small = "".join(map(inside, re.findall(r"to_apply=(%[\w.-]+), [^\n]*xla_cpu_small_call", text)))
    loops = "".join(bodies[name] for name in re.findall(r"body=(%[\w.-]+)", text))
    shapes = re.findall(r"\[([\d,]+)\]\S* dynamic-update-slice\(", small)
    shapes += re.findall(r"\[([\d,]+)\]\S* copy\(", loops)
    return [shape for shape in shapes if math.prod(map(int, shape.split(","))) >= 2500]


@pytest.mark.parametrize("shape", [(1, 2500, 1), (1, 2500, 24), (11, 2500, 2)])
@pytest.mark.parametrize("f", [indrnn, indrnn_parallel, by_fused_scan])
def test_no_step_pays_for_a_whole_array(f, shape):
    args, expected = gradient_example(shape)
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(functools.partial(both_passes, f)).lower(*args).compile()
    assert not slow_operations(compiled.as_text())
    for got, want in zip(compiled(*args), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())


def test_lax_scan_has_the_fault():
    (x, whh, _), _ = gradient_example((1, 2500, 8))
    with jax.default_device(jax.devices("cpu")[0]):
        assert slow_operations(jax.jit(indrnn_scan).lower(x, whh).compile().as_text())
