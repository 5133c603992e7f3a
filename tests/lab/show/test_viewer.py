import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from matplotlib.figure import Figure

from pallas_lab import diagnose, expect_error, show_blocks
from pallas_lab.diagnosis.analysis.launches import find_calls
from pallas_lab.show import display, viewer
from tests.lab.diagnosis.gallery import GALLERY, array, tiled
from tests.lab.diagnosis.gallery_pipelines import PIPELINES, on_a_gpu
from tools import legibility


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("copy", "o_ref (16, 256): blocks of (8, 128)\n"),
        ("squeezed", "o_ref (3, 8, 128): blocks of (None, 8, 128), as written\n"),
        ("vmap", "grid (3, 2, 2), 12 programs"),
        ("vector", "o_ref (4096,): blocks of (128,)\n"),
        ("offsets", "x_ref (16, 256): blocks of (8, 128); out of bounds: 2 blocks"),
        ("floor grid", "gap: 1,952 elements"),
        ("ragged", "overhang: 4 blocks"),
        ("accumulate", "collision: 2,048 elements"),
        ("own row", "o_ref (8, 128): whole array, as written\n"),
        ("too few rows", "as written; gap: 128 elements"),
        ("index from data", "o_ref (8, 128): whole array\n"),
    ],
)
def test_summary(name, line, capsys):
    f, args, *_ = GALLERY[name]
    show_blocks(f, *args)
    assert line in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "target", "collides"),
    [
        ("accumulate", "tpu", False),
        ("accumulate", "A100", True),
        ("accumulate in scratch", None, False),
        ("accumulate in parallel", "v6e", True),
        ("revisit", "tpu", True),
    ],
)
def test_programs_may_take_turns_on_a_tpu(name, target, collides, capsys):
    f, args, *_ = GALLERY[name]
    show_blocks(f, *args, target=target)
    assert ("collision" in capsys.readouterr().out) == collides


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("tpu accumulate", "o_ref (24, 128): pipelined blocks of (8, 128)\n"),
        ("tpu short grid", "o_ref (20, 256): pipelined blocks of (8, 128); gap: 1,024 elements"),
        ("gpu bands shared", "(8, 128); gap: 2,048 elements; collision: 2,048 elements"),
    ],
)
def test_pipelines_are_drawn_with_no_target(name, line, capsys):
    f, args, *_ = PIPELINES[name]
    show_blocks(f, *args)
    assert line in capsys.readouterr().out


def test_the_blocks_of_a_pipeline_are_numbered_as_they_are_copied():
    f, args, _ = on_a_gpu(source=lambda i, j: (2 - i, j))
    (call,) = find_calls(f, *args)
    texts = viewer.figure(call, viewer.views(call)).axes[0].texts
    by_rows = sorted(texts, key=lambda text: text.get_position()[::-1])
    assert [text.get_text() for text in by_rows] == ["5th", "6th", "3rd", "4th", "1st", "2nd"]


def test_one_program_is_outlined_in_every_operand():
    f, args = tiled(source=lambda i, j: (1 - i, j))
    (call,) = find_calls(f, *args)
    figure = viewer.figure(call, viewer.views(call), viewer._number(call, (0, 1)))
    outlined = [
        [p.get_xy() for p in axes.patches if p.get_linewidth() == 2] for axes in figure.axes
    ]
    assert outlined == [[(128, 8)], [(128, 0)]]


def test_a_large_grid_is_one_image_and_still_counts_its_gap():
    f, args = tiled(shape=(4000, 4000), block=(8, 8), grid=(500, 499))
    (call,) = find_calls(f, *args)
    figure = viewer.figure(call, viewer.views(call))
    assert [(len(axes.images), len(axes.patches) < 5) for axes in figure.axes] == [(1, True)] * 2
    assert figure.axes[1].get_xlabel() == "gap: 32,000 elements"


def test_bad_arguments(capsys):
    f, args = tiled()
    for program in ((2, 0), 1, "first"):
        with pytest.raises(ValueError, match=r"position in the grid \(2, 2\)"):
            show_blocks(f, *args, program=program)
    with pytest.raises(ValueError, match="launches no Pallas kernel"):
        show_blocks(jnp.tanh, array(3))
    f, args = tiled(grid=(10**4, 10**4))
    show_blocks(f, *args)
    assert "Cannot draw copy: the grid has 100,000,000 programs" in capsys.readouterr().out


def test_the_slider_redraws(monkeypatch):
    pytest.importorskip("ipywidgets")
    shown = []
    monkeypatch.delenv(display.STATIC, raising=False)
    monkeypatch.setattr(display, "in_notebook", lambda: True)
    monkeypatch.setattr("IPython.display.display", lambda thing, **_: shown.append(thing))

    def draw(i):
        return {"image/png": f"picture{i}", "text/plain": '"quoted"'}

    display.slider("program", 4, None, draw, lambda i: f"#{i}")
    frame, row = shown[0].children
    control, readout = row.children
    control.value = 3
    assert readout.value == "#3" and "picture3" in frame.value
    control.value = -1
    assert readout.value == "all" and "pictureNone" in frame.value
    assert 'alt="&quot;quoted&quot;"' in frame.value


