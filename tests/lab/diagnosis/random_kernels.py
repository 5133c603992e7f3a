"""Seeded kernels: a sound one of some family, with up to two of its choices made differently.

Nothing here says whether a changed kernel is right. An interpreter or the emulator decides
that, by comparing its output with `expected`. Any change that alters the result does so
through memory, and not by asking for other arithmetic.
"""

import dataclasses
import random
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from pallas_lab import diagnose

MEMORY_FAULTS = {"out_of_bounds", "gap", "overhang", "race"}


@dataclasses.dataclass
class Case:
    launch: Callable  # From `interpret` to a function of `x`.
    x: np.ndarray
    expected: np.ndarray


class Choices:
    """`style` picks freely among right ways. `usually` is its first option, unless mutated."""

    def __init__(self, seed, mutated):
        self.rng, self.mutated, self.made = random.Random(seed), mutated, {}

    def style(self, name, *options):
        self.made[name] = self.rng.choice(options)
        return self.made[name]

    def usually(self, name, right, *others):
        other = self.rng.choice(others)
        self.made[name] = other if name in self.mutated else right
        return self.made[name]


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def numbers(*shape):
    return np.random.default_rng(0).integers(1, 9, shape).astype("float32")


def repeat(how, start, stop, step, zero):
    """One loop, in each of the forms that a jaxpr has for it. `zero` is a traced 0."""
    if how == "python":
        for i in range(start, stop):
            step(zero + i)
    else:
        traced = stop + zero if how == "while" else stop
        lax.fori_loop(start, traced, lambda i, _: step(i), None)


def on_a_tpu(kernel, out, order, **options):
    params = pltpu.CompilerParams(dimension_semantics=order)
    return lambda interpret: pl.pallas_call(
        kernel, like(out), compiler_params=params, interpret=interpret, **options
    )


def tpu_sum(c):
    """Add up each row, tile by tile."""
    rows, width = c.style("rows", 24, 20), c.style("width", 300, 360)
    home, how = c.style("home", "output", "scratch"), c.style("how", "sum", "dot", "loop")
    clear = c.usually("clear", "first", "never", "wrong axis", "second", "half", "corner")
    mask = c.usually("mask", "where", "none", "loose", "times", "rows")
    order = c.usually("order", ("parallel", "arbitrary"), ("parallel", "parallel"))
    height = c.usually("height", 3, 2, 4)
    x = numbers(rows, width)

    def kernel(x_ref, o_ref, scratch):
        i, k = pl.program_id(0), pl.program_id(1)
        total = scratch if home == "scratch" else o_ref
        now = {"wrong axis": i == 0, "second": k == 1, "never": k < 0, "corner": i + k == 0}

        @pl.when(now.get(clear, k == 0))
        def _():
            n = 4 if clear == "half" else 8
            total[:n] = jnp.zeros((n, 128))

        row, column = (lax.broadcasted_iota("int32", (8, 128), axis) for axis in (0, 1))
        inside = 128 * k + column < width + (mask == "loose")
        inside = 8 * i + row < rows if mask == "rows" else inside
        tile = x_ref[...]
        # XLA turns a product with booleans into a select, which would hide 0 * NaN.
        zero_or_one = jnp.clip(width - 128 * k - column, 0, 1).astype("float32")
        tile = {"none": tile, "times": tile * zero_or_one}.get(mask, jnp.where(inside, tile, 0.0))
        if how == "loop":
            tile = lax.fori_loop(0, 2, lambda _, half: half + tile / 2, jnp.zeros((8, 128)))
        total[...] += tile @ jnp.ones((128, 128)) if how == "dot" else tile.sum(1, keepdims=True)
        if home == "scratch":
            pl.when(k == 2)(lambda: o_ref.set(scratch[...]))

    expected = np.tile(x.sum(1, keepdims=True), 128)
    launch = on_a_tpu(
        kernel,
        expected,
        order,
        grid=(height, 3),
        in_specs=[pl.BlockSpec((8, 128), lambda i, k: (i, k))],
        out_specs=pl.BlockSpec((8, 128), lambda i, k: (i, 0)),
        scratch_shapes=[pltpu.VMEM((8, 128), "float32")],
    )
    return Case(launch, x, expected)


