"""A check must pass any right answer, so each exercise has a second one here, in another style.

These follow from the lessons, the tasks and the hints alone. Keep them unlike the solutions.
"""

import pytest

from pallas_lab import exercises
from tests.lab.exercises.pasting import paste
from tools import lessons

ANSWERS = {
    "1a": """
def multiply_add(x, y):
    def body(a, b, out):
        out[:] = jnp.add(1, jnp.multiply(a[:], b[:]))
    return jax.jit(lab.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype)))(x, y)
""",
    "1b": """
def swap_halves(x):
    n = len(x)
    def kernel(x_ref, out_ref):
        for i in range(n):
            out_ref[(i + n // 2) % n, :] = x_ref[i, :]
    return lab.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
""",
    "1c": """
def row_lengths(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.linalg.norm(x_ref[...], axis=-1, keepdims=True)
    return lab.pallas_call(kernel, jax.ShapeDtypeStruct((x.shape[0], 1), jnp.float32))(x)
""",
    "2a": """
def flip(x):
    def kernel(x_ref, out_ref):
        i = pl.program_id(axis=0)
        out_ref[x.shape[0] - (i + 1), :] = x_ref[i, :]
    return lab.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=len(x))(x)
""",
    "2b": """
def differences(x):
    def kernel(x_ref, out_ref):
        i = pl.program_id(0)
        out_ref[i] = x_ref[i + 1]
        out_ref[i] -= x_ref[i]
    out_shape = jax.ShapeDtypeStruct(x[1:].shape, x.dtype)
    return lab.pallas_call(kernel, out_shape=out_shape, grid=out_shape.shape[:1])(x)
""",
    "2c": """
def chessboard(x):
    def kernel(x_ref, signs_ref, out_ref):
        i, j = pl.program_id(0), pl.program_id(1)
        here = pl.ds(i * 8, 8), pl.ds(j * 128, 128)
        out_ref[here] = signs_ref[here] * x_ref[here]
    grid = x.shape[0] // 8, x.shape[1] // 128
    signs = np.float32(np.kron((-1) ** np.indices(grid).sum(0), np.ones((8, 128))))
    return lab.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=grid)(x, signs)
""",
    "3a": """
def mirror_blocks(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]
    m, n = pl.cdiv(x.shape[0], 8), pl.cdiv(x.shape[1], 128)
    source = pl.BlockSpec(block_shape=(8, 128), index_map=lambda i, j: (i, (-j - 1) % n))
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return lab.pallas_call(kernel, like, grid=(m, n), in_specs=[source], out_specs=tiles)(x)
""",
    "3b": """
def add_bias(x, bias):
    def kernel(x_ref, bias_ref, out_ref):
        out_ref[...] = x_ref[...] + bias_ref[...]
    specs = tiles, pl.BlockSpec(index_map=lambda _, j: (0, j), block_shape=(1, 128))
    like, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (len(x) // 8, x.shape[1] // 128)
    return lab.pallas_call(kernel, like, grid=grid, in_specs=specs, out_specs=tiles)(x, bias)
""",
    "3c": """
def outer(u, v):
    def kernel(u_ref, v_ref, out_ref):
        out_ref[...] = u_ref[...] * v_ref[...]
    m, n = u.size, v.size
    rows, columns = pl.cdiv(m, 8), pl.cdiv(n, 128)
    tall = jnp.zeros((8 * rows, 1)).at[:m].set(u)
    wide = jnp.zeros((1, 128 * columns)).at[:, :n].set(v)
    specs = [pl.BlockSpec((8, 1), lambda i, j: (i, 0)), pl.BlockSpec((1, 128), lambda i, j: (0, j))]
    like = jax.ShapeDtypeStruct((tall.size, wide.size), u.dtype)
    call = lab.pallas_call(kernel, like, grid=(rows, columns), in_specs=specs, out_specs=tiles)
    return call(tall, wide)[:m, :n]
""",
    "4a": """
def average_kernel(x_ref, whh_ref, out_ref):
    def step(t, h):
        out_ref[t] = h = x_ref[t] + whh_ref[0] * (h - x_ref[t])
        return h
    lax.fori_loop(0, x_ref.shape[0], step, jnp.zeros(x_ref.shape[1]))
""",
    "4b": """
def backwards_kernel(x_ref, whh_ref, out_ref):
    def step(_, carry):
        t, h = carry
        out_ref[pl.ds(t, 1), :] = h = jax.nn.relu(x_ref[pl.ds(t, 1), :] + whh_ref[...] * h)
        return t - 1, h
    steps = x_ref.shape[0]
    lax.fori_loop(0, steps, step, (steps - 1, jnp.zeros(whh_ref.shape)))
""",
    "4c": """
@jax.jit
def last_state(x, whh):
    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = lax.fori_loop(
            0, len(x), lambda t, h: jnp.maximum(x_ref[t] + w_ref[...] * h, 0), jnp.zeros(128)
        )
    extra = -len(whh) % 128
    wide, w = jnp.pad(x, ((0, 0), (0, extra))), jnp.pad(whh, (0, extra)).reshape(1, -1)
    row = pl.BlockSpec((None, 128), lambda j: (0, j))
    specs = [pl.BlockSpec((len(x), 128), lambda j: (0, j)), row]
    like = jax.ShapeDtypeStruct(w.shape, x.dtype)
    call = lab.pallas_call(kernel, like, grid=(w.size // 128,), in_specs=specs, out_specs=row)
    return call(wide, w)[:, : len(whh)]
""",
    "5a": """
def blocked_copy(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]
    width = 128
    while x.shape[1] // (2 * width) >= 4:
        width *= 2
    spec = pl.BlockSpec((len(x), width), lambda j: (0, j))
    like, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (x.shape[1] // width,)
    return lab.pallas_call(kernel, like, grid=grid, in_specs=[spec], out_specs=spec)(x)
""",
    "5b": """
def four_ahead(x, whh):
    def kernel(x_ref, whh_ref, out_ref):
        def turn(i, h):
            states = []
            for k in range(4):
                h = jax.nn.relu(x_ref[pl.ds(4 * i + k, 1)] + whh_ref[...] * h)
                states.append(h)
            for k, state in enumerate(states):
                out_ref[pl.ds(4 * i + k, 1)] = state
            return h
        lax.fori_loop(0, len(x) // 4, turn, jnp.zeros((1, 128)))
    spec, row = (pl.BlockSpec((n, 128), lambda j: (0, j)) for n in (len(x), 1))
    like, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (len(whh) // 128,)
    call = lab.pallas_call(kernel, like, grid=grid, in_specs=[spec, row], out_specs=spec)
    return call(x, whh.reshape(1, -1))
""",
    "5c": """
def my_indrnn(x, whh):
    def kernel(x_ref, whh_ref, out_ref):
        w = whh_ref[...]
        def turn(i, h):
            places = [pl.ds(8 * i + k, 1) for k in range(8)]
            for now, row in zip(places, [x_ref[now] for now in places]):
                out_ref[now] = h = jnp.maximum(row + w * h, 0.0)
            return h
        lax.fori_loop(0, x_ref.shape[0] // 8, turn, jnp.zeros_like(w))
    steps, channels = x.shape
    x, whh = jnp.pad(x, [(0, -steps % 8), (0, -channels % 128)]), jnp.pad(whh, (0, -channels % 128))
    spec, row = (pl.BlockSpec((n, 128), lambda j: (0, j)) for n in (len(x), 1))
    like, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (len(whh) // 128,)
    call = lab.pallas_call(kernel, like, grid=grid, in_specs=[spec, row], out_specs=spec)
    return call(x, whh[None])[:steps, :channels]
""",
    "6a": """
def every_other(x):
    rows, columns = x.shape
    return tiled(
        copy_kernel, (rows // 2, columns), (rows // 16, 1), (8, columns), lambda i, j: (i + i, j)
    )(x)
""",
    "6b": """
def fold(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + jnp.where(pl.program_id(1) > 0, out_ref[...], 0.0)
    return lab.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((8, x.shape[1]), x.dtype),
        grid=(pl.cdiv(x.shape[1], 128), len(x) // 8),
        in_specs=[pl.BlockSpec((8, 128), lambda i, j: (j, i))],
        out_specs=pl.BlockSpec((8, 128), lambda i, j: (0, i)),
        interpret=device.cannot(gpu="this kernel relies on a TPU's order"),
    )(x)
""",
    "6c": """
def cumulative(x):
    def kernel(x_ref, out_ref):
        @pl.loop(0, len(x), init_carry=jnp.zeros(128, jnp.float32))
        def _(t, total):
            total += jnp.float32(x_ref[t])
            out_ref[t] = jnp.bfloat16(total)
            return total
    blocks = pl.cdiv(x.shape[1], 128)
    wide = jnp.pad(x, [(0, 0), (0, 128 * blocks - x.shape[1])], mode="edge")
    spec = pl.BlockSpec((len(x), 128), lambda j: (0, j))
    return lab.pallas_call(
        kernel, jax.ShapeDtypeStruct(wide.shape, x.dtype), grid=(blocks,), in_specs=[spec],
        out_specs=spec, interpret=device.cannot(tpu="single bfloat16 rows"),
    )(wide)[:, : x.shape[1]]
""",
    "7a": """
def triangle_kernel(v_ref, g_ref, out_ref):
    out_ref[...] = jnp.clip(1 - abs(v_ref[...]), min=0) * g_ref[...]
""",
    "7b": """
def one_launch(v, g):
    from jax.experimental.pallas import mosaic_gpu as plgpu
    def body(v_ref, g_ref, out_ref):
        mine = pl.ds(8 * jax.lax.axis_index("i"), 8), pl.ds(128 * jax.lax.axis_index("j"), 128)
        out_ref.at[mine][...] = 2 * superspike(v_ref.at[mine][...] - 1, g_ref.at[mine][...])
    like, grid = jax.ShapeDtypeStruct(v.shape, v.dtype), (len(v) // 8, v.shape[1] // 128)
    how = None if device.runs_mosaic_gpu() else plgpu.InterpretGPUParams()
    with jax.default_device(how and "cpu"):
        return plgpu.kernel(
            body, out_type=like, grid=grid, grid_names=("i", "j"), interpret=how
        )(v, g)
""",
    "7c": """
def softmax(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = jax.nn.softmax(x_ref[...], axis=-1)
    m, n = x.shape
    whole = jnp.pad(x, [(0, 0), (0, -n % 128)], constant_values=-jnp.inf)
    whole = jnp.pad(whole, [(0, -m % 8), (0, 0)])
    spec = pl.BlockSpec((8, whole.shape[1]), lambda i: (i, 0))
    like = jax.ShapeDtypeStruct(whole.shape, x.dtype)
    call = lab.pallas_call(kernel, like, grid=(pl.cdiv(m, 8),), in_specs=[spec], out_specs=spec)
    return call(whole)[:m, :n]
""",
    "8a": """
def word_per_thread(x):
    lanes = {16: 256, 32: 128}[jnp.finfo(x.dtype).bits]
    block = pl.BlockSpec((8, lanes), lambda i, j: (i, j))
    like, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (len(x) // 8, x.shape[1] // lanes)
    return lab.pallas_call(copy_kernel, like, grid=grid, in_specs=[block], out_specs=block)(x)
""",
    "8b": """
def narrow_indrnn(x, whh):
    batch, steps, channels = x.shape
    n = 128 // channels
    block = pl.BlockSpec((n, steps, channels), lambda b: (b, 0, 0))
    specs = [block, pl.BlockSpec((n, 1, channels), lambda b: (0, 0, 0))]
    like, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (batch // n,)
    call = lab.pallas_call(batched_kernel, like, grid=grid, in_specs=specs, out_specs=block)
    return call(x, jnp.tile(whh, (n, 1, 1)))
""",
    "8c": """
def running_maximum(x):
    def kernel(x_ref, out_ref):
        def turn(i, best):
            for k, row in enumerate([x_ref[8 * i + k] for k in range(8)]):
                out_ref[8 * i + k] = best = jnp.maximum(best, row)
            return best
        lax.fori_loop(0, steps // 8, turn, x_ref[0])
    steps, channels = x.shape
    wide = jnp.concatenate([x, jnp.zeros((steps, -channels % 256), x.dtype)], axis=1)
    spec = pl.BlockSpec((steps, 256), lambda j: (0, j))
    return lab.pallas_call(
        kernel, jax.ShapeDtypeStruct(wide.shape, x.dtype), grid=(wide.shape[1] // 256,),
        in_specs=[spec], out_specs=spec, interpret=device.cannot(tpu="single bfloat16 rows"),
    )(wide)[:, :channels]
""",
    "9a": """
def tanh_kernel(g_ref, h_ref, whh_ref, dx_ref):
    def step(i, later):
        t = g_ref.shape[0] - i
        dx_ref[t] = dz = (1 - h_ref[t]) * (1 + h_ref[t]) * (g_ref[t] + later)
        return whh_ref[0] * dz
    lax.fori_loop(1, g_ref.shape[0] + 1, step, jnp.zeros(128))
""",
    "9b": """
def start_kernel(g_ref, h_ref, whh_ref, dh0_ref):
    dh0_ref[...] = jnp.zeros_like(dh0_ref)
    @pl.loop(0, g_ref.shape[0])
    def _(i):
        now = pl.ds(g_ref.shape[0] - 1 - i, 1)
        dh0_ref[...] = whh_ref[...] * (h_ref[now] > 0) * (g_ref[now] + dh0_ref[...])
""",
    "9c": """
def running_sum(x):
    def kernel(x_ref, out_ref, *, up):
        def step(i, total):
            t = len(x) - 1 - i if up else i
            out_ref[pl.ds(t, 1)] = total = total + x_ref[pl.ds(t, 1)]
            return total
        lax.fori_loop(0, x_ref.shape[0], step, jnp.zeros((1, 128)))
    def sums(a, up):
        wide = jnp.pad(a, [(0, 0), (0, -a.shape[1] % 128)])
        spec = pl.BlockSpec((len(a), 128), lambda j: (0, j))
        like, grid = jax.ShapeDtypeStruct(wide.shape, a.dtype), (wide.shape[1] // 128,)
        body = lambda *refs: kernel(*refs, up=up)
        call = lab.pallas_call(body, like, grid=grid, in_specs=[spec], out_specs=spec)
        return call(wide)[:, : a.shape[1]]
    f = jax.custom_vjp(lambda a: sums(a, False))
    f.defvjp(lambda a: (sums(a, False), ()), lambda _, g: (sums(g, True),))
    return f(x)
""",
    "10a": """
def bounded_kernel(x_ref, whh_ref, out_ref):
    steps, w = x_ref.shape[0], whh_ref[...]
    whh = jnp.sign(w) * jnp.minimum(jnp.abs(w), np.exp2(1 / steps))
    def step(t, h):
        out_ref[pl.ds(t, 1)] = h = jax.nn.relu(x_ref[pl.ds(t, 1)] + whh * h)
        return h
    lax.fori_loop(0, steps, step, jnp.zeros_like(whh))
""",
    "10b": """
def lengths_kernel(x_ref, whh_ref, lengths_ref, out_ref):
    def step(t, h):
        new = jnp.maximum(x_ref[t] + whh_ref[0] * h, 0)
        out_ref[t] = h = lax.select(lengths_ref[0] <= t, h, new)
        return h
    lax.fori_loop(0, x_ref.shape[0], step, jnp.zeros(128))
""",
    "10c": """
def fused_layer(x, w, whh):
    def kernel(x_ref, table_ref, out_ref):
        first, second, weight = (table_ref[k] for k in range(3))
        def step(t, h):
            out_ref[t] = h = jax.nn.relu(x_ref[t, 0] * first + x_ref[t, 1] * second + weight * h)
            return h
        lax.fori_loop(0, len(x), step, jnp.zeros(128))
    table = jnp.pad(jnp.vstack([w, whh]), [(0, 0), (0, -len(whh) % 128)])
    return lab.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(x), table.shape[1]), x.dtype),
        grid=(table.shape[1] // 128,),
        in_specs=[pl.BlockSpec(), pl.BlockSpec((3, 128), lambda j: (0, j))],
        out_specs=pl.BlockSpec((len(x), 128), lambda j: (0, j)),
    )(x, table)[:, : len(whh)]
""",
    "11a": """
def subtracting_kernel(x_ref, out_ref):
    def step(t, kept):
        v = kept * DECAY + x_ref[t]
        out_ref[t] = jnp.where(v > 1, 1.0, 0.0)
        return jnp.where(v > 1, v - 1, v)
    lax.fori_loop(0, x_ref.shape[0], step, jnp.zeros(128))
""",
    "11b": """
def tiring_kernel(x_ref, out_ref):
    def step(t, state):
        v = DECAY * state["v"] + x_ref[pl.ds(t, 1)]
        out_ref[pl.ds(t, 1)] = s = jnp.float32(v > 1 + state["a"])
        return {"v": v * (1 - s), "a": DECAY * state["a"] + s}
    lax.fori_loop(0, x_ref.shape[0], step, dict.fromkeys("va", jnp.zeros((1, 128))))
""",
    "11c": """
def packing_kernel(x_ref, out_ref):
    v, word = 0.0, 0
    for t in range(x_ref.shape[0]):
        v = DECAY * v + x_ref[t : t + 1] / 4
        word += jnp.where(v > 1, 2**t, 0)
        v = jnp.where(v > 1, 0.0, v)
    out_ref[...] = word
""",
    "12a": """
def suffix_sum(x):
    def kernel(x_ref, out_ref, total_ref):
        total = jnp.where(pl.program_id(1) == 0, 0.0, total_ref[...])
        for t in range(7, -1, -1):
            out_ref[t : t + 1] = total = total + x_ref[t : t + 1]
        total_ref[...] = total
    spec = pl.BlockSpec((8, 128), lambda j, i: (pl.num_programs(1) - i - 1, j))
    return lab.pallas_call(
        kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), in_specs=[spec], out_specs=spec,
        grid=(pl.cdiv(x.shape[1], 128), len(x) // 8),
        scratch_shapes=[pltpu.VMEM((1, 128), jnp.float32)], **TPU,
    )(x)
""",
    "12b": """
def change_kernel(x_ref, out_ref, last_ref):
    out_ref[:1] = x_ref[:1] - jnp.where(pl.program_id(1) > 0, last_ref[...], 0.0)
    out_ref[1:] = x_ref[1:] - x_ref[:7]
    last_ref[...] = x_ref[7:]
""",
    "12c": """
def sum_of_tiles(x):
    tiles, shape = len(x) // 8, (8, x.shape[1])
    def kernel(x_hbm, out_ref, even, odd, even_done, odd_done):
        buffers, done = (even, odd), (even_done, odd_done)
        copies = [
            pltpu.make_async_copy(x_hbm.at[8 * i : 8 * i + 8], buffers[i % 2], done[i % 2])
            for i in range(tiles)
        ]
        out_ref[...] = jnp.zeros(shape)
        for copy in copies[:2]:
            copy.start()
        for i, copy in enumerate(copies):
            copy.wait()
            out_ref[...] += buffers[i % 2][...]
            if i + 2 < tiles:
                copies[i + 2].start()
    return lab.pallas_call(
        kernel, jax.ShapeDtypeStruct(shape, x.dtype), in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=2 * [pltpu.VMEM(shape, x.dtype)] + 2 * [pltpu.SemaphoreType.DMA], **TPU,
    )(x)
""",
    "13a": """
def offset_kernel(x_ref, whh_ref, out_ref):
    out_ref[0] = lax.fori_loop(1, x_ref.shape[0], lambda t, b: b * whh_ref[0] + x_ref[t], x_ref[0])
""",
    "13b": """
def backward_fill_kernel(g_ref, whh_ref, start_ref, out_ref):
    dz = start_ref[0]
    for t in reversed(range(g_ref.shape[0])):
        out_ref[t] = dz = g_ref[t] + whh_ref[0] * dz
""",
    "13c": """
def parallel_maximum(x):
    n = len(x) // 8
    def summarise(x_ref, top_ref):
        top_ref[...] = x_ref[...].max(axis=0, keepdims=True)
    def combine(tops_ref, starts_ref):
        def step(k, best):
            starts_ref[k] = best
            return jnp.maximum(best, tops_ref[k])
        lax.fori_loop(0, n, step, jnp.full((1, 128), -jnp.inf))
    def fill(x_ref, start_ref, out_ref):
        best = start_ref[0]
        for t in range(8):
            out_ref[t] = best = jnp.maximum(best, x_ref[t])
    chunk = pl.BlockSpec((8, 128), lambda k: (k, 0))
    one = pl.BlockSpec((None, 1, 128), lambda k: (k, 0, 0))
    small, like = (jax.ShapeDtypeStruct(shape, x.dtype) for shape in ((n, 1, 128), x.shape))
    tops = lab.pallas_call(summarise, small, grid=(n,), in_specs=[chunk], out_specs=one)(x)
    starts = lab.pallas_call(combine, small)(tops)
    return lab.pallas_call(fill, like, grid=(n,), in_specs=[chunk, one], out_specs=chunk)(x, starts)
""",
    "14a": """
def split_channels(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] - x_ref[...].mean(axis=1, keepdims=True)
    spec = jax.sharding.PartitionSpec(None, None, ("all",))
    f = across(lambda part: launch(kernel, part.shape, part), in_specs=(spec,), out_specs=spec)
    return jax.jit(f)(x)
""",
    "14b": """
def sum_of_squares(x):
    @partial(across, in_specs=jax.P("all", None), out_specs=jax.P(None, None))
    def on_shard(part):
        return jax.lax.psum(launch(squares_kernel, part[:1].shape, part), axis_name="all")
    return on_shard(x)
""",
    "14c": """
def sharded_changes(x):
    def kernel(x_ref, before_ref, out_ref):
        out_ref[...] = x_ref[...] - before_ref[...]
    def on_shard(part):
        row = jax.lax.ppermute(part[-1:], "all", perm=[(0, 1), (1, 2), (2, 3)])
        return launch(kernel, part.shape, part, jnp.concatenate([row, part[:-1]]))
    return across(on_shard, in_specs=jax.P("all"), out_specs=jax.P("all"))(x)
""",
    "15a": """
def with_first_four(rows, columns):
    return jnp.logical_or(local(rows, columns), columns <= jnp.minimum(rows, 3))
""",
    "15b": """
def logsumexp_kernel(x_ref, out_ref):
    def piece(j):
        return jax.nn.logsumexp(x_ref[:, pl.ds(128 * j, 128)], axis=1, keepdims=True)
    pieces = x_ref.shape[1] // 128
    out_ref[...] = lax.fori_loop(1, pieces, lambda j, log: jnp.logaddexp(log, piece(j)), piece(0))
""",
    "15c": """
@jax.jit
def ragged_sum(x, lengths):
    def kernel(lengths_ref, last_ref, x_ref, out_ref):
        b, j = pl.program_id(0), pl.program_id(1)
        @pl.when(j == 0)
        def _():
            out_ref[...] = jnp.zeros(out_ref.shape)
        for t in range(8):
            @pl.when(8 * j + t < lengths_ref[b])
            def _():
                out_ref[0, 0] += x_ref[0, t]
    layout = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(len(x), pl.cdiv(x.shape[1], 8)),
        in_specs=[pl.BlockSpec((1, 8, 128), lambda b, j, _, last: (b, lax.min(j, last[b]), 0))],
        out_specs=pl.BlockSpec((1, 1, 128), lambda b, *_: (b, 0, 0)),
    )
    like = jax.ShapeDtypeStruct((len(x), 1, 128), x.dtype)
    interpret = device.cannot(gpu="prefetching is a TPU's")
    call = lab.pallas_call(kernel, like, grid_spec=layout, interpret=interpret)
    return call(lengths, (lengths - 1) // 8, x)
""",
    "16a": """
def gather(x, order):
    return move_blocks(lambda i, at: (at[i], 0), lambda i, _: (i, 0), x, order, blocks=order.size)
""",
    "16b": """
@jax.jit
def scatter(x, order):
    return move_blocks(
        source=lambda i, _: (i, 0), target=lambda i, to: (to[i], 0), x=x, order=order,
        blocks=len(x) // 8,
    )
""",
    "16c": """
def one_expert_per_tile(x, w, experts):
    def kernel(_, w_ref, x_ref, out_ref):
        out_ref[...] = jnp.einsum("mk,kn->mn", x_ref[...], w_ref[0], precision="highest")
    _, k, n = w.shape
    rows, out = (pl.BlockSpec((8, width), lambda i, _: (i, 0)) for width in (k, n))
    expert = pl.BlockSpec((1, k, n), lambda i, table: (table[i], 0, 0))
    layout = pltpu.PrefetchScalarGridSpec(1, experts.shape, [expert, rows], out)
    like = jax.ShapeDtypeStruct((len(x), n), x.dtype)
    interpret = device.cannot(gpu="prefetching is a TPU's")
    return lab.pallas_call(kernel, like, grid_spec=layout, interpret=interpret)(experts, w, x)
""",
    "17a": """
def moving_average(x, decay):
    rest = 1 - decay
    _, averages = fused_scan(lambda h, row: (h + rest * (row - h),) * 2, init=x[0], xs=x)
    return averages
""",
    "17b": """
def advantages(rewards, values, discounts):
    def step(later, row):
        advantage = row["r"] - row["v"] + row["d"] * later
        return row["v"] + 0.95 * advantage, advantage
    rows = {"r": rewards, "v": values, "d": discounts}
    return fused_scan(step, jnp.zeros_like(values[0]), rows, reverse=True)[1]
""",
    "17c": """
def layer(x, w, u):
    def step(h, drive):
        return (jnp.tanh(drive + u * h),) * 2
    drives = jnp.einsum("btf,fc->btc", x, w)
    return jax.vmap(partial(fused_scan, step))(jnp.zeros((len(x), len(u))), drives)[1]
""",
    "18a": """
def relu(x):
    def kernel(x_ref, out_ref):
        block = tuple(
            pl.ds(jnp.clip(size * lax.axis_index(name), 0, end - size), size)
            for name, size, end in zip("ij", (4, 32), x.shape)
        )
        out_ref[block] = jnp.where(x_ref[block] <= 0, 0.0, x_ref[block])
    return launch(kernel, x.shape, (pl.cdiv(len(x), 4), pl.cdiv(x.shape[1], 32)), x)
""",
    "18b": """
def running_sum_kernel(x_ref, out_ref, shared_ref):
    i = lax.axis_index("i")
    shared_ref[:128] = jnp.zeros(128)
    shared_ref[128:] = x_ref[i]
    for k in range(7):
        shared_ref[128:] = shared_ref[128:] + shared_ref[128 - 2**k : 256 - 2**k]
    out_ref[i] = shared_ref[128:]
""",
    "18c": """
def layer_norm(x):
    n = x.shape[1]
    def kernel(x_ref, mask_ref, out_ref):
        i = lax.axis_index("i")
        row = x_ref[i]
        centred = (row - row.sum() / n) * mask_ref[...]
        out_ref[i] = centred * lax.rsqrt(jnp.sum(centred**2) / n + EPSILON)
    wide = jnp.pad(x, ((0, 0), (0, -n % 128)))
    mask = (jnp.arange(wide.shape[1]) < n).astype(jnp.float32)
    return launch(kernel, wide.shape, (len(x),), wide, mask)[:, :n]
""",
    "19a": """
def triangular(a, b):
    def kernel(a_ref, b_ref, out_ref):
        out_ref[...] = hopper_total(a_ref, b_ref, steps=(lax.axis_index("i") + 1) * TILE // DEPTH)
    return product(kernel, a, b, needs_hopper=True)
""",
    "19b": """
def gated_kernel(x_ref, w_ref, v_ref, out_ref, gate, value):
    def step(_, x_tile, *tiles):
        for total, tile in zip((gate, value), tiles):
            plgpu.wgmma(total, x_tile, tile)
        plgpu.wgmma_wait(2)
    spec = partial(plgpu.BlockSpec, transforms=SWIZZLED, delay_release=1)
    specs = [spec((TILE, DEPTH), lambda k: (0, k))] + 2 * [spec((DEPTH, 64), lambda k: (k, 0))]
    grid = (x_ref.shape[1] // DEPTH,)
    pipeline = plgpu.emit_pipeline(step, grid=grid, in_specs=specs, max_concurrent_steps=3)
    pipeline(x_ref, w_ref, v_ref)
    z = gate[...]
    out_ref[...] = z / (1 + jnp.exp(-z)) * value[...]
""",
    "19c": """
def normalised_product(a, b):
    (m, k), n = a.shape, b.shape[1]
    def kernel(a_ref, b_ref, out_ref):
        total = hopper_total(a_ref, b_ref)
        size = 1 / lax.rsqrt((total**2).sum(axis=1) / n + 1e-6)
        out_ref[...] = total / lax.broadcast_in_dim(size, total.shape, (0,))
    a = jnp.zeros((TILE * pl.cdiv(m, TILE), DEPTH * pl.cdiv(k, DEPTH)), a.dtype).at[:m, :k].set(a)
    b = jnp.zeros((a.shape[1], TILE), b.dtype).at[:k, :n].set(b)
    return product(kernel, a, b, needs_hopper=True)[:m, :n]
""",
    "20a": """
def with_distance(scores, query, key):
    return jnp.where(key > query, -jnp.inf, scores + (key - query) / 8)
""",
    "20b": """
def relu_kernel(i, q_ref, k_ref, v_ref, out_ref, tile):
    length = q_ref.shape[0]
    q = load(fetch(tile, rows(q_ref, i)), LHS)
    def step(j, mixed):
        scores = scores_of(q, rows(k_ref, j), tile)
        weights = jnp.where(scores <= 0, 0.0, scores)
        weights = jnp.where(positions(i, j, length)[1] < BLOCK * j, 0.0, weights)
        return add_values(mixed, weights, rows(v_ref, j), tile)
    put(rows(out_ref, i), lax.fori_loop(*every_block(i, length), step, zeros()) / length, tile)
""",
    "20c": """
def grouped(x, w, sizes):
    def kernel(i, x_ref, w_ref, starts_ref, ends_ref, out_ref, tile):
        left = load(fetch(tile, rows(x_ref, i)), LHS)
        row, _ = positions(i, 0, len(x))
        def step(group, result):
            product = lab.mma(zeros(), left, load(fetch(tile, w_ref.at[group]), RHS))
            return jnp.where((starts_ref[group] <= row) & (row < ends_ref[group]), product, result)
        put(rows(out_ref, i), lax.fori_loop(0, len(w), step, zeros()), tile)
    ends = jnp.cumsum(sizes)
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return launch(kernel, like, (len(x) // BLOCK,), x, w, ends - sizes, ends)
""",
    "23a": """
def with_bias(total, bias, part):
    return total + bias * (part == 0).astype(jnp.float32)
""",
    "23b": """
def four_bit_product(x, w, scales):
    half = len(w) // 2
    packed = ((w[:half] & 15) | (w[half:] << 4)).astype(jnp.int8)

    def kernel(x_ref, packed_ref, scales_ref, out_ref):
        mine = pl.ds(128 * pl.program_id(0), 128)

        def step(i, total):
            byte = packed_ref[i, mine].astype(jnp.int32)
            total += x_ref[i] * ((byte << 28) >> 28).astype(jnp.float32)
            return total + x_ref[half + i] * (byte >> 4).astype(jnp.float32)

        out_ref[mine] = lax.fori_loop(0, half, step, jnp.zeros(128)) * scales_ref[mine]

    launch = lab.pallas_call(kernel, jax.typeof(scales), grid=(len(scales) // 128,))
    return launch(x, packed, scales)
""",
    "23c": """
def long_cross_entropy(logits, targets):
    def kernel(logits_ref, targets_ref, out_ref):
        i, pieces = pl.program_id(0), logits.shape[1] // 128

        def piece(j):
            return logits_ref[i, pl.ds(128 * j, 128)]

        top = lax.fori_loop(0, pieces, lambda j, m: jnp.maximum(m, piece(j).max()), -1e30)
        total = lax.fori_loop(0, pieces, lambda j, s: s + jnp.exp(piece(j) - top).sum(), 0.0)
        out_ref[i] = top + jnp.log(total) - logits_ref[i, targets_ref[i]]

    losses = jax.ShapeDtypeStruct(targets.shape, jnp.float32)
    return lab.pallas_call(kernel, losses, grid=targets.shape)(logits, targets)
""",
    "20d": """
def paged_kernel(b, q_ref, k_ref, v_ref, table_ref, lengths_ref, out_ref, tile, pages):
    q = load(fetch(tile, q_ref.at[b]), LHS)
    def step(j, state):
        for n in range(4):
            fetch_page(pages, n, k_ref.at[table_ref[b, 4 * j + n]])
        scores = scores_of(q, pages, tile)
        for n in range(4):
            fetch_page(pages, n, v_ref.at[table_ref[b, 4 * j + n]])
        _, key = positions(0, j, 16 * table_ref.shape[1])
        return absorb(state, jnp.where(key < lengths_ref[b], scores, -jnp.inf), pages, tile)
    none = zeros().sum(axis=1)
    _, total, mixed = lax.fori_loop(0, table_ref.shape[1] // 4, step, (none - 1e30, none, zeros()))
    put(out_ref.at[b], mixed / spread(total), tile)
""",
    "21a": """
def by_hand(a, b):
    def kernel(a_ref, b_ref, out_ref, *ring):
        @plgpu.nd_loop((len(a) // TILE, b.shape[1] // TILE), collective_axes="p")
        def _(loop):
            down, across = (pl.ds(TILE * i, TILE) for i in loop.index)
            out_ref[down, across] = tile_product(a_ref.at[down], b_ref.at[:, across], *ring)
    like = jax.ShapeDtypeStruct((len(a), b.shape[1]), "float32")
    ring = buffers(SLOTS)
    call = plgpu.kernel(kernel, out_type=like, grid=(3,), grid_names=("p",), scratch_types=ring)
    return run(call, a, b)
""",
    "21b": """
def storing_kernel(a_ref, b_ref, out_ref, tile, *ring):
    wgmma_total = tile_product(a_ref, b_ref, *ring)
    tile[:, :] = wgmma_total
    plgpu.commit_smem()
    for half in (pl.ds(0, 64), pl.ds(64, 64)):
        plgpu.copy_smem_to_gmem(tile.at[half], out_ref.at[half])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
""",
    "21c": """
def split_k(a, b):
    each = DEPTH * pl.cdiv(len(b), 4 * DEPTH)
    a, b = (jnp.pad(x, [(0, 4 * each - len(x)), (0, 0)]).reshape(4, each, 128) for x in (a.T, b))
    def kernel(a_ref, b_ref, out_ref, *ring):
        q = lax.axis_index("q")
        out_ref[q] = tile_product(a_ref.at[q], b_ref.at[q], *ring)
    like = jax.ShapeDtypeStruct((4, 128, 128), "float32")
    ring = buffers(3)
    call = plgpu.kernel(kernel, out_type=like, grid=(4,), grid_names=("q",), scratch_types=ring)
    return sum(run(call, a.mT, b))
""",
    "22a": """
def with_z_loss(total, chosen):
    return total * (1 + total / 100) - chosen
""",
    "22b": """
def z_gradient_kernel(logits_ref, ids_ref, target_ref, g_ref, out_ref):
    gradient_kernel(logits_ref, ids_ref, target_ref, g_ref, out_ref)
    total = log_sum_exp(logits_ref[...])
    out_ref[...] += g_ref[...] * total / 50 * jnp.exp(logits_ref[...] - total)
""",
    "22c": """
def any_cross_entropy(logits, targets):
    def kernel(logits_ref, ids_ref, target_ref, loss_ref):
        loss_kernel(logits_ref, ids_ref, target_ref, loss_ref)
        loss_ref[...] = jnp.where(target_ref[...] == -1, 0.0, loss_ref[...])
    m, n = logits.shape
    wide = jnp.pad(logits, [(0, 0), (0, -n % 128)], constant_values=-jnp.inf)
    whole = jnp.pad(wide, [(0, -m % 8), (0, 0)])
    return by_rows(kernel, whole.shape[:1], whole, jnp.pad(targets, (0, -m % 8)))[:m]
""",
}


