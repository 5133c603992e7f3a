"""Run a function's kernels as a GPU would, on a CPU, and count what they do."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import linecache
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from pallas_lab.compilers import jobs
from pallas_lab.compilers.emulator import Fault, Launch, Traffic, Unsupported
from pallas_lab.devices import simulate
from pallas_lab.diagnosis import bounds, mistakes
from pallas_lab.diagnosis.analysis.launches import (
    Call,
    CannotTell,
    Operand,
    allocated,
    check_function,
    find_calls,
)
from pallas_lab.diagnosis.analysis.tracing import why_interpreted
from pallas_lab.show import display
from pallas_lab.show.display import number
from pallas_scan.hardware import DEVICES, GPUS, SECTOR

__all__ = ["Fault", "Run", "Unsupported", "emulate"]

# Limits on one launch. Work is threads times instructions, and the limit takes a minute or two.
MAX_THREADS, MAX_BYTES, MAX_WORK = 2**18, 2**26, 2**31
_OVERHEAD = 2048  # NumPy's fixed cost for each instruction, counted as so many more threads.
_SCRATCH_ALIGNMENT = 1024  # Mosaic GPU lays scratch buffers out in order, this far apart.
_ERRORS: dict[str, type[Exception]] = {"fault": Fault, "unsupported": Unsupported}


@dataclasses.dataclass(frozen=True)
class Run:
    """What `f` returned, and what each of its launches did. A record keeps no `result`."""

    result: Any
    launches: list[Launch]
    target: str
    evidence: str
    unchecked: tuple[str, ...] = ()  # The Refs whose indices could not be followed.

    def _describe(self, launch: Launch) -> str:
        device, arrays = DEVICES[self.target], launch.arrays
        total = Traffic(SECTOR * launch.sectors, sum(t.needed for t in arrays.values()))
        rows = [
            (name, f"{t.moved:,}", f"{t.needed:,}", f"{t.moved / max(t.needed, 1):.1f}×")
            for name, t in (*arrays.items(), ("all", total))
        ]
        header = (f"`{launch.name}`", "bytes moved", "bytes needed", "ratio")
        least = total.needed / device.gigabytes_per_second / 1000
        copies = f" The TMA's copies in flight: up to {launch.copies_in_flight} in a program."
        return (
            f"{display.markdown_table(header, rows)}\n\n"
            f"Bank conflicts: {launch.bank_conflicts:,}. Barriers in a program: "
            f"{launch.barriers:,}.{copies if launch.copies_in_flight else ''} "
            f"The bytes needed take at least {number(least)} µs at "
            f"{device.gigabytes_per_second:,} GB/s (predicted)."
        )

    def __repr__(self) -> str:
        tables = dict.fromkeys(map(self._describe, self.launches))  # A loop repeats its launch.
        count = f"Pallas launches: {len(self.launches)}."
        if self.unchecked:
            count += (
                f" The indices of {', '.join(self.unchecked)} could not be followed, so an access "
                "that strays into the next row, block or buffer would not show."
            )
        return "\n\n".join([f"{self.evidence} {count}", *tables])

    _repr_markdown_ = __repr__

    def show(self) -> None:
        """Display the tables, where the run is not the last value of a cell."""
        display.show({"text/markdown": repr(self), "text/plain": repr(self)})


def _own_names(call: Call) -> tuple[tuple[str, ...], list[Operand]]:
    """A kernel's names for its arrays, and its scratch buffers.

    `plgpu.kernel` wraps the kernel, and keeps only its line. So we read the names there.
    """
    names = tuple(operand.name for operand in call.operands)
    wrapped = [e for e in call.body.eqns if e.primitive.name == "run_scoped"]
    if call.has_blocks or not wrapped:
        return names, []
    source, scratch = wrapped[0].params["jaxpr"].debug_info, list(allocated(wrapped[0]).values())
    lines = linecache.getlines(source.func_filename or "")[(source.func_lineno or 1) - 1 :]
    found = re.match(r"\s*def \w+\(([\w\s,:]*)", "".join(lines))
    written = re.findall(r"(\w+)(?:: \w+)?", found[1] if found else "")
    is_whole = len(written) >= len(names) + len(scratch)
    return tuple(written[: len(names)]) if is_whole else names, scratch


def _names(described: list[Call], launch: Any) -> Mapping[str, Any]:
    """What to call a launch's arrays, if it is clear which of the reader's kernels it is."""
    types = [(a.shape, a.dtype) for a in (*launch.inputs, *launch.outputs)]
    alike = [c for c in described if [(o.shape, o.dtype) for o in c.operands] == types]
    alike = [c for c in alike if c.name == launch.params["name"]] or alike
    if len({_own_names(call)[0] for call in alike}) != 1:
        return {}
    (names, buffers), scratch, start = _own_names(alike[0]), {}, 0
    for buffer in (b for b in buffers if b.memory_space == "smem" and b.holds_numbers):
        size = math.prod(buffer.shape) * buffer.dtype.itemsize
        if buffer.name != "scratch":
            scratch[buffer.name] = range(start, start + size)
        start += size + -size % _SCRATCH_ALIGNMENT
    return {"names": names, "scratch": scratch}


def _check_size(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise Unsupported(
            f"This has {amount:,} {what}, and the emulator's limit for a launch is {limit:,}. "
            "A few programs' worth of input shows the same faults and ratios."
        )


def _work(target: str, f: Callable[..., Any], args: Any) -> dict[str, Any]:
    """What the compilers' process does."""
    from pallas_lab.compilers.emulator import hook  # It needs private parts of the compilers' JAX.

    leaves, tree = jax.tree.flatten(args)
    arrays = {i: a for i, a in enumerate(leaves) if isinstance(a, np.ndarray)}
    launches, stopped = [], []
    described: list[Call] = []  # It stays empty if `f` has no kernel.

    def on_arrays(arrays: dict[int, Any]) -> Any:
        return f(*jax.tree.unflatten(tree, (dict(enumerate(leaves)) | arrays).values()))

    def run(emulation: Any, limit: int, *inputs: Any) -> Any:
        try:
            outputs, launch = emulation.run(*inputs, most_instructions=limit)
        except (Fault, Unsupported) as error:
            stopped.append(type(error)(f"`{emulation.name}`: {error}"))  # JAX would bury it.
            raise
        launches.append(dataclasses.asdict(launch))
        return outputs

    def prepare(call: Any) -> Any:
        size = sum(a.size * a.dtype.itemsize for a in (*call.inputs, *call.outputs))
        _check_size("bytes", size, MAX_BYTES)
        emulation = hook.Emulation(target, call)
        emulation.kernel = kernel = dataclasses.replace(emulation.kernel, **_names(described, call))
        _check_size("threads", threads := math.prod((*kernel.grid, *kernel.block)), MAX_THREADS)
        return functools.partial(run, emulation, MAX_WORK // (threads + _OVERHEAD))

    try:
        if reason := why_interpreted(target, on_arrays, arrays):
            raise Unsupported(reason)
        with simulate(target), contextlib.suppress(ValueError, CannotTell):
            described = find_calls(f, *args)
        with hook.playing(target, prepare):
            result = jax.device_get(jax.jit(on_arrays)(arrays))
        with simulate(target):
            findings = list(bounds.examine(f, *args))
        for stray in (finding for finding in findings if finding.kind == "out_of_bounds"):
            raise Fault(stray.message)
    except Exception as raised:
        error = (*stopped, raised)[0]
        kind = next((kind for kind, type_ in _ERRORS.items() if isinstance(error, type_)), None)
        return {kind: str(error)} if kind else {"refusal": mistakes.explain(error, f, otherwise="")}
    unchecked = list(dict.fromkeys(finding.message for finding in findings))
    return {"launches": launches, "result": result, "unchecked": unchecked}


def emulate(target: str, f: Callable[..., Any], *args: Any, record: str | None = None) -> Run:
    """Compile the kernels in `f(*args)` for a card, such as "T4" or "H200", and run that code here.

        run = emulate("T4", transpose, x)
        run.result, run.launches[0].sectors, run.launches[0].bank_conflicts

    `f` is jitted, and what it does outside its kernels is not counted. This needs the compilers,
    and says nothing about time.

    Args:
        target: The GPU to compile for.
        f: A function that launches kernels.
        *args: Its arguments. Arrays must be small, and not only shapes.
        record: As for `compile_reports`. A record has the counts or the fault, but no `result`.

    Raises:
        Fault: On that card, a kernel would go outside a Ref, race, or deadlock.
        Unsupported: A kernel would be interpreted there, is too large to emulate, or uses
            clusters or atomics.
        ValueError: It does not compile.
    """
    if target not in GPUS:
        raise ValueError(f"target must be one of {GPUS}, got {target!r}.")
    check_function(f)
    args = jax.device_get(args)
    if any(isinstance(a, jax.ShapeDtypeStruct) for a in jax.tree.leaves(args)):
        raise TypeError("emulate runs the kernel, so it needs arrays, and not only their shapes.")
    for array in jax.tree.leaves(args):
        _check_size("bytes", getattr(array, "nbytes", 0), MAX_BYTES)
    found, source = jobs.obtain(record, _work, target, f, args)
    evidence = f"Emulated for {DEVICES[target].name}, with JAX {found['jax']}; {source}."
    for kind, error in _ERRORS.items():
        if kind in found:
            raise error(
                f"{found[kind].rstrip('.')}. ({evidence})" if kind == "fault" else found[kind]
            )
    if "refusal" in found:
        raise ValueError(f"This does not compile for {DEVICES[target].name}. {found['refusal']}")
    launches = [
        Launch(**fields | {"arrays": {n: Traffic(**t) for n, t in fields["arrays"].items()}})
        for fields in found["launches"]
    ]
    return Run(found.get("result"), launches, target, evidence, tuple(found.get("unchecked", ())))
