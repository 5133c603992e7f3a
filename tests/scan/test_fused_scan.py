"""`fused_scan` against `lax.scan`, in values and gradients."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_lab import diagnose, lower_for
from pallas_lab.diagnosis.analysis.launches import find_calls, trace
from pallas_scan import Config, dispatch, fused_scan
from pallas_scan.compat import small_loops_are_quadratic
from pallas_scan.steps import formulas
from tests.marks import A100
from tests.scan import arithmetic
from tests.scan.random_steps import hard_scan
from tests.scan.steps import (
    assert_alike,
    compare,
    gated,
    mixed_arguments,
    mixed_types,
    normal,
    random_scan,
    recurrences,
    spike,
    with_gradients,
)

BACKENDS = ["auto", "mosaic_gpu", "mosaic_tpu"]
pytestmark = pytest.mark.filterwarnings("error:fused_scan is using")


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def on(backend):
    if backend == "mosaic_gpu" and jax.default_backend() == "tpu":
        pytest.skip("Mosaic GPU's interpreter does not run on a TPU")
    return functools.partial(fused_scan, backend=backend)


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.full) for n in range(2, 30))]
)
def test_random_steps(seed, backend):
    f, args = random_scan(seed + 30 * BACKENDS.index(backend))
    compare(f, on(backend), *args)


@pytest.mark.sample(every=4)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.full) for n in range(3, 20))]
)
def test_random_rules_loops_integers_and_broadcasts(seed, backend):
    """Only a rule that is not linear in a shared value's gradient may keep a kernel from it."""
    f, args = hard_scan(seed + 20 * BACKENDS.index(backend))
    warnings.filterwarnings("ignore", "fused_scan is using.*not a plain sum")
    try:
        compare(f, on(backend), *args)
    except ValueError as error:
        assert backend != "auto" and "not a plain sum" in str(error)
        assert_alike(f(on(backend), *args), f(lax.scan, *args))


@pytest.mark.parametrize("backend", ["auto", "mosaic_tpu"])
@pytest.mark.parametrize("dtype", arithmetic.TABLE)
def test_arithmetic_is_jaxs(dtype, backend):
    arithmetic.check(on(backend), *arithmetic.problem(dtype))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_the_table_of_arithmetic_lowers_for_a_tpu(dtype):
    _, xs, _ = arithmetic.problem(dtype)
    operations = arithmetic.TABLE[dtype][1].values()

    def run(*xs):
        return on("mosaic_tpu")(lambda _, x: (None, [f(*x) for f in operations]), None, xs)

    assert "tpu_custom_call" in lower_for("v5e", run, *xs).as_text()


@pytest.mark.each_jax
@pytest.mark.sample(every=4)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["gated", "spiking", "returns"])
def test_the_lessons_recurrences(name, backend):
    f, args = recurrences(9, 130)[name]
    compare(f, on(backend), *args)


@pytest.mark.each_jax
@pytest.mark.sample(every=2)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_integers_and_booleans(dtype, backend):
    compare(mixed_types, on(backend), *mixed_arguments(dtype), tolerance=2**-6)


def test_a_half_precision_carry_is_rounded_at_every_step():
    total, _ = fused_scan(lambda h, _: (h + 1, None), jnp.zeros(3, "bfloat16"), length=300)
    assert total.tolist() == [256] * 3


def per_row(scan, x, w, dt):
    return scan(lambda h, row: (jnp.tanh(w[:, None] * h + row[1] * row[0]),) * 2, x[0], (x, dt))


def unrelated(scan, x, w, dt):
    def step(carry, row):
        a, b = carry
        return (a * 0.5 + row[0], jnp.sin(b) * row[1]), (a, b, row[1] * 2, jnp.ones((2, 4)))

    return scan(step, (x[0], jnp.tile(w, 3)), (x, dt))


def constants_may_mix(scan, x, w, dt):
    def step(h, row):
        scale = jnp.arange(x.shape[2]) / x.shape[2] * (w @ w) / 9 + x[0].T.mean(1)
        return jnp.tanh(h * scale + row), None

    return scan(step, x[0], x)


def control_flow(scan, x, w, dt):
    def step(h, row):
        h = lax.fori_loop(0, 3, lambda _, h: 0.9 * jnp.sin(h) + row[0], h)
        return (lax.cond(row[1] > 0, lambda: h * jnp.sqrt(row[1]), lambda: -h),) * 2

    return scan(step, x[0], (x, dt))


def no_carry(scan, x, w, dt):
    return scan(lambda _, row: (None, jnp.exp(row) * w[0]), None, x)


def scalar(scan, x, w, dt):
    return scan(lambda h, row: (w[0] * h + row,) * 2, 0.0, dt)