@pytest.mark.sample(also=("1c", "3c", "5c", "8b", "12c", "18c"))
@pytest.mark.parametrize("name", ANSWERS)
def test_a_second_answer_passes(name):
    verdict = paste(name, ANSWERS[name])
    assert verdict.status == "passed", verdict.message


def test_every_exercise_has_a_second_answer():
    names = {name for path in lessons() for name in exercises.of_lesson(int(path.name[:2]))}
    assert set(ANSWERS) == names


@pytest.mark.each_jax
def test_an_accumulator_may_be_among_the_scratch_types():
    answer = """
def split_k(a, b):
    extra = -len(b) % (4 * DEPTH)
    a, b = jnp.pad(a, [(0, 0), (0, extra)]), jnp.pad(b, [(0, extra), (0, 0)])
    steps = len(b) // (4 * DEPTH)
    def kernel(a_ref, b_ref, out_ref, a_tiles, b_tiles, landed, total_ref):
        part = lax.axis_index("part")
        @pl.loop(0, steps)
        def _(k):
            start_copies(steps * part + k, a_ref, b_ref, a_tiles, b_tiles, landed)
            plgpu.barrier_wait(landed.at[0])
            plgpu.wgmma(total_ref, a_tiles.at[0], b_tiles.at[0])
            plgpu.wgmma_wait(0)
        out_ref[part] = total_ref[...]
    scratch = [*buffers(1), plgpu.ACC((TILE, TILE), jnp.float32)]
    parts = jax.ShapeDtypeStruct((4, TILE, TILE), jnp.float32)
    options = {"grid": (4,), "grid_names": ("part",), "scratch_types": scratch}
    call = plgpu.kernel(kernel, out_type=parts, **options)
    return run(call, a, b).sum(0)
"""
    assert (verdict := paste("21c", answer)).status == "passed", verdict.message
