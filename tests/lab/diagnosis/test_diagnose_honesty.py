"""`diagnose` calls nothing sound that it has not followed, and blames only what it is sure of."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_lab as lab

pytestmark = pytest.mark.each_jax
X = jax.ShapeDtypeStruct((300,), jnp.float32)


def on_a_gpu(kernel, programs=1, scratch=(), **params):
    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, **params)
    options = {"grid": (programs,), "grid_names": ("i",), "scratch_types": scratch}
    return lambda x: plgpu.kernel(kernel, out_type=x.aval, compiler_params=params, **options)(x)


def found(f, *args, target="H100"):
    return " ".join(f"{x.kind}: {x.message}" for x in lab.diagnose(f, *args, target=target))


def test_with_the_barriers_off_a_load_of_what_was_stored_is_left_to_the_emulator():
    def kernel(x_ref, out_ref, tile_ref):
        tile_ref[...] = x_ref[...]
        out_ref[...] = tile_ref[...]

    x, tile = np.ones(256, "f4"), [plgpu.SMEM((256,), jnp.float32)]
    assert not found(on_a_gpu(kernel, scratch=tile), x)
    said = found(on_a_gpu(kernel, scratch=tile, unsafe_no_auto_barriers=True), x)
    assert said.startswith("unanalysed") and "barriers off" in said and "lab.emulate" in said


def test_a_store_through_indices_with_repeats_leaves_a_gap():
    def kernel(x_ref, out_ref):
        out_ref[jnp.where(jnp.arange(4) == 1, 0, jnp.arange(4))] = x_ref[...]

    x = np.ones((4, 128), "f4")
    assert "gap: Nothing writes 128 of" in found(pl.pallas_call(kernel, x), x)


@pytest.mark.parametrize(
    ("value", "last", "verdict"),
    [
        (lambda x, old: 2 * x, 172, ""),
        (lambda x, old: x - x.sum(), 172, "unanalysed"),  # Only running it can tell.
        (lambda x, old: x + old[...], 172, "race"),
        (lambda x, old: x - x.sum(), 128, "race"),
    ],
)
def test_a_block_that_slides_back(value, last, verdict):
    def kernel(x_ref, out_ref):
        block = pl.ds(jnp.minimum(128 * lax.axis_index("i"), last), 128)
        out_ref[block] = value(x_ref[block], out_ref.at[block])

    kinds = {finding.kind for finding in lab.diagnose(on_a_gpu(kernel, 3), X)} - {"gap"}
    assert kinds == ({verdict} - {""})


def test_a_float_index_is_called_that():
    def kernel(x_ref, out_ref):
        out_ref[pl.ds(0, 128)] = x_ref[pl.ds(lax.axis_index("i") / 2, 128)]

    said = found(on_a_gpu(kernel), X)
    assert "`//`" in said and "from memory" not in said


def test_a_body_in_place_of_its_launch_is_called_that():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    assert "is a kernel's body" in found(kernel, X)
    with pytest.raises(TypeError, match="is a kernel's body"):
        lab.show_blocks(kernel, X)


def test_a_picture_says_when_the_function_asks_for_the_real_device(capsys):
    lab.show_blocks(lambda x: jax.devices()[0].core_count, X)
    assert "asks the real device" in capsys.readouterr().out


def test_a_shard_map_over_cpus_hides_whether_a_launch_is_native():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:1]), ("all",))
    x = np.ones((5, 128), "f4")
    copy = lab.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...]), x)
    f = jax.shard_map(copy, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    assert [finding.kind for finding in lab.diagnose(f, x)] == ["unanalysed"]


@pytest.mark.parametrize(
    ("rows", "width", "fits"), [(1, 50_304, False), (3, 12_288, False), (2, 12_288, True)]
)
def test_rows_that_wait_for_a_reduction_must_fit_a_programs_registers(rows, width, fits):
    def kernel(x_ref, out_ref):
        held = [x_ref[i] for i in range(rows)]
        total = held[0].sum()
        for i, row in enumerate(held):
            out_ref[i] = row / total

    x = jax.ShapeDtypeStruct((rows, width), "float32")
    findings = lab.diagnose(lab.pallas_call(kernel, x), x, target="H100")
    assert [finding.kind for finding in findings] == ([] if fits else ["too_large"])
