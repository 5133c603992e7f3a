"""The IndRNN recurrence, from a Python loop to tuned Pallas kernels.

    h[t] = activation(x[t] + whh * h[t - 1])

Every operation is elementwise, so each channel can run through time without
waiting for any other. Use `indrnn`, or `indrnn_parallel` for a few very long
sequences; the other three versions are the steps that lead to them.

This file is the mathematics, in the order of the course: the step, the loop and the
scan, the first kernel, the forward and backward sweeps, `indrnn`, `indrnn_parallel`,
and last the checks on arguments. Who loads and stores what on each device is left to
`pallas_scan`. To use it in a project, copy that folder with this file. The two need
only JAX and NumPy.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_scan import engine
from pallas_scan.engine import (
    Arrays,
    Config,
    Plan,
    Ref,
    Sweep,
    fold,
    pad_to,
    round_up,
    run,
    without,
)

__all__ = ["Config", "indrnn", "indrnn_naive", "indrnn_pallas", "indrnn_parallel", "indrnn_scan"]

Input: TypeAlias = jax.Array | np.ndarray
Activation = Callable[[jax.Array], jax.Array]


# ---- The step ---------------------------------------------------------------------


def _step(h: jax.Array, x: jax.Array, whh: jax.Array, activation: Activation) -> jax.Array:
    """One step of the recurrence, in the dtype of the state."""
    return activation(x.astype(h.dtype) + whh * h).astype(h.dtype)


def _identity(z: jax.Array) -> jax.Array:
    return z


@dataclasses.dataclass(frozen=True)
class Axes:
    """Where x keeps its time and its channels."""

    time: int
    channel: int

    @property
    def channel_in_state(self) -> int:
        return self.channel - (self.channel > self.time)


def _per_state(x: Input, whh: Input, h0: Input | None, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """A weight and a starting value for every element of the state, so only time is special."""
    dtype, shape = _state_dtype(x), without(x.shape, axes.time)
    weights = lax.broadcast_in_dim(jnp.asarray(whh, dtype), shape, (axes.channel_in_state,))
    return weights, jnp.zeros(shape, dtype) if h0 is None else jnp.asarray(h0, dtype)


def _state_dtype(x: Input) -> Any:
    return jnp.float64 if x.dtype == np.float64 else jnp.float32


def _on_shards(f: Callable[..., jax.Array], x: Input, whh: Input, h0: Any, axes: Axes) -> jax.Array:
    """`f(x, whh, h0)`. Sequences and channels never meet, so each device can do its own."""
    if not engine.sharding.mesh_of((x, whh, h0)):
        return f(x, whh, h0)
    spec = engine.sharding.spec_of(x)
    engine.sharding.check_time(spec, axes.time)
    state = None if h0 is None else jax.P(*without(spec, axes.time))
    specs = (jax.P(*spec), jax.P(spec[axes.channel]), state)
    return jax.jit(lambda *args: engine.sharding.per_shard(f, args, specs, specs[0]))(x, whh, h0)


# ---- A loop and a scan (lesson 04) ------------------------------------------------


def indrnn_naive(
    x: Input,
    whh: Input,
    h0: Input | None = None,
    activation: Activation = jax.nn.relu,
    seq_dim: int = -2,
    channel_dim: int = -1,
) -> jax.Array:
    """The recurrence as a Python loop. The arguments are those of `indrnn`.

    `jax.jit` unrolls the loop, so compile time grows with the number of steps.
    """
    axes = check_arguments(x, whh, h0, activation, seq_dim, channel_dim)
    with contextlib.suppress(engine.Refused):  # Only to check it. No kernel is wanted here.
        _traced(activation, x, axes)

    def loop(x: jax.Array, whh: jax.Array, h0: Any) -> jax.Array:
        (weights, h), states = _per_state(x, whh, h0, axes), []
        for t in range(x.shape[axes.time]):
            h = _step(h, lax.dynamic_index_in_dim(x, t, axes.time, False), weights, activation)
            states.append(h)
        return jnp.stack(states, axes.time).astype(x.dtype)

    return _on_shards(loop, jnp.asarray(x), whh, h0, axes) if x.size else jnp.asarray(x)


def indrnn_scan(
    x: Input,
    whh: Input,
    h0: Input | None = None,
    activation: Activation = jax.nn.relu,
    seq_dim: int = -2,
    channel_dim: int = -1,
    *,
    unroll: int = 1,
) -> jax.Array:
    """The recurrence as a `lax.scan` that takes `unroll` steps per iteration.

    The other arguments are those of `indrnn`.
    """
    axes = check_arguments(x, whh, h0, activation, seq_dim, channel_dim)
    if engine.integer("unroll", unroll) < 1:
        raise ValueError(f"unroll must be at least 1, got {unroll}.")
    with contextlib.suppress(engine.Refused):  # Only to check it. No kernel is wanted here.
        _traced(activation, x, axes)

    def scan(x: jax.Array, whh: jax.Array, h0: Any) -> jax.Array:
        weights, start = _per_state(x, whh, h0, axes)

        def step(h: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
            h = _step(h, row, weights, activation)
            return h, h.astype(row.dtype)

        _, states = lax.scan(step, start, jnp.moveaxis(x, axes.time, 0), unroll=int(unroll))
        return jnp.moveaxis(states, 0, axes.time)

    return _on_shards(scan, x, whh, h0, axes)


# ---- The first kernel (lessons 04 and 05) -----------------------------------------


def first_kernel(
    x_ref: Ref, whh_ref: Ref, h0_ref: Ref, out_ref: Ref, *, time_axis: int, activation: Activation
) -> None:
    """Run one block of channels through all of time."""
    whh = whh_ref[...]

    def step(t: jax.Array, h: jax.Array) -> jax.Array:
        now = (slice(None),) * time_axis + (pl.ds(t, 1),)
        h = _step(h, x_ref[now], whh, activation)
        out_ref[now] = h.astype(out_ref.dtype)
        return h

    lax.fori_loop(0, x_ref.shape[time_axis], step, h0_ref[...])


def _first_kernel_in_scalars(
    x_ref: Ref, whh_ref: Ref, h0_ref: Ref, out_ref: Ref, *, time_axis: int, activation: Activation
) -> None:
    """The same, one number at a time, for a block too narrow to be a vector on Mosaic GPU."""
    places = list(np.ndindex(h0_ref.shape))
    weights = [whh_ref[place] for place in places]

    def step(t: jax.Array, states: list[jax.Array]) -> list[jax.Array]:
        nows = [(*place[:time_axis], t, *place[time_axis + 1 :]) for place in places]
        channels = zip(states, [x_ref[now] for now in nows], weights, strict=True)
        states = [_step(h, x, whh, activation) for h, x, whh in channels]
        for now, h in zip(nows, states, strict=True):
            out_ref[now] = h.astype(out_ref.dtype)
        return states

    lax.fori_loop(0, x_ref.shape[time_axis], step, [h0_ref[place] for place in places])


def indrnn_pallas(
    x: Input,
    whh: Input,
    h0: Input | None = None,
    activation: Activation = jax.nn.relu,
    seq_dim: int = -2,
    channel_dim: int = -1,
    block_shape: Sequence[int] | None = None,
    interpret: bool | None = None,
    debug: bool = False,
) -> jax.Array:
    """The recurrence as a first, readable Pallas kernel: one program per block.

        states = indrnn_pallas(x, whh, block_shape=(len(x), 128))

    Args:
        block_shape: One size per axis of x. It need not divide x but may not cut
            time. The default is one channel of one sequence per program.
        interpret: None runs natively where the device accepts these blocks, and
            interprets elsewhere.
        debug: Print the kernel as Pallas sees it.

    The other arguments are those of `indrnn`.
    """
    axes = check_arguments(x, whh, h0, activation, seq_dim, channel_dim)
    block = _check_block(block_shape, x.shape, axes.time)
    activation = _for_any_block(activation, x, axes)
    if x.size == 0:
        return jnp.asarray(x)

    # Pad to whole blocks. It costs a copy, but no program can run off the edge.
    shape = tuple(map(round_up, x.shape, block))
    state_shape, state_block = ((*s[: axes.time], 1, *s[axes.time + 1 :]) for s in (shape, block))
    per_state = (jnp.expand_dims(a, axes.time) for a in _per_state(x, whh, h0, axes))
    x_spec = pl.BlockSpec(block, lambda *program: program)
    state_spec = pl.BlockSpec(state_block, lambda *program: program)
    states = engine.stepping_call(
        functools.partial(first_kernel, time_axis=axes.time, activation=activation),
        functools.partial(_first_kernel_in_scalars, time_axis=axes.time, activation=activation),
        pad_to(jnp.asarray(x), shape),
        *(pad_to(a, state_shape) for a in per_state),
        out_shape=jax.ShapeDtypeStruct(shape, x.dtype),
        grid=tuple(map(operator.floordiv, shape, block)),
        in_specs=[x_spec, state_spec, state_spec],
        out_specs=x_spec,
        time_axis=axes.time,
        interpret=interpret,
        debug=debug,
    )
    return states[tuple(slice(n) for n in x.shape)]


# ---- The forward and backward sweeps (lessons 08 and 09) --------------------------
#
# A tuned kernel is one `Sweep` along time. We say what a step computes, and `run` makes
# that a kernel for the device, with its blocks, its edges and its loads ahead.


@dataclasses.dataclass(frozen=True)
class _Recurrence:
    """All that is settled before tracing, so that it can be one static argument."""

    plan: Plan
    activation: Callable[..., jax.Array]  # Of z, and then of its parameters if it has any.
    reverse: bool = False


def _within(t: Any, lengths: jax.Array | None) -> Callable[[Any, Any], jax.Array]:
    """A function that takes its first argument while step t is inside the sequence."""
    if lengths is None:
        return lambda inside, _: inside
    return lambda inside, outside: jnp.where(t < lengths, inside, outside)


# Activations whose derivative follows from their output h, so the forward pass need not save z.
_DERIVATIVE_FROM_OUTPUT: dict[Any, Callable[[jax.Array, jax.Array], jax.Array]] = {
    jax.nn.relu: lambda h, dh: jnp.where(h > 0, dh, jnp.zeros_like(dh)),
    jnp.tanh: lambda h, dh: dh * (1 - h) * (1 + h),
}


def forward_sweep(
    activation: Callable[..., jax.Array], *, reverse: bool = False, **writes: Any
) -> Sweep:
    """It can write the "states", and "z": what went into the activation at each step."""

    def step(
        t: Any,
        *,
        x: jax.Array,
        whh: jax.Array,
        h: jax.Array,
        lengths: Any = None,
        **parameters: jax.Array,
    ) -> Arrays:
        within = _within(t, lengths)
        z = _step(h, within(x, jnp.zeros_like(x)), whh, _identity)
        state = within(activation(z, **parameters).astype(h.dtype), h)
        return {"h": state, "states": state, "z": within(z, h)}  # Past the end, z is the state.

    return Sweep(
        name="indrnn",
        step=step,
        reads=("x",),
        carries=("h",),
        writes=writes,
        reverse=reverse,
        in_place=list(writes) == ["states"],
        foreign=activation not in _DERIVATIVE_FROM_OUTPUT,
    )


def backward_step(
    dz: jax.Array, dwhh: jax.Array, g: jax.Array, h: jax.Array, whh: jax.Array, pull_back: Any
) -> tuple[jax.Array, jax.Array, Arrays]:
    """From the gradients at step t + 1 to those at step t, whose state is h.

    `pull_back` takes a gradient through this step's activation, and to its parameters.
    """
    dwhh = dwhh + dz * h
    dz, shares = pull_back(g + whh * dz)
    return dz, dwhh, shares


def _slope(activation: Any, saved: jax.Array, parameters: Arrays) -> tuple[jax.Array, Any]:
    """A step's state and its `pull_back`, from what the forward pass saved: the state, or z."""
    if from_output := _DERIVATIVE_FROM_OUTPUT.get(activation):
        return saved, lambda dh: (from_output(saved, dh), {})
    return jax.vjp(lambda z, parameters: activation(z, **parameters), saved, parameters)


