"""The emulator on Hopper's TMA, barriers and wgmma: JAX's own kernels, and a team with slips."""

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
from tests.cards.building import emulated, on
from tests.cards.emulating import emulating
from tests.course.manual import examples
from tools import ROOT

pytestmark = [emulated, on("H100"), pytest.mark.usefixtures("in_this_process")]

SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)


def half(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float16")


def agrees(card, f, reference, *args):
    with emulating(card):
        result = jax.device_get(jax.jit(f)(*args))
    are_close(result, reference, *args)


def are_close(result, reference, *args):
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
    arrays = half(4, 1, 256, 1, 64)
    with pytest.raises(
        lab.Fault, match=r"`lse_smem`.*attention_mgpu.py, line.*commit_smem"
    ) as caught:
        lab.emulate(card, theirs, *arrays)  # Its backward pass refills a tile with no fence.
    are_close(caught.value.run.result, both_passes(jax.nn.dot_product_attention), *arrays)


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
def test_each_slip_is_named(card, slip, named):
    with pytest.raises(lab.Fault, match=named) as caught:
        lab.emulate(card, partial(team, slip), half(64, 320), half(320, 64))
    assert (caught.value.run is None) == ("Deadlock" in named) or "overrun" in named


ROWS = np.random.default_rng(0).standard_normal((6, 128), np.float32)


def sharing_registers(memory_registers, x):
    def kernel(x_ref, out_ref):
        def step(index, tile):
            out_ref[lax.axis_index("wg"), index[0]] = tile[0]
            plgpu.commit_smem()

        plgpu.emit_pipeline_warp_specialized(
            step,
            grid=(len(x),),
            in_specs=[plgpu.BlockSpec((1, 128), lambda i: (i, 0))],
            max_concurrent_steps=2,
            num_compute_wgs=2,
            wg_axis="wg",
            memory_registers=memory_registers,
        )(x_ref)

    twice = jax.ShapeDtypeStruct((2, *x.shape), x.dtype)
    return plgpu.kernel(kernel, out_type=twice, num_threads=3, thread_name="wg")(x)


def test_registers_beyond_the_pool_hang(card):
    assert (lab.emulate(card, partial(sharing_registers, 40), ROWS).result == ROWS).all()
    with pytest.raises(lab.Fault, match=r"= 512.*= 504.*`memory_registers`"):
        lab.emulate(card, partial(sharing_registers, 32), ROWS)


def summing(width, fenced, x):
    def kernel(x_ref, out_ref):
        def step(_, piece, total):
            total += piece[0, 3]
            if fenced:
                plgpu.commit_smem()
            return total

        specs = [plgpu.BlockSpec((1, width), lambda i: (i, 0))]
        options = {"max_concurrent_steps": 2, "init_carry": jnp.float32(0)}
        out_ref[0] = plgpu.emit_pipeline(step, grid=(len(x),), in_specs=specs, **options)(x_ref)

    return plgpu.kernel(kernel, out_type=jax.ShapeDtypeStruct((1,), x.dtype))(x)


@pytest.mark.parametrize(
    ("width", "fenced", "named"),
    [
        (16, True, r"misaligned address in `piece` \(a tile of `x_ref`\).*multiple of 128"),
        (32, False, r"refills `piece`.*no proxy fence.*`total \+= piece\[0, 3\]`.*commit_smem"),
    ],
)
def test_a_pipelines_fault_names_its_tile_and_keeps_the_values(card, width, fenced, named):
    with pytest.raises(lab.Fault, match=named) as caught:
        lab.emulate(card, partial(summing, width, fenced), ROWS)
    np.testing.assert_allclose(caught.value.run.result, ROWS[:, 3].sum(), rtol=1e-5)


def test_an_accumulator_that_is_read_too_soon(card):
    def kernel(x_ref, out_ref, a_tile, b_tile, total_ref):
        a_tile[...] = b_tile[...] = plgpu.load(x_ref, layout=plgpu.Layout.WGMMA, optimized=False)
        plgpu.commit_smem()
        plgpu.wgmma(total_ref, a_tile, b_tile)
        out_ref[...] = plgpu.wgmma_accumulator_load(total_ref, wait_n=1)
        plgpu.wgmma_wait(0)

    scratch = [plgpu.SMEM((64, 64), "float16", transforms=SWIZZLED)] * 2
    scratch += [plgpu.ACC((64, 64), jnp.float32)]
    f = plgpu.kernel(
        kernel, out_type=jax.ShapeDtypeStruct((64, 64), "float32"), scratch_types=scratch
    )
    with pytest.raises(lab.Fault, match="accumulator is read while its `wgmma`"):
        lab.emulate(card, f, half(64, 64))


def test_the_tma_adds_atomically(card):
    def kernel(x_ref, total_ref, tile):
        tile[0] = x_ref[lax.axis_index("i")]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tile, total_ref, reduction_op="add")
        plgpu.wait_smem_to_gmem(0)

    scratch, total = [plgpu.SMEM((1, 128), jnp.float32)], jax.new_ref(jnp.ones((1, 128)))
    f = plgpu.kernel(kernel, out_type=(), grid=(6,), grid_names=("i",), scratch_types=scratch)
    assert lab.emulate(card, f, ROWS, total).launches[0].unordered_sums == ["total_ref"]
    np.testing.assert_allclose(total[0], 1 + ROWS.sum(0), atol=1e-5)


def test_the_manuals_fence_for_global_memory(card):
    scope = {}
    (example,) = (text for text in examples(ROOT / "docs/emulator.md") if "fence_proxy" in text)
    exec(example, scope)

    def through_global_memory(fence, x):
        def kernel(x_ref, first_ref, second_ref, tile, landed):
            first_ref[...] = 2 * x_ref[...]
            fence()
            plgpu.copy_gmem_to_smem(first_ref, tile, landed)
            plgpu.barrier_wait(landed)
            second_ref[...] = tile[...]

        scratch = [plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()]
        like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return plgpu.kernel(kernel, out_type=[like_x] * 2, scratch_types=scratch)(x)[1]

    run = lab.emulate(card, partial(through_global_memory, scope["fence_global_memory"]), ROWS)
    np.testing.assert_array_equal(run.result, 2 * ROWS)
    with pytest.raises(lab.Fault, match=r"`first_ref` after threads stored.*only shared memory"):
        lab.emulate(card, partial(through_global_memory, plgpu.commit_smem), ROWS)