def test_expect_error_fails_unless_that_error_happens(capsys):
    with expect_error(ValueError, "bad"):
        raise ValueError("bad kernel at /some/where.py:3")
    assert capsys.readouterr().out == "ValueError: bad kernel\n"
    with pytest.raises(AssertionError, match="expected to fail"), expect_error(ValueError):
        pass
    with pytest.raises(ValueError, match="other"), expect_error(ValueError, "bad"):
        raise ValueError("other")


def gather(order, x, scatter=False):
    plain = pl.BlockSpec((8, 128), lambda i, table: (i, 0))
    chosen = pl.BlockSpec((8, 128), lambda i, table: (jnp.maximum(table[i], 0), 0))
    source, target = (plain, chosen) if scatter else (chosen, plain)

    def kernel(table_ref, x_ref, out_ref):
        @pl.when(table_ref[pl.program_id(0)] >= 0)
        def _():
            out_ref[...] = x_ref[...]

    spec = pltpu.PrefetchScalarGridSpec(1, (len(order),), [source], target)
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid_spec=spec)(order, x)


def test_blocks_that_data_chooses(capsys):
    x, keys = jax.ShapeDtypeStruct((24, 128), "float32"), np.float32([5, 9, 1])
    f = jax.jit(lambda keys, x: gather(jnp.argsort(keys), x))
    (call,) = find_calls(f, keys, x)
    assert call.starts(call.operands[0])[:, 0].tolist() == [16, 0, 8]
    show_blocks(f, jax.ShapeDtypeStruct((3,), "float32"), x)
    assert "values are not given" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("order", "scatter", "kinds"),
    [
        ([2, 0, 1], True, set()),
        ([2, 0, 2], True, {"gap", "race"}),
        ([0, 1, 3], False, {"out_of_bounds"}),
        ([0, -1, 2], False, {"gap"}),
    ],
)
def test_data_dependent_faults_are_found_but_never_ruled_out(order, scatter, kinds):
    x = jax.ShapeDtypeStruct((24, 128), "float32")
    findings = diagnose(gather, np.int32(order), x, scatter, target="tpu")
    assert {finding.kind for finding in findings} == kinds | {"unanalysed"}


@pytest.mark.parametrize("name", ["accumulate", "floor grid", "offsets", "triangle", "crowded"])
def test_no_text_is_drawn_over_other_text(name):
    crowded = pl.pallas_call(lambda o_ref: o_ref.at[:1].set(jnp.ones(1)), array(8), grid=(8,))
    f, args, *_ = (crowded, ()) if name == "crowded" else GALLERY[name]
    with legibility.overlaps() as found:
        show_blocks(f, *args)
    assert not found


def test_overlapping_text_is_noticed():
    figure = Figure()
    for x, text in [(0.1, "one"), (0.11, "two"), (0.5, "three")]:
        figure.text(x, 0.5, text)
    with legibility.overlaps() as found:
        display.picture(figure, "")
    assert found == ["'one' overlaps 'two'"]


def test_a_label_is_on_the_part_of_its_block_that_no_other_covers():
    def kernel(o_ref):
        o_ref[pl.ds(jnp.minimum(128 * pl.program_id(0), 172), 128)] = jnp.ones(128)

    (call,) = find_calls(pl.pallas_call(kernel, array(300), grid=(3,)))
    (axes,) = viewer.figure(call, viewer.views(call)).axes
    assert {t.get_text(): t.get_position()[0] for t in axes.texts} == {"0": 64, "1": 150, "2": 278}


@pytest.mark.parametrize(
    ("index_map", "said"),
    [
        (lambda: (0, 0), "An index map takes one"),
        (lambda i: i, "An index map returns one"),
        (lambda i: (i, 0, 0), "An index map returns one"),
        (lambda i: (i / 2, 0), "Divide with `//`"),
        (lambda i: (i[0], 0), "IndexError"),
        (lambda i: (i, 1 // 0), "ZeroDivisionError"),
        (lambda i: (0 if i else 1, 0), "jnp.where"),
    ],
)
def test_a_malformed_index_map_gets_a_short_answer(index_map, said):
    def f(x):
        spec = pl.BlockSpec((8, 128), index_map)
        return pl.pallas_call(lambda *refs: None, x, grid=(2,), in_specs=[spec])(x)

    with pytest.raises((TypeError, ValueError), match=said) as caught:
        show_blocks(f, np.ones((16, 128), np.float32))
    assert len("".join(traceback.format_exception(caught.value))) < 1500