def unused_output_with_an_infinite_slope(scan, x, w, dt):
    return scan(lambda h, row: (h + row, (h * row, jnp.sqrt(h * h))), 0 * x[0], x)[1][0]


def rule_with_a_parameter(scan, x, w, dt):
    @jax.custom_vjp
    def scaled(h, k):
        return h * k

    scaled.defvjp(lambda h, k: (h * k, (h, k)), lambda r, g: (jnp.clip(g, -1, 1), (g * r[0]).sum()))
    return scan(lambda h, row: (scaled(h, w[0] / 4) + row,) * 2, x[0], x)


@pytest.mark.parametrize("backend", ["auto", "mosaic_gpu"])
@pytest.mark.parametrize(
    "f",
    [
        per_row,
        unrelated,
        constants_may_mix,
        control_flow,
        no_carry,
        scalar,
        unused_output_with_an_infinite_slope,
        rule_with_a_parameter,
    ],
)
def test_shapes_of_step(f, backend):
    args = normal(1, (6, 3, 5), (3,), (6,))
    assert find_calls(functools.partial(f, on(backend)), *args)
    compare(f, on(backend), *args)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty(shape):
    x, h = normal(0, shape, shape[1:])
    compare(gated, fused_scan, x, x, h)


@pytest.mark.parametrize("backend", ["auto", "mosaic_gpu", "mosaic_tpu"])
def test_vmap_and_checkpoint(backend):
    def f(scan, x, w):
        def one(x, w):
            return scan(lambda h, row: (jnp.tanh(w * h + row),) * 2, jnp.zeros_like(w), x)[1]

        return jax.checkpoint(jax.vmap(one, (0, None)))(x, w), jax.vmap(one, (None, 0))(
            x[0], x[:, 0]
        )

    compare(f, on(backend), *normal(0, (3, 5, 128), (128,)))


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("target", [A100, "H100", "v5e"])
def test_a_batch_under_vmap_is_one_kernel_each_way_with_no_transpose(target):
    batched = jax.vmap(functools.partial(gated, fused_scan))
    args = normal(0, (2, 9, 256), (2, 9, 256), (2, 256))
    gradient = jax.value_and_grad(lambda *args: batched(*args)[1].sum(), (0, 1, 2))
    text = lower_for(target, gradient, *args).as_text()
    assert text.count("stablehlo.custom_call") == 2 and "stablehlo.transpose" not in text
    assert diagnose(gradient, *args, target=target) == []


@pytest.mark.parametrize("spec", [("a", None), (None, "b"), ("a", "b")])
@pytest.mark.parametrize("batch_first", [False, True])
def test_sharding_gathers_nothing(spec, batch_first):
    mesh = jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu")[:4])
    x, w = normal(0, (4, 4, 6), (6,))

    def f(scan, x, w):
        def one(x):
            return scan(lambda h, row: (jnp.tanh(w * h + row),) * 2, jnp.zeros_like(x[0]), x)[1]

        return jax.vmap(one)(x) if batch_first else one(x)

    def both(scan, x, w):
        states, pull_back = jax.vjp(functools.partial(f, scan), x, w)
        return states, pull_back(states)

    cuts = jax.P(spec[0], None, spec[1]) if batch_first else jax.P(None, *spec)
    expected = both(lax.scan, x, w)
    with jax.set_mesh(mesh):
        args = jax.device_put(x, cuts), jax.device_put(w, jax.P(spec[1]))
        compiled = jax.jit(functools.partial(both, fused_scan)).lower(*args).compile()
        results = compiled(*args)
    assert_alike(results, expected)
    assert results[0].sharding.is_equivalent_to(args[0].sharding, 3)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(
    ("mix", "name"),
    [
        (lambda h: h @ jnp.ones((66, 66)), "dot_general"),
        (lambda h: h - h.mean(), "reduce_sum"),
        (lambda h: jnp.roll(h, 1, 0), "slice|gather|split"),
        (lambda h: h[:1] + h, "slice"),
        (lambda h: h.T, "transpose"),
        (lambda h: h.reshape(-1, 2).reshape(66, 66), "reshape"),
        (lambda h: jnp.cumsum(h, 0), "cumsum"),
        (lambda h: h.at[0].set(1), "scatter|dynamic_update_slice"),
    ],
)
def test_a_step_that_mixes_lanes_is_refused_with_its_line(mix, name):
    with pytest.raises(
        ValueError, match=rf"mixes lanes, with `({name})` at .*{__name__}.py:.*lambda h:"
    ):
        fused_scan(lambda h, _: (mix(h), None), jnp.ones((66, 66)), length=2)


def test_lanes_that_meet_through_broadcasting_are_refused():
    with pytest.raises(ValueError, match="mixes lanes, with `mul`"):
        fused_scan(lambda h, _: (h + 1, h[:, None] * h), jnp.ones(66), length=2)


