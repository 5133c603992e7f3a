"""Which kernel each device gets, and what that kernel lowers to."""

import functools
import sys
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from indrnn_kernels import indrnn, indrnn_pallas
from pallas_lab import current_device, lower_for
from pallas_lab.diagnosis.analysis.launches import cpu, describe, find_calls, trace
from pallas_lab.measure.reference import example
from pallas_scan import hardware, jaxprs

pytestmark = pytest.mark.each_jax
pytest.importorskip("absl")
OLD, NEW = (0, 10, 2), (0, 11, 2)


def shapes(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[-1:], jnp.float32)


def launches(f, *args):
    """(kernel, interpreted) for each launch."""
    return [(describe(*x).name, bool(x[0].params["interpret"])) for x in trace(f, *args)[1]]


@pytest.mark.parametrize(
    ("key", "version", "kernel"),
    [
        ("H100", OLD, "indrnn_mosaic_gpu"),
        ("H200", NEW, "indrnn_mosaic_gpu"),
        ("A100", NEW, "indrnn_mosaic_gpu"),
        ("L4", NEW, "indrnn_mosaic_gpu"),
        ("T4", NEW, "indrnn_mosaic_gpu"),
        ("v5e", OLD, "indrnn_mosaic_tpu"),
        ("cpu", NEW, "indrnn_cpu"),
    ],
)
def test_auto(simulate, key, version, kernel):
    simulate(key, version)
    assert launches(indrnn, *shapes(4, 128)) == [(kernel, key == "cpu")]


@pytest.mark.parametrize(
    ("key", "version", "reason"),
    [
        ("T4", OLD, "JAX 0.11 or newer"),
        ("A100", OLD, "Python 3.12"),
        ("V100", NEW, "T4 or newer"),
        ("MI300", NEW, "no compiler"),
    ],
)
def test_auto_falls_back_to_xla_with_one_warning(simulate, key, version, reason):
    simulate(key, version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert launches(indrnn, *shapes(4, 128)) == launches(indrnn, *shapes(5, 128)) == []
    assert [reason in str(w.message) for w in caught if w.category is RuntimeWarning] == [True]


def test_a_missing_back_end(simulate, monkeypatch):
    simulate("H100")
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.mosaic_gpu", None)
    with pytest.warns(RuntimeWarning, match="cannot import mosaic_gpu"):
        assert launches(indrnn, *shapes(4, 128)) == []
    with pytest.raises(ValueError, match="backend='mosaic_gpu' is not available"):
        launches(functools.partial(indrnn, backend="mosaic_gpu"), *shapes(4, 128))


def test_triton_is_no_back_end():
    with pytest.raises(ValueError, match=r"must be one of .*'mosaic_gpu'.*got 'triton'"):
        indrnn(*example((3, 7)), backend="triton")


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="older cards need JAX 0.11")
@pytest.mark.parametrize("key", hardware.GPUS)
def test_every_card_gets_mosaic_gpu(key):
    for f in (indrnn, indrnn_pallas):
        assert "custom_call @mosaic_gpu" in lower_for(key, f, *shapes(4, 128)).as_text()


def test_a_named_back_end_is_never_swapped(simulate):
    simulate("T4", OLD)
    named = functools.partial(indrnn, backend="mosaic_gpu")
    assert launches(named, *shapes(4, 128)) == [("indrnn_mosaic_gpu", True)]
    with pytest.raises(ValueError, match=r"interpret=False, but .* Tesla T4"):
        launches(functools.partial(named, interpret=False), *shapes(4, 128))


@pytest.mark.parametrize(
    "f", [indrnn, indrnn_pallas, functools.partial(indrnn, backend="mosaic_gpu")]
)
def test_a_cpu_says_that_it_cannot_run_natively(simulate, f):
    simulate("cpu")
    with pytest.raises(ValueError, match=r"interpret=False, but"):
        f(jnp.ones((2, 2)), jnp.ones(2), interpret=False)