def tpu_running_sum(c):
    """A cumulative sum down the rows, with its state in one of two slots of scratch memory."""
    rows, how = c.style("rows", 24, 21), c.style("how", "scan", "while", "python")
    take = c.style("take", "index", "swap")
    slots, first = c.usually("slots", 2, 1), c.usually("slot cleared", 0, 1)
    start, stop = c.usually("start", 0, 1), c.usually("stop", 8, 7, 9)
    order = c.usually("order", ("arbitrary",), ("parallel",))
    x = numbers(rows, 128)

    def kernel(x_ref, o_ref, state):
        zero = 0 * pl.program_id(0)

        @pl.when(pl.program_id(0) == 0)
        def _():
            state[pl.ds(zero + first, 1)] = jnp.zeros((1, 128))

        def step(t):
            slot = state.at[pl.ds(t % 2, 1)]
            before = slot[...] if take == "index" else jax.ref.swap(slot, ..., jnp.zeros((1, 128)))
            o_ref[pl.ds(t, 1)] = state[pl.ds(1 - t % 2, 1)] = before + x_ref[pl.ds(t, 1)]

        repeat(how, start, stop, step, zero)

    spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
    scratch = [pltpu.VMEM((slots, 128), "float32")]
    launch = on_a_tpu(
        kernel, x, order, grid=(3,), in_specs=[spec], out_specs=spec, scratch_shapes=scratch
    )
    return Case(launch, x, x.cumsum(0))


def tpu_in_place(c):
    """Double the blocks of an array, perhaps each from a neighbour, over the input itself."""
    shift = c.usually("shift", 0, 1, -1)
    order = c.style("order", ("arbitrary",), ("parallel",))
    aliases = c.style("aliases", {0: 0}, {0: 0}, {})
    written, read = c.usually("written", 8, 4), c.usually("read", "input", "output")
    x = numbers(40, 128)

    def kernel(x_ref, o_ref):
        o_ref[:written] = 2 * (x_ref if read == "input" else o_ref)[:written]

    launch = on_a_tpu(
        kernel,
        x,
        order,
        grid=(5,),
        in_specs=[pl.BlockSpec((8, 128), lambda i: (jnp.clip(i + shift, 0, 4), 0))],
        out_specs=pl.BlockSpec((8, 128), lambda i: (i, 0)),
        input_output_aliases=aliases,
    )
    sources = np.clip(np.arange(5) + shift, 0, 4)
    return Case(launch, x, 2 * x.reshape(5, 8, 128)[sources].reshape(x.shape))


def gpu_sum(c):
    """Each program adds up a sheet's rows, in its output or in shared memory."""
    home, how = c.style("home", "output", "shared"), c.style("how", "scan", "while", "python")
    clear = c.usually("clear", "always", "never", "first program")
    stop, programs = c.usually("stop", 3, 4), c.usually("programs", 4, 3, 5)
    share = c.usually("programs to a row", 1, 2)
    x = numbers(4, 3, 128)

    def kernel(x_ref, o_ref):
        i = lax.axis_index("i")
        mine = lax.div(i, share)

        def add_up(total):
            now = {"always": i >= 0, "never": i < 0, "first program": i == 0}[clear]
            pl.when(now)(lambda: total.set(0 * x_ref[mine, 0]))
            repeat(how, 0, stop, lambda t: total.set(total[...] + x_ref[mine, t]), 0 * i)
            o_ref[mine] = total[...]

        if home == "output":
            add_up(o_ref.at[mine])
        else:
            pl.run_scoped(add_up, plgpu.SMEM((128,), "float32"))

    grid = {"grid": (programs * share,), "grid_names": ("i",)}
    out = like(x[:, 0])
    return Case(lambda how: plgpu.kernel(kernel, out_type=out, interpret=how, **grid), x, x.sum(1))


