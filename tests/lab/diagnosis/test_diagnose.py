import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from indrnn_kernels import indrnn, indrnn_pallas
from pallas_lab import diagnose
from pallas_lab.diagnosis.analysis import footprint
from pallas_lab.diagnosis.analysis.boxes import Boxes, Cover, volume
from pallas_scan import compat
from tests.lab.diagnosis.gallery import GALLERY, array, copy, kinds, tiled
from tests.lab.diagnosis.optional import NO_TRITON

pytestmark = pytest.mark.each_jax


@pytest.fixture(autouse=True)
def _triton():
    """These kernels name no back end, and their GPU verdicts are Triton's."""
    with compat.triton_by_default():
        yield


@pytest.mark.parametrize("name", GALLERY)
def test_gallery(name):
    f, args, on_gpu, on_tpu = GALLERY[name]
    tritons_own = {"unsupported", "illegal_block"} if NO_TRITON else set()
    assert kinds(f, *args, target="gpu") - tritons_own == set(on_gpu.split()) - tritons_own
    assert kinds(f, *args, target="tpu") == set(on_tpu.split())


@pytest.mark.parametrize(
    ("name", "target", "words"),
    [
        ("offsets", "gpu", ["`x_ref`", "(1, 0) and (1, 1)", "block indices"]),
        ("floor grid", "tpu", ["`o_ref`", "1,952 of the 4,000", "pl.cdiv"]),
        ("unmasked load", "gpu", ["`x_ref`", "(0, 1)", "pad the array"]),
        ("chain", "gpu", ["`o_ref`", "written by program 0 and read by program 1"]),
        ("revisit", "tpu", ["`o_ref`", "(0, 0) and (1, 0)", "last in the grid"]),
        ("step -1", "gpu", ["reads `x_ref[-1, 0:128]`", "carry"]),
        ("narrow", "tpu", ["`x_ref`", "(8, 4)", "(8, 128)"]),
        ("too long", "tpu", ["`x_ref`", "17.6 MiB"]),
        ("scan", "tpu", ["`scan`", "fori_loop"]),
        ("sort", "tpu", ["`sort`", "outside the kernel"]),
    ],
)
def test_messages_name_the_operand_the_programs_and_the_fix(name, target, words):
    f, args, *_ = GALLERY[name]
    findings = diagnose(f, *args, target=target)
    assert [word for word in words if word not in findings[0].message] == []
    assert repr(findings).startswith(f"{findings[0].kind}: ")
    assert findings[0].message in findings._repr_markdown_()


@pytest.mark.parametrize(
    ("f", "target"),
    [
        (indrnn, "gpu"),
        (indrnn, "tpu"),
        (functools.partial(indrnn, backend="mosaic_gpu"), "gpu"),
        (indrnn_pallas, "gpu"),
        (functools.partial(indrnn_pallas, block_shape=(1, 150, 128)), "tpu"),
    ],
)
def test_no_false_alarm_on_our_own_kernels(f, target):
    pytest.importorskip("absl")
    assert diagnose(f, array(3, 150, 300), array(300), target=target) == []


@pytest.mark.parametrize(
    ("programs", "stride", "verdict"),
    [(2, 72, "unanalysed"), (3, 36, "race")],
    ids=["the last block slides back", "every block overlaps"],
)
@pytest.mark.parametrize(
    ("store", "equal"),
    [
        (lambda x, i, mine: x[0, mine], True),
        (lambda x, i, mine: x[0, mine] + i, False),
        (lambda x, i, mine: x[i % 2, mine], False),
        (lambda x, i, mine: x[0, pl.ds(0, 128)], False),
        (lambda x, i, mine: x[0, mine] - x[0, mine].sum(), False),
    ],
)
def test_overlapping_writes_are_harmless_only_if_provably_equal(
    store, equal, programs, stride, verdict
):
    plgpu = pytest.importorskip("jax.experimental.pallas.mosaic_gpu")

    def kernel(x_ref, o_ref):
        i = lax.axis_index("i")
        mine = pl.ds(stride * i, 128)
        o_ref[mine] = store(x_ref, i, mine)

    f = plgpu.kernel(kernel, out_type=array(200), grid=(programs,), grid_names=("i",))
    assert kinds(f, array(2, 200)) - {"unsupported"} == (set() if equal else {verdict})
    assert "unsupported" in kinds(f, array(2, 200), target="tpu")


