"""The emulator on Hopper's TMA, barriers and wgmma: JAX's own kernels, and a team with slips."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.ops.gpu import attention_mgpu, hopper_matmul_mgpu, ragged_dot_mgpu

import pallas_lab as lab
from pallas_lab.compilers import jobs
from tests.cards.building import emulated, on
from tests.cards.emulating import emulating

pytestmark = [emulated, on("H100")]

SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)


def half(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float16")


def agrees(card, f, reference, *args):
    with emulating(card):
        result = jax.device_get(jax.jit(f)(*args))
    wide = [np.float32(a) if a.dtype == "float16" else a for a in args]
    for got, want in zip(jax.tree.leaves(result), jax.tree.leaves(reference(*wide)), strict=True):
        np.testing.assert_allclose(np.float32(got), want, atol=2e-3 * abs(want).max())


def both_passes(f):
    def run(*args):
        out, back = jax.vjp(f, *args[:-1])
        return out, back(args[-1])

    return run


def test_jax_matmul(card):
    config = hopper_matmul_mgpu.TuningConfig(64, 64, 64, 2)
    agrees(
        card,
        lambda a, b: hopper_matmul_mgpu.matmul(a, b, None, config),
        jnp.dot,
        half(128, 256),
        half(256, 256),
    )


def test_jax_attention(card):
    blocks = dict.fromkeys(("block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), 64)
    config = attention_mgpu.TuningConfig(64, 64, 2, **blocks)
    theirs = both_passes(lambda q, k, v: attention_mgpu.attention(q / 8, k, v, config))
    agrees(card, theirs, both_passes(jax.nn.dot_product_attention), *half(4, 1, 256, 1, 64))


def ragged(a, b, sizes):
    blocks = dict.fromkeys(("block_m", "block_n", "block_k"), 64)
    return ragged_dot_mgpu.ragged_dot(
        a, b, group_sizes=sizes, max_concurrent_steps=2, grid_block_n=1, **blocks
    )


def test_jax_ragged_dot(card):
    """Its sum fits in its ring. Lesson 21 shows the race when it does not."""
    agrees(card, ragged, lax.ragged_dot, half(256, 128), half(3, 128, 128), np.int32([100, 0, 156]))


def team(slip, a, b):
    """A producer and a consumer, with a ring of two slots, and a store through the TMA."""
    steps = len(b) // 64

    def kernel(a_ref, b_ref, out_ref, a_tiles, b_tiles, tile, full, free):
        @pl.when(lax.axis_index("wg") == 1)
        def producer():
            @pl.loop(0, steps)
            def _(k):
                slot, piece = k % 2, pl.ds(64 * k, 64)
                if slip != "refills without waiting":
                    pl.when(k >= 2)(lambda: plgpu.barrier_wait(free.at[slot]))
                plgpu.copy_gmem_to_smem(a_ref.at[:, piece], a_tiles.at[slot], full.at[slot])
                plgpu.copy_gmem_to_smem(b_ref.at[piece], b_tiles.at[slot], full.at[slot])

        def accumulate(total_ref):
            @pl.loop(0, steps)
            def _(k):
                slot = k % 2
                if slip != "waits late":
                    plgpu.barrier_wait(full.at[slot])
                plgpu.wgmma(total_ref, a_tiles.at[slot], b_tiles.at[slot])
                if slip == "waits late":
                    plgpu.barrier_wait(full.at[slot])
                plgpu.wgmma_wait(1 if slip == "frees too soon" else 0)
                if slip not in ("never frees", "refills without waiting"):
                    pl.when(k + 2 < steps)(lambda: plgpu.barrier_arrive(free.at[slot]))

            return total_ref[...]

        @pl.when(lax.axis_index("wg") == 0)
        def consumer():
            tile[...] = pl.run_scoped(accumulate, plgpu.ACC((64, 64), jnp.float32)).astype(
                "float16"
            )
            if slip != "no fence":
                plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(tile, out_ref)
            if slip == "reuses the tile":
                tile[...] = plgpu.layout_cast(jnp.zeros((64, 64), "float16"), plgpu.Layout.WGMMA)
            if slip != "ends too soon":
                plgpu.wait_smem_to_gmem(0)

    ring, arrivals = (
        plgpu.SMEM((2, 64, 64), jnp.float16, transforms=SWIZZLED),
        3 if slip == "counts too many" else 2,
    )
    scratch = [ring, ring, plgpu.SMEM((64, 64), jnp.float16, transforms=SWIZZLED)]
    scratch += [plgpu.Barrier(num_arrivals=arrivals, num_barriers=2), plgpu.Barrier(num_barriers=2)]
    result = jax.ShapeDtypeStruct((64, 64), jnp.float16)
    return plgpu.kernel(
        kernel, out_type=result, scratch_types=scratch, num_threads=2, thread_name="wg"
    )(a, b)


def test_a_sound_team(card):
    agrees(card, partial(team, None), jnp.dot, half(64, 320), half(320, 64))


@pytest.mark.parametrize(
    ("slip", "named"),
    [
        ("waits late", r"`a_tiles` before the wait.*line \d+, `plgpu.wgmma"),
        ("frees too soon", "refills `a_tiles` too soon, while a `wgmma`"),
        ("refills without waiting", "refills `a_tiles` too soon|overrun"),
        ("no fence", "`tile`.*commit_smem"),
        ("reuses the tile", "`tile` too soon, while the TMA"),
        ("ends too soon", "may end before its copy"),
        ("never frees", "Deadlock.*warpgroup 0 waits.*full.*warpgroup 1 waits.*free"),
        ("counts too many", "Deadlock.*full"),
    ],
)
def test_each_slip_is_named(card, monkeypatch, slip, named):
    monkeypatch.setenv(jobs.ENVIRONMENT, sys.prefix)
    monkeypatch.setattr(jobs, "live", lambda python, work, *job: work(*job) | {"jax": ""})
    with pytest.raises(lab.Fault, match=named):
        lab.emulate(card, partial(team, slip), half(64, 320), half(320, 64))