def gpu_threads(c):
    """Two warpgroups of one program each double a row, by way of the memory that they share."""
    slot, row = c.usually("slots", 2, 1), c.usually("rows", 2, 1)
    x = numbers(2, 128)

    def kernel(x_ref, o_ref, buffer):
        me = lax.axis_index("me")
        buffer[lax.rem(me, slot)] = x_ref[me]
        o_ref[lax.rem(me, row)] = 2 * buffer[lax.rem(me, slot)]

    options = {"num_threads": 2, "thread_name": "me", "out_type": like(x)}
    options["scratch_types"] = [plgpu.SMEM((2, 128), "float32")]
    return Case(lambda how: plgpu.kernel(kernel, interpret=how, **options), x, 2 * x)


def tpu_pipeline(c):
    """Add up the three tiles in each band of rows."""
    rows = c.style("rows", 24, 40)
    bands, shift = c.usually("bands", rows // 8, 2), c.usually("shift", 0, 1)
    clear, along = c.usually("clear", 0, 7), c.usually("along", 1, 0)
    x = numbers(rows, 384)

    def step(now, x_ref, o_ref):
        ids = now if type(now) is tuple else now.index  # JAX 0.10 gives the indices alone.
        pl.when(ids[along] == clear)(lambda: o_ref.set(0 * x_ref[...]))
        o_ref[...] += x_ref[...]

    def tile(*ids):
        return ids[1 - along] + shift, ids[along]

    def band(*ids):
        return ids[1 - along], 0

    def kernel(x_ref, o_ref):
        pltpu.emit_pipeline(
            step,
            _explicit_indices=True,
            grid=(bands, 3) if along else (3, bands),
            in_specs=[pl.BlockSpec((8, 128), tile)],
            out_specs=[pl.BlockSpec((8, 128), band)],
        )(x_ref, o_ref)

    expected, hbm = x.reshape(rows, 3, 128).sum(1), pl.BlockSpec(memory_space=pl.ANY)
    return Case(on_a_tpu(kernel, expected, (), in_specs=[hbm], out_specs=hbm), x, expected)


def gpu_pipeline(c):
    """Each program fetches three bands of rows through a pipeline, and stores their doubles."""
    slots = c.style("slots", 1, 2, 3)
    steps, apart = c.usually("steps", 3, 2, 4), c.usually("apart", 3, 2)
    shift = c.usually("shift", 0, 1)
    x = numbers(48, 128)

    def kernel(x_ref, o_ref):
        first = apart * lax.axis_index("i")

        def step(ids, band):
            o_ref[pl.ds(8 * (first + ids[0]), 8)] = 2 * band[...]
            plgpu.commit_smem()

        bands = pl.BlockSpec((8, 128), lambda k: (first + k + shift, 0))
        plgpu.emit_pipeline(step, grid=(steps,), in_specs=[bands], max_concurrent_steps=slots)(
            x_ref
        )

    options = {"out_type": like(x), "grid": (2,), "grid_names": ("i",)}
    return Case(lambda how: plgpu.kernel(kernel, interpret=how, **options), x, 2 * x)


MUTATIONS = {
    tpu_pipeline: ["bands", "shift", "clear", "along"],
    gpu_pipeline: ["steps", "apart", "shift"],
    tpu_sum: ["clear", "mask", "order", "height"],
    tpu_running_sum: ["slots", "slot cleared", "start", "stop", "order"],
    tpu_in_place: ["shift", "written", "read"],
    gpu_sum: ["clear", "stop", "programs", "programs to a row"],
    gpu_threads: ["slots", "rows"],
}


def seeds(family):
    """Enough to go once through the plans of `draw`."""
    return len(MUTATIONS[family]) + 2


def judge(case, choices, fault, target):
    """`diagnose` must find a fault that showed, and have nothing to say of a harmless change."""
    findings = diagnose(case.launch(False), case.x, target=target)
    if fault:
        assert choices.mutated, (fault, choices.made)
        assert {finding.kind for finding in findings} & MEMORY_FAULTS, (fault, choices.made)
    else:
        assert findings == [], (findings, choices.made)


def draw(family, seed):
    """A case and its choices. In turn: no mutation, each one alone, and then a random pair."""
    names = MUTATIONS[family]
    plans = [[], *([name] for name in names), random.Random(seed).sample(names, 2)]
    choices = Choices(seed, plans[seed % len(plans)])
    return family(choices), choices
