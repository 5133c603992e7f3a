"""Steps that keep several numbers to a lane, index by time, or are complex. `lax.scan` judges."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_lab import lower_for
from pallas_lab.diagnosis.analysis.launches import find_calls
from pallas_scan import dispatch, fused_scan
from tests.marks import needs_new_jax
from tests.scan import real_scans
from tests.scan.steps import compare, normal

pytestmark = pytest.mark.filterwarnings("error:fused_scan is using")
kernel = functools.partial(fused_scan, interpret=True)  # Or a CPU would leave these to lax.scan.
on_a_tpu = functools.partial(fused_scan, backend="mosaic_tpu", interpret=True)


def kernels_in(f, *args):
    return len(find_calls(f, *args))


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("scan", [kernel, pytest.param(on_a_tpu, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", real_scans.CASES)
def test_a_well_known_recurrence_is_a_kernel_unchanged(name, scan):
    f, args = real_scans.CASES[name](steps=9, lanes=70)
    assert kernels_in(functools.partial(f, scan), *args) == 1
    compare(f, scan, *args)


# Each takes a state of (70, 4), and an index for each lane that may be out of range.
ON_A_SMALL_AXIS = {
    "index": lambda h, i: h[:, 1:2] * h[:, -1, None] + h,
    "strides": lambda h, i: jnp.concatenate([h[:, 1::2], h[:, ::-2]], 1),
    "set": lambda h, i: h.at[:, 0].set(h[:, 3]).at[:, 1:3].add(h[:, :2]),
    "repeated places": lambda h, i: h.at[:, np.array([2, 0, 2])].add(h[:, :3]),
    "a list of places": lambda h, i: h[:, jnp.array([3, 3, 0, 1])],
    "stack": lambda h, i: jnp.stack(jnp.unstack(h, axis=1)[::-1]).T,
    "roll": lambda h, i: jnp.roll(h, 1, 1),
    "roll by a variable": lambda h, i: jax.vmap(jnp.roll)(h, i),
    "pad": lambda h, i: lax.pad(h, 0.5, [(0, 0, 0), (-1, -2, 1)]),
    "tile": lambda h, i: jnp.tile(h[:, :2], 2) * jnp.repeat(h[:, 2:], 2, 1),
    "transpose": lambda h, i: h.reshape(-1, 2, 2).mT.reshape(-1, 4),
    "softmax": lambda h, i: jax.nn.softmax(h) + h.min(1, keepdims=True) * h.prod(1)[:, None],
    "any": lambda h, i: jnp.where((h > 1).any(1)[:, None] | (h < 0).all(1)[:, None], h, -h),
    "running": lambda h, i: jnp.cumsum(h, 1) - lax.cumprod(h, 1, reverse=True),
    "argmax": lambda h, i: h + jax.nn.one_hot(h.argmax(1), 4) * h.argmin(1)[:, None],
    "products": lambda h, i: jnp.einsum("ai,aj,jk->aik", h, h, np.tri(4, dtype="float32")).sum(1),
    "diagonal": lambda h, i: jax.vmap(lambda v: jnp.diag(jnp.outer(v, v[::-1])))(h),
    "take": lambda h, i: h * jnp.take_along_axis(h, i[:, None], 1, mode="clip"),
    "take and fill": lambda h, i: h * jnp.take_along_axis(h, i[:, None], 1, fill_value=2),
    "set at a variable": lambda h, i: jax.vmap(lambda v, i: v.at[i].set(v[0] * 2))(h, i),
    "one index for all": lambda h, i: h.at[:, h.shape[0] % 3].mul(2.0),
    "in a branch": lambda h, i: lax.cond(h.ndim > 1, lambda: h.at[:, 2].set(h[:, 0]), lambda: h),
}  # fmt: skip


@pytest.mark.parametrize("name", ON_A_SMALL_AXIS)
def test_an_operation_on_a_small_axis(name):
    def f(scan, h, x, i):
        return scan(
            lambda h, row: (jnp.tanh(ON_A_SMALL_AXIS[name](h + row[0], row[1])),) * 2, h, (x, i)
        )

    i = np.random.default_rng(0).integers(-6, 6, (3, 70), dtype="int32")
    compare(f, kernel, *normal(0, (70, 4), (3, 70, 4)), i)


def test_a_ring_buffer_on_the_first_axis():
    def f(scan, ring, x):
        def step(carry, x):
            ring, t = carry
            y = x + 0.5 * ring[t % 5] + lax.dynamic_slice_in_dim(ring, t, 2).sum(0)
            return (lax.dynamic_update_index_in_dim(ring, y, t % 5, 0), t + 1), y

        return scan(step, (ring, 0), x)

    compare(f, kernel, *normal(0, (5, 130), (12, 130)))


@pytest.mark.parametrize(
    "swap",
    [
        lambda h: jnp.concatenate([h[:, 140:], h[:, :140] ** 2], 1),
        lambda h: h.reshape(2, 3, 70)[:, ::-1].reshape(2, 210),
        lambda h: h.at[:, 70:140].set(h[:, :70] * h[:, 140:]),
        lambda h: jnp.roll(h, 70, 1),
    ],
)
def test_a_state_in_equal_parts(swap):
    def f(scan, h, x):
        return scan(lambda h, x: (jnp.tanh(swap(h) + x),) * 2, h, x)

    compare(f, kernel, *normal(0, (2, 210), (4, 2, 210)))


def test_a_lane_holds_64_numbers_and_no_more():
    def f(scan, x):
        return scan(lambda h, x: (jnp.roll(h, 1, 1) + x[:, :1], h[:, 0]), x[0], x)[1]

    compare(f, kernel, *normal(0, (3, 70, 64)))
    with pytest.raises(ValueError, match="up to 64 numbers"):
        f(kernel, jnp.ones((3, 70, 65)))


def counting(step, start=0):
    def f(scan, a):
        def counted(carry, _):
            h, t = carry
            return (0.5 * h + a[t] * a[t + 1], step(t)), h

        return scan(counted, (a[0], start), None, length=70, reverse=start > 0)

    return f


@pytest.mark.parametrize(
    "f",
    [
        counting(lambda t: t + 1),  # Its last step reads past the end.
        counting(lambda t: t - 1, start=60),  # Its last steps count from the end.
        counting(lambda t: (3 * t + 1) % 67),
        lambda scan, a: scan(lambda h, t: (h * a[:, t] / 3 + 1,) * 2, a[:, 0], jnp.arange(99)),
        lambda scan, a: scan(
            lambda h, t: (h / 2 + a[t],) * 2, a[:5], np.int32([[1, 7, 7, 60, 3]] * 3)
        ),
    ],
)
def test_indexing_by_time(f):
    (a,) = normal(0, (70, 80))
    assert kernels_in(functools.partial(f, kernel), a)
    compare(f, kernel, a)


COMPLEX = {
    "divide": lambda h, x: (h + x) / (2 + x * x.conj()) + x**3 / 9 + (3 + x) ** -2,
    "exp": lambda h, x: jnp.exp(1j * h.real - abs(x)) * h + jnp.expm1(x / 9).imag,
    "where": lambda h, x: jnp.where((h == x) | (x.real > 0), -h, lax.complex(h.imag, abs(h))),
    "mixed": lambda h, x: (
        h / 2 + (h * x).mean(1, keepdims=True) + x @ np.complex64([[1, 1j], [2, 0]])
    ),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_numbers_have_jaxs_gradients(name):
    def f(scan, h, x):
        return scan(lambda h, x: (COMPLEX[name](h, x), abs(h)), h, x)

    a, b, x, y = normal(0, (70, 2), (70, 2), (3, 70, 2), (3, 70, 2))
    compare(f, kernel, a + 1j * b, x + 1j * y)


def test_a_complex_function_with_no_rule_falls_back():
    dispatch.warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="complex64 values, as in `tanh`"):
        compare(
            lambda scan, x: scan(lambda h, x: (jnp.tanh(h + x),) * 2, x[0], x),
            kernel,
            0.1j * normal(0, (3, 5))[0],
        )


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        (lambda w, h, x: (jnp.tanh(x @ w + h @ w), h), "h @ w.*cannot be moved"),
        (lambda w, h, x: (jnp.tanh(x @ w + h), h), "before the scan"),
        (lambda w, h, x: (h + x, h @ w), "after the scan"),
        (
            lambda w, h, x: (jnp.concatenate([x, h]) @ jnp.tile(w, (2, 1)), h),
            "`dot_general`.*cannot",
        ),
    ],
)
def test_the_advice_is_possible_for_the_step(step, advice):
    with pytest.raises(ValueError, match=f"mixes lanes.*{advice}"):
        fused_scan(functools.partial(step, jnp.ones((65, 65))), jnp.ones(65), jnp.ones((3, 65)))


def test_a_cpu_leaves_an_unpacked_step_to_lax_scan():
    f, args = real_scans.CASES["Mamba's selective scan"]()
    with pytest.raises(ValueError, match="no Pallas kernel"):
        kernels_in(functools.partial(f, fused_scan), *args)
    compare(f, fused_scan, *args)


def test_a_tpu_falls_back_once_where_the_parts_do_not_fit_its_memory():
    def f(x, y, z):
        def step(h, rows):
            return jnp.roll(h, 1, 2) + sum(rows), h

        return fused_scan(step, x[0], (x, y, z))[1]

    dispatch.warn_once.cache_clear()
    x = jax.ShapeDtypeStruct((64, 8, 512, 64), jnp.float32)
    with pytest.warns(RuntimeWarning, match="do not fit a TPU's") as caught:
        assert "tpu_custom_call" not in lower_for("v5e", f, x, x, x).as_text()
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["Mamba's selective scan", "Kalman filters"])
@needs_new_jax
def test_an_unpacked_step_is_a_kernel_on_an_a100(name):
    f, args = real_scans.CASES[name](steps=9, lanes=200)
    assert "custom_call" in lower_for("A100", functools.partial(f, fused_scan), *args).as_text()
