"""Problems for `flash.attention`, and their answers from NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_lab import flash

PACKED = [[3] * 9 + [1] * 141 + [2] * 50, [7, 8] * 20 + [5] * 130 + [7] * 30]
LEFT_PADDED = [[1] * 530, [0] * 277 + [1] * 253]
HOLES = (np.arange(530) % np.array([[530], [7]]) > 2)[:, None, None]
# The batch, the queries, the keys, the heads of each and their width, and then the options.
CASES = {
    "causal, grouped": ((2, 150, 150, 4, 2, 64), {"is_causal": True}),
    "local, wide": ((1, 201, 201, 1, 1, 128), {"local_window_size": (70, 5)}),
    "some see nothing": ((1, 200, 70, 1, 1, 32), {"local_window_size": 20, "scale": -0.2}),
    "padded": (
        (3, 130, 150, 1, 1, 80),
        {"query_seq_lengths": [130, 31, 70], "key_value_seq_lengths": [97, 31, 0]},
    ),
    "packed": ((2, 200, 200, 1, 1, 64), {"is_causal": True, "segment_ids": PACKED}),
    "decoding": ((2, 3, 800, 4, 1, 64), {"key_value_seq_lengths": [3, 530]}),
    "widest": ((1, 70, 70, 1, 1, 256), {"is_causal": True, "key_value_seq_lengths": [67]}),
    "no mask": ((1, 64, 128, 2, 2, 96), {"scale": 0.0}),
    "under a block": ((1, 5, 37, 6, 2, 20), {"is_causal": True, "query_seq_lengths": [4]}),
    "many heads at few positions": ((1, 21, 600, 4, 1, 16), {"local_window_size": (2, 300)}),
    "packed, under a block": ((1, 9, 9, 2, 1, 130), {"segment_ids": [[0] * 4 + [1] * 5]}),
    "speculative": ((2, 8, 601, 6, 2, 64), {"is_causal": True, "query_offset": [0, 531]}),
    "a sliding window": (
        (3, 1, 700, 3, 1, 128),
        {"is_causal": True, "local_window_size": (90, 0), "query_offset": [699, -1, 2**31 - 1]},
    ),
    "chunked prefill": (
        (2, 70, 260, 2, 1, 64),
        {"is_causal": True, "local_window_size": 100, "query_offset": 131, "scale": 0.2},
    ),
    "left-padded": (
        (2, 2, 530, 4, 2, 64),
        {"is_causal": True, "query_offset": 400, "segment_ids": ([[1, 1]] * 2, LEFT_PADDED)},
    ),
    "a padding mask": ((2, 70, 530, 1, 1, 64), {"mask": HOLES, "scale": 0.1}),
    "a mask and segments": (
        (2, 530, 530, 1, 1, 16),
        {"mask": HOLES, "segment_ids": np.int32(LEFT_PADDED) - 1},
    ),
    "decoding the widest": ((1, 2, 100, 2, 1, 256), {"local_window_size": 9, "query_offset": [40]}),
    "a first prefill": ((1, 70, 200, 1, 1, 128), {"is_causal": True}),
    "a padded chunk": (
        (2, 20, 130, 2, 1, 32),
        {"local_window_size": (8, 2), "query_offset": [70, 5], "query_seq_lengths": [10, 0]},
    ),
    "a segment that only padding has": (
        (1, 70, 70, 1, 1, 64),
        {"segment_ids": [[4] * 20 + [1] * 30 + [2] * 20], "query_seq_lengths": [40]},
    ),
}
AT_RUN_TIME = ("query_seq_lengths", "key_value_seq_lengths", "query_offset", "mask", "scale")


def both_passes(f, options, q, k, v, g):
    out, pull_back = jax.vjp(functools.partial(f, **options), q, k, v)
    return out, *pull_back(g)


def seen(shape, options):
    """(batch, 1, queries, keys)"""
    sequence, query, key = np.indices(shape)
    window = options.get("local_window_size", 2**40)
    back, ahead = window if isinstance(window, tuple) else (window, window)
    at = query + np.reshape(options.get("query_offset", 0), (-1, 1, 1))
    found = (key >= at - back) & (key <= at + (0 if options.get("is_causal") else ahead))
    for name, position in (("query_seq_lengths", query), ("key_value_seq_lengths", key)):
        found &= position < np.array(options.get(name, [max(shape)] * shape[0]))[sequence]
    if "segment_ids" in options:
        ids = options["segment_ids"]
        of_queries, of_keys = map(np.array, ids if isinstance(ids, tuple) else (ids, ids))
        found &= of_queries[sequence, query] == of_keys[sequence, key]
    return found[:, None] & options.get("mask", True)


def truth(options, q, k, v, g, g_residual=None):
    """The output, the gradients of q, k and v, and the residual.

    Then the scale's gradient, and the size of its terms.
    """
    group, scale = q.shape[2] // k.shape[2], options.get("scale", q.shape[3] ** -0.5)
    q, k, v, g = (np.float64(x).swapaxes(1, 2) for x in (q, k, v, g))
    k, v = (np.repeat(x, group, 1) for x in (k, v))
    scores, mask = q @ k.mT, seen((len(q), q.shape[2], k.shape[2]), options)
    logits = np.where(mask, scale * scores, -1e300)
    weights = mask * np.exp(logits - logits.max(3, keepdims=True))
    weights /= np.maximum(weights.sum(3, keepdims=True), 1e-300)
    d_scores = weights * (g @ v.mT - (weights * (g @ v.mT)).sum(3, keepdims=True))
    if g_residual is not None:
        d_scores += weights * g_residual.swapaxes(1, 2)[..., None]
    dk, dv = (
        x.reshape(len(x), -1, group, *x.shape[2:]).sum(2)
        for x in (scale * d_scores.mT @ q, weights.mT @ g)
    )
    residual = np.logaddexp.reduce(logits, 3).clip(-0.7 * np.finfo("f4").max)
    arrays = [x.swapaxes(1, 2) for x in (weights @ v, scale * d_scores @ k, dk, dv, residual)]
    return arrays, (d_scores * scores).sum(), np.linalg.norm(d_scores * scores)


def may_hide(options):
    """The options that let a key hold anything. Segments do if the queries' are in one piece."""
    ids = options.get("segment_ids", [])
    rows = ids[0] if isinstance(ids, tuple) else ids
    is_whole = all(np.count_nonzero(np.diff(row)) < len(set(row)) for row in rows)
    return {name: value for name, value in options.items() if is_whole or name != "segment_ids"}


