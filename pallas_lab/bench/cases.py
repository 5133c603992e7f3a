"""What the benchmark measures: which implementations meet on which problems."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from indrnn_kernels import indrnn, indrnn_naive, indrnn_pallas, indrnn_parallel, indrnn_scan
from pallas_lab import results
from pallas_lab.bench import attention, gated, selective
from pallas_lab.devices import CurrentDevice
from pallas_lab.measure.reference import example, gated_example, gradient_example, indrnn_reference
from pallas_lab.measure.timing import TOLERANCE
from pallas_scan.hardware import device_for

Shape = tuple[int, ...]
SHAPES = (results.HEADLINE_SHAPE, (32, 1000, 128), (8, 2048, 1024), (1, 65536, 16))
BANDWIDTH_SHAPE = (32, 2048, 2048)  # For accelerators: enough lanes to fill the memory system.
MAIN = (("BTC", "jit"), ("TBC", "jit"), ("BTC", "grad"))  # The layouts and modes of each shape.
QUICK_SHAPES = ((2, 16, 128),)
# From a tenth to ten times (32, 1000, 128), one axis at a time.
SWEEPS = {
    "batch": [(n, 1000, 128) for n in (3, 10, 32, 100, 320)],
    "time": [(32, n, 128) for n in (100, 300, 1000, 3000, 10_000)],
    "channels": [(32, 1000, n) for n in (16, 48, 128, 384, 1280)],
    "parallel": [*((1, 10**n, 16) for n in range(2, 7)), (1, 65536, 128)],
}
GATED = "gated"  # The sweep of another recurrence. Its second shape is ten times the first.
GATED_SHAPES = (results.HEADLINE_SHAPE, (1, 10_000, 1000), (32, 1000, 128), (1, 65536, 16))
SELECTIVE, SELECTIVE_SHAPE = "selective", (1, 1024, 1536)  # Mamba's scan.
# For accelerators: so few lanes that `fused_scan` cuts time into chunks.
LONG_SHAPES = {GATED: (1, 65536, 256), SELECTIVE: (1, 4096, 1536)}
ATTENTION, DECODING, SPECULATIVE = "attention", "decoding", "speculative"
NEW_QUERIES = {ATTENTION: 0, DECODING: 1, SPECULATIVE: attention.DRAFTED}  # Against a cache.
ATTENTION_SHAPE, DECODING_SHAPE = (1, 4096, 8 * 128), (8, 8192, 8 * 128)
HOPPER_ATTENTION_SHAPE = (4, 4096, 16 * 128)  # The one that papers quote. XLA needs about 20 GB.
CPU_LOOP_LIMIT = 100  # Steps. A CPU's time to compile the unrolled loop grows as their square.


@dataclasses.dataclass(frozen=True)
class Case:
    """One contender."""

    name: str
    f: Callable[..., Any]
    skip: str | None = None
    note: str = ""
    checked_against: Literal["recurrence", "input"] = "recurrence"
    modes: tuple[str, ...] = ("eager", "jit", "grad")  # The modes to run on the main shapes.
    plotted: tuple[str, ...] = ()  # The modes that the plot of the main shapes shows.


@dataclasses.dataclass(frozen=True)
class Heat:
    """Cases that are timed against each other."""

    shape: Shape
    layout: str
    mode: str
    cases: list[Case]
    sweep: str = ""

    @property
    def key(self) -> tuple[Shape, str, str, str]:
        """What its results have in common, as `Run.timings` takes it."""
        return self.shape, self.layout, self.mode, self.sweep

    @property
    def tolerance(self) -> float:
        return attention.TOLERANCE if self.sweep in NEW_QUERIES else TOLERANCE

    def problem(self) -> tuple[tuple[np.ndarray, ...], Any]:
        """The arguments, and the right answer."""
        if self.sweep == GATED:
            batch, steps, channels = self.shape
            args, truth = gated_example((steps, batch, channels))
            return (args, truth) if self.mode == "grad" else (args[:2], truth[0])
        if self.sweep in NEW_QUERIES:
            args, truth = attention.example(self.shape, decoding=NEW_QUERIES[self.sweep])
            if NEW_QUERIES[self.sweep]:
                return args, truth[0]
            return (args, truth) if self.mode == "grad" else (args[:-1], truth[0])
        if self.sweep == SELECTIVE:
            args, truth = selective.example(*self.shape[1:])
            return (args, truth) if self.mode == "grad" else (args[:-1], truth[0])
        if self.mode == "grad":
            return gradient_example(self.shape)
        x, whh = example(self.shape)
        x = np.ascontiguousarray(x.swapaxes(0, 1)) if self.layout == "TBC" else x
        return (x, whh), indrnn_reference(x, whh, seq_dim=self.layout.index("T")).astype(np.float32)


def _copy(x: jax.Array, *_: Any) -> jax.Array:
    return jnp.copy(x)


# The tables give the speed of TUNED relative to BASELINE, and its share of FLOOR's bandwidth.
COMPILED = ("jit", "grad")
BASELINE = Case("scan", indrnn_scan)
TUNED = Case("indrnn", indrnn, plotted=COMPILED)
FLOOR = Case("copy", _copy, checked_against="input", modes=COMPILED, plotted=("jit",))


def _select_relu(z: jax.Array) -> jax.Array:
    return jnp.where(z <= 0, 0, z)


def _associative_scan(x: jax.Array, whh: jax.Array) -> jax.Array:
    """The maps of lesson 13, composed by JAX's own parallel scan."""

    def apply(f: Any, h: Any) -> jax.Array:
        c, b, lo, hi = f
        return jnp.clip(b + c * h, lo, hi)

    def compose(first: Any, second: Any) -> Any:
        ends = apply(second, first[2]), apply(second, first[3])
        c, b = second[0] * first[0], second[1] + second[0] * first[1]
        return c, b, jnp.minimum(*ends), jnp.maximum(*ends)

    c, lo, hi = (jnp.broadcast_to(a, x.shape) for a in (whh, 0.0, jnp.finfo(x.dtype).max))
    return apply(lax.associative_scan(compose, (c, x, lo, hi), axis=1), 0.0)