def backward_sweep(
    activation: Callable[..., jax.Array],
    *,
    reverse: bool = False,
    dtype: Any,
    learned: Sequence[str] = (),
) -> Sweep:
    """`backward_step` against the flow of time, with lengths and `learned` parameters around it.

    Each lane keeps its own sums for the weight and the parameters. So no two programs add to
    one number, and the result is deterministic.
    """
    sums = {name: f"d{name}" for name in learned}

    def step(
        t: Any,
        *,
        g: jax.Array,
        saved: jax.Array,
        whh: jax.Array,
        dz: jax.Array,
        dwhh: jax.Array,
        lengths: Any = None,
        **parameters: jax.Array,
    ) -> Arrays:
        totals = {name: parameters.pop(total) for name, total in sums.items()}
        g, saved, zero = g.astype(dz.dtype), saved.astype(dz.dtype), jnp.zeros_like(dz)
        h, pull_back = _slope(activation, saved, parameters)

        # Past a sequence's end a step only copies the state: its weight is 1, and so is its slope.
        now, next_step = _within(t, lengths), _within(t - 1 if reverse else t + 1, lengths)

        def while_inside(dh: jax.Array) -> tuple[jax.Array, Arrays]:
            through, shares = pull_back(dh)
            return now(through, dh), shares

        dz, more, shares = backward_step(
            dz, dwhh, g, now(h, saved), next_step(whh, zero + 1), while_inside
        )
        totals = {sums[name]: totals[name] + now(shares[name], zero) for name in learned}
        return {"dz": dz, "dwhh": next_step(more, dwhh), "dx": now(dz, zero), **totals}

    carries = ("dz", "dwhh", *sums.values())
    return Sweep(
        name="indrnn_backward",
        step=step,
        reads=("g", "saved"),
        carries=carries,
        writes={"dx": dtype},
        returns=carries,
        reverse=not reverse,
        foreign=activation not in _DERIVATIVE_FROM_OUTPUT,
    )


