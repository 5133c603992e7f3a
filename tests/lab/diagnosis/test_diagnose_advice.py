"""The advice must fit the mistake and the back end."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_lab import diagnose, pallas_call
from pallas_scan.compat import jax_is_before, triton_by_default
from tests.lab.diagnosis.gallery import array, body, copy, tiled, whole
from tests.lab.diagnosis.gallery_pipelines import PIPELINES
from tests.lab.diagnosis.optional import NO_TRITON, TRITON, needs_triton

pytestmark = pytest.mark.each_jax
WITH_TRITON = pytest.mark.skipif(bool(NO_TRITON), reason="needs Triton")
OUTSIDE = np.ones((8, 128), "float32")


def said(f, args, target="tpu"):
    return " ".join(finding.message for finding in diagnose(f, *args, target=target))


def stores(value):
    def kernel(x_ref, o_ref):
        o_ref[...] = value(x_ref)

    return tiled(kernel)


def into_a_value(x_ref, o_ref):
    x_ref[...][0] = 1.0


def one_number(x_ref, o_ref):
    o_ref[0, 0] = x_ref[...].sum()


def on_mosaic_gpu(f, *shape):
    return plgpu.kernel(body(f), out_type=array(*shape)), (array(*shape),)


TWO_SPECS = pl.pallas_call(copy, array(8, 128), in_specs=[pl.BlockSpec()] * 2), (array(8, 128),)
MISTAKES = {
    "one more input": stores(lambda x: x[...] + OUTSIDE),
    "astype": stores(lambda x: x[...].astype("int32")),
    "Print the `.shape`": stores(lambda x: x[:3]),
    "A kernel returns nothing": tiled(lambda x_ref, o_ref: x_ref[...]),
    "Load from it first": stores(lambda x: x * x),
    "`x_ref[...]`": stores(jnp.tanh),
    "`jnp.where`": stores(lambda x: x[...] if pl.program_id(0) else 0.0),
    "`lax.fori_loop`": stores(lambda x: sum(x[...] for _ in range(pl.program_id(0)))),
    "`pl.ds(start, size)`": stores(lambda x: x[...][pl.program_id(0) :]),
    "Use `jnp`": stores(lambda x: np.tanh(x[...])),
    "Only a Ref can be stored to": tiled(into_a_value),
    "one block index for each axis": tiled(source=lambda i, j: (i,)),
    "one size for each axis": tiled(block=(8,), grid=(2, 2)),
    "one argument for each axis of the grid": tiled(source=lambda i: (i, 0)),
    "one Ref for each input": tiled(lambda x_ref: None),
    "one BlockSpec for each": TWO_SPECS,
    "return its carry": stores(lambda x: lax.fori_loop(0, 2, lambda _, c: c[0], x[...])),
    "inside the Ref": stores(lambda x: x[pl.ds(8, 8)]),
    "no compiler has seen": stores(lambda x: 1 // 0),
}


@pytest.mark.parametrize("fix", MISTAKES)
def test_an_error_while_tracing_comes_with_its_fix(fix):
    f, args = MISTAKES[fix]
    (finding,) = diagnose(f, *args, target="tpu")
    assert finding.kind == "unsupported"
    assert fix in finding.message


def test_the_line_is_the_readers_own():
    assert "`x_ref[...][0] = 1.0`" in said(*tiled(into_a_value))


def test_a_question_to_an_absent_device_is_no_fault():
    (finding,) = diagnose(lambda x: x * jax.devices()[0].tensor_cores, array(8))
    assert finding.kind == "unanalysed"


def test_a_pipeline_on_the_wrong_device():
    assert "give a TPU as the target" in said(*PIPELINES["tpu"][:2], "gpu")
    if not jax_is_before(0, 12):
        assert "Drop `out_specs`" in said(*PIPELINES["gpu"][:2], "A100")


@pytest.mark.parametrize(
    ("case", "target", "fitting", "unfitting"),
    [
        pytest.param(
            whole(copy, 8, 100, **TRITON), "A100", "powers of two", "128", marks=WITH_TRITON
        ),
        (on_mosaic_gpu(jnp.negative, 100), "H100", "multiple of 128", "powers of two"),
        (on_mosaic_gpu(lambda x: x @ x, 128, 128), "H100", "lab.mma", "at least 16"),
        (on_mosaic_gpu(lambda x: x - x.sum(0), 64, 128), "H100", "layout", "Triton"),
        (whole(copy, 8, 128, **TRITON), "T4", "lab.pallas_call", "cannot lower"),
        (whole(one_number, 1, 1), "tpu", "pltpu.SMEM", "simpler operations"),
    ],
)
def test_advice_fits_the_back_end(case, target, fitting, unfitting):
    advice = said(*case, target)
    assert fitting in advice
    assert unfitting not in advice


def test_a_kernel_with_no_grid_hears_of_no_programs():
    def kernel(x_ref, o_ref):
        o_ref[:4] = x_ref[:4]

    advice = said(*whole(kernel, 8, 128))
    assert "Every element needs a store" in advice
    assert "program" not in advice and "grid" not in advice


def test_a_refusal_of_no_one_operation_names_the_kernel():
    needs_triton()

    def with_a_computed_grid(x):
        return pl.pallas_call(copy, array(8), grid=(jnp.int32(1) + 0,), **TRITON)(x)

    advice = said(with_a_computed_grid, (array(8),), "A100")
    assert "cannot lower `copy`" in advice
    assert "None" not in advice


def test_no_advice_is_given_twice():
    f, args = tiled(shape=(20, 200), **TRITON)
    findings = [finding for finding in diagnose(f, *args) if finding.kind == "overhang"]
    assert ["pad the array" in finding.message for finding in findings] == [True, False]


def test_a_bare_pallas_call_is_refused_where_jax_has_no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    f, args = tiled()
    with triton_by_default():
        (finding,) = diagnose(f, *args, target="A100")
    assert finding.kind == "unsupported"
    assert "runs on no GPU" in finding.message and "`lab.pallas_call`" in finding.message


@pytest.mark.skipif(jax_is_before(0, 11), reason="a T4 needs JAX 0.11")
@pytest.mark.parametrize("f", [jax.nn.relu, lambda x: x.astype("int32").astype(x.dtype)])
def test_what_a_t4_cannot_assemble_is_found_unless_it_is_rewritten(f):
    by_hand, args = on_mosaic_gpu(f, 128)
    assert "`lab.pallas_call` rewrites it" in said(by_hand, args, "T4")
    assert not said(by_hand, args, "A100")
    assert not said(pallas_call(body(f), array(128)), args, "T4")


def test_a_negative_index_is_a_fault_only_where_nothing_wraps_it():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[-1]

    args = (array(2, 128),)
    assert "[-1, 0:128]`, but" in said(plgpu.kernel(kernel, out_type=array(128)), args, "H100")
    assert not said(pallas_call(kernel, array(128)), args, "H100")
