"""Each revealed solution can be pasted and passes, as do other right answers. Slips do not."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_lab as lab
from pallas_lab import exercises
from pallas_lab.exercises import solutions
from tests.lab.exercises.pasting import multiply_add, paste, revealed
from tools import lessons

ALL = {name: e for path in lessons() for name, e in exercises.of_lesson(int(path.name[:2])).items()}
SOLUTIONS = solutions.PAGE.read_text("utf-8").splitlines()

# (exercise, what the solution says, what a reader might write, what they must be told)
SLIPS = [
    ("1a", "y_ref[...] + 1", "(y_ref[...] + 1)", "first is at row 0, column 0"),
    ("1a", "x_ref[...] * y_ref[...]", "x_ref * y_ref", r"line 3, `out_ref\[...\] = x_ref \* y_ref \+ 1`.*Load from it first"),
    ("1a", "x_ref[...] * y_ref[...]", "x * y", r"line 3, `out_ref\[...\] = x \* y \+ 1`.*captures `x`.*with `x_ref\[...\]`\.$"),
    ("1a", "x_ref[...] * y_ref[...]", "x_ref[: len(x)] * y[: x.shape[0]]", "captures `y`"),
    ("1a", "out_ref[...] =", "out_ref =", r"\*\*gap.*Write `out_ref\[...\] = value`"),
    ("1a", "* y_ref[...]", "* y_ref", "line 3.*Load from it first"),
    ("1a", "out_ref[...] =", "return", "line 3, `return x_ref.*Store the result"),
    ("1b", "out_ref[half:] = x_ref[:half]", "pass", r"row 4.*\*\*gap"),
    ("1b", "x_ref.shape[0] // 2", "4", r"float32\[2, 256\].*line 4, `out_ref\[:half\]"),
    ("1c", "jnp.sqrt(", "(", "values are wrong"),
    ("1c", "(x.shape[0], 1)", "x.shape", "line 5.*Invalid shape|should be float32 of shape"),
    ("1c", "jax.ShapeDtypeStruct((x.shape[0], 1), x.dtype)", "(x.shape[0], 1)", "needs a dtype too"),
    ("1c", "out_shape)(x)", "out_shape)", "Call that on the arrays"),
    ("1c", "return lab", "lab", "Put `return` before its launch"),
    ("1b", "out_ref[half:] = x_ref[:half]", "out_ref[2 * half] = x_ref[0]", r"out_of_bounds\*\*: On line 5, `out_ref\[2"),
    ("2a", "- 1 - i", "- i", r"out_of_bounds\*\*: On line 5, `out_ref(?![^\n]*grid)"),
    ("2a", "pl.num_programs(0) - 1", "7", r"float32\[5, 256\]"),
    ("2b", "grid=(len(x) - 1,)", "grid=(len(x),)", r"On line 4, .*grid \(8,\) is too large: a grid of \(7,\)"),
    ("2b", "x_ref[pl.ds(i + 1, 1)] -", "x_ref[pl.ds(i + 1, 1)] +", "of program 0"),
    ("2c", "x.shape[1] // 128", "x.shape[1] // 64", r"On line \d+, .*grid \(2, 4\) is too large"),
    ("2c", "(i + j) % 2", "j % 2", r"row 8, column 0.*program \(1, 0\)"),
    ("2c", "pl.ds(128 * j", "pl.ds(j", "race"),
    ("2c", "pl.program_id(0)", "jax.lax.axis_index('i')", "line 3.*use `pl.program_id"),
    ("2c", "grid=grid", "grid=grid, grid_names=('i', 'j')", "belong to another launch"),
    ("2c", "out_shape=out_shape", "out_type=out_shape", "belong to another launch"),
    ("2c", "(1 - 2 * ((i + j) % 2))", "(-1 if (i + j) % 2 else 1)", "Choose with `jnp.where`.$"),
    ("3a", "grid[1] - 1 - j", "128 * (grid[1] - 1 - j)", "block indices"),
    ("3a", "grid[1] - 1 - j", "1 - j", r"float32\[24, 384\]"),
    ("3b", "lambda i, j: (0, j)", "lambda i, j: (i, j)", r"`bias_ref`.*must return 0 there. The map is on line 10, `in_specs="),
    ("3b", "lambda i, j: (0, j)", "lambda i, j: (0, 0)", r"column 128.*program \(0, 1\)"),
    ("3b", "lambda i, j: (0, j)", "lambda j: (0, j)", "line 10, `in_specs=.*each axis of the grid.$"),
    ("3c", "pl.cdiv(m, 8)", "m // 8", "row 16.*No program writes there"),
    ("3c", "-n % 128", "0", "overhang"),
    ("4a", "(1 - whh) * x_ref", "x_ref", "time step 0, channel"),
    ("4a", "whh * h +", "whh[:, :1] * h +", "time step 1, channel 1"),
    ("4b", "steps - 1 - i", "steps - i", "out_of_bounds"),
    ("4b", "steps - 1 - i", "i", "time step 0"),
    ("4c", "lax.fori_loop(0,", "lax.fori_loop(1,", "channel"),
    ("4c", "-channels % 128", "0", "overhang"),
    ("4c", "return jnp.where(z <= 0, 0.0, z)", "out_ref[...] = h = jnp.where(z <= 0, 0.0, z); return h", "stores at every step"),
    ("5a", "max(channels // 4, 128)", "128", "should be 256 wide, not 128"),
    ("5a", "max(channels // 4, 128)", "channels // 4", "illegal_block"),
    ("5b", "[x_ref[pl.ds(4 * i + k, 1)] for k in range(4)]", "(x_ref[pl.ds(4 * i + k, 1)] for k in range(4))", "1 at a time"),
    ("5b", "x_ref[pl.ds(4 * i + k", "x_ref[pl.ds(i + k", "time step 4"),
    ("5c", "run(steps - steps % 8, steps % 8, h)", "pass", r"time step 24.*\*\*gap"),
    ("5c", "h = lax.fori_loop", "lax.fori_loop", "time step 24"),
    ("5c", "steps >= 8", "steps > 8", r"float32\[8, 256\].*\*\*gap"),
    ("6a", "(2 * i, 0)", "(16 * i, 0)", "out_of_bounds"),
    ("6a", "(2 * i, 0)", "(i, 0)", "row 8.*of program 1"),
    ("6b", "pl.program_id(1) == 0", "pl.program_id(0) == 0", "values are wrong"),
    ("6b", "pl.cdiv(x.shape[1], 128)", "x.shape[1] // 128", "gap"),
    ("6c", "jnp.float32", "jnp.bfloat16", "time step"),
    ("6c", "-channels % 128", "channels % 128", "gap"),
    ("7a", "jnp.where(slope <= 0, 0.0, slope)", "slope", "values are wrong"),
    ("7b", "return elementwise(kernel, v, g)", "return elementwise(kernel, v + 0.0, g)", "`add` happens outside"),
    ("7b", "v_ref[...] - 1", "v_ref[...]", "row 0, column 0"),
    ("7b", "return elementwise(kernel, v, g)", "elementwise(kernel, g, v); return elementwise(kernel, v, g)", "takes 2 launches"),
    ("7c", "row.max()", "200 * (columns > 128)", r"float32\[3, 200\]"),
    ("7c", "constant_values=-1e9", "constant_values=0", r"float32\[11, 5\].*counts the padding"),
    ("7c", "row - row.max()", "row", "got nan.*Subtract each row"),
    ("8a", "128 * 4 // x.dtype.itemsize", "128", "should be 256 wide, not 128"),
    ("8b", "128 // channels", "1", "should end in 8 × 5 × 16"),
    ("8b", "batch // rows", "batch // 8", "gap"),
    ("8c", "-jnp.inf", "-1000", r"bfloat16\[16, 3\]"),
    ("8c", "-jnp.inf", "0", "time step 0.*starts at 0"),
    ("8c", "[x_ref[now] for now in times]", "(x_ref[now] for now in times)", "1 at a time"),
    ("9a", "(1 - h_ref[now] ** 2)", "(1 - jnp.tanh(h_ref[now]) ** 2)", "time step 0"),
    ("9b", "whh * lax.fori_loop", "lax.fori_loop", "values are wrong"),
    ("9c", "launch(g, True)", "launch(g, False)", "time step 0"),
    ("9c", "(launch(x, False), None)", "(x, None)", "time step 0"),
    ("9c", "None), lambda _, g: (launch(g,", "launch(x, False)), lambda sums, g: (launch(sums,", "time step 0"),
    ("10a", "jnp.where(whh < -bound, -bound, whh)", "whh", "time step"),
    ("10b", "t < lengths", "t <= lengths", "got nan"),
    ("10b", "jnp.where(t < lengths, new, h)", "jnp.where(t < lengths, new, 0.0)", "got 0"),
    ("10c", "w_ref[1:2]", "w_ref[0:1]", "time step 0"),
    ("11a", "v - spikes", "v * (1 - spikes)", "neuron"),
    ("11a", "v > 1", "v >= 1", r"float32\[5, 128\]"),
    ("11b", "DECAY * a + spikes", "DECAY * (a + spikes)", "time step 1"),
    ("11c", "word | (fired.astype(jnp.int32) << t)", "2 * word + fired", "neuron"),
    ("12a", "(tiles - 1 - i, j)", "(i, j)", "time step 0"),
    ("12a", "tiles - 1 - i", "tiles - i", r"\*\*out_of_bounds.*The map is on line 11"),
    ("12b", "pl.program_id(1) == 0", "pl.program_id(1) >= 0", "time step 8"),
    ("12b", "pl.program_id(1) == 0", "pl.program_id(0) == 0", "values are wrong"),
    ("12c", "load(i).wait()", "pass", "starts a copy that nothing waits for"),
    ("12c", "load(0).start()", "pass", r"line 11, `load\(i\).wait\(\)`.*would never end"),
    ("12c", "i + 1 < tiles", "i + 2 < tiles", "would never end"),
    ("12c", "load(i).wait()", "load(0).wait()", "would never end"),
    ("12c", "i + 1 < tiles", "i < tiles", "out_of_bounds"),
    ("13a", "x_ref[pl.ds(t, 1)] + whh * b", "x_ref[pl.ds(t, 1)] + b", "chunk 0"),
    ("13b", "start_ref[...]", "jnp.zeros_like(start_ref)", "chunk 0"),
    ("13c", "jnp.full((1, 128), -jnp.inf, jnp.float32)", "jnp.zeros((1, 128))", "time step"),
    ("13c", "-jnp.inf", "-100.0", "got -100"),
    ("13c", "lax.fori_loop(0,", "lax.fori_loop(jnp.maximum(pl.program_id(0) - 4, 0),", "time step 40"),
    ("14a", 'jax.P(None, None, "all")', 'jax.P(None, "all", None)', "raised|time step"),
    ("14b", 'jax.lax.psum(mine, "all")', "mine", "values are wrong"),
    ("14c", "(i, i + 1)", "(i + 1, i)", "time step 0"),
    ("15a", "(columns < 4) | ", "", "query"),
    ("15b", "total * jnp.exp(most - new)", "total", "row"),
    ("15b", "-1e30", "0", r"float32\[16, 384\].*row 1.*starts at 0"),
    ("15b", "jnp.maximum(most, x.max(axis=1, keepdims=True))", "x.max(axis=1, keepdims=True)", "row 2"),
    ("15c", "jnp.minimum(j, last)", "j", "load only"),
    ("15c", "jnp.where(inside, x_ref[...], 0.0)", "x_ref[...]", "values are wrong"),
    ("16a", "order_ref[i], 0", "8 * order_ref[i], 0", "out_of_bounds"),
    ("16a", "source(i, order_ref)", "source(i)", "line 2, `def source.*prefetched Refs come after"),
    ("16b", "lambda i, order_ref: (order_ref[i], 0)", "lambda i, order_ref: (order_ref[0], 0)", "gap"),
    ("16c", "(experts_ref[i], 0, 0)", "(0, 0, 0)", "row"),
    ("17a", "(1 - decay) * row", "row", "time step 0"),
    ("17a", "return h, h", "return h, h - h.mean()", "mixes lanes"),
    ("17b", "reverse=True", "reverse=False", "time step 0"),
    ("17b", "(advantage, value), advantage", "(advantage, next_value), advantage", "time step 0"),
    ("17b", "    zero = ", "    values = jnp.roll(values, 1, 0)\n    zero = ", "without the `concatenate`"),
    ("17c", "row + u * h", "row + u[0] * h", "time step 1, channel 1"),
    ("17c", "jax.vmap(one_sequence)", "jax.vmap(one_sequence, 1, 1)", "without the `transpose`"),
    ("18a", "jnp.minimum(32 * j, width - 32)", "32 * j", "out_of_bounds.*Slide the last block"),
    ("18a", "height - 4)", "height - 5)", "out_of_bounds|gap"),
    ("18b", "shared_ref[:128] = jnp.zeros(128)", "pass", "column 0.*got nan"),
    ("18b", ", 32, 64)", ", 32)", "row 0, column 64"),
    ("18c", " * real_ref[...]", "", r"float32\[2, 200\].*padding has got into the variance"),
    ("18c", "jnp.sum(row) / width", "jnp.mean(row)", r"float32\[2, 200\]"),
    ("18c", "jnp.sum(centred * centred) / width", "jnp.sum(row * row) / width - (jnp.sum(row) / width) ** 2", r"float32\[2, 10\].*Subtract the mean first"),
    ("19a", '(lax.axis_index("i") + 1)', '(lax.axis_index("j") + 1)', "row 128"),
    ("19a", 'lax.axis_index("i")', "pl.program_id(0)", "use `lax.axis_index`"),
    ("19a", " * (TILE // DEPTH)", "", "row 0.*Too few steps"),
    ("19a", '(lax.axis_index("i") + 1)', 'lax.axis_index("i")', "short of the diagonal"),
    ("19b", "wgmma(value, x_tile, v_tile)", "wgmma(value, x_tile, w_tile)", "row 0"),
    ("19b", "wgmma_wait(0)", "wgmma_wait(2)", "delay_release"),
    ("19b", "(k, 0), transforms=SWIZZLED", "(k, 0)", "SwizzleTransform"),
    ("19c", "lax.broadcast_in_dim(scale, total.shape, (0,))", "scale[:, None]", "drop `keepdims`"),
    ("19c", "/ n + 1e-6", "/ TILE + 1e-6", r"bfloat16\[150, 100\].*counts the padding"),
    ("20a", "key <= query", "key < query", "position 0"),
    ("20a", "- 0.125", "+ 0.125", "position 1"),
    ("20b", " & (key >= BLOCK * j)", "", "count twice"),
    ("20b", "jnp.where((scores > 0) & (key >= BLOCK * j), scores, 0.0)", "jnp.maximum(scores, 0.0)",
     "count twice" if jax.__version_info__ < (0, 11) else "For a T4.*`jnp.where`"),  # By value only.
    ("20c", "row >= edges", "row > edges", "row 0"),
    ("20c", "last_ref[i] + 1", "first_ref[i] + 1", "row 20"),
    ("20d", "key < length", "key >= 0", "past the sequence's length"),
    ("20d", "table_ref[b, BLOCK // PAGE * j + n]", "table_ref[0, BLOCK // PAGE * j + n]", "sequence 1"),
    ("20d", "key < length", "key <= length", "one key too many"),
    ("20d", "length + BLOCK - 1", "length", "sequence 0"),
    ("21a", "number % (n // TILE)", "0", "column 128"),
    # Answers that are right on the first few blocks, parts or rows.
    ("12b", "pl.program_id(1) == 0", "pl.program_id(1) % 2 == 0", "time step 16"),
    ("18a", "jnp.minimum(4 * i, height - 4)", "jnp.where(i == 0, 0, height - 4)", r"float32\[13, 70\]"),
    ("21a", "number // (n // TILE)", "jnp.minimum(number // (n // TILE), 1)", "row 256"),
    ("22c", "target < 0", "target <= 0", "row 0"),
    ("23a", "part == 0", "part % 3 == 0", "values are wrong"),
    ("21b", "plgpu.commit_smem()", "pass", "read the tile too soon"),
    ("21b", "plgpu.wait_smem_to_gmem(0)", "pass", "may end before its copy"),
    ("21b", "    tile[...] =", "    plgpu.barrier_wait(ring[2].at[1])\n    tile[...] =", r"line 2, `plgpu.barrier_wait.*would never end"),
    ("21c", "buffers(SLOTS)", "[*buffers(SLOTS)[:2], plgpu.Barrier(num_arrivals=3, num_barriers=SLOTS)]", "too few arrivals"),
    ("23a", "jnp.where(part == 0, 1.0, 0.0) * ", "", "Each part has added the bias"),
    ("23c", "(first, 0 * first + 1)", "(0 * first, jnp.exp(first))", r"^(?!.*out of range).*starts at 0"),
    ("23b", "(row & 15) - 8", "row & 15", "values are wrong"),
    ("23c", "total * jnp.exp(most - top) + ", "total + ", "values are wrong"),
    ("21c", "quarter * part", "0", "row 0, column 0"),
    ("22a", " + 0.01 * total * total", "", "cross-entropy alone"),
    ("22b", "0.02", "0.01", "factor of 2"),
    ("22c", "constant_values=-1e30", "constant_values=0", r"float32\[13, 200\]"),
]  # fmt: skip


# Answers that are built in another way: (exercise, the answer, what is said of it)
REWRITTEN = [
    ("18c", """
