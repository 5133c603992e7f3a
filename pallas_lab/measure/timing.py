"""Time functions fairly: verify, warm up, interleave, wait for results, report the spread."""

from __future__ import annotations

import io
import random
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from pallas_lab.results import Timing
from pallas_lab.show import display
from pallas_lab.show.display import number

__all__ = ["race"]

TOLERANCE = 1e-4  # For float32 against float64, with |whh| < 1 so that errors fade.
MIN_ROUNDS, MAX_ROUNDS = 5, 200


class Timings(dict[str, Timing]):
    """Timings by name, which display as a table."""

    def __repr__(self) -> str:
        header = ("", "median (ms)", "middle half (ms)", "first call (ms)", "runs")
        rows = []
        for name, t in self.items():
            median, low, high, first = map(number, (t.median, t.low, t.high, t.first_call))
            rows.append((name, median, f"{low} – {high}", first, t.runs))
        return display.markdown_table(header, rows)

    _repr_markdown_ = __repr__


def _timed(f: Callable[..., Any], args: tuple[Any, ...]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(f(*args))
    return 1e3 * (time.perf_counter() - start), result


def verify(name: str, results: Any, expected: Any, tolerance: float = TOLERANCE) -> None:
    """Compare an array, or a tuple of them. Small values may err as much as typical ones."""
    pairs = (
        zip(results, expected, strict=True)
        if isinstance(expected, tuple)
        else [(results, expected)]
    )
    for result, truth in ((np.asarray(a), np.asarray(b)) for a, b in pairs):
        if result.shape != truth.shape:
            raise AssertionError(f"{name} returned shape {result.shape}, not {truth.shape}.")
        result, truth = (a.astype(np.result_type(truth, np.float32)) for a in (result, truth))
        typical = np.abs(truth).mean(where=np.isfinite(truth)) if np.isfinite(truth).any() else 1
        wrong = ~np.isclose(result, truth, tolerance, tolerance * max(typical, 1), equal_nan=True)
        if wrong.any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            raise AssertionError(
                f"{name} is wrong at {at}: {result[at]}, where `expected` has {truth[at]}."
            )


class Race:
    """Contenders on the same arguments. What has been measured survives an interruption."""

    def __init__(self, *args: Any) -> None:
        self.args = jax.block_until_ready(jax.device_put(args))
        self.failures: dict[str, Exception] = {}
        self._contenders: dict[str, Callable[..., Any]] = {}
        self._first: dict[str, float] = {}
        self._samples: dict[str, list[float]] = {}

    def enter(
        self, name: str, f: Callable[..., Any], expected: Any, tolerance: float = TOLERANCE
    ) -> None:
        """Call `f` once, which compiles it, and admit it only if it is right."""
        try:
            self._first[name], result = _timed(f, self.args)
            if expected is not None:
                verify(name, result, expected, tolerance)
        except Exception as error:
            self.failures[name] = error
        else:
            self._contenders[name], self._samples[name] = f, []

    def run(self, seconds: float, report: Callable[[float], Any] = lambda share: None) -> None:
        """Call everyone once per round, in a new order, so that drift hits all alike.

        A contender that has had twice its share of the time sits out until it has not.
        Between calls, `report` is told what share of the race is over.
        """
        order, shuffle = list(self._contenders), random.Random(0).shuffle
        start = time.perf_counter()
        for done in range(MAX_ROUNDS):
            if done >= MIN_ROUNDS and time.perf_counter() > start + seconds:
                break
            shuffle(order)
            spent = {name: sum(self._samples[name]) for name in order}
            for place, name in enumerate(order):
                rounds = done + place / len(order)
                elapsed = (time.perf_counter() - start) / seconds if seconds else 1
                report(max(rounds / MAX_ROUNDS, min(rounds / MIN_ROUNDS, elapsed, 1)))
                its_turn = done < MIN_ROUNDS or spent[name] * len(order) <= 2 * sum(spent.values())
                try:
                    if its_turn and name not in self.failures:
                        self._samples[name].append(_timed(self._contenders[name], self.args)[0])
                except Exception as error:
                    self.failures[name] = error

    def run_with_bar(self, seconds: float) -> None:
        with progress(100, "Timing", bar_format="{l_bar}{bar}| {elapsed}") as bar:
            self.run(seconds, lambda share: bar.update(int(100 * share) - bar.n))

    @property
    def timings(self) -> Timings:
        timings = Timings()
        for name, samples in self._samples.items():
            if samples and name not in self.failures:
                low, median, high = map(float, np.percentile(samples, (25, 50, 75)))
                timings[name] = Timing(median, low, high, len(samples), self._first[name])
        return timings


class _NotebookLine(io.TextIOBase):
    """One line of output, rewritten in place. A widget would leave an error in a saved notebook."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._handle = display.show({"text/plain": ""}, display_id=True)

    def write(self, text: str) -> int:
        if text.strip("\r\n"):  # tqdm erases its bar with spaces.
            self._handle.update({"text/plain": text.strip()}, raw=True)
        return len(text)


def progress(total: int, description: str, **options: Any) -> tqdm:
    """A progress bar for a `with` block, which leaves nothing behind."""
    if display.in_notebook() and display.is_live():
        options |= {"file": _NotebookLine(), "ncols": 72, "position": 0, "mininterval": 0.25}
    disable = not display.is_live()
    return tqdm(total=total, desc=description, leave=False, disable=disable, miniters=0, **options)


def race(
    contenders: Mapping[str, Callable[..., Any]],
    *args: Any,
    expected: Any = None,
    seconds: float = 1.0,
    tolerance: float = TOLERANCE,
) -> Timings:
    """Benchmark functions: time each `f(*args)`, in turns, for about `seconds` in all.

        race({"scan": jax.jit(indrnn_scan), "indrnn": indrnn}, x, whh, expected=truth)

    Each is first checked against `expected`. One named "copy" is checked against the
    first argument instead. The result maps names to times in milliseconds, with
    `median`, `low`, `high` and `first_call`. JAX's caches are cleared first, so that a
    first call always includes compiling.
    """
    contest = Race(*args)
    jax.clear_caches()
    with progress(len(contenders), "Compiling") as bar:
        for name, f in contenders.items():
            contest.enter(name, f, args[0] if name == "copy" else expected, tolerance)
            bar.update()
    if not contest.failures:
        contest.run_with_bar(seconds)
    for name, error in contest.failures.items():
        error.add_note(f"This happened in the contender {name!r}.")
        raise error
    return contest.timings