@pytest.mark.parametrize(
    ("key", "shape", "block", "reason"),
    [
        ("A100", (1000, 1000), (1000, 1), None),
        ("A100", (1000, 1000), (1000, 4), None),
        ("A100", (1000, 1000), (1000, 1000), "of 128"),
        ("T4", (1000, 1000), (1000, 1), None),
        ("T4", (1000, 1000), (1000, 4), None),
        ("T4", (1000, 1000), (1000, 128), None),
        ("T4", (1000, 1000), (1000, 100), "a multiple of 128"),
        ("V100", (1000, 1000), (1000, 4), "T4 or newer"),
        ("v5e", (1000, 1000), (1000, 1), "multiples of"),
        ("v5e", (1000, 1000), (1000, 128), None),
        ("v5e", (9000, 128), (9000, 128), "on-chip memory"),
        ("cpu", (8, 128), (8, 128), "CPU"),
    ],
)
def test_first_kernel_is_interpreted_only_where_it_must_be(simulate, key, shape, block, reason):
    if key in ("T4", "A100") and jax.__version_info__ < NEW:
        pytest.skip("Mosaic GPU needs a newer JAX before Hopper")
    simulate(key)
    f = functools.partial(indrnn_pallas, block_shape=block)
    ((name, interpreted),) = launches(f, *shapes(*shape))
    assert "first_kernel" in name and interpreted == (reason is not None)
    why = current_device().why_interpreted(shape, block)
    assert why is None if reason is None else reason in why


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"device_kind": "NVIDIA X1", "compute_capability": "12.0"}, ("cuda", (12, 0))),
        ({"device_kind": "AMD Instinct", "compute_capability": "gfx942"}, ("rocm", ())),
        ({"device_kind": "NVIDIA A100-SXM4-40GB"}, ("cuda", (8, 0))),
        ({"device_kind": "Tesla T4"}, ("cuda", (7, 5))),
    ],
)
def test_reading_a_device(attributes, expected):
    device = hardware.describe(SimpleNamespace(platform="gpu", **attributes))
    assert (device.platform, device.capability) == expected


@pytest.mark.parametrize(
    ("target", "marker"),
    [
        ("H100", "mosaic_gpu"),
        ("v5e", "tpu_custom_call"),
    ],
)
def test_auto_follows_the_target_and_code_does_not_grow_with_time(target, marker):
    short, long = (
        lower_for(target, indrnn, *shapes(2, t, 1000)).as_text() for t in (1000, 100_008)
    )
    assert marker in short
    assert len(long) < 1.05 * len(short)


@pytest.mark.parametrize(
    ("name", "cores", "bandwidth"),
    [
        ("NVIDIA H200", 132, 4800),
        ("NVIDIA H100 80GB HBM3", 132, 3352),
        ("NVIDIA H100 PCIe", 114, 2000),
        ("NVIDIA A100-SXM4-40GB", 108, 1555),
        ("NVIDIA A100-SXM4-80GB", 108, 2039),
        ("NVIDIA L4", 58, 300),
        ("NVIDIA L40S", 142, 864),
        ("NVIDIA GeForce RTX 4090", 128, 1008),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 188, 1792),
    ],
)
def test_a_card_gets_its_own_figures(name, cores, bandwidth):
    device = hardware.describe(SimpleNamespace(platform="gpu", device_kind=name))
    assert (device.name, device.cores, device.gigabytes_per_second) == (name, cores, bandwidth)


def test_no_max_reaches_a_gpu():
    f = functools.partial(indrnn, backend="mosaic_gpu", activation=jax.nn.relu6)
    (call,) = find_calls(f, *shapes(2, 128))
    on_floats = {
        e.primitive.name
        for e in jaxprs.equations(call.body)
        if any(v.aval.dtype == jnp.float32 for v in e.outvars)
    }
    assert "select_n" in on_floats and not {"max", "min"} & on_floats


@pytest.mark.parametrize("seq_dim", [0, 1])
def test_cpu_path_makes_no_copy(seq_dim):
    x, whh = jax.device_put((np.ones((64, 64, 128), "f"), np.ones(128, "f")), cpu())
    with jax.default_device(cpu()):
        compiled = jax.jit(lambda x, whh: indrnn(x, whh, seq_dim=seq_dim)).lower(x, whh).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 10
