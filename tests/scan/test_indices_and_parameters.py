"""Steps with random operations, parameters and types of index, against `lax.scan`."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_scan import fused_scan
from pallas_scan.children import run_python

kernel_scan = functools.partial(fused_scan, interpret=True)  # A warning, if it is no kernel.
pytestmark = pytest.mark.filterwarnings("error:fused_scan is using")
INDEX_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32")
STEPS, LANES, WIDTH = 6, 70, 4


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def like_lax_scan(f):
    ours, theirs = (jax.jit(functools.partial(f, scan))() for scan in (kernel_scan, lax.scan))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def random_indices(rng):
    """One for each step, from round the ends of the axis and of the dtype."""
    limits = np.iinfo(rng.choice(INDEX_TYPES))
    near = [
        0,
        1,
        WIDTH - 1,
        WIDTH,
        -1,
        -WIDTH,
        -WIDTH - 1,
        limits.max // 2 + 1,
        limits.max,
        limits.min,
    ]
    return np.array(rng.sample([i for i in near if i >= limits.min], STEPS), limits.dtype)


def random_operation(rng):
    """A function of a state of (LANES, WIDTH) and an index, which keeps the shape."""
    mode, reverse = rng.choice([None, "clip", "fill"]), rng.choice([False, True])
    update = rng.choice(["set", "add", "subtract", "multiply", "min", "max"])
    applied = rng.choice([jnp.tanh, jnp.square, jax.nn.relu, lambda v: 2 * v + 1])
    running = rng.choice([lax.cumsum, lax.cummax, lax.cummin, lax.cumprod, lax.cumlogsumexp])
    table, size, low = normal(WIDTH, LANES), rng.choice([1, 2]), rng.choice([-1, 0, 1])
    return rng.choice([
        lambda h, i: getattr(h.at[:, i], update)(h[:, 0] - 1, mode=mode),
        lambda h, i: h.at[:, i].apply(applied, mode=mode),
        lambda h, i: h.at[:, np.array([1, 1, 3])].apply(applied),
        lambda h, i: h + h.at[:, i].get(mode=mode, fill_value=3.0)[:, None],
        lambda h, i: h + jnp.asarray(table).at[i].get(mode=mode, fill_value=3.0)[:, None],
        lambda h, i: h + lax.dynamic_slice_in_dim(table, i, size).sum(0)[:, None],
        lambda h, i: h + lax.dynamic_slice_in_dim(h, i, size, 1).sum(1, keepdims=True),
        lambda h, i: lax.dynamic_update_slice_in_dim(h, -h[:, :size], i, 1),
        lambda h, i: lax.cond(i > 0, lambda: h * jnp.asarray(table)[i][:, None], lambda: -h),
        lambda h, i: running(h, 1, reverse=reverse),
        lambda h, i: lax.pad(h[:, ::2], 0.5, [(0, 0, 0), (low, 1 - low, 1)]),
        lambda h, i: lax.round(2 * h.round(), lax.RoundingMethod(int(reverse))) / 4,
    ])  # fmt: skip


@pytest.mark.sample(every=4)
@pytest.mark.parametrize("seed", range(40))
def test_random_parameters_and_index_types(seed):
    rng = random.Random(seed)
    first, second, indices = random_operation(rng), random_operation(rng), random_indices(rng)

    def step(h, row):
        x, i = row
        return jnp.tanh(first(h + x, i)), second(x, i)

    xs = normal(STEPS, LANES, WIDTH), indices
    like_lax_scan(lambda scan: scan(step, normal(LANES, WIDTH), xs))


def test_a_counter_that_wraps_round_is_clamped_to_the_end():
    a = jnp.arange(10.0, 14.0)
    like_lax_scan(lambda scan: scan(lambda t, _: (t + 1, a[t - 1]), jnp.uint32(0), None, 2))


@pytest.mark.parametrize(
    ("operation", "parameter"),
    [
        (lambda h: jnp.dot(h, h[0, :, None] * 0 + 1, precision="F32_F32_F32"), "precision"),
        (lambda h: lax.exp(h, accuracy=lax.Tolerance(ulps=2)), "accuracy"),
    ],
)
def test_a_parameter_that_a_kernel_would_ignore_is_refused_by_name(operation, parameter):
    named = functools.partial(fused_scan, backend="mosaic_gpu")
    with pytest.raises(ValueError, match=f"the kernels do not support `{parameter}="):
        jax.eval_shape(
            lambda xs: named(lambda _, x: (None, operation(x)), None, xs), normal(3, 2, 4)
        )


def mamba_decay(h, x, a):
    return jnp.tanh(h * jnp.einsum("bd,dn->bdn", x, a)), h.sum(-1)


def read_out(h, x, a):
    return h / 2 + x[..., None], jnp.einsum("bdn,dn->bd", h, a)


def complex_read_out(h, x, a):
    z = lax.complex(h, 1.0) * (a + 1j)
    return z.imag / 4 + x[..., None], z.sum(-1).real


@pytest.mark.parametrize("step", [mamba_decay, read_out, complex_read_out])
def test_reordered_axes_and_complex_parts_with_gradients(step):
    def loss(scan, a, x):
        last, ys = scan(functools.partial(step, a=a), jnp.ones((65, 66, 2)), x)
        return jnp.sin(ys).mean() * 99 + jnp.sin(last).mean()

    like_lax_scan(
        lambda scan: jax.value_and_grad(loss, (1, 2))(scan, normal(66, 2), normal(3, 65, 66))
    )


def test_lookups_inside_nested_branches_with_gradients():
    def loss(scan, a, x):
        def step(carry, x):
            h, t = carry

            def later():
                return lax.switch(t % 2, [lambda: h * a[t - 1], lambda: h + a[t] * a[t + 1]])

            return (lax.cond(t > 0, later, lambda: x), t + 1), h

        return jnp.sin(scan(step, (x[0], 0), x)[1]).sum()

    like_lax_scan(lambda scan: jax.value_and_grad(loss, (1, 2))(scan, normal(100, 8), normal(5, 8)))


@pytest.mark.parametrize(
    ("step", "array"),
    [
        (lambda c, x: (c | {"h": c["h"] - c["h"].mean(1, keepdims=True)}, x), r"`init\['h'\]`"),
        (lambda c, x: ({"h": c["h"] + x[1].sum()}, None), r"`xs\[1\]`"),
    ],
)
def test_a_refusal_for_size_names_the_array(step, array):
    with pytest.raises(ValueError, match=rf"{array}, which is float32\[(8, )?65\]"):
        fused_scan(step, {"h": normal(8, 65)}, (normal(3), normal(3, 65)))


FIRST_CALL = """
import jax, jax.numpy as jnp
{imports}
traces = []
f = jax.jit(lambda x: traces.append(1) or {call})
for _ in range(2):
    f(jnp.ones((1, 8, 1, 64), "float16"))
print(len(traces))
"""


@pytest.mark.parametrize(
    ("imports", "call"),
    [
        ("from indrnn_kernels import indrnn", "indrnn(x, x[0, 0, 0])"),
        ("from pallas_scan import fused_scan", "fused_scan(lambda h, x: (h + x, h), x[0], x)"),
        ("from pallas_lab import flash", "flash.attention(x, x, x)"),
    ],
)
def test_the_first_jitted_function_is_traced_once(imports, call):
    assert run_python("-c", FIRST_CALL.format(imports=imports, call=call), offline=True) == "1\n"