def check(case, dtype="float16", **how):
    """Under `jit`, with NaN in padded queries and unseen keys, and with every array traced."""
    (batch, queries, keys, heads, key_heads, width), options = CASES.get(str(case), case)
    rng = np.random.default_rng(0)
    q, g = rng.standard_normal((2, batch, queries, heads, width)).astype(jnp.dtype(dtype))
    k, v = rng.standard_normal((2, batch, keys, key_heads, width)).astype(jnp.dtype(dtype))
    g_residual = 4 * rng.standard_normal(q.shape[:3], np.float32)
    (*expected, residual), d_scale, terms = truth(options, q, k, v, g, g_residual)
    for sequence, length in enumerate(options.get("query_seq_lengths", ())):
        q[sequence, length:] = g[sequence, length:] = g_residual[sequence, length:] = np.nan
    is_unseen = ~seen((batch, queries, keys), may_hide(options)).any((1, 2))
    k[is_unseen], v[is_unseen] = np.nan, np.where(np.arange(width) % 2, np.nan, np.inf)
    traced = {name: np.array(options[name]) for name in AT_RUN_TIME if name in options}
    if (ids := options.get("segment_ids")) is not None:
        traced["segment_ids"] = (
            tuple(map(np.array, ids)) if isinstance(ids, tuple) else np.array(ids)
        )

    def run(traced, q, k, v, g):
        def f(q, k, v, scale):
            return flash.attention(q, k, v, return_residual=True, **options | traced | how | scale)

        both, pull_back = jax.vjp(f, q, k, v, {n: x for n, x in traced.items() if n == "scale"})
        return *both[::-1], *pull_back((g, g_residual))

    our_residual, *ours, by_scale = jax.jit(run)(traced, q, k, v, g)
    rounding = float(jnp.finfo(dtype).eps) / 2  # A gradient passes through four.
    for part, got, want in zip(("out", "dq", "dk", "dv"), ours, expected, strict=True):
        assert got.dtype == dtype
        within = 4 * rounding * np.abs(want).max() + 1e-6
        np.testing.assert_allclose(np.float64(got), want, 0, within, err_msg=f"{part} of {case}")
        assert not np.asarray(got)[~want.any(-1) & (part == "out")].any()
    np.testing.assert_allclose(our_residual, residual, 1e-6, 2 * rounding, err_msg=str(case))
    if by_scale:
        np.testing.assert_allclose(by_scale["scale"], d_scale, 0, 16 * rounding * terms)


def check_an_offset(dtype, queries, **how):
    """The values, then the keys, share an offset of 100 standard deviations or more.

    No gradient depends on it. It differs by column and by head, and the padding does not share it.
    """
    rng = np.random.default_rng(0)
    q, g = rng.standard_normal((2, 1, queries, 4, 64))
    k, v = rng.standard_normal((2, 1, 1040, 2, 64))
    options = {"key_value_seq_lengths": [1030], "mask": np.arange(1040) >= 7}
    offset = np.zeros_like(k)
    offset[:, 7:1030] = rng.choice([-120, -100, 100, 120], (2, 64))
    run = jax.jit(functools.partial(both_passes, flash.attention, options | how))
    for keys, values in ((k, v + offset), (k + offset, v)):
        arrays = [x.astype(jnp.dtype(dtype)) for x in (q, keys, values, g)]
        for got, want in zip(run(*arrays), truth(options, *arrays)[0][:4], strict=True):
            within = 2 * float(jnp.finfo(dtype).eps) * abs(want).max()
            np.testing.assert_allclose(np.float64(got), want, 0, within)