def _with_gradients(case: Case) -> Case:
    def both(*args: jax.Array) -> tuple[jax.Array, ...]:
        states, pull_back = jax.vjp(case.f, *args[:-1])
        return states, *pull_back(args[-1])

    return dataclasses.replace(case, f=both) if case.checked_against == "recurrence" else case


def _simple_cases(device: CurrentDevice, shape: Shape, mode: str) -> Iterator[Case]:
    """The loop and the first kernel, which are too slow to run on every shape."""
    steps = shape[1]
    too_long = mode == "jit" and device.kind == "cpu" and steps > CPU_LOOP_LIMIT
    yield Case("loop", indrnn_naive, f"too slow to compile for {steps} steps" if too_long else None)
    for width in (1, 4, 128):
        block = (1, steps, width)
        f = functools.partial(indrnn_pallas, block_shape=block)
        reason = device.why_interpreted(shape, block)
        if device.kind == "cpu":
            yield Case(f"pallas (T, {width})", f, note="interpreted")
        else:
            yield Case(f"pallas (T, {width})", f, skip=reason)


def _main_cases(backends: Iterable[str], seq_dim: int = 1, note: str = "") -> Iterator[Case]:
    scan = functools.partial(indrnn_scan, seq_dim=seq_dim)
    tuned: Any = functools.partial(indrnn, seq_dim=seq_dim)
    variant = functools.partial(Case, modes=("jit",), plotted=("jit",))
    yield dataclasses.replace(BASELINE, f=scan)
    yield variant("scan unroll=8", functools.partial(scan, unroll=8))
    # The kernels rewrite ReLU as a select. This shows how much of their gain that is.
    yield variant("scan select-ReLU", functools.partial(scan, activation=_select_relu))
    yield dataclasses.replace(TUNED, f=tuned, note=note)
    for backend in backends:
        native = functools.partial(tuned, backend=backend, interpret=False)
        yield Case(f"indrnn {backend}", native, modes=COMPILED, plotted=COMPILED)
    yield FLOOR


