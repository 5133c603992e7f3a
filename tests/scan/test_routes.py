"""`lab.pallas_call`: its route on each device, the translation for Mosaic GPU, and refusals."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import pallas_lab as lab
from pallas_lab.diagnosis.analysis.launches import cpu
from pallas_scan import compat, routes
from pallas_scan.backends import BACKENDS
from pallas_scan.hardware import DEVICES, device_for
from pallas_scan.plan import Refused
from pallas_scan.steps.portable import portable
from tests.lab.diagnosis.optional import pltriton
from tests.marks import A100, needs_new_jax
from tests.scan import bodies

pytestmark = pytest.mark.each_jax
pytest.importorskip("absl")
OLDER_CARDS = ("T4", "L4", "A100", "A10G", "L40S", "RTX 3090")
MARKERS = {"mosaic_gpu": "mosaic_gpu", "mosaic_tpu": "tpu_custom_call"}
X, Y = np.random.default_rng(0).standard_normal((2, 16, 256), np.float32)
TILE = pl.BlockSpec((8, 128), lambda i, j: (i, j))


def like(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def double(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]


def tiled(kernel=double, out_shape=X, **changes):
    options = {"grid": (2, 2), "in_specs": [TILE], "out_specs": TILE} | changes
    return lab.pallas_call(kernel, like(*out_shape.shape), **options)


def compilers_in(lowered):
    calls = [line for line in lowered.as_text().splitlines() if "custom_call @" in line]
    targets = [line.split("custom_call @")[1].split("(")[0] for line in calls]
    return [name for target in targets for name, marker in MARKERS.items() if marker in target]


@pytest.mark.parametrize(
    ("key", "without", "route"),
    [
        *(pytest.param(key, "", "mosaic_gpu", marks=needs_new_jax) for key in OLDER_CARDS),
        ("H100", "", "mosaic_gpu"),
        ("RTX 5090", "", "mosaic_gpu"),
        ("v5e", "", "mosaic_tpu"),
        ("v6e", "mosaic_gpu", "mosaic_tpu"),
    ],
)
def test_the_route_on_each_device(simulate, capsys, key, without, route):
    simulate(key, without=without)
    assert lab.current_device().route == route
    assert compilers_in(lab.lower_for(device_for(), tiled(), X)) == [route]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("key", "without", "said"),
    [
        ("cpu", "", None),
        ("V100", "", "needs a T4 or newer"),
        ("MI300", "", "no compiler for AMD"),
        ("H100", "mosaic_gpu", "turns mosaic_gpu off"),
    ],
)
def test_a_device_with_no_route_interprets(simulate, capsys, key, without, said):
    simulate(key, without=without)
    assert lab.current_device().route is None
    np.testing.assert_array_equal(tiled()(X), 2 * X)
    printed = capsys.readouterr().out
    assert said in printed if said else printed == ""


@pytest.mark.parametrize(
    ("key", "module", "route"),
    [
        ("H100", "tpu", "mosaic_gpu"),
        ("v5e", "mosaic_gpu", "mosaic_tpu"),
    ],
)
def test_another_compilers_parameters_are_left_out(key, module, route):
    params = compat.pallas_module(module).CompilerParams()
    assert compilers_in(lab.lower_for(key, tiled(compiler_params=params), X)) == [route]


def test_tritons_parameters_are_left_out_too():
    call = tiled(compiler_params=pltriton.CompilerParams(num_warps=4))
    assert compilers_in(lab.lower_for("H100", call, X)) == ["mosaic_gpu"]


def test_interpret_is_obeyed_on_an_accelerator(simulate):
    simulate("H100")
    np.testing.assert_array_equal(tiled(interpret=True)(X), 2 * X)


def sum_and_difference(x_ref, y_ref, sum_ref, difference_ref):
    sum_ref[...] = x_ref[...] + y_ref[...]
    difference_ref[...] = x_ref[...] - y_ref[...]


def on_dicts(refs, outs):
    sum_and_difference(refs["x"], refs["y"], outs["sum"], outs["difference"])


def on_a_pair(pair, out_ref):
    out_ref[...] = pair[0][...] - pair[1][...]


def add_position(x_ref, out_ref):
    position = pl.program_id(0) * pl.num_programs(1) + pl.program_id(1)
    out_ref[...] = x_ref[...] + position.astype(jnp.float32)


def blocks(source, target=TILE, grid=(2, 2)):
    return {"grid": grid, "in_specs": source, "out_specs": target}


def row(size):
    return pl.BlockSpec((size, 256), lambda i: (i, 0))


UPSIDE_DOWN = pl.BlockSpec((8, 128), lambda i, j: (1 - i, j))
Y_UPSIDE_DOWN = np.roll(Y, 8, 0)
OUT = like(16, 256)
# name -> kernel, out_shape, options, arguments, and the answer from NumPy
TRANSLATED = {
    "no grid": (double, like(2, 128), {}, (X[:2, :128],), 2 * X[:2, :128]),
    "index map": (double, OUT, blocks([UPSIDE_DOWN]), (Y,), 2 * Y_UPSIDE_DOWN),
    "None squeezes": (double, like(3, 256), blocks([row(None)], row(None), 3), (X,), 2 * X[:3]),
    "pl.Squeezed": (
        double, like(3, 256), blocks([row(pl.Squeezed())], row(None), 3), (X,), 2 * X[:3],
    ),
    "pl.Blocked": (double, OUT, blocks([row(pl.Blocked(8))], row(8), (2,)), (X,), 2 * X),
    "no index map": (
        double, OUT, blocks([pl.BlockSpec((8, 128))]), (X,), np.tile(2 * X[:8, :128], (2, 2)),
    ),
    "whole array": (
        double, OUT, blocks([pl.BlockSpec()]), (X[:8, :128],), np.tile(2 * X[:8, :128], (2, 2)),
    ),
    "program ids": (
        add_position, OUT, blocks([TILE]), (X,),
        X + np.kron(np.float32([[0, 1], [2, 3]]), np.ones((8, 128), "f")),
    ),
    "two outputs": (
        sum_and_difference, (OUT, OUT), blocks([TILE, UPSIDE_DOWN], (TILE, TILE)), (X, Y),
        (X + Y_UPSIDE_DOWN, X - Y_UPSIDE_DOWN),
    ),
    "a list of outputs": (
        sum_and_difference, [OUT, OUT], blocks([TILE, TILE], [TILE, UPSIDE_DOWN]), (X, Y),
        (X + Y, np.roll(X - Y, 8, 0)),
    ),
    "dicts": (
        on_dicts, {"sum": OUT, "difference": OUT},
        blocks([{"x": TILE, "y": UPSIDE_DOWN}], {"sum": TILE, "difference": TILE}),
        ({"x": X, "y": Y},), {"sum": X + Y_UPSIDE_DOWN, "difference": X - Y_UPSIDE_DOWN},
    ),
    "a pair": (on_a_pair, OUT, blocks([(TILE, UPSIDE_DOWN)]), ((X, Y),), X - Y_UPSIDE_DOWN),
}  # fmt: skip


@pytest.mark.parametrize("name", TRANSLATED)
def test_the_translation_for_mosaic_gpu_gives_right_values(monkeypatch, name):
    """It must lower for the GPU, and then its body is run by Mosaic GPU's interpreter."""
    kernel, out_shape, options, args, expected = TRANSLATED[name]
    plgpu, made = compat.pallas_module("mosaic_gpu"), []
    real = plgpu.kernel

    def remembered(body, **keywords):
        made.append(functools.partial(real, body, **keywords))
        return made[-1]()

    monkeypatch.setattr(plgpu, "kernel", remembered)
    call = lab.pallas_call(kernel, out_shape, **options)
    assert compilers_in(lab.lower_for("H100", call, *args)) == ["mosaic_gpu"]
    with jax.default_device(cpu()):
        results = made[-1](interpret=compat.gpu_interpreter())(*args)
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(got, want)