@jax.custom_vjp
def normalised_gradient(h):
    return h


normalised_gradient.defvjp(lambda h: (h, None), lambda _, g: (g / jnp.linalg.norm(g),))


@pytest.mark.parametrize(
    ("inside", "dtype", "why"),
    [
        (
            normalised_gradient,
            "float32",
            "derivative rule.*not a plain sum.*`sqrt`",
        ),
        (jnp.sin, "complex64", "complex64 values, as in `sin`"),
    ],
)
def test_what_no_kernel_can_do_falls_back_or_says_why(inside, dtype, why):
    def f(scan, x):
        return scan(lambda h, row: (inside(h) / 2 + row,) * 2, x[0], x)

    (x,) = normal(0, (3, 66), dtype=dtype)
    dispatch.warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match=why) as caught:
        compare(f, fused_scan, x)
        f(fused_scan, x)
    assert sum("lax.scan in place" in str(warning.message) for warning in caught) == 1
    with pytest.raises(ValueError, match=f"backend='mosaic_tpu' cannot run this step.*({why})"):
        with_gradients(f, on("mosaic_tpu"), x)


@pytest.mark.parametrize(("target", "backend"), [("H100", "mosaic_gpu"), ("v5e", "mosaic_tpu")])
def test_an_operation_that_a_back_end_lacks_is_never_a_raw_error(target, backend):
    def f(scan, x):
        return scan(lambda h, row: (lax.lgamma(h + row), None), x[0], x)

    x = jnp.ones((3, 128))
    dispatch.warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="cannot lower `lgamma`"):
        assert "stablehlo.while" in lower_for(target, functools.partial(f, fused_scan), x).as_text()
    with pytest.raises(ValueError, match="cannot lower `lgamma`"):
        lower_for(target, functools.partial(f, on(backend)), x)


@pytest.mark.parametrize("power", range(-2, 3))
def test_every_whole_power_is_right_and_becomes_a_kernel(power):
    def f(scan, x):
        def step(h, row):
            return (h / 2 + lax.integer_pow(row, power),) * 2

        return scan(step, x[0], x)[1]

    x = 1 + jnp.abs(normal(0, (3, 128))[0])
    compare(f, fused_scan, x)
    gradient = jax.value_and_grad(lambda x: f(fused_scan, x).sum())
    for target in ("H100", "v5e") if jax.__version_info__ < (0, 11) else ("A100", "H100", "v5e"):
        assert lower_for(target, gradient, x).as_text().count("stablehlo.custom_call") == 2


@pytest.mark.parametrize("name", formulas.FUNCTIONS)
def test_rewritten_functions_are_accurate(name):
    sizes = np.geomspace(1e-12, 9, 4000)
    x = np.float32([*sizes, *-sizes, 0, 0.5, 1.5, 2.5, -2.5, -1, 2**24, np.inf, -np.inf, np.nan])
    x = x[np.abs(x) < 1.5] if name == "tan" else x
    args = (x, np.float32(np.resize([0, 1, 2, 3, -1, 0.5, 1.7], len(x)))) if name == "pow" else (x,)
    how = {"rounding_method": lax.RoundingMethod.TO_NEAREST_EVEN} if name == "round" else {}
    exact = {"log2": jnp.log2, "one_minus_square": lambda x: 1 - x * x}.get(name) or getattr(
        lax, name
    )
    ours = jax.jit(functools.partial(formulas.FUNCTIONS[name], **how))(*args)
    with jax.enable_x64(), jax.default_device("cpu"):
        theirs = np.asarray(exact(*map(np.float64, args), **how))
    real = np.isfinite(x) | (name != "pow")
    np.testing.assert_allclose(np.float64(ours)[real], theirs[real], 2e-5, 1e-37)


def test_a_changed_number_is_seen_and_a_fresh_lambda_compiles_nothing(caplog):
    x = jnp.ones((2, 1))

    def last(rate, slope):
        @jax.custom_vjp
        def through(h):
            return h

        through.defvjp(lambda h: (h, None), lambda _, g: (slope * g,))
        return fused_scan(lambda h, row: (rate * through(h) + row, None), x[0], x)[0]

    def gradient(slope):
        @jax.custom_vjp
        def through(h):
            return h

        through.defvjp(lambda h: (h, None), lambda _, g: (slope * g,))
        return jax.grad(lambda h: fused_scan(lambda h, _: (through(h), None), h, length=2)[0])(1.0)

    assert [last(rate, 1).item() for rate in (1, 2)] == [3, 7]
    assert [gradient(slope) for slope in (2, 3)] == [4, 9]
    with jax.log_compiles():
        assert last(2, 1).item() == 7
        assert "Compiling" not in caplog.text
        assert last(3, 1).item() == 13
        assert "Compiling" in caplog.text


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    ("shape", "interpret", "kernels"),
    [((100, 127), None, 0), ((100, 127), True, 1), ((99, 127), None, 1), ((100, 128), None, 1)],
)
def test_a_cpu_leaves_a_long_narrow_scan_to_xla(shape, interpret, kernels):
    kernels = kernels or int(small_loops_are_quadratic())  # There XLA's loop is the slow one.
    f, args = recurrences(*shape)["gated"]
    scan = functools.partial(fused_scan, interpret=interpret)
    assert len(trace(functools.partial(f, scan), *args)[1]) == kernels


