"""`lab.mma` and `flash.attention`, on this device and lowered for others."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_lab as lab
from pallas_lab import flash
from pallas_lab.diagnosis.analysis.launches import trace
from pallas_scan.children import run_python
from pallas_scan.compat import gpu_interpreter, jax_is_before, pallas_module
from pallas_scan.hardware import device_for
from tests.lab.flash import attention_cases
from tests.marks import needs_mma


def shaped(*shape, dtype=jnp.float16):
    return jax.ShapeDtypeStruct(shape, dtype)


ARRAYS = np.float16(np.random.default_rng(0).standard_normal((3, 1, 64, 1, 64)))
KERNELS = functools.partial(flash.attention, implementation="mma")


@pytest.mark.parametrize("name", attention_cases.CASES)
def test_xla_gives_the_right_values_and_gradients(name):
    attention_cases.check(name, implementation="xla")


@pytest.mark.each_jax
@pytest.mark.sample(
    also=("mma-a padded chunk", "mma-local", "mma-under", "mma-widest", "wgmma-a padd")
)
@pytest.mark.parametrize("name", attention_cases.CASES)
@pytest.mark.parametrize("implementation", ["mma", "wgmma"])
def test_the_kernels_give_the_right_values_and_gradients(implementation, name):
    can_interpret = device_for().kind == "cpu" and not jax_is_before(0, 12, 2)
    if implementation == "wgmma" and not (device_for().has_wgmma or can_interpret):
        pytest.skip("needs Hopper, or JAX 0.12.2 on a CPU")
    attention_cases.check(name, implementation=implementation)


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.full) for n in range(2, 20))]
)
def test_random_problems(seed):
    rng = np.random.default_rng(seed)
    queries, keys = (int(rng.choice([1, 63, 64, 65, 127, 190])) for _ in "qk")
    options = {
        "is_causal": True,
        "local_window_size": tuple(map(int, rng.integers(0, 100, 2))),
        "query_seq_lengths": rng.integers(0, queries + 1, 2).tolist(),
        "key_value_seq_lengths": rng.integers(0, keys + 1, 2).tolist(),
        "segment_ids": rng.integers(-1, 2, (2, 5)).repeat(39, 1)[:, :keys].tolist(),
    }
    options["query_offset"] = rng.integers(-20, keys + 20, 2).tolist()
    options["mask"] = rng.random((2, 1, 1, keys)) < 0.8
    options["segment_ids"] = rng.integers(0, 2, (2, queries)).tolist(), options["segment_ids"]
    options = {name: value for name, value in options.items() if rng.random() < 0.5}
    shape = 2, queries, keys, int(rng.choice([1, 3])), 1, int(rng.choice([8, 64]))
    dtype = "bfloat16" if seed % 2 and device_for().capability != (7, 5) else "float16"
    attention_cases.check((shape, options), dtype, implementation="mma")


def test_huge_equal_scores_share_their_weight():
    q = jnp.full((1, 64, 1, 64), 20_000, "float16")
    dv = jax.grad(lambda v: KERNELS(q, q, v).astype("float32").sum())(jnp.zeros_like(q))
    np.testing.assert_allclose(dv, 1, atol=1e-3)


@pytest.mark.parametrize(("dtype", "queries"), [("float16", 3), ("bfloat16", 64)])
def test_gradients_when_the_values_or_the_keys_share_an_offset(dtype, queries):
    attention_cases.check_an_offset(dtype, queries, implementation="mma", interpret=True)


def test_xla_takes_a_long_sequence_a_few_queries_at_a_time():
    options = {"is_causal": True, "query_seq_lengths": [550], "segment_ids": [[0, 1] * 300]}
    attention_cases.check(((1, 600, 600, 2, 1, 8), options), implementation="xla")
    slope = jax.grad(lambda x: flash.attention(x, x, x, is_causal=True, implementation="xla").sum())
    short, long = (
        jax.jit(slope).lower(shaped(1, n, 8, 64, dtype="f4")).compile().memory_analysis()
        for n in (8192, 16384)
    )
    assert long.temp_size_in_bytes < min(2.2 * short.temp_size_in_bytes, 2**30)


@pytest.mark.sample(also=("False-a padding mask", "False-decoding-xla", "False-padded-xla"))
@pytest.mark.parametrize("implementation", ["mma", "xla"])
@pytest.mark.parametrize("name", ["a padding mask", "padded", "packed, under a block", "decoding"])
@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.full)])
def test_no_rank_or_dtype_is_promoted(implementation, x64, name):
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(x64),
    ):
        attention_cases.check(name, implementation=implementation)


@pytest.mark.parametrize("shape", [(2, 4, 9, 30), (4, 1, 30), (9, 1)])
def test_a_key_that_a_general_mask_hides_may_hold_anything(shape):
    mask = np.random.default_rng(0).random(shape) < 0.3
    options = {"mask": mask, "local_window_size": (2, 3), "query_offset": [0, 11]}
    assert not attention_cases.seen((2, 9, 30), options).any((1, 2)).all()
    attention_cases.check(((2, 9, 30, 4, 2, 8), options), implementation="xla")


@pytest.mark.parametrize(("queries", "how"), [(300, "xla"), (8, "mma")])
def test_an_eager_call_is_compiled_once(queries, how, caplog):
    x = jnp.ones((1, queries, 1, 8), "float16")
    attend = functools.partial(flash.attention, x, x, x, is_causal=True, implementation=how)
    with jax.log_compiles():
        attend(query_offset=0)
        assert "Compiling" in caplog.text
        caplog.clear()
        attend(query_offset=1)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_second_derivative_says_what_to_use(derivative):
    def curvature(**how):
        slope = jax.grad(lambda q: flash.attention(q, q, q, **how).sum())
        return jax.eval_shape(derivative(lambda q: slope(q).sum()), ARRAYS[0, :, :8, :, :8])

    with pytest.raises((TypeError, NotImplementedError), match="implementation='xla'"):
        curvature(interpret=True)
    assert curvature(implementation="xla").shape == (1, 8, 1, 8)


@needs_mma
@pytest.mark.parametrize(("queries", "keys"), [(100, 100), (1, 301)])
def test_wgmma_takes_any_length(queries, keys):
    q, k = shaped(1, queries, 2, 64), shaped(1, keys, 1, 64)
    options = {"implementation": "wgmma"}
    both = functools.partial(attention_cases.both_passes, flash.attention, options)
    assert lab.lower_for("H100", both, q, k, k, q).as_text().count("custom_call @mosaic_gpu") == 3


def test_checkpoint_vmap_no_batch_axis_and_64_bit_mode():
    def gradient(f):
        def loss(*arrays):
            attend = jax.checkpoint(functools.partial(f, key_value_seq_lengths=np.int64(40)))
            return jnp.sin(jax.vmap(attend)(*arrays).astype(float)).sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))(*ARRAYS)

    with jax.enable_x64(True):
        truth = gradient(functools.partial(flash.attention, implementation="xla"))
        for got, want in zip(gradient(KERNELS), truth, strict=True):
            np.testing.assert_allclose(got, want, atol=2**-9 * abs(want).max())


@pytest.mark.each_jax
@pytest.mark.parametrize(
    ("key", "dtype", "width", "reason"),
    [
        ("cpu", "float16", 64, None),
        ("T4", "bfloat16", 64, "only float16|JAX 0.11"),
        ("H100", "float32", 64, "query is float32"),
        ("H100", "float16", 264, "heads of up to 256"),
        ("v5e", "bfloat16", 64, "do not run on TPU"),
    ],
)
def test_where_no_kernel_is_native_xla_runs_with_one_warning(simulate, key, dtype, width, reason):
    simulate(key)
    arrays = [shaped(1, 64, 1, width, dtype=dtype)] * 3
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert trace(flash.attention, *arrays)[1] == trace(flash.attention, *arrays)[1] == []
    said = [str(w.message) for w in caught if w.category is RuntimeWarning]
    assert [bool(re.search(reason, text)) for text in said] == ([True] if reason else [])
    if reason:
        with pytest.raises(ValueError, match=f"implementation='mma' cannot run here.*({reason})"):
            jax.eval_shape(KERNELS, *arrays)


@needs_mma
def test_wgmma_is_hoppers_default_except_to_decode(simulate):
    arrays, named = [shaped(1, 64, 1, 64)] * 3, functools.partial(KERNELS, implementation="wgmma")
    for card, queries, expected in (("H100", 64, True), ("H100", 1, False), ("A100", 64, False)):
        simulate(card)
        traced = jax.make_jaxpr(flash.attention)(shaped(1, queries, 1, 64), *arrays[1:])
        assert ("wgmma" in str(traced).replace("WGMMA", "")) == expected
    simulate("A100")
    with pytest.raises(ValueError, match="only Hopper has"):
        jax.eval_shape(functools.partial(named), *arrays)


@needs_mma
def test_a_batch_of_70_000_is_a_legal_launch(simulate):
    simulate("A100")
    ((launch, *_),) = trace(flash.attention, *[shaped(70_000, 64, 1, 64)] * 3)[1]
    assert launch.params["meshes"][0].grid == (70_000,)


@pytest.mark.each_jax
@needs_mma
@pytest.mark.parametrize("card", ["T4", "H100"])
def test_both_passes_are_native(card):
    both = functools.partial(attention_cases.both_passes, flash.attention, {"is_causal": True})
    text = lab.lower_for(card, both, *[shaped(2, 1000, 4, 64)] * 4).as_text()
    assert text.count("custom_call @mosaic_gpu") == 3


@pytest.mark.each_jax
@needs_mma
def test_the_interpreter_loads_from_a_transposed_ref():
    plgpu, x = pallas_module("mosaic_gpu"), jnp.arange(2 * 64 * 16.0).reshape(2, 64, 16)

    def kernel(x_ref, out_ref):
        out_ref[...] = plgpu.load(x_ref.at[1].transpose((1, 0)), layout=plgpu.Layout.WGMMA)

    out_type = shaped(16, 64, dtype=x.dtype)
    turned = plgpu.kernel(kernel, out_type=out_type, interpret=gpu_interpreter())(x)
    np.testing.assert_array_equal(turned, x[1].T)


HEADS = [shaped(1, 64, 4, 64)] * 3


@pytest.mark.parametrize(
    ("arrays", "options", "error", "message"),
    [
        ([*HEADS[:2], shaped(1, 64, 4, 64, dtype="float32")], {}, TypeError, "value must have"),
        ([shaped(1, 64, 4, 64, dtype="int32")] * 3, {}, TypeError, "query must be an array of"),
        ([shaped(64, 64)] * 3, {}, ValueError, "query must be .batch, length, heads"),
        ([shaped(1, 64, n, 64) for n in (4, 3, 3)], {}, ValueError, "key's 3 heads must divide"),
        ([shaped(1, 64, 4, n) for n in (64, 32, 32)], {}, ValueError, "key must have the batch"),
        ([shaped(1, n, 4, 64) for n in (64, 64, 9)], {}, ValueError, "value must have key's shape"),
        (HEADS, {"local_window_size": -1}, ValueError, "local_window_size must"),
        (HEADS, {"local_window_size": 1.5}, TypeError, "local_window_size must"),
        (HEADS, {"is_causal": "yes"}, TypeError, "is_causal must"),
        (HEADS, {"scale": np.ones(2)}, TypeError, "scale must"),
        (HEADS, {"query_seq_lengths": [1, 2]}, ValueError, "query_seq_lengths must have shape"),
        (HEADS, {"key_value_seq_lengths": [1.0]}, TypeError, "key_value_seq_lengths must hold"),
        (HEADS, {"segment_ids": [[0]]}, ValueError, "segment_ids must have shape"),
        (HEADS, {"segment_ids": ([[0] * 64], [[0]])}, ValueError, r"segment_ids\[1\] must have"),
        (HEADS, {"segment_ids": [[0] * 64, [0]]}, ValueError, r"segment_ids\[0\] must have"),
        ([shaped(1, 2, 4, 64), *HEADS[1:]], {"segment_ids": [[0] * 64]}, ValueError, "be a pair"),
        (HEADS, {"query_offset": 1.0}, TypeError, "query_offset must hold integers"),
        (HEADS, {"query_offset": [1, 2]}, ValueError, "query_offset must have shape"),
        (HEADS, {"mask": np.ones(64)}, TypeError, "mask must hold booleans"),
        (HEADS, {"mask": np.ones((2, 64), bool)}, ValueError, "mask must broadcast"),
        (HEADS, {"bias": np.ones(64, bool)}, TypeError, "bias must hold real"),
        (HEADS, {"return_residual": 1}, TypeError, "return_residual must"),
        (HEADS, {"implementation": "cudnn"}, ValueError, "implementation must be"),
        (HEADS, {"interpret": 1}, TypeError, "interpret must be"),
    ],
)
def test_bad_arguments_are_named(arrays, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(flash.attention, **options), *arrays)


@needs_mma
def test_a_t4_says_what_its_tensor_cores_take(simulate):
    simulate("T4")
    a, b = shaped(64, 16, dtype=jnp.bfloat16), shaped(16, 8, dtype=jnp.bfloat16)
    with pytest.raises(TypeError, match=r"Tesla T4 take float16 .* these are bfloat16"):
        jax.eval_shape(lab.mma, shaped(64, 8, dtype=jnp.float32), a, b)


def test_mma_says_which_shapes_it_takes():
    with pytest.raises(ValueError, match="multiples of 64, 16 and 8"):
        lab.mma(jnp.zeros((32, 8)), jnp.zeros((32, 16), "f2"), jnp.zeros((16, 8), "f2"))


@pytest.mark.parametrize("shape", [(2, 4, 300, 9), (4, 1, 9), (2, 1, 300, 1), ()])
def test_any_mask_and_a_bias_are_as_in_jax(shape):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, n, h, 8), "float32") for n, h in ((300, 4), (9, 2), (9, 2)))
    bias, mask = np.float32(rng.standard_normal(shape)), np.array(rng.random(shape) < 0.7)
    mask |= np.arange(shape[-1]) == 0 if shape else True  # JAX differs where nothing is seen.

    def gradients(f):
        def loss(*arrays):
            return jnp.sin(f(*arrays, mask, is_causal=True)).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3)))(q, k, v, bias)

    found = map(jax.tree.leaves, map(gradients, (flash.attention, jax.nn.dot_product_attention)))
    for got, want in zip(*found, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.each_jax
@needs_mma
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"bias": np.zeros(64)}, "no bias"),
        ({"mask": np.eye(64, dtype=bool)}, r"this is \(1, 1, 64, 64\)"),
    ],
)
def test_a_bias_or_a_general_mask_takes_xla_with_a_warning(simulate, options, reason):
    simulate("T4")
    with pytest.warns(RuntimeWarning, match=reason):
        assert trace(functools.partial(flash.attention, **options), *HEADS)[1] == []
    assert len(trace(functools.partial(flash.attention, mask=np.ones(64, bool)), *HEADS)[1]) == 1


@pytest.mark.each_jax
def test_a_model_imports_attention_alone_and_jax_is_not_patched():
    program = """
import sys
import jax
from pallas_lab import flash
from jax._src.interpreters.mlir import _platform_specific_lowerings as rules
assert not {"matplotlib", "tqdm", "pallas_lab.devices"} & set(sys.modules)
x = jax.numpy.ones((1, 8, 1, 16), "float16")
flash.attention(x, x, x, interpret=True)
import pallas_lab
assert all(getattr(pallas_lab, name) for name in dir(pallas_lab))
ours = {"mma", "layout_cast"}  # Every JAX is taught one of these, or both.
assert not ours & set(map(str, rules["cpu"]))
pallas_lab.current_device()
assert ours & set(map(str, rules["cpu"]))
"""
    run_python("-c", program)