def is_plotted(name: str, mode: str) -> bool:
    """Whether the plot of the main shapes shows a contender, whatever back end it ran on."""
    backend = name.removeprefix("indrnn ")
    return any(case.name == name and mode in case.plotted for case in _main_cases([backend]))


def _main_heat(
    device: CurrentDevice, shape: Shape, layout: str, mode: str, *, simple: bool
) -> Heat:
    fallback = "one interpreted program" if device.kind == "cpu" else "xla"
    main = _main_cases(device.backends, layout.index("T"), next(iter(device.backends), fallback))
    cases = [case for case in main if mode in case.modes]
    if mode == "grad":
        cases = [_with_gradients(case) for case in cases]
    if simple:
        cases = [*_simple_cases(device, shape, mode), *cases]
    return Heat(shape, layout, mode, cases)


def _attention_heats(quick: bool) -> Iterator[Heat]:
    card, tiny = device_for(), (1, 256, 128)
    shapes = [ATTENTION_SHAPE, *([HOPPER_ATTENTION_SHAPE] if card.has_wgmma else [])]
    cases = [Case(*named) for named in attention.contenders(card, decoding=False).items()]
    for shape in [tiny] if quick else shapes:
        yield Heat(shape, "BTC", "jit", cases, ATTENTION)
        yield Heat(shape, "BTC", "grad", list(map(_with_gradients, cases)), ATTENTION)
    cases = [Case(*named) for named in attention.contenders(card, decoding=True).items()]
    for sweep in (DECODING, SPECULATIVE):
        yield Heat(tiny if quick else DECODING_SHAPE, "BTC", "jit", cases, sweep)


def _scan_heats(sweep: str, shape: Shape) -> list[Heat]:
    versions = gated.SCANS if sweep == GATED else selective.SCANS
    scans = [*(Case(name, f) for name, f in versions.items()), FLOOR]
    return [
        Heat(shape, "TBC", "jit", scans, sweep),
        Heat(shape, "TBC", "grad", list(map(_with_gradients, scans)), sweep),
    ]


def plan(device: CurrentDevice, quick: bool) -> list[Heat]:
    shapes = list(QUICK_SHAPES if quick else SHAPES)
    if device.kind != "cpu" and not quick:
        shapes.append(BANDWIDTH_SHAPE)
    heats = []
    for shape in shapes:
        first = shape == shapes[0]
        heats.append(_main_heat(device, shape, "BTC", "jit", simple=first))
        heats.append(_main_heat(device, shape, "TBC", "jit", simple=False))
        if first:
            heats.append(_main_heat(device, shape, "BTC", "eager", simple=True))
        heats.append(_main_heat(device, shape, "BTC", "grad", simple=False))
    parallel = [Case("parallel", indrnn_parallel), Case("associative_scan", _associative_scan)]
    for sweep, points in SWEEPS.items():
        cases = [*(parallel if sweep == "parallel" else [BASELINE]), TUNED, FLOOR]
        heats += [Heat(s, "BTC", "jit", cases, sweep) for s in (shapes if quick else points)]
    scans = {GATED: [*GATED_SHAPES, *shapes[len(SHAPES) :]], SELECTIVE: [SELECTIVE_SHAPE]}
    for sweep, points in scans.items():
        if device.kind != "cpu":
            points.append(LONG_SHAPES[sweep])
        for shape in shapes if quick else points:
            heats += _scan_heats(sweep, shape)
    if quick or device.route == "mosaic_gpu":  # Elsewhere every contender would be XLA.
        heats += _attention_heats(quick)
    return heats


def plan_for_shape(device: CurrentDevice, shape: Shape) -> list[Heat]:
    """The problems that have this shape, or if none has, the IndRNN and the gated recurrence."""
    if planned := [heat for heat in plan(device, quick=False) if heat.shape == shape]:
        return planned
    main = [_main_heat(device, shape, "BTC", mode, simple=False) for mode in COMPILED]
    return [*main, *_scan_heats(GATED, shape)]