@pytest.mark.parametrize("seed", range(15))
def test_random_index_maps_against_brute_force(seed):
    rng = np.random.default_rng(seed)
    grid, shape = tuple(map(int, rng.integers(1, 4, 2))), (int(rng.integers(9, 25)), 256)
    m = rng.integers(0, 2, (2, 2)).tolist()

    def to(i, j):
        return m[0][0] * i + m[0][1] * j, m[1][0] * i + m[1][1] * j

    canvas, expected = np.zeros((64, 1024), int), set()
    for program in np.ndindex(grid):
        row, column = np.multiply(to(*program), (8, 128))
        canvas[row : row + 8, column : column + 128] += 1
        if row >= shape[0] or column >= shape[1]:
            expected.add("out_of_bounds")
        elif row + 8 > shape[0]:
            expected.add("overhang")
    inside = canvas[: shape[0], : shape[1]]
    expected |= {
        kind for kind, found in (("gap", inside == 0), ("race", inside > 1)) if found.any()
    }
    f, args = tiled(shape=shape, grid=grid, to=to, source=lambda i, j: (0, 0))
    assert kinds(f, *args) == expected


@pytest.mark.parametrize("seed", range(20))
def test_cover_against_painting(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 7, seed % 3 + 1))
    low = rng.integers(-1, 6, (9, len(shape)))
    boxes = Boxes(rng.integers(0, 3, 9), low, low + rng.integers(1, 4, low.shape))
    painted = np.zeros((3, *shape), bool)
    for program, a, b in zip(boxes.program, boxes.low, boxes.high, strict=True):
        painted[program, *map(slice, a.clip(0), b)] = True
    for version in (boxes, boxes.merged()):
        cover = Cover(version, shape)
        assert volume(cover.cells(cover.count == 0)) == (painted.sum(0) == 0).sum()
        assert volume(cover.cells(cover.shared)) == (painted.sum(0) > 1).sum()


def test_what_cannot_be_analysed_is_never_called_sound(monkeypatch):
    assert kinds(jnp.tanh, array(8)) == {"unanalysed"}
    spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(2,),
        in_specs=[pl.BlockSpec((8, 128), lambda i, order: (order[i], 0))],
        out_specs=pl.BlockSpec((8, 128), lambda i, order: (i, 0)),
    )
    f = pl.pallas_call(lambda order, x, o: copy(x, o), array(16, 128), grid_spec=spec)
    (finding,) = diagnose(f, array(2, dtype=jnp.int32), array(16, 128), target="tpu")
    assert finding.kind == "unanalysed" and "`x`" in finding.message

    monkeypatch.setattr(footprint, "MAX_ACCESSES", 1)
    f, args, *_ = GALLERY["floor grid"]
    assert kinds(f, *args) == {"unanalysed", "gap"}


def test_every_kernel_of_a_function_is_examined():
    (sound, args), (floored, _) = tiled(), tiled(grid=(1, 2))
    f = jax.jit(lambda x: lax.fori_loop(0, 2, lambda _, x: floored(x), sound(x)))
    (finding,) = diagnose(f, *args, target="tpu")
    assert finding.message.startswith("Kernel 2 of 2")


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"target must be .*'gpu'.*'tpu'.*got 'cpu'"):
        diagnose(jnp.tanh, array(8), target="cpu")
    with pytest.raises(TypeError, match="f must be a function"):
        diagnose(np.ones(2))
