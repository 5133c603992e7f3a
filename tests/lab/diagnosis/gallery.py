"""Kernels with known faults, and sound ones that resemble them: name -> (f, args, GPU, TPU)."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_lab import diagnose
from pallas_lab.diagnosis.findings import Cause
from tests.lab.diagnosis.optional import pltriton


def kinds(f, *args, target="gpu"):
    """The kinds of finding, but for the one that every `pl.pallas_call` gets without Triton."""
    findings = diagnose(f, *args, target=target)
    return {finding.kind for finding in findings if finding.cause is not Cause.NO_TRITON}


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def copy(x_ref, o_ref):
    o_ref[...] = x_ref[...]


def same(*ids):
    return ids


def tiled(kernel=copy, shape=(16, 256), block=(8, 128), grid=None, to=same, source=same, **options):
    x = array(*shape, dtype=options.pop("dtype", jnp.float32))
    return pl.pallas_call(
        kernel,
        out_shape=options.pop("out", x),
        grid=grid or tuple(map(pl.cdiv, shape, block)),
        in_specs=[pl.BlockSpec(block, source)],
        out_specs=pl.BlockSpec(block, to),
        **options,
    ), (x,)


def whole(kernel, *shape, grid=(), dtype=jnp.float32, **options):
    x = array(*shape, dtype=dtype)
    return pl.pallas_call(kernel, out_shape=x, grid=grid, **options), (x,)


def body(f):
    def kernel(x_ref, o_ref):
        o_ref[...] = f(x_ref[...])

    return kernel


def masked(x_ref, o_ref, rows=20, load=True):
    row = pl.program_id(0) * 8 + jnp.arange(8)[:, None]
    inside = (row < rows) & (pl.program_id(1) * 128 + jnp.arange(128) < 200)
    x = pltriton.load(x_ref, mask=inside, other=0.0) if load else x_ref[...]
    pltriton.store(o_ref, x, mask=inside)


def checkerboard(x_ref, o_ref, both=True):
    even = (jnp.arange(8)[:, None] + jnp.arange(128)) % 2 == 0
    pltriton.store(o_ref, x_ref[...], mask=even)
    if both:
        pltriton.store(o_ref, -x_ref[...], mask=~even)


def accumulate(x_ref, o_ref, axis=1, start=True):
    if start:

        @pl.when(pl.program_id(axis) == 0)
        def _():
            o_ref[...] = jnp.zeros_like(o_ref)

    o_ref[...] += x_ref[...]


def row_sums(kernel=accumulate, **options):
    return tiled(kernel, to=lambda i, j: (i, 0), out=array(16, 128), **options)


def via_scratch(x_ref, o_ref, total_ref):
    accumulate(x_ref, total_ref)

    @pl.when(pl.program_id(1) == pl.num_programs(1) - 1)
    def _():
        o_ref[...] = total_ref[...]


def steps(x_ref, o_ref, first=0, lag=0):
    @pl.loop(first, x_ref.shape[0])
    def _(t):
        o_ref[pl.ds(t, 1)] = x_ref[pl.ds(t - lag, 1)]


def columns(x_ref, o_ref):
    @pl.loop(0, 128)
    def _(t):
        o_ref[:, pl.ds(t, 1)] = x_ref[:, pl.ds(t, 1)]


def own_row(x_ref, o_ref):
    i = pl.program_id(0)
    o_ref.at[pl.ds(i, 1)][...] = x_ref[pl.ds(i, 1)]


def chain(x_ref, o_ref):
    own_row(x_ref, o_ref)
    i = pl.program_id(0)

    @pl.when(i > 0)
    def _():
        o_ref[pl.ds(i, 1)] += o_ref[pl.ds(i - 1, 1)]


def triangle(x_ref, o_ref, extra=1):
    i = pl.program_id(0)
    row = lambda t, total: total + x_ref[pl.ds(t, 1)]  # noqa: E731
    o_ref[pl.ds(i, 1)] = lax.fori_loop(0, i + extra, row, jnp.zeros((1, 128)))


def reverse_by_gather(x_ref, o_ref):
    o_ref[127 - jnp.arange(128)] = x_ref[...]


def by_data(x_ref, o_ref):
    o_ref[pl.ds(x_ref[0, 0].astype(jnp.int32), 1)] = x_ref[pl.ds(0, 1)]


def if_positive(x_ref, o_ref):
    pl.when(x_ref[...].sum() > 0)(lambda: copy(x_ref, o_ref))


def histogram(x_ref, o_ref):
    pltriton.atomic_add(o_ref, (slice(None), slice(None)), x_ref[...])


def matmul(n, tile):
    def kernel(a_ref, b_ref, o_ref):
        o_ref[...] = a_ref[...] @ b_ref[...]

    specs = [
        pl.BlockSpec((tile, n), lambda i, j: (i, 0)),
        pl.BlockSpec((n, tile), lambda i, j: (0, j)),
    ]
    out = pl.BlockSpec((tile, tile), same)
    f = pl.pallas_call(kernel, array(n, n), grid=(n // tile,) * 2, in_specs=specs, out_specs=out)
    return f, (array(n, n), array(n, n))


def semantics(*names):
    return {"compiler_params": pltpu.CompilerParams(dimension_semantics=names)}


def mapped(f, args):
    return jax.jit(jax.vmap(f)), (array(3, *args[0].shape),)


def prefetched(*shape, dtype=jnp.int32):
    def place(i, table):
        return table[(i,) + (0,) * (len(shape) - 1)].astype(jnp.int32), 0

    rows = pl.BlockSpec((8, 128), lambda i, table: (i, 0))
    spec = pltpu.PrefetchScalarGridSpec(1, (2,), [pl.BlockSpec((8, 128), place)], rows)
    f = pl.pallas_call(lambda table, x, o: copy(x, o), array(16, 128), grid_spec=spec)
    return f, (array(*shape, dtype=dtype), array(16, 128))


def booleans(shape, change):
    kernel = body(lambda x: jnp.where(change(x > 0), 1.0, 0.0))
    out = jax.eval_shape(change, array(*shape))
    return pl.pallas_call(kernel, array(*out.shape)), (array(*shape),)


# On either side of the limits that a TPU's compiler finds after lowering: name -> (f, args, kind).
TPU_LIMITS = {
    "flat table": (*prefetched(261_000), ""),
    "flat table of 1 MiB": (*prefetched(2**18), "too_large"),
    "table of bytes": (*prefetched(500_000, dtype=jnp.int8), ""),
    "column table": (*prefetched(2000, 1), ""),
    "long column table": (*prefetched(2100, 1), "too_large"),
    "table of two rows": (*prefetched(2, 100_000), ""),
    "table of three rows": (*prefetched(3, 80_000), "too_large"),
    "booleans to a row": (*booleans((128,), lambda m: m[None]), ""),
    "booleans to a column": (*booleans((128,), lambda m: m[:, None]), "unsupported"),
    "booleans from a column": (*booleans((8, 1), lambda m: m.reshape(8)), ""),
    "booleans along rows": (*booleans((8, 1), lambda m: jnp.broadcast_to(m, (8, 128))), ""),
    "booleans folded": (*booleans((16, 128), lambda m: m.reshape(2, 8, 128)), ""),
    "booleans widened": (*booleans((16, 128), lambda m: m.reshape(8, 256)), "unsupported"),
}

partial = functools.partial
RAGGED = {"shape": (20, 200)}
GALLERY = {
    "copy": (*tiled(), "", ""),
    "squeezed": (*tiled(shape=(3, 8, 128), block=(None, 8, 128), grid=(3, 1, 1)), "", ""),
    "vmap": (*mapped(*tiled()), "", ""),
    "offsets": (*tiled(source=lambda i, j: (8 * i, j)), "out_of_bounds", "out_of_bounds"),
    "negative block": (*tiled(source=lambda i, j: (i - 1, j)), "out_of_bounds", "out_of_bounds"),
    "grid too large": (*tiled(grid=(3, 2)), "out_of_bounds", "out_of_bounds"),
    "floor grid": (*tiled(**RAGGED, grid=(2, 1)), "gap", "gap"),
    "ragged": (*tiled(**RAGGED), "overhang", ""),
    "masked": (*tiled(masked, **RAGGED), "", "unsupported"),
    "loose mask": (*tiled(partial(masked, rows=21), **RAGGED), "overhang", "unsupported"),
    "tight mask": (*tiled(partial(masked, rows=19), **RAGGED), "gap", "gap unsupported"),
    "unmasked load": (*tiled(partial(masked, load=False), **RAGGED), "overhang", ""),
    "checkerboard": (*tiled(checkerboard), "", ""),
    "half a checkerboard": (*tiled(partial(checkerboard, both=False)), "gap", "gap"),
    "accumulate": (*row_sums(), "race", ""),
    "accumulate in order": (*row_sums(**semantics("parallel", "arbitrary")), "race", ""),
    "accumulate in parallel": (*row_sums(**semantics("parallel", "parallel")), "race", "race"),
    "accumulate under vmap": (*mapped(*row_sums(**semantics("parallel", "arbitrary"))), "race", ""),
    "accumulate from nothing": (*row_sums(partial(accumulate, start=False)), "gap race", "gap"),
    "accumulate in scratch": (
        *row_sums(via_scratch, scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)]), "gap unsupported", ""
    ),
    "revisit": (
        *tiled(partial(accumulate, axis=0), to=lambda i, j: (0, j), out=array(8, 256)), "race", "race"
    ),
    "atomic": (*whole(histogram, 8, 128, grid=4, input_output_aliases={0: 0}), "", "gap unsupported"),
    "partly in place": (*whole(own_row, 8, 128, grid=2, input_output_aliases={0: 0}), "", "gap"),
    "own row": (*whole(own_row, 8, 128, grid=8), "", ""),
    "too few rows": (*whole(own_row, 8, 128, grid=7), "gap", "gap"),
    "too many rows": (*whole(own_row, 8, 128, grid=9), "out_of_bounds", "out_of_bounds"),
    "everyone writes all": (*whole(copy, 8, 128, grid=2), "race", ""),
    "chain": (*whole(chain, 8, 128, grid=8), "race", ""),
    "steps": (*tiled(steps), "", ""),
    "step -1": (*tiled(partial(steps, lag=1)), "out_of_bounds", "out_of_bounds"),
    "step 0 missed": (*tiled(partial(steps, first=1, lag=1)), "gap", "gap"),
    "triangle": (*whole(triangle, 100, 128, grid=100), "", ""),
    "triangle overrun": (*whole(partial(triangle, extra=2), 100, 128, grid=100), *["out_of_bounds"] * 2),
    "gather": (*whole(reverse_by_gather, 128), "", "unsupported"),
    "narrow": (*tiled(block=(8, 4)), "", "illegal_block"),
    "squeezed row": (*tiled(block=(None, 128), grid=(16, 2)), "", "illegal_block"),
    "vector": (*tiled(shape=(4096,), block=(128,)), "", ""),
    "thin vector": (*tiled(shape=(4096,), block=(64,)), "", "illegal_block"),
    "three rows": (*tiled(shape=(24, 128), block=(24, 128)), "illegal_block", ""),
    "long": (*tiled(steps, shape=(8000, 256), block=(8000, 128)), "", ""),
    "too long": (*tiled(steps, shape=(9000, 256), block=(9000, 128)), "", "too_large"),
    "small matmul": (*matmul(128, 128), "", ""),
    "textbook matmul": (*matmul(1024, 512), "too_large", ""),
    "bfloat16 rows": (*tiled(steps, block=(16, 128), dtype=jnp.bfloat16), "", "unsupported"),
    "float16": (*tiled(block=(16, 128), dtype=jnp.float16), "", "unsupported"),
    "columns": (*tiled(columns), "", "unsupported"),
    "sort": (*tiled(body(jnp.sort)), "unsupported", "unsupported"),
    "scan": (*tiled(body(lambda x: lax.scan(lambda c, r: (c + r, c), jnp.zeros(128), x)[1])), *["unsupported"] * 2),
    "index from data": (*whole(by_data, 8, 128), "unanalysed", "unanalysed"),
    "condition on data": (*tiled(if_positive), "unanalysed", "unanalysed"),
}  # fmt: skip