def applying(f):
    def kernel(x_ref, out_ref):
        out_ref[...] = f(x_ref[...])

    return kernel


def whole(f, x, answer, **options):
    return lab.pallas_call(applying(f), like(*answer.shape), **options), x, answer


def masked(x_ref, out_ref):
    mask = jnp.arange(128) < 100
    out_ref[...] = pltriton.load(x_ref, mask=mask, other=0)


SQUARE, LINE = X[:, :16], X[0, :128]
ELEMENTS = pl.BlockSpec((pl.Element(8), pl.Element(128)), lambda i, j: (8 * i, 128 * j))
# the rule -> function, argument, and the answer from NumPy
REFUSED = {
    "no `jnp.dot`": whole(lambda x: x @ x, SQUARE, SQUARE @ SQUARE),
    "a multiple of 128, not shape (100,)": whole(jnp.negative, X[0, :100], -X[0, :100]),
    "not one axis of it": whole(lambda x: x.sum(0), X, X.sum(0)),
    "`input_output_aliases` has no counterpart": whole(
        jnp.negative, LINE, -LINE, input_output_aliases={0: 0}
    ),
    "cannot lower it": whole(jnp.cumsum, LINE, np.cumsum(LINE)),
    "hang over an array of (16, 200)": (tiled(out_shape=X[:, :200]), X[:, :200], 2 * X[:, :200]),
    "only blocks of fixed sizes": (tiled(in_specs=[ELEMENTS]), X, 2 * X),
    "masked loads and stores": (
        lab.pallas_call(masked, like(128)), LINE, np.where(np.arange(128) < 100, LINE, 0),
    ),
}  # fmt: skip


