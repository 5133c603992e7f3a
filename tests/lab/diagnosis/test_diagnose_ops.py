"""The kernels that come with JAX are right, so `diagnose` finds no fault and few doubts."""

import re
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

from pallas_lab import diagnose
from tests.lab.diagnosis.gallery import array

HEADS = array(1, 2, 256, 128)
TOKENS = array(1, 256, 2, 64, dtype="float16")
SQUARE = array(256, 256)
HALF = array(256, 256, dtype="float16")
GROUPS = np.array([100, 0, 156], "int32")
KEY = np.array([1, 2], "uint32")
LENGTHS, PAGES = np.array([40, 64], "int32"), np.arange(8, dtype="int32").reshape(2, 4)
TILES = {"block_m": 64, "block_n": 64, "block_k": 64, "max_concurrent_steps": 2, "grid_block_n": 1}


def gradient(f):
    return jax.grad(lambda *args: f(*args).astype("float32").sum())


def splash(ops, transform=lambda f: f):
    masks = ops.MultiHeadMask([ops.CausalMask((256, 256))] * 2)
    attend = ops.make_splash_mha_single_device(masks, block_sizes=ops.BlockSizes.get_default())
    return transform(attend), *[array(2, 256, 128)] * 3


def paged(ops):
    pages = array(1, 8, 16, 128)
    f = partial(ops.paged_attention, pages_per_compute_block=2)
    return f, array(2, 8, 128), pages, pages, LENGTHS, PAGES


def ragged_paged(ops):
    f = partial(ops.ragged_paged_attention, num_kv_pages_per_block=2, num_queries_per_block=8)
    starts, count = np.array([0, 5, 16], "int32"), np.array([2], "int32")
    return f, array(16, 8, 128), array(8, 16, 4, 128), LENGTHS, PAGES, starts, count


def triton_paged(ops):
    pages = array(1, 8, 16, 64, dtype="float16")
    f = partial(ops.paged_attention, pages_per_compute_block=2, k_splits=2)
    return f, array(2, 16, 64, dtype="float16"), pages, pages, PAGES, LENGTHS


def ragged_dot(ops):
    def f(a, b, sizes):
        return ops.ragged_dot(a, b, group_sizes=sizes, **TILES)

    return f, HALF, array(3, 256, 256, dtype="float16"), GROUPS


def mosaic_attention(ops):
    def f(*args):  # It asks for CUDA's version.
        with mock.patch.object(
            ops, "cuda_versions", mock.Mock(cuda_runtime_get_version=lambda: 13000)
        ):
            return ops.attention(*args, config=ops.TuningConfig(64, 64, 2))

    return f, *[TOKENS] * 3


def transposed_ragged_dot(ops):
    def f(*args):  # It asks the device for its `core_count`.
        return ops.transposed_ragged_dot(*args[:2], group_sizes=args[2], **TILES)

    return f, HALF, HALF, GROUPS


# A module of `pallas.ops`, a case, and from the module a function and its arguments.
CASES = [
    ("tpu.matmul", "forward", lambda m: (partial(m.matmul, block_shape=(128, 128), block_k=128), SQUARE, SQUARE)),
    ("tpu.flash_attention", "causal", lambda m: (partial(m.flash_attention, causal=True), *[HEADS] * 3)),
    ("tpu.flash_attention", "gradient", lambda m: (gradient(partial(m.flash_attention, causal=True)), *[HEADS] * 3)),
    ("tpu.splash_attention", "forward", splash),
    ("tpu.splash_attention", "gradient", partial(splash, transform=gradient)),
    ("tpu.paged_attention", "forward", paged),
    ("tpu.ragged_paged_attention", "forward", ragged_paged),
    ("tpu.megablox.gmm", "gmm", lambda m: (m.gmm, array(256, 200), array(3, 200, 256), GROUPS)),
    ("tpu.megablox.gmm", "tgmm", lambda m: (m.tgmm, SQUARE, SQUARE, GROUPS)),
    ("tpu.random.threefry", "bits", lambda m: (m.plthreefry_random_bits, KEY, 32, (300, 300))),
    ("tpu.random.philox", "bits", lambda m: (m.philox_random_bits, KEY, 32, (300, 300))),
    ("gpu.attention", "gradient", lambda m: (gradient(partial(m.mha, segment_ids=None, causal=True)), *[TOKENS] * 3)),
    ("gpu.decode_attention", "forward", lambda m: (partial(m.mqa, k_splits=2), array(1, 8, 64), *[array(1, 256, 64)] * 2)),
    ("gpu.paged_attention", "forward", triton_paged),
    ("gpu.layer_norm", "gradient", lambda m: (gradient(m.layer_norm), array(2, 8, 200), array(200), array(200))),
    ("gpu.rms_norm", "gradient", lambda m: (gradient(m.rms_norm), array(2, 8, 200), array(200), array(200))),
    ("gpu.softmax", "ragged", lambda m: (m.softmax, array(8, 200))),
    ("gpu.attention_mgpu", "forward", mosaic_attention),
    ("gpu.hopper_matmul_mgpu", "forward", lambda m: (m.matmul, HALF, HALF, None, m.TuningConfig(64, 64, 64, 2))),
    ("gpu.ragged_dot_mgpu", "forward", ragged_dot),
    ("gpu.transposed_ragged_dot_mgpu", "forward", transposed_ragged_dot),
]  # fmt: skip


# What may be left unanalysed in a module's kernels. In any other module, nothing may.
DOUBTS = {
    "splash_attention|gmm": "on other data",
    "splash_attention": "share as scratch memory",  # In JAX 0.10, it keeps its sums in outputs.
    "tpu.*paged_attention": "on other data|stores to a Ref that its indices may come from",
    "attention_mgpu|hopper_matmul": "barriers between warpgroups",
    "gpu.paged_attention|ragged_dot": "is loaded from memory|copies that it makes by hand",
}


@pytest.mark.sample(
    every=5, also=("gpu.attention_mgpu f", "gpu.ragged_dot_mgpu", "tpu.ragged_paged")
)
@pytest.mark.parametrize(
    ("module", "build"), [pytest.param(m, build, id=f"{m} {name}") for m, name, build in CASES]
)
def test_no_false_alarm(module, build):
    f, *args = build(pytest.importorskip(f"jax.experimental.pallas.ops.{module}"))
    findings = diagnose(f, *args, target=module[:3])
    allowed = [doubt for modules, doubt in DOUBTS.items() if re.search(modules, module)]
    assert not [x for x in findings if not any(re.search(doubt, x.message) for doubt in allowed)]