def layer_norm(x):
    rows, width = x.shape
    def kernel(x_ref, out_ref):
        i = lax.axis_index("i")
        row = x_ref[i]
        centred = (row - jnp.sum(row) / width) * (jnp.arange(len(row)) < width)
        out_ref[i] = centred * lax.rsqrt(jnp.sum(centred * centred) / width + EPSILON)
    padded = jnp.pad(x, [(0, 0), (0, -width % 128)])
    return launch(kernel, padded.shape, (rows,), padded, params=LANE)[:, :width]
""", "`jnp.arange` has no layout"),
    ("1c", """
def row_lengths(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.sqrt((x_ref[...] ** 2).sum(axis=1, keepdims=True))
    return lab.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct((len(x), 1), x.dtype))(x)
""", "passes"),
    ("7b", """
def one_launch(v, g):
    def kernel(v_ref, g_ref, out_ref):
        out_ref[...] = 2 * superspike(v_ref[...] - 1, g_ref[...])
    return elementwise(kernel, v, g)
""", "passes"),
    ("13c", """
def parallel_maximum(x):
    def kernel(x_ref, out_ref):
        start, most = 8 * pl.program_id(0), jnp.full((1, 128), -jnp.inf, jnp.float32)
        most = lax.fori_loop(0, start, lambda t, m: jnp.maximum(m, x_ref[pl.ds(t, 1)]), most)
        for t in range(8):
            out_ref[t : t + 1] = most = jnp.maximum(most, x_ref[pl.ds(start + t, 1)])
    out_shape, chunk = jax.ShapeDtypeStruct(x.shape, x.dtype), pl.BlockSpec((8, 128), lambda k: (k, 0))
    return lab.pallas_call(kernel, out_shape, grid=(len(x) // 8,), out_specs=chunk)(x)
""", "goes through `x_ref` from the start"),
    ("15b", """
def logsumexp_kernel(x_ref, out_ref):
    most = x_ref[...].max(axis=1, keepdims=True)
    out_ref[...] = most + jnp.log(jnp.exp(x_ref[...] - most).sum(axis=1, keepdims=True))
""", "reads 384 columns at a time"),
    ("23b", """
def four_bit_product(x, w, scales):
    return in_parts(product_kernel, (w, scales), x).sum(0)
""", "two weights in each byte"),
    ("23c", """
def long_cross_entropy(logits, targets):
    def kernel(logits_ref, targets_ref, out_ref):
        i = pl.program_id(0)
        row = logits_ref[i]
        out_ref[i] = row.max() + jnp.log(jnp.exp(row - row.max()).sum()) - logits_ref[i, targets_ref[i]]
    return lab.pallas_call(kernel, jax.ShapeDtypeStruct(targets.shape, "float32"), grid=(len(targets),))(logits, targets)
""", "too_large"),
    ("19b", """
def gated_kernel(x_ref, w_ref, v_ref, out_ref, gate, value):
    spec = partial(plgpu.BlockSpec, transforms=SWIZZLED)
    specs = [spec((TILE, DEPTH), lambda k: (0, k)), spec((DEPTH, 64), lambda k: (k, 0))]
    for total, ref in [(gate, w_ref), (value, v_ref)]:
        def step(_, a, b):
            plgpu.wgmma(total, a, b)
            plgpu.wgmma_wait(0)
        plgpu.emit_pipeline(step, grid=(x_ref.shape[1] // DEPTH,), in_specs=specs)(x_ref, ref)
    out_ref[...] = jax.nn.silu(gate[...]) * value[...]
""", "fetched twice"),
]  # fmt: skip


@pytest.mark.parametrize("name", ALL)
def test_the_revealed_solution_passes_when_pasted_into_its_lesson(name):
    verdict = paste(name, revealed(name))
    assert verdict.status == "passed", verdict


# Slips that are easy to misread, with all that may be said after JAX's own words, if anything.
ADVICE = [
    ("2b", "x_ref[pl.ds(i, 1)]", "x_ref[i : i + 1]", r"`\. A traced number cannot end a Python slice\. Use `pl.ds\(start, size\)`\.$"),
    ("1b", "x_ref.shape[0] // 2", "x_ref.shape[0] / 2", r"Divide with `//`\.$"),
    ("1b", "x_ref[half:]", "x_ref[...][half / 1 :]", r"Divide with `//`\.$"),
    ("2b", "x_ref[pl.ds(i, 1)]", "x_ref[pl.ds(i, i + 1)]", r"takes a start and a size.*`pl.ds\(i, 1\)`\.$"),
    ("2b", "out_ref[pl.ds(i, 1)]", "out_ref[pl.ds(i, i + 1)]", r"takes a start and a size.*`pl.ds\(i, 1\)`\.$"),
    ("2b", "out_ref[pl.ds(i, 1)] =", "out_ref =", r"^(?!.*\[\.\.\.\] = value).*own part of it"),
    ("2b", "out_ref[pl.ds(i, 1)] =", "if i >= 0: out_ref[pl.ds(i, 1)] =", r"guard a store with `pl.when`\.$"),
    ("1a", "x_ref[...] * y_ref[...]", "lab.todo(x_ref[...])", r"and not inside it\.`\.$"),
    ("1a", "x_ref[...] * y_ref[...]", "jnp.multiply(x_ref[...])", r"positional argument: 'y'`\.$"),
    ("2b", "out_ref[pl.ds(i, 1)] =", "out_ref[...] =", r"^(?!.*out_shape).*own part of it"),
    ("1a", "x_ref, y_ref, out_ref", "x_ref, out_ref", "one Ref for each input"),
    ("1a", "* y_ref[...]", "* y_ref", r"line 3, [^:]*`y_ref` has no index.*as in `y_ref\[...\]`\.$"),
    ("1a", "out_ref[...] =", "out_ref =", "On line 3, `out_ref = "),
    ("1a", "out_ref[...] =", "result =", "line 2, `def kernel.*never stores to it"),
    ("3b", "pl.BlockSpec((1, 128), lambda i, j: (0, j))", "tiles", r"^(?!.*\bpad\b).*has size 1, so its block must too"),
    ("18c", "jnp.sum(centred * centred) / width", "jnp.sum(centred * centred) / (width - 1)", r"^(?!.*padding).*divided by `width - 1`"),
    ("20a", "- 0.125", "+ 0.125", "changes by 0.125 for a key one position behind"),
    ("20a", "- 0.125", "- 0.0", "changes by 0 for a key one position behind"),
    ("20a", "key <= query", "key >= 0", "do not mask later keys"),
    ("20b", "zeros()) / length", "zeros())", "not been divided by the length"),
    ("20b", "(scores > 0) & ", "", "ReLU is missing"),
    ("21a", "number // (n // TILE), number % (n // TILE)", "number % (n // TILE), number // (n // TILE)", r"^(?!.*(\bpad\b|carry)).*keep it in range"),
    ("21b", "wait_smem_to_gmem(0)", "wait_smem_to_gmem(1)", "may end before its copy"),
    ("21b", "(tile, out_ref)", "(tile, out_ref, commit_group=False)", "never closed"),
    ("21b", "(tile, out_ref)", "(out_ref, tile)", r"must be a SMEM reference[^`]*`\.$"),
    ("21c", "% (4 * DEPTH)", "% DEPTH", "each quarter has lost its end"),
    ("21c", "a_ref.at[:, mine]", "a_ref[:, mine]", r"since `ref\[...\]` loads\.$"),
    ("22a", "0.01 * total * total", "0.0001 * total * total", "^(?!.*alone).*values are wrong"),
    ("22b", "g_ref[...] * ", "", "multiplied by its `g`"),
    ("22b", "jnp.exp(row - total)", "jnp.exp(row) / jnp.exp(row).sum()", "`exp` is out of range"),
    ("22c", "log_sum_exp(row)", "jnp.log(jnp.exp(row).sum())", "`exp` is out of range"),
    ("22c", "-1e30", "0", "counts the padding"),
    ("22c", "-1e30", "-100", r"float32\[3, 5\].*values are wrong"),
]  # fmt: skip


@pytest.mark.each_jax
@pytest.mark.sample(
    also=("1", "2b", "3b", "20a-- 0.125-- 0", "20a-key", "20b-(", "21b-(", "21c-%", "22b-jnp.exp")
)
@pytest.mark.parametrize(("name", "right", "wrong", "told"), ADVICE)
def test_advice_is_true_on_every_jax(name, right, wrong, told):
    assert right in revealed(name)
    verdict = paste(name, revealed(name).replace(right, wrong))
    assert verdict.status == "failed" and re.search(told, verdict.message, re.DOTALL), verdict


DIVISIONS = [
    ("2a", "pl.num_programs(0) - 1", "(2 * pl.num_programs(0) - 2) / 2"),
    ("2b", "out_ref[pl.ds(i, 1)]", "out_ref[pl.ds(i, 2 / 2)]"),
    ("2b", "x_ref[pl.ds(i, 1)]", "x_ref[pl.ds(i, (i + 1) / (i + 1))]"),
    ("2c", "x.shape[0] // 8", "x.shape[0] / 8"),
    ("2c", "pl.ds(8 * i, 8)", "pl.ds(8 * i, 16 / 2)"),
    ("3a", "grid[1] - 1 - j", "x.shape[1] / 128 - 1 - j"),
    ("5a", "channels // 4", "channels / 4"),
    ("5c", "steps // 8", "steps / 8"),
    ("8a", "4 // x.dtype", "4 / x.dtype"),
    ("8b", "128 // channels", "128 / channels"),
    ("16a", "order_ref[i], 0", "order_ref[i] / 1, 0"),
    ("18c", "(rows,)", "(rows / 1,)"),  # Its other divisions are of floats, and are right.
    ("19a", "TILE // DEPTH", "TILE / DEPTH"),
    ("21a", "number // (n // TILE)", "number / (n // TILE)"),
]


@pytest.mark.each_jax
@pytest.mark.parametrize(("name", "right", "wrong"), DIVISIONS)
def test_a_float_for_an_integer_is_traced_to_its_division(name, right, wrong):
    assert right in revealed(name)
    verdict = paste(name, revealed(name).replace(right, wrong))
    (blamed,) = re.findall(r"line \d+, `(.*?)`", verdict.message)
    assert wrong in blamed and verdict.message.endswith("Divide with `//`."), verdict


def test_a_pass_says_that_a_gpu_would_only_interpret_the_answer():
    verdict = paste(
        "5b",
        revealed("5b").replace("x_ref[pl.ds(4 * i + k, 1)]", "x_ref[pl.ds(4 * i, 4)][k : k + 1]"),
    )
    assert verdict.status == "passed" and "would interpret" in verdict.message, verdict
    assert "no findings for a GPU" not in verdict.message


def test_the_picture_of_a_wrong_value_does_not_blame_a_harmless_overlap():
    verdict = paste("23a", revealed("23a").replace("part == 0", "part >= 0"))
    assert verdict.status == "failed" and "collision" not in verdict.picture["text/plain"]


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="needs Mosaic GPU for a T4")
def test_a_carry_that_changes_its_layout_is_explained():
    def kernel(x_ref, out_ref):
        step = lambda i, most: jnp.maximum(most, x_ref[i])  # noqa: E731
        out_ref[0] = jax.lax.fori_loop(0, 4, step, jnp.full(128, -1e30)).max()

    x = np.ones((4, 128), "float32")
    (finding,) = lab.diagnose(lab.pallas_call(kernel, x[0, :1]), x, target="T4")
    assert "Start it from a value that the kernel has loaded" in finding.message


def test_a_right_answer_is_told_which_constant_the_check_expects():
    verdict = paste("11a", revealed("11a"), DECAY=0.9)
    assert "expects `DECAY = 0.5`, and yours is 0.9" in verdict.message


# Every slip in the exercises that are easiest to fool, and one for each kind of rule or advice.
@pytest.mark.sample(
    also=(
        "1a", "1b-out_ref", "1c", "2b-grid", "2c", "3b", "4c", "5b", "7b-return", "7c-row.max", "8b-128", "9c", "12c",
        "15c-jnp.minimum", "18c-jnp.sum(row)", "20a-key <=", "21b-plgpu.commit", "21c-buffers",
        "18a-jnp.minimum", "22c-constant_values=-1e30", "23a", "23c",
    )
)  # fmt: skip
@pytest.mark.parametrize(("name", "right", "wrong", "told"), SLIPS)
def test_a_slip_is_caught_and_located(name, right, wrong, told):
    solution = revealed(name)
    assert right in solution
    verdict = paste(name, solution.replace(right, wrong))
    assert verdict.status == "failed"
    assert re.search(told, verdict.message, re.DOTALL), verdict
    assert verdict.picture or re.search(r"line \d+, `|outside the kernel|launch", verdict.message)
    untaught = {"1": r"program|grid", "2": r"pl\.when|carry", "3": "refetch"}.get(name[:-1])
    assert not (untaught and re.search(untaught, verdict.message)), verdict


@pytest.mark.sample(also=("13c", "15b", "19b", "23b"))
@pytest.mark.parametrize(("name", "answer", "told"), REWRITTEN, ids=[row[0] for row in REWRITTEN])
def test_an_answer_is_judged_by_the_task_and_not_by_our_solution(name, answer, told):
    verdict = paste(name, answer)
    assert told in verdict.message and (verdict.status == "passed") == (told == "passes"), verdict


ON_DATA = {
    "12c": ("load(0).start()", "pltpu.sync_copy(x_hbm.at[pl.ds(0, 8)], buffers.at[0])\n"
            "        pl.when(buffers[0, 0, 0] {} 1e9)(lambda: load(0).start())"),
    "21b": ("plgpu.commit_smem()", "plgpu.barrier_arrive(ring[2].at[0])\n"
            "    pl.when(a_ref[0, 0] {} 1e4)(lambda: plgpu.barrier_arrive(ring[2].at[0]))\n"
            "    plgpu.barrier_wait(ring[2].at[0])\n    plgpu.commit_smem()"),
}  # fmt: skip


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("name", ON_DATA)
def test_a_wait_that_depends_on_data_passes_or_is_stopped(name, monkeypatch):
    right, on_data = ON_DATA[name]
    verdict = paste(name, revealed(name).replace(right, on_data.format("<")))
    assert verdict.status == "passed", verdict
    monkeypatch.setattr("pallas_lab.exercises.waits.PATIENCE", 10)
    verdict = paste(name, revealed(name).replace(right, on_data.format(">")))
    assert verdict.status == "failed" and "a wait seems never to end" in verdict.message


def test_an_edit_is_seen_in_a_function_that_an_unchanged_kernel_calls():
    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = step(x_ref[...], y_ref[...])

    def answer(x, y):
        return lab.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x, y)

    statuses = []
    for step in (lambda x, y: x * y + 1, lambda x, y: x * y, lambda x, y: 1 + y * x):  # noqa: B007
        statuses.append(lab.check("1a", answer).status)
    assert statuses == ["passed", "failed", "passed"]


def test_every_exercise_has_slips():
    assert {slip[0] for slip in SLIPS} == set(ALL)


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (lambda x, y: jnp.asarray(x) * y + 1, "does not come from a Pallas kernel"),
        (lambda x, y: (multiply_add(x, y), x * y + 1)[1], "does not come from a Pallas"),
        (lambda x, y: multiply_add(x * y, jnp.ones_like(y)), "`mul` happens outside"),
        (lambda x, y: jax.jit(jnp.add)(multiply_add(x, y), 0), "`add` happens outside"),
        (lambda x, y: multiply_add(jnp.where(x > 9, 0, x), y), "`gt` happens outside"),
        (lambda x, y: multiply_add(x.at[0].add(0), y), "`scatter-add` happens outside"),
    ],
)
def test_a_kernel_must_do_the_work(answer, told):
    verdict = lab.check("1a", answer)
    assert verdict.status == "failed" and told in verdict.message


@pytest.mark.parametrize(
    "free",
    [
        lambda x: jnp.concatenate([x[:1], x[1:]]),
        lambda x: jnp.tile(x, (2, 1))[: len(x)],
        lambda x: jnp.where(jnp.arange(x.shape[1]) >= 0, x, np.ones(x.shape, "f4") * jnp.exp(1.0)),
        lambda x: jax.jit(lambda x, n: x[jnp.arange(len(x)) * n])(x, 1),
        lambda x: jnp.zeros_like(x).at[:].set(x[::-1])[::-1],
    ],
)
def test_moving_the_inputs_is_free_and_so_is_work_on_anything_else(free):
    verdict = lab.check("1a", lambda x, y: multiply_add(free(x), y))
    assert verdict.status == "passed", verdict


def test_moving_is_not_free_where_it_is_the_task():
    verdict = lab.check("2a", lambda x: multiply_add(x[::-1], jnp.ones_like(x)))
    assert "Do without the `rev`" in verdict.message


def test_a_kernel_of_mosaic_gpus_is_told_when_the_task_is_about_blocks():
    answer = """
def blocked_copy(x):
    from jax.experimental.pallas import mosaic_gpu as plgpu
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    with jax.default_device("cpu"):
        return plgpu.kernel(kernel, out_type=like, interpret=plgpu.InterpretGPUParams())(x)
"""
    verdict = paste("5a", answer)
    assert "about BlockSpecs" in verdict.message and "TPU" not in verdict.message, verdict


def test_unattempted_and_unknown():
    assert lab.check("1a", lambda x, y: lab.todo()).status == "not attempted"
    for name in ("1z", "99a", "one", 1):
        with pytest.raises(ValueError, match="name must be an exercise such as '1a'"):
            lab.check(name, jnp.add)


@pytest.mark.parametrize("path", lessons(), ids=lambda path: path.stem)
def test_the_lesson_sets_each_exercise_with_hints_and_a_stub(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    texts = ["".join(cell["source"]) for cell in cells]
    names = list(exercises.of_lesson(int(path.name[:2])))
    assert len(names) >= 3
    for name in names:
        (at,) = (i for i, text in enumerate(texts) if f'lab.check("{name}"' in text)
        assert f"### {name}." in texts[at - 1] and texts[at - 1].count("<details>") >= 2
        assert texts[at - 1][texts[at - 1].index(f"### {name}.") :].splitlines()[0] in SOLUTIONS
        assert "not attempted" in json.dumps(cells[at]["outputs"])


def test_a_pass_says_what_only_the_emulator_would_have_shown(monkeypatch):
    monkeypatch.setenv("PALLAS_LAB_COMPILERS", "")
    assert "a missing wait or barrier would not have shown" in paste("21b", revealed("21b")).message
