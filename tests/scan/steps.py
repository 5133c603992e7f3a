"""Steps for `fused_scan`, and how to compare it with `lax.scan`. The compile check uses these."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def normal(seed, *shapes, dtype="float32"):
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


@jax.custom_vjp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g / (1 + 10 * jnp.abs(v)) ** 2,))


def gated(scan, gate, x, h0):
    def step(h, row):
        z = jax.nn.sigmoid(row[0])
        h = (1 - z) * h + z * row[1]
        return h, h

    return scan(step, h0, (gate, x))


def spiking(scan, x, decay, h0):
    def step(carry, row):
        v, a = carry
        v = decay * v + row
        fired = spike(v - 1 - a)
        return (v * (1 - fired), 0.5 * a + fired), fired

    return scan(step, (h0, h0), x)[1]


def returns(scan, rewards, discounts, last):
    def step(total, row):
        total = row[0] + row[1] * total
        return total, total

    return scan(step, last, (rewards, discounts), reverse=True)[1]


def mixed_types(scan, x, counts, flags):
    def step(carry, row):
        h, n, on, small, t = carry
        h = (0.5 * h + row[0]).astype(h.dtype)
        on, small = on ^ row[2], small + 100 * row[1]
        return (h, n + on, on, small, t + 1), (h * t.astype(h.dtype), on, small, t)

    zero = jnp.zeros(x.shape[1:], jnp.int32)
    return scan(step, (x[0], zero, flags[0], zero.astype(jnp.int8), 0), (x, counts, flags))


def mixed_arguments(dtype):
    x, y = normal(0, (5, 130), (5, 130))
    return (jnp.round(4 * x) / 4).astype(dtype), (3 * y).astype("int8"), y > 0


def recurrences(steps, *lanes):
    """The three of lesson 17: name -> (f(scan, *args), args)."""
    x, y, w, h = normal(0, (steps, *lanes), (steps, *lanes), lanes[-1:], lanes)
    return {
        "gated": (gated, (x, y, h)),
        # In eighths and halves, so that no rounding moves a spike.
        "spiking": (spiking, (jnp.round(8 * x) / 8 + 1 / 64, jnp.where(w > 0, 0.5, 0.25), 0 * h)),
        "returns": (returns, (x, 0.99 * (y < 1), h)),
    }


def activations():
    """Every elementwise function of jax.nn, by name. One that JAX adds later joins by itself."""
    mixing = (
        "softmax",
        "standardize",
        "glu",
        "one_hot",
        "logsumexp",
        "logmeanexp",
        "dot",
        "scaled",
    )
    names = [n for n in dir(jax.nn) if n[0] != "_" and not any(word in n for word in mixing)]
    found = {f: name for name in reversed(names) if callable(f := getattr(jax.nn, name))}
    return {name: f for f, name in found.items()} | {  # Once each, where there are two names.
        "log1mexp": lambda z: jax.nn.log1mexp(1 + z * z),  # It needs a positive argument.
        "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    }


UNARY = [
    jnp.tanh, jnp.sin, jnp.abs, jax.nn.sigmoid, jax.nn.softplus, jax.nn.elu, jax.nn.relu, spike,
    functools.partial(jax.nn.gelu, approximate=False), lambda a: jnp.clip(a, -0.7, 0.9),
    lambda a: jnp.sqrt(1 + a * a), lambda a: a**3 / 8, lax.stop_gradient,
]  # fmt: skip
BINARY = [
    jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.logaddexp, lambda a, b: a / (2 + b * b),
    lambda a, b: jnp.where(a > b + 0.01, a, 2 * b),
]  # fmt: skip


def random_scan(seed):
    """A random step over arrays that broadcast in random ways: (f(scan, *args), args)."""
    rng = np.random.default_rng(seed)
    steps, lanes = int(rng.integers(1, 12)), [(130,), (3, 44), (2, 128), (5,), (2, 3, 7)][seed % 5]

    def some_shape():
        return tuple(n if rng.random() < 0.6 else 1 for n in lanes)[rng.integers(len(lanes) + 1) :]

    init = normal(seed, *[lanes] * rng.integers(1, 3))
    xs = normal(
        seed + 1, *((steps, *(some_shape() if i else lanes)) for i in range(rng.integers(3)))
    )
    closed = normal(seed + 2, *(some_shape() for _ in range(rng.integers(1, 3))))
    count = len(init) + len(xs) + len(closed)
    program = [
        (rng.integers(len(UNARY)), rng.integers(len(BINARY)), i % count, rng.integers(count + i))
        for i in range(count + 1)
    ]

    def f(scan, init, xs, closed):
        def step(carry, row):
            values = [*carry, *row, *closed]
            for unary, binary, a, b in program:
                values.append(BINARY[binary](UNARY[unary](values[a]), values[b]))
            total = sum(values[count:])
            new = [jnp.tanh(total / 4 + 0.5 * h) for h in carry]
            return new, {"total": total, "last": values[-1]}

        return scan(step, init, xs, length=steps, reverse=bool(seed % 2))

    return f, (init, xs, closed)


def with_gradients(f, scan, *args):
    """The results, and the gradients of a fixed random weighting of them."""
    results, pull_back = jax.vjp(functools.partial(f, scan), *args)

    def weight(a):
        if not jnp.issubdtype(a.dtype, jnp.inexact):
            return np.zeros(a.shape, jax.dtypes.float0)
        return normal(a.size, a.shape, dtype=a.dtype)[0]

    gradients = pull_back(jax.tree.map(weight, results))
    return results, [g for g in jax.tree.leaves(gradients) if g.dtype != jax.dtypes.float0]


def assert_alike(ours, theirs, tolerance=1e-4):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = (np.asarray(x).astype(np.complex128) for x in (a, b))
        np.testing.assert_allclose(a, b, 0, tolerance * np.abs(b).max(initial=1), equal_nan=False)


def compare(f, scan, *args, tolerance=1e-4):
    ours, theirs = (
        jax.jit(functools.partial(with_gradients, f, s))(*args) for s in (scan, lax.scan)
    )
    assert_alike(ours, theirs, tolerance)
