"""`lab.emulate` on other people's kernels: atomics, names, errors, and a project's CI."""

import shutil
import sysconfig

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_lab as lab
from pallas_lab import tensor_cores
from pallas_lab.compilers import jobs
from pallas_scan.children import run_python
from pallas_scan.hardware import DEVICES
from tests.cards.building import emulated, on
from tests.course.manual import examples
from tools import ROOT

pytestmark = [emulated, pytest.mark.usefixtures("in_this_process")]
LANE = plgpu.LoweringSemantics.Lane
ROWS, IDS = (
    np.random.default_rng(0).standard_normal((6, 128), np.float32),
    np.int32([1, 3, 1, 0, 7, 3]),
)


def launch(kernel, *args, out_type=(), programs=6, scratch=(), unsafe=False):
    return plgpu.kernel(
        lambda *refs: kernel(lax.axis_index("i"), *refs),
        out_type=out_type,
        grid=(programs,),
        grid_names=("i",),
        scratch_types=scratch,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=LANE, unsafe_no_auto_barriers=unsafe
        ),
    )(*args)


@on("T4 H100 B200", "A100")
def test_a_scatter_is_right_with_atomics_and_a_race_without(card):
    def atomic(i, rows_ref, ids_ref, table_ref):
        plgpu.atomic_add(table_ref.at[ids_ref[i]], rows_ref[i])

    def plain(i, rows_ref, ids_ref, table_ref):
        table_ref[ids_ref[i]] += rows_ref[i]

    table = jax.new_ref(jnp.ones((8, 128)))
    run = lab.emulate(card, lambda *args: launch(atomic, *args), ROWS, IDS, table)
    np.testing.assert_allclose(table[...], jnp.ones((8, 128)).at[IDS].add(ROWS), atol=1e-6)
    assert "floats to `table_ref` in no fixed order" in repr(run)
    with pytest.raises(lab.Fault, match=r"in `table_ref` what program \d loaded"):
        lab.emulate(card, lambda *args: launch(plain, *args), ROWS, IDS, table)


@on("T4", "H100")
def test_atomics_in_shared_memory(card):
    def kernel(i, x_ref, out_ref, best):
        best[...] = x_ref[0]
        pl.loop(1, 6)(lambda row: plgpu.atomic_max(best, x_ref[row], optimized=False))
        out_ref[...] = best[...]

    x, like, scratch = (
        np.int32(100 * ROWS),
        jax.ShapeDtypeStruct((128,), "int32"),
        [plgpu.SMEM((128,), "int32")],
    )
    run = lab.emulate(
        card, lambda x: launch(kernel, x, out_type=like, programs=1, scratch=scratch), x
    )
    np.testing.assert_array_equal(run.result, x.max(0))
    assert "no fixed order" not in repr(run)


@on("T4")
def test_a_fault_has_the_users_line_and_name_through_our_helpers_and_nested_scopes(card):
    def kernel(i, x_ref, out_ref):
        def harmless(spare):
            spare[...] = x_ref[0]

        def racy(padding, staging):
            tensor_cores.store(staging, x_ref[pl.ds(0, 2)].reshape(256))
            out_ref[...] = staging[pl.ds(128, 128)]

        pl.run_scoped(harmless, plgpu.SMEM((128,), jnp.float32))
        pl.run_scoped(lambda *both: racy(*both), *[plgpu.SMEM((256,), jnp.float32)] * 2)

    like = jax.ShapeDtypeStruct((128,), "float32")
    with pytest.raises(
        lab.Fault, match=r"`staging`.*test_users_kernels.py.*`tensor_cores.store"
    ) as caught:
        lab.emulate(card, lambda x: launch(kernel, x, out_type=like, programs=1, unsafe=True), ROWS)
    np.testing.assert_array_equal(caught.value.run.result, ROWS[1])
    assert list(caught.value.run.launches[0].arrays) == ["x_ref", "out_ref"]


@on("T4 B200")
def test_a_persistent_kernel_gets_the_cards_number_of_sms(card):
    def counts():
        asked = (
            jax.devices()[0].core_count,
            jax.sharding.get_abstract_mesh().abstract_device.num_cores,
        )
        return jnp.array(asked)

    assert lab.emulate(card, counts).result.tolist() == [DEVICES[card].cores] * 2
    assert not hasattr(jax.devices()[0], "core_count")


@on("T4")
def test_an_error_keeps_all_of_its_text(card):
    def f(x):
        raise ValueError(f"{'Long. ' * 90}\n\nThe real cause.")

    with pytest.raises(ValueError, match="The real cause"):
        lab.emulate(card, f, ROWS)
    assert "The real cause" in lab.compile_reports(card, {"f": f}, ROWS)["f"].refusal


@on("B200")
def test_a_b200s_own_tensor_cores_are_refused_by_name(card):
    from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as theirs

    config, x = theirs.TuningConfig(128, 128, 64, 2, collective=False), np.ones((128, 128), "f2")
    with pytest.raises(lab.emulation.Unsupported, match="B200's tensor cores"):
        lab.emulate(card, lambda a, b: theirs.matmul_kernel(a, b, config), x, x)


@on("T4")
def test_the_manuals_recipe_in_a_project_that_has_only_the_wheel(tmp_path):
    installed, project, source = (
        tmp_path / name for name in ("site-packages", "project", "source")
    )
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    pip = "-m", "pip", "--quiet"
    run_python(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    run_python(*pip, "install", "--no-deps", "--target", installed, *tmp_path.glob("*.whl"))
    project.mkdir()
    for text in examples(ROOT / "docs/emulator.md"):
        if text.startswith("# "):  # A file of the recipe starts with its name.
            (project / text.split()[1]).write_text(text)
    environment = {
        "PYTHONPATH": f"{installed}:{sysconfig.get_path('purelib')}",
        jobs.ENVIRONMENT: str(jobs.home()),
    }
    pytest_there = "-S", "-m", "pytest", "-q"  # -S skips the .pth file that installs the checkout.
    assert "3 passed" in run_python(*pytest_there, environment=environment, cwd=project)


@on("T4")
@pytest.mark.parametrize("kernel", ["argmax_kernel", "dropout_kernel"])
def test_the_manuals_ports_give_the_interpreters_values(card, kernel):
    (source,) = (text for text in examples(ROOT / "docs/porting.md") if kernel in text)
    exec(source, port := {})
    arguments = port.get("arguments") or (port["x"], port["columns"])
    found = lab.emulate(card, port["after"], *arguments).result
    np.testing.assert_allclose(found, port["after"](*arguments), rtol=1e-6)
