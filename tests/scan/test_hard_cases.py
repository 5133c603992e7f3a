"""Calls that are easy to get silently wrong. Each stands for a kind, and `lax.scan` judges it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_lab as lab
from indrnn_kernels import indrnn, indrnn_pallas, indrnn_scan
from pallas_lab.diagnosis.analysis.launches import find_calls
from pallas_scan import dispatch, fused_scan

pytestmark = pytest.mark.filterwarnings("error:fused_scan is using")
H, XS = np.ones(4, "float32"), np.ones((3, 4), "float32")


def plain(f, *args, **named):
    return lax.scan(lambda c, x: f(c, x), *args, **named)


def same(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)


def agree(f):
    same(f(fused_scan), f(plain))


def falling_back(reason):
    dispatch.warn_once.cache_clear()
    return pytest.warns(RuntimeWarning, match=f"is using lax.scan.*{reason}")


def twice(h):
    return h, h


def rule(backward):
    """The identity in h, with `backward(s, g)` as its gradient for (h, s)."""
    f = jax.custom_vjp(lambda h, s: h)
    f.defvjp(lambda h, s: (h, s), backward)
    return f


scale_gradient = rule(lambda s, g: (g * s, None))
clip_gradient = rule(lambda s, g: (jnp.clip(g, -s, s), None))


def gradient(step, h=H, xs=XS):
    return lambda scan: jax.grad(lambda h: scan(step, h, xs)[1].sum())(h)


def gradient_of_parameter(step, w):
    return lambda scan: jax.grad(lambda w: scan(lambda h, x: step(w, h, x), H, XS)[0].sum())(w)


# ---- Rules of differentiation


def test_a_mask_that_only_the_rule_reads_keeps_its_axis():
    mask, xs = jnp.float32([[1], [0]]), jnp.ones((3, 2, 2))
    agree(gradient(lambda h, x: twice(scale_gradient(h + x, mask)), xs[0], xs))


def test_a_rule_on_a_parameter_runs_at_every_step():
    agree(gradient_of_parameter(lambda w, h, x: twice(h + clip_gradient(w, 0.5) * x), H))


def test_a_rule_that_adds_a_term_counts_it_once():
    penalise = rule(lambda w, g: (g, 0.1 * w))
    with falling_back("not a plain sum"):
        agree(gradient_of_parameter(lambda w, h, x: twice(penalise(h + x, w)), jnp.float32(1)))


def test_a_forward_rule_that_mixes_lanes_falls_back_under_vmap_too():
    f = jax.custom_vjp(lambda h: h)
    f.defvjp(lambda h: (h - h.mean(), None), lambda _, g: (g,))

    def loss(scan, w):
        def step(carry, x):
            return (f(carry[0] * w) + x * carry[1], carry[1] * w[0]), None

        h, size = jax.vmap(lambda xs: scan(step, (w, w[1]), xs)[0])(np.tile([XS, 2 * XS], 17))
        return (h * h).sum() + size.sum()

    with falling_back("mixes lanes, with `reduce_sum`"):
        agree(lambda scan: jax.value_and_grad(lambda w: loss(scan, w))(jnp.linspace(0.5, 1, 68)))


def test_a_rule_after_a_broadcast():
    agree(gradient(lambda h, x: (h + x, clip_gradient(jnp.broadcast_to(h, (2, 4)), 0.5))))


def test_a_number_in_a_jitted_rule_is_not_cached():
    for value in (jnp.float32(0.5), jnp.float32(0.75)):
        scale = jax.jit(lambda g, value=value: g * value)
        f = rule(lambda s, g, scale=scale: (scale(g), None))
        agree(gradient(lambda h, x, f=f: twice(f(h + x, 0.0))))


def test_under_grad_the_value_comes_from_the_forward_rule():
    f = jax.custom_vjp(lambda h: h)
    f.defvjp(lambda h: (2 * h, None), lambda _, g: (g,))
    agree(
        lambda scan: jax.value_and_grad(
            lambda h: scan(lambda h, x: twice(f(h) + x), h, XS)[0].sum()
        )(H)
    )


def test_a_carry_that_only_gates_gives_no_nan():
    def step(carry, x):
        h, size = carry
        return (jnp.where(size > 0, h, 0) + x, jnp.sqrt(x * x)), h

    agree(
        lambda scan: jax.grad(lambda xs: scan(step, (H, H), xs)[1].sum())(
            XS * np.float32([[1], [0], [1]])
        )
    )


# ---- Tracing and arithmetic


@pytest.mark.parametrize(
    "body",
    [
        lambda i, h: jnp.where(~(i == 1), h + 1, 10 * h),
        lambda i, h: h + i.astype(h.dtype),
        lambda i, h: h + jnp.where(i > 0, 1 / i, 0.0),
    ],
    ids=["not", "astype", "divide"],
)
def test_the_index_of_an_inner_loop_is_an_array(body):
    agree(lambda scan: scan(lambda h, x: twice(lax.fori_loop(0, 3, body, h + x)), H, XS))


def test_a_narrow_integer_saturates():
    agree(
        lambda scan: scan(
            lambda h, x: (h, x.astype("int8")), None, jnp.float32([[300, -200, -1, 5]])
        )
    )


def test_a_weak_type_is_kept():
    agree(lambda scan: scan(lambda h, x: (h + 1.0, None), 0.0, XS)[0] * jnp.ones(4, "bfloat16"))


def dropout(z):
    return jax.nn.relu(z) * jax.random.bernoulli(jax.random.key(1), 0.5, z.shape)


def test_an_activation_that_differs_by_lane_is_right_or_refused():
    x, whh = jnp.ones((3, 6)), jnp.full(6, 0.5)
    with falling_back("not the same for every channel"):
        same(indrnn(x, whh, activation=dropout), indrnn_scan(x, whh, activation=dropout))
    with pytest.raises(ValueError, match="not the same for every channel"):
        indrnn_pallas(x, whh, activation=dropout)


def halved_under_grad(z):
    f = jax.custom_vjp(lambda z: z)
    f.defvjp(lambda z: (z / 2, None), lambda _, g: (g,))
    return f(z)


@pytest.mark.filterwarnings("ignore:indrnn is using.*not a plain sum")
@pytest.mark.parametrize(
    "activation",
    [
        lambda w, z: w * z / z.shape[-1],
        lambda w, z: w * halved_under_grad(z),
        lambda w, z: z * clip_gradient(w, 0.5),
        lambda w, z: rule(lambda w, g: (g, 0.1 * w))(z, w),
        lambda w, z: lax.fori_loop(0, 3, lambda i, z: jnp.where(~(i == 1), z + w, z / 2), z),
    ],
    ids=["its width", "a forward rule", "a rule on a parameter", "a rule's own term", "a loop"],
)
def test_an_activation_gets_the_same_care_as_a_step(activation):
    def run(f):
        def loss(w, x):
            return f(x, jnp.linspace(0.1, 0.9, 4), activation=lambda z: activation(w, z)).sum()

        return jax.value_and_grad(loss, (0, 1))(jnp.float32(0.7), XS)

    same(run(indrnn), run(indrnn_scan))


# ---- Ordinary input


@pytest.mark.parametrize(("backend", "target"), [("mosaic_gpu", "H100"), ("mosaic_tpu", "v5e")])
def test_the_gradient_of_a_cond_is_a_kernel(backend, target):
    def loss(w, xs):
        def step(total, x):
            return twice(total + lax.cond(x > 0, lambda: w * jnp.log(x), lambda: 0.0))

        return fused_scan(step, jnp.zeros(128), xs, backend=backend, interpret=False)[1].sum()

    lowered = lab.lower_for(target, jax.grad(loss, (0, 1)), jnp.float32(0.5), jnp.ones(5))
    assert "custom_call" in lowered.as_text() and "stablehlo.while" not in lowered.as_text()


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x: twice(h / jnp.ones(4).sum() + x),
        lambda h, x: twice(jnp.select([h > 2, x > 0], [h, h + x])),
        lambda h, x: twice(lax.scan(lambda h, c: (h + c, None), h + x, jnp.ones(0))[0]),
    ],
    ids=["a reduced constant", "select", "an empty inner scan"],
)
def test_ordinary_steps(step):
    agree(lambda scan: scan(step, H, XS))


def test_unroll_is_accepted():
    agree(lambda scan: scan(lambda h, x: twice(h + x), H, XS, None, False, 2))


def test_a_step_with_no_inputs():
    agree(lambda scan: scan(lambda c, _: (c, jnp.ones(3)), None, None, length=3))


def test_a_rule_that_closes_over_a_traced_number_runs_forward():
    def run(scan, w):
        f = rule(lambda s, g: (g * w, None))
        return scan(lambda h, x: twice(f(h + x, 0.0)), H, XS)

    agree(lambda scan: jax.jit(lambda w: run(scan, w))(0.5))


def test_a_shared_counter_stays_unbatched_under_vmap():
    def one(scan, x):
        return scan(lambda c, x: ((c[0] + x, c[1] + 1), None), (0.0, 0), x)[0]

    agree(lambda scan: jax.vmap(lambda x: one(scan, x), out_axes=(0, None))(XS))


def test_the_xla_back_end_takes_any_step():
    def step(h, x):
        return twice(h / h.sum() + x)

    arguments = jnp.ones(300), jnp.ones((3, 300))
    same(fused_scan(step, *arguments, backend="xla"), plain(step, *arguments))


def test_errors_are_those_of_lax_scan():
    with pytest.raises(TypeError, match="input carry level has type"):
        fused_scan(lambda level, _: (level * 0.5, None), jnp.int32(1), None, length=3)
    with pytest.raises(TypeError, match="callable"):
        fused_scan(42, 0, 1)


def test_a_long_inner_loop_does_not_swell_the_program():
    def size(turns):
        def step(h, x):
            return twice(lax.fori_loop(0, turns, lambda i, h: h + 0.001 * (x - h * h), h))

        return len(str(jax.make_jaxpr(lambda h: fused_scan(step, h, XS))(H)))

    with falling_back("too many iterations to unroll, 1000"):
        assert size(1000) < 20 * size(10)


def test_the_step_is_traced_once():
    calls = []
    fused_scan(lambda h, x: calls.append(x) or twice(h + x), H, XS)
    assert len(calls) == 1


def test_unroll_is_passed_on_where_it_falls_back():
    def step(h, x):
        return twice(lax.while_loop(lambda h: h[0] < 3, lambda h: h + x, h))

    with falling_back("no fixed number of iterations"):
        assert "unroll=3" in str(jax.make_jaxpr(lambda: fused_scan(step, H, XS, unroll=3))())


def test_a_step_that_updates_a_ref():
    def run(scan):
        total = jax.new_ref(jnp.zeros(4))

        def step(h, x):
            total[...] += h
            return twice(h + x)

        return scan(step, H, XS), total[...]

    with falling_back("side effect"):
        agree(run)


def test_an_input_that_is_never_read_is_not_in_the_kernel():
    def run(scan, unread):
        return scan(lambda h, x: twice(h + x[0]), H, (XS, unread, jax.random.split(key, 3)))

    key, unread = jax.random.key(0), jnp.ones((3, 4, 50))
    same(run(fused_scan, unread), run(plain, unread))
    (call,) = find_calls(lambda unread: run(fused_scan, unread), unread)
    assert not any(50 in operand.shape for operand in call.operands)


def test_a_time_that_counts_in_floats_is_shared_too_and_gradients_count_once():
    def one(scan, w, x):
        return scan(lambda c, x: ((w * c[0] + x * c[1], c[1] + 0.5), None), (0.0, 0.0), x)[0]

    def loss(scan, w):
        h, time = jax.vmap(lambda x: one(scan, w, x), out_axes=(0, None))(XS)
        return h.sum() * time

    agree(lambda scan: jax.jit(jax.value_and_grad(lambda w: loss(scan, w)))(0.5))


def test_a_rule_may_close_over_a_traced_number():
    def run(scan, w):
        f = rule(lambda s, g: (g * w, None))
        return jax.grad(lambda h: scan(lambda h, x: twice(f(h + x, 0.0)), h, XS)[1].sum())(H)

    same(jax.jit(lambda w: run(fused_scan, w))(0.5), run(plain, 0.5))  # `lax.scan` cannot, traced.