def check_refusal(capsys, device, rule, f, x, answer):
    np.testing.assert_allclose(f(x), answer, 1e-5, 1e-5)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"Interpreted on {DEVICES[device].name}: ") and rule in line
    assert line.endswith(".") and ". " not in line


@pytest.mark.parametrize("rule", REFUSED)
def test_a_refusal_names_its_rule_and_interprets(simulate, capsys, rule):
    simulate("H100")
    check_refusal(capsys, "H100", rule, *REFUSED[rule])


@pytest.mark.parametrize("name", bodies.BODIES)
def test_a_body_that_needs_a_rewrite_is_native_and_right(name, capsys):
    f, expected = bodies.launch(name)
    oldest = "H100" if compat.jax_is_before(0, 11) else "T4"
    assert compilers_in(lab.lower_for(oldest, f, bodies.X)) == ["mosaic_gpu"]
    assert not lab.diagnose(f, bodies.X, target=oldest)
    if jax.default_backend() == "gpu":
        bodies.check(f(bodies.X), expected)
    rewritten = portable(bodies.BODIES[name]()[0], BACKENDS["mosaic_gpu"].lacks(DEVICES["T4"]))
    interpreted = pl.pallas_call(
        rewritten, like(4, 128, dtype=expected.dtype), grid=1, interpret=True
    )
    bodies.check(interpreted(bodies.X), expected)
    assert capsys.readouterr().out == ""


def test_an_empty_grid_is_refused():
    with pytest.raises(Refused, match="fixed, positive sizes"):
        routes.natively(DEVICES["H100"], double, like(128), [LINE], grid=(0, 2))


@pytest.mark.parametrize(
    ("grid", "legal"),
    [((2, 70_000), True), ((70_000, 2), False), ((300, 300, 2, 2), False), ((70_000,), True)],
)
def test_diagnose_names_an_illegal_grid(grid, legal):
    names = tuple("abcd"[: len(grid)])
    f = compat.pallas_module("mosaic_gpu").kernel(
        double, out_type=like(128), grid=grid, grid_names=names
    )
    findings = lab.diagnose(f, LINE, target="H100")
    assert any("illegal launch" in finding.message for finding in findings) != legal


@pytest.mark.parametrize("key", ["cpu", A100, "H100", "v5e"])
@pytest.mark.parametrize(
    ("f", "error"), [(lambda x: 1 / 0, ZeroDivisionError), (lambda x: x[:4], ValueError)]
)
def test_a_plain_mistake_still_raises(simulate, capsys, key, f, error):
    simulate(key)
    with pytest.raises(error):
        jax.eval_shape(tiled(applying(f)), X)
    assert capsys.readouterr().out == ""
