"""Any elementwise function is an activation, with its parameters as they are at the call."""

import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from indrnn_kernels import Config, indrnn, indrnn_pallas, indrnn_scan
from pallas_lab import lower_for
from pallas_lab.measure.reference import example
from tests.marks import A100
from tools import ROOT

ACTIVATIONS = runpy.run_path(str(ROOT / "tests/scan/steps.py"))["activations"]()
HARDEST = ("softplus", "mish", "elu", "selu", "exact gelu")  # Some back end lacks a part of each.
NAMES = [n if n in HARDEST else pytest.param(n, marks=pytest.mark.full) for n in ACTIVATIONS]
X, WHH = -np.ones((1, 1), "float32"), np.ones(1, "float32")


@pytest.mark.parametrize("f", [indrnn, indrnn_pallas, indrnn_scan])
def test_an_activation_is_used_as_it_is_now(f):
    def leaky(z):
        return jax.nn.leaky_relu(z, slope)

    for slope in (0.1, 0.5, 0.9):
        assert f(X, WHH, activation=leaky).item() == pytest.approx(-slope)


@pytest.mark.parametrize("backend", ["auto", "mosaic_gpu", "mosaic_tpu", "xla"])
def test_an_activation_may_have_a_learned_parameter(backend):
    def loss(f, slope, x, whh):
        return (f(x, whh, activation=lambda z: jax.nn.leaky_relu(z, slope)) ** 2).sum()

    ours, theirs = (
        jax.jit(jax.grad(functools.partial(loss, f)))(0.25, *example((3, 7, 130)))
        for f in (functools.partial(indrnn, backend=backend), indrnn_scan)
    )
    np.testing.assert_allclose(ours, theirs, 1e-4)


def test_a_module_or_a_fresh_lambda_compiles_once(caplog):
    eqx = pytest.importorskip("equinox")
    fresh = [lambda slope: eqx.nn.PReLU(slope), lambda _: lambda z: jnp.where(z > 0, z, z / 2)]
    for make, first in zip(fresh, (-0.25, -0.5), strict=True):
        assert indrnn(X, WHH, activation=make(0.25)).item() == first
        activation = make(0.5)
        with jax.log_compiles():
            assert indrnn(X, WHH, activation=activation).item() == -0.5
    assert "Compiling" not in caplog.text
    gradient = jax.grad(lambda module: indrnn(X, WHH, activation=module).sum())(eqx.nn.PReLU())
    assert gradient.negative_slope == -1


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("target", ["H100", A100, "v5e"])
@pytest.mark.parametrize("name", NAMES)
def test_jaxs_activations_become_kernels_both_ways(name, target):
    def total(x, whh):
        return indrnn(x, whh, activation=ACTIVATIONS[name], config=Config(ahead=1)).sum()

    text = lower_for(target, jax.grad(total), *example((3, 19, 256))).as_text()
    assert text.count("stablehlo.custom_call") == 2


def test_forward_mode_points_to_xla():
    with pytest.raises(TypeError, match="backend='xla'"):
        jax.jvp(lambda whh: indrnn(X, whh), (WHH,), (WHH,))