def _gradients(
    first: Arrays, whh: jax.Array, h0: jax.Array | None, within: Callable[..., jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Finish a backward sweep with the one step that came from `h0`."""
    dz = first["dz"]
    dwhh = first["dwhh"] if h0 is None else first["dwhh"] + within(dz * h0, 0)
    return first["dx"], dwhh, within(whh * dz, dz)


def _forward(r: _Recurrence, x: jax.Array, given: Arrays, **more: Any) -> Arrays:
    """`given` holds "whh", and perhaps a starting "h", "lengths" and parameters."""
    sweep = forward_sweep(r.activation, reverse=r.reverse, states=x.dtype, **more)
    starts = {} if "h" in given else {"h": np.zeros((), given["whh"].dtype)}
    return run(r.plan, sweep.replace(starts=starts), x=x, **given)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _serial(r: _Recurrence, x: jax.Array, given: Arrays) -> jax.Array:
    return _forward(r, x, given)["states"]


def _serial_forward(r: _Recurrence, x: jax.Array, given: Arrays) -> Any:
    if r.activation in _DERIVATIVE_FROM_OUTPUT:
        states = _serial(r, x, given)
        return states, (states, given)

    def activation(z: jax.Array, **parameters: jax.Array) -> jax.Array:
        return _slope(r.activation, z, parameters)[0]  # A `custom_vjp` may give another value.

    out = _forward(dataclasses.replace(r, activation=activation), x, given, z=given["whh"].dtype)
    return out["states"], (out["z"], given)


def _serial_backward(r: _Recurrence, residuals: Any, g: jax.Array) -> Any:
    saved, given = residuals
    fixed = {name: array for name, array in given.items() if name != "h"}
    learned = [name for name in fixed if name != "whh" and engine.is_float(fixed[name])]
    sweep = backward_sweep(r.activation, reverse=r.reverse, dtype=g.dtype, learned=learned)
    zeros = dict.fromkeys(sweep.carries, np.zeros((), given["whh"].dtype))
    sweep = sweep.replace(starts=zeros, in_place=list(fixed) == ["whh"])
    out = run(r.plan, sweep, g=g, saved=saved, **fixed)
    first_step = _within(g.shape[r.plan.time_axis] - 1 if r.reverse else 0, given.get("lengths"))
    dx, out["dwhh"], out["dh"] = _gradients(out, given["whh"], given.get("h"), first_step)
    return dx, {
        name: engine.sum_to(out[f"d{name}"], jax.typeof(array)) if engine.is_float(array) else None
        for name, array in given.items()
    }


_serial.defvjp(_serial_forward, _serial_backward)


# ---- indrnn -----------------------------------------------------------------------


@functools.partial(jax.jit, static_argnums=(0, 1))
def _indrnn(
    r: _Recurrence,
    axes: Axes,
    x: jax.Array,
    whh: jax.Array,
    h0: Any,
    lengths: Any,
    parameters: Arrays,
) -> jax.Array:
    """Give each array the axes of a state. The kernel broadcasts along those of size 1."""
    if x.size == 0:
        return x
    dtype, every, channel = _state_dtype(x), range(x.ndim - 1), axes.channel_in_state
    given = {"whh": lax.expand_dims(whh.astype(dtype), without(every, channel))}
    for name, value in parameters.items():
        given[name] = value.reshape([1] * len(every)).astype(
            dtype if engine.is_float(value) else jnp.int32
        )
    if h0 is not None:
        given["h"] = h0.astype(dtype)
    if lengths is not None:
        given["lengths"] = jnp.expand_dims(lengths, channel).astype(jnp.int32)
    if r.plan.backend is engine.XLA:  # JAX can differentiate that by itself.
        return _forward(r, x, given)["states"]
    return _serial(r, *engine.reverse_only((x, given)))


def indrnn(
    x: Input,
    whh: Input,
    h0: Input | None = None,
    activation: Activation = jax.nn.relu,
    seq_dim: int = -2,
    channel_dim: int = -1,
    *,
    reverse: bool = False,
    lengths: Input | Sequence[int] | int | None = None,
    backend: Literal["auto", "mosaic_gpu", "mosaic_tpu", "xla"] = "auto",
    interpret: bool | None = None,
    config: Config | None = None,
) -> jax.Array:
    """Every state of `h[t] = activation(x[t] + whh * h[t - 1])`, from one tuned kernel.

        x = jnp.ones((32, 1000, 128))              # batch, time, channels
        states = indrnn(x, jnp.full(128, 0.9))     # the same shape and dtype as x
        final = states[:, -1]

    A second kernel gives the gradients for x, whh and h0.

    Args:
        x: The input, of rank 2 or more. The state is kept in float32 for float32,
            bfloat16 and float16 input, and in float64 for float64.
        whh: The recurrent weights, one per channel.
        h0: The state before the first step: x without its time axis. Default zeros.
        activation: Any elementwise JAX function. It may close over single numbers, traced
            or not, and gradients reach those too. One that closes over an array, or that
            the kernels do not support, runs as `lax.scan` with one warning.
        seq_dim: The time axis of x.
        channel_dim: The channel axis of x.
        reverse: Run from each sequence's last step to its first, so that row 0 is the
            final state.
        lengths: The number of steps in each sequence, shaped like x without its time and channel
            axes. Later steps leave the state as it is, whatever x holds there. Traced lengths
            cannot be checked, and are clipped to the time axis.
        backend: "auto" chooses for the device. "mosaic_gpu" or "mosaic_tpu" runs, or raises an
            error that says why not. "xla" is `lax.scan`, which also has forward-mode and second
            derivatives.
        interpret: None runs the kernel natively where the device can, and interprets
            it elsewhere. False also lets you compile for a device that is absent.
        config: Block sizes, in place of those that suit the shape, dtype and device.

    Raises:
        TypeError, ValueError: An argument is wrong; the message names it.
    """
    axes = check_arguments(x, whh, h0, activation, seq_dim, channel_dim)
    if not isinstance(reverse, bool | np.bool_):
        raise TypeError(f"reverse must be True or False (static under jax.jit), got {reverse!r}.")
    if lengths is not None:
        lengths = _check_lengths(lengths, x.shape, axes)
    options: dict[str, Any] = {"backend": backend, "interpret": interpret, "config": config}
    plan = engine.make_plan(
        x, whh, h0, dtype=x.dtype, caller="indrnn", time_axis=axes.time, **options
    )
    try:
        traced, parameters = _traced(activation, x, axes)
    except engine.Refused as reason:
        plan, traced = engine.without_kernel(plan, reason), _identity
    if plan.backend is engine.XLA and traced is not activation:
        # `lax.scan` calls the caller's own function. Wrap it anew, or `jax.jit` would reuse an old
        # trace after the function has changed.
        r = _Recurrence(plan, lambda z: activation(z), bool(reverse))
        return _indrnn(r, axes, x, whh, h0, lengths, {})
    with engine.explained():
        return _indrnn(
            _Recurrence(plan, traced, bool(reverse)), axes, x, whh, h0, lengths, parameters
        )


# ---- Parallel in time (lesson 13) -------------------------------------------------
#
# Any run of ReLU steps is one map, h -> clamp(b + c * h, lo, hi). So we cut time into
# chunks, find every chunk's map at once, walk along the maps to learn where each chunk
# starts, and fill in every chunk at once. Sequences here are (rows, chunks, steps, lanes).

_MAX_CHUNK = 512  # c is whh ** steps, which then fits float32 up to |whh| = 1.18.
# The error allowed in a chunk's map, in roundings of the channel's largest state.
_ROUNDINGS_ALLOWED = 100


def _chunk_length(steps: int) -> int:
    """Near the square root, for the fewest steps in a row. A divisor saves a padded copy."""
    ideal = min(math.isqrt(steps), _MAX_CHUNK)
    return next((n for n in range(ideal, ideal // 2, -1) if steps % n == 0), ideal)


def _on_every_chunk(plan: Plan, sweep: Sweep, **arrays: jax.Array) -> Arrays:
    """Run a sweep with each chunk as a row of its own."""
    rows, chunks, _, lanes = arrays[sweep.reads[0]].shape
    for name in arrays.keys() - sweep.reads:
        arrays[name] = jnp.broadcast_to(arrays[name], (rows, chunks, lanes))
    results = run(plan, sweep, **{n: a.reshape(-1, *a.shape[2:]) for n, a in arrays.items()})
    return {name: a.reshape(rows, chunks, *a.shape[1:]) for name, a in results.items()}


def _summary(
    step: Callable[..., Arrays], *, reads: tuple[str, ...], parts: tuple[str, ...]
) -> Sweep:
    """A sweep that writes nothing, and returns the parts of a chunk's map."""
    return Sweep(name="indrnn_summarise", step=step, reads=reads, carries=parts, returns=parts)


def _clamp(z: jax.Array, up: Any = None, down: Any = None) -> jax.Array:
    return z if up is None else jnp.clip(z, jnp.minimum(up, down), jnp.maximum(up, down))


def _chunk_starts(
    plan: Plan, sweep: Sweep, maps: Arrays, first: jax.Array, **arrays: jax.Array
) -> jax.Array:
    """The value of a sweep's first carry as it enters each chunk.

    A map gives clamp(b + c * h). Both b and c * h have been rounded, so each may be off by eps
    times its size, and their sum by `error` = eps * (|b| + |c * h|). That is harmless unless
    the two are huge and nearly cancel, which the serial loop never meets. A clamp keeps order,
    so the true result lies between `low` and `high`, the clamps of the sum less and plus
    `error`. If that range is wider than a few roundings of the channel's largest state, or a
    map has overflowed, we run the chunks in turn instead.
    """

    def step(t: Any, *, h: jax.Array, b: jax.Array, c: jax.Array, **bounds: jax.Array) -> Arrays:
        return {"starts": h, "h": _clamp(b + c * h, **bounds)}

    combine = Sweep(
        name="indrnn_combine",
        step=step,
        reads=tuple(maps),
        carries=("h",),
        writes={"starts": first.dtype},
        reverse=sweep.reverse,
    )
    starts = run(plan, combine, h=first, **maps)["starts"]

    b, ch, eps = maps["b"], maps["c"] * starts, jnp.finfo(first.dtype).eps
    error, bounds = eps * (abs(b) + abs(ch)), (maps.get("up"), maps.get("down"))
    low, high = _clamp(b + ch - error, *bounds), _clamp(b + ch + error, *bounds)
    largest = jnp.maximum(abs(starts), abs(low)).max(1, keepdims=True)
    sound = jnp.all((high - low <= _ROUNDINGS_ALLOWED * eps * largest) & jnp.isfinite(error))

    def one_chunk(h: jax.Array, chunk: jax.Array) -> tuple[jax.Array, jax.Array]:
        mine = {n: a[:, chunk] if n in sweep.reads else a for n, a in arrays.items()}
        name = sweep.carries[0]
        quiet = sweep.replace(name="indrnn_in_turn", writes={}, returns=(name,), in_place=False)
        return run(plan, quiet, **mine, **{name: h})[name], h

    def in_turn() -> jax.Array:
        chunks = jnp.arange(starts.shape[1])
        return lax.scan(one_chunk, first, chunks, reverse=sweep.reverse)[1].swapaxes(0, 1)

    return lax.cond(sound, lambda: starts, in_turn)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _parallel(plan: Plan, steps: int, x: jax.Array, whh: jax.Array, h0: jax.Array) -> jax.Array:
    def step(t: Any, *, x: jax.Array, whh: jax.Array, b: Any, c: Any, **bounds: Any) -> Arrays:
        new = {name: _step(h, x, whh, jax.nn.relu) for name, h in bounds.items()}
        return new | {"b": _step(b, x, whh, _identity), "c": whh * c}

    # The bounds are where the chunk takes the two extremes. Infinity would meet a zero weight.
    top = jnp.finfo(h0.dtype).max
    identity = {"b": 0, "c": 1, "up": top, "down": -top}
    summarise = _summary(step, reads=("x",), parts=tuple(identity))
    start = {name: jnp.asarray(value, h0.dtype) for name, value in identity.items()}
    maps = _on_every_chunk(plan, summarise, x=x, whh=whh[:, None], **start)
    fill = forward_sweep(jax.nn.relu, states=x.dtype)
    starts = _chunk_starts(plan, fill, maps, h0, x=x, whh=whh)
    return _on_every_chunk(plan, fill, x=x, whh=whh[:, None], h=starts)["states"]


def _parallel_forward(plan: Plan, steps: int, x: jax.Array, whh: jax.Array, h0: jax.Array) -> Any:
    saved = states = _parallel(plan, steps, x, whh, h0)
    if padding := math.prod(x.shape[1:3]) - steps:  # It may overflow, and 0 * inf is NaN.
        saved = states.at[:, -1, -padding:].set(0)
    return states, (saved, whh, h0)


def _parallel_backward(plan: Plan, steps: int, residuals: Any, g: jax.Array) -> Any:
    """The same three passes. The backward recurrence is linear, so its maps have no bounds."""
    saved, whh, h0 = residuals

    def step(t: Any, *, g: jax.Array, saved: Any, whh: jax.Array, b: Any, c: Any) -> Arrays:
        gate = functools.partial(_DERIVATIVE_FROM_OUTPUT[jax.nn.relu], saved.astype(b.dtype))
        return {"b": gate(g.astype(b.dtype) + whh * b), "c": gate(whh * c)}

    summarise = _summary(step, reads=("g", "saved"), parts=("b", "c")).replace(reverse=True)
    fill = backward_sweep(jax.nn.relu, dtype=g.dtype).replace(in_place=True)
    zero = jnp.zeros((), h0.dtype)
    given = {"g": g, "saved": saved, "whh": whh[:, None]}
    maps = _on_every_chunk(plan, summarise, **given, b=zero, c=zero + 1)
    none = jnp.zeros_like(h0)
    starts = _chunk_starts(plan, fill, maps, none, g=g, saved=saved, whh=whh, dwhh=none)
    out = _on_every_chunk(plan, fill, **given, dz=starts, dwhh=zero)
    out |= {"dz": out["dz"][:, 0], "dwhh": out["dwhh"].sum(1)}
    return _gradients(out, whh, h0, _within(0, None))


_parallel.defvjp(_parallel_forward, _parallel_backward)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _indrnn_parallel(plan: Plan, axes: Axes, x: jax.Array, whh: jax.Array, h0: Any) -> jax.Array:
    weights, start = _per_state(x, whh, h0, axes)
    if x.size == 0:
        return x
    rows, steps, lanes = fold(x.shape, plan.time_axis)
    length = _chunk_length(steps)
    padded = pad_to(x.reshape(rows, steps, lanes), (rows, round_up(steps, length), lanes))
    arrays = (
        padded.reshape(rows, -1, length, lanes),
        *(a.reshape(rows, lanes) for a in (weights, start)),
    )
    states = _parallel(plan.replace(time_axis=1), steps, *engine.reverse_only(arrays))
    return states.reshape(padded.shape)[:, :steps].reshape(x.shape)


def indrnn_parallel(
    x: Input,
    whh: Input,
    h0: Input | None = None,
    activation: Activation = jax.nn.relu,
    seq_dim: int = -2,
    channel_dim: int = -1,
) -> jax.Array:
    """The ReLU recurrence, parallel in time, for sequences too few to fill an accelerator.

        states = indrnn_parallel(jnp.ones((1, 65536, 128)), jnp.full(128, 0.9))

    It does more work than `indrnn` in far fewer steps, forward and backward. The weights
    have no limit: where the parallel form would overflow or lose accuracy, or x holds a
    NaN, the call notices and takes the steps in order. The arguments are those of `indrnn`.
    """
    axes = check_arguments(x, whh, h0, activation, seq_dim, channel_dim)
    if activation is not jax.nn.relu:
        raise ValueError(
            f"activation must be jax.nn.relu, got {getattr(activation, '__name__', activation)}. "
            "indrnn_parallel merges a run of steps into one, and that works only for ReLU. Use "
            "indrnn for any other activation."
        )
    plan = engine.make_plan(x, whh, h0, dtype=x.dtype, caller="indrnn", time_axis=axes.time)
    with engine.explained():
        return _on_shards(functools.partial(_indrnn_parallel, plan, axes), x, whh, h0, axes)


# ---- Checks on arguments ----------------------------------------------------------


def _check_array(name: str, value: object) -> None:
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}.")
    if str(value.dtype) not in ("float32", "bfloat16", "float16", "float64"):
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {value.dtype}.")
    if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        raise TypeError(
            f"{name} is float64, which JAX would narrow to float32. Pass "
            f"{name}.astype('float32'), or set jax_enable_x64 to compute in float64."
        )


def _axis(name: str, value: int, ndim: int) -> int:
    if not -ndim <= engine.integer(name, value) < ndim:
        raise ValueError(f"{name} must be an axis of x, {-ndim} to {ndim - 1}, got {value}.")
    return int(value) % ndim


def check_arguments(
    x: Input,
    whh: Input,
    h0: Input | None,
    activation: Activation,
    seq_dim: int,
    channel_dim: int,
) -> Axes:
    """Refuse bad arguments by name, and return the time and channel axes."""
    _check_array("x", x)
    if x.ndim < 2:
        raise ValueError(f"x needs a time axis and a channel axis, got shape {x.shape}.")
    time_axis = _axis("seq_dim", seq_dim, x.ndim)
    channel_axis = _axis("channel_dim", channel_dim, x.ndim)
    if time_axis == channel_axis:
        raise ValueError(
            f"seq_dim and channel_dim must be different axes, got {seq_dim} and "
            f"{channel_dim} for x of shape {x.shape}."
        )
    expected: list[Any] = [("whh", whh, (x.shape[channel_axis],), "one weight per channel")]
    if h0 is not None:
        expected.append(("h0", h0, without(x.shape, time_axis), "x without its time axis"))
    for name, value, shape, meaning in expected:
        _check_array(name, value)
        if value.shape != shape:
            raise ValueError(f"{name} must have shape {shape} ({meaning}), got {value.shape}.")
        if value.dtype == np.float64 and x.dtype != np.float64:
            raise TypeError(f"{name} is float64 but x is {x.dtype}; make both float64 or neither.")
    if not callable(activation):
        raise TypeError(f"activation must be a function such as jnp.tanh, got {activation!r}.")
    return Axes(time_axis, channel_axis)


def _traced(activation: Activation, x: Input, axes: Axes) -> tuple[Any, Arrays]:
    """The activation as it is now, in a form that `jax.jit` can cache by, and its parameters."""
    if any(activation is known for known in _DERIVATIVE_FROM_OUTPUT):
        return activation, {}
    state = [max(n, 1) for n in without(x.shape, axes.time)]
    return engine.trace_activation(activation, state, _state_dtype(x))


def _for_any_block(activation: Activation, x: Input, axes: Axes) -> Activation:
    """The activation for the first kernel, which has no inputs for its parameters."""
    try:
        traced, parameters = _traced(activation, x, axes)
    except engine.DiffersByLane as reason:
        raise ValueError(f"Use indrnn, since {reason}.") from None
    except engine.Refused:  # The interpreter may take it all the same.
        return activation
    if engine.is_traced(parameters):
        raise TypeError(
            "activation closes over a traced value, which this kernel cannot. Use indrnn."
        )
    return functools.partial(traced, **{n: np.asarray(p).flat[0] for n, p in parameters.items()})


def _check_block(block_shape: Any, shape: Sequence[int], time_axis: int) -> tuple[int, ...]:
    if block_shape is None:
        return tuple(n if axis == time_axis else 1 for axis, n in enumerate(shape))
    if not isinstance(block_shape, tuple | list):
        raise TypeError(f"block_shape must be a tuple of integers, got {block_shape!r}.")
    block = [engine.integer("each entry of block_shape", n) for n in block_shape]
    if len(block) != len(shape) or any(b < min(n, 1) for b, n in zip(block, shape, strict=True)):
        raise ValueError(
            f"block_shape needs one positive size per axis of x {shape}, got {block_shape}."
        )
    if block[time_axis] < shape[time_axis]:
        raise ValueError(
            f"block_shape may not cut time: entry {time_axis} must be {shape[time_axis]}, "
            f"got {block_shape}."
        )
    block[time_axis] = shape[time_axis]
    return tuple(block)


def _check_lengths(lengths: Any, shape: Sequence[int], axes: Axes) -> Any:
    batch = tuple(n for axis, n in enumerate(shape) if axis not in (axes.time, axes.channel))
    steps = shape[axes.time]
    traced = engine.is_traced(lengths)
    try:
        array = jnp.asarray(lengths) if traced else np.asarray(lengths)
    except (TypeError, ValueError) as error:
        raise TypeError(f"lengths must be an array of integers, got {lengths!r}.") from error
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"lengths must be integers, got {array.dtype}.")
    if array.shape != batch:
        raise ValueError(f"lengths must have shape {batch} (one per sequence), got {array.shape}.")
    if traced:
        return jnp.minimum(array, min(steps, np.iinfo(array.dtype).max))
    if (bad := array[(array < 0) | (array > steps)]).size:
        raise ValueError(f"lengths must lie between 0 and the {steps} steps of x, got {bad[0]}.")
    return array.astype(np.int32)