def adaptive(scan, x, drop):
    """Its gradient needs one new array from `lax.scan`, and both carries from a kernel."""

    def step(carry, row):
        v, a = 0.5 * carry[0] + row, carry[1]
        fired = spike(v - 1 - a)
        return (v - fired * drop, 0.5 * a + fired), (fired, v)

    return scan(step, (jnp.zeros_like(x[0]),) * 2, x)[1]


@pytest.mark.each_jax
@pytest.mark.usefixtures("on_the_cpu")
def test_a_cpu_saves_no_more_for_a_gradient_than_lax_scan_does():
    args = normal(0, (20, 3, 130), (130,))

    def kernels(f, *args, **options):
        scan = functools.partial(fused_scan, **options)
        both = jax.grad(lambda *args: sum(y.sum() for y in jax.tree.leaves(f(scan, *args))), (0, 1))
        return len(trace(functools.partial(f, scan), *args)[1]), len(trace(both, *args)[1])

    assert kernels(adaptive, *args) == (1, 0)
    assert kernels(adaptive, *args, interpret=True) == (1, 2)
    assert kernels(gated, *recurrences(20, 130)["gated"][1]) == (1, 2)
    compare(adaptive, fused_scan, *args)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("inside", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
def test_that_gradient_under_vmap_with_a_shared_result_and_an_unused_infinite_slope(inside):
    def one(scan, x, drop):
        def step(carry, row):
            v, a, shared = 0.5 * carry[0] + row, *carry[1:]
            fired = spike(v - 1 - a)
            return (v - fired * drop, 0.5 * a + fired, shared + drop), (fired, jnp.inf * v)

        (*_, shared), (fired, _) = scan(step, (jnp.zeros(130),) * 3, x)
        return fired, shared

    def f(scan, x, drop):
        batch = jax.vmap(inside(functools.partial(one, scan)), (0, None))
        return jax.vmap(batch, (0, None))(x, drop)

    args = normal(0, (2, 3, 5, 130), (130,))
    assert "fused_scan_backward" not in str(
        jax.make_jaxpr(with_gradients, (0, 1))(f, fused_scan, *args)
    )
    compare(f, fused_scan, *args)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("shape", [(50, 1, 128), (50, 128, 1), (50, 2, 1, 64)])
def test_an_axis_of_one_costs_a_cpu_no_copy(shape):
    gate, x, h0 = recurrences(50, 128)["gated"][1]
    args = gate.reshape(shape), x.reshape(shape), h0.reshape(shape[1:])
    compare(gated, fused_scan, *args)
    compiled = jax.jit(functools.partial(gated, fused_scan)).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < args[0].nbytes / 2


def test_forward_mode_points_to_xla():
    def total(w, backend):
        return fused_scan(lambda h, _: (w * h, None), jnp.ones(()), length=3, backend=backend)[0]

    for derivative in (jax.jacfwd, lambda f: jax.jit(lambda w: jax.jvp(f, (w,), (w,)))):
        with pytest.raises(TypeError, match="backend='xla'"):
            derivative(functools.partial(total, backend="auto"))(2.0)
    assert jax.hessian(total)(2.0, "xla") == 12


def test_a_config_changes_the_grid_and_gradients_repeat():
    f, args = recurrences(9, 300)["gated"]
    scan = functools.partial(on("mosaic_gpu"), config=Config(lanes=64, ahead=3))
    assert [call.grid for call in find_calls(functools.partial(f, scan), *args)] == [(5,)]
    compare(f, scan, *args)
    assert_alike(with_gradients(f, scan, *args), with_gradients(f, scan, *args), 0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reverse": 1}, TypeError, "reverse must be True or False"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
        ({"length": 4}, ValueError, "length"),
        ({"init": np.ones(1, "float32")}, TypeError, "carry"),
        ({"config": 4}, TypeError, "config must be"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        fused_scan(
            lambda h, x: (h + x, h), **{"init": jnp.ones(2), "xs": jnp.ones((3, 2))} | change
        )
