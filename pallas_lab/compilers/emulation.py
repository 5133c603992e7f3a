"""Run a function's kernels as a GPU would, on a CPU, and count what they do."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from pallas_lab.compilers import jobs
from pallas_lab.compilers.emulator import Fault, Launch, Traffic, Unsupported
from pallas_lab.devices import simulate
from pallas_lab.diagnosis import bounds, mistakes
from pallas_lab.diagnosis.analysis.launches import (
    Call,
    CannotTell,
    check_function,
    describe,
    trace,
    traced_arrays,
)
from pallas_lab.diagnosis.analysis.tracing import Interpreted, trace_natively
from pallas_lab.show import display
from pallas_lab.show.display import number
from pallas_scan.hardware import DEVICES, GPUS, SECTOR

__all__ = ["Fault", "Launch", "Run", "Traffic", "Unsupported", "emulate"]

# Limits on one launch. Work is threads times instructions, and the limit takes a minute or two.
MAX_THREADS, MAX_BYTES, MAX_WORK = 2**18, 2**26, 2**31
_OVERHEAD = 2048  # NumPy's fixed cost for each instruction, counted as so many more threads.


@dataclasses.dataclass(frozen=True)
class Run:
    """What `emulate` returns. In a notebook it displays as a table for each launch.

    Attributes:
        result: What `f` returned, as NumPy arrays. It is None if the run is a saved result.
        launches: A `Launch` for each kernel that ran, in order.
        target: The GPU that was emulated.
        evidence: A sentence that names the GPU and the version of JAX, and says when this ran.
        unchecked: The Refs whose indices could not be checked against their own bounds. They were
            still checked against the whole array, or the whole of shared memory.
    """

    result: Any
    launches: list[Launch]
    target: str
    evidence: str
    unchecked: tuple[str, ...] = ()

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
                f" The indices of {', '.join(self.unchecked)} could not be worked out, so an "
                "access that strays into the next row, block or buffer would not be caught."
            )
        if sums := dict.fromkeys(name for x in self.launches for name in x.unordered_sums):
            count += (
                f" Atomics add floats to `{'`, `'.join(sums)}` in no fixed order. This result "
                "comes from one of many orders, so a GPU may round it differently, and "
                "differently on each run."
            )
        return "\n\n".join([f"{self.evidence} {count}", *tables])

    _repr_markdown_ = __repr__

    def show(self) -> None:
        """Display the tables, where the run is not the last value of a cell."""
        display.show({"text/markdown": repr(self), "text/plain": repr(self)})


def _check_size(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise Unsupported(
            f"This has {amount:,} {what}, and the emulator's limit for a launch is {limit:,}. "
            "Use a smaller input. A few programs are enough to show the same faults and ratios."
        )


class _Launches:
    """Compiles and runs each launch of one function, in the compilers' process."""

    def __init__(self, target: str, described: list[Call]) -> None:
        self._target, self._described = target, described
        self.done: list[dict[str, Any]] = []
        self.errors: list[Exception] = []  # Kept here, since JAX would bury them in its own.

    def prepare(self, call: Any) -> Any:
        from pallas_lab.compilers import naming
        from pallas_lab.compilers.emulator.hook import Emulation

        size = sum(a.size * a.dtype.itemsize for a in (*call.inputs, *call.outputs))
        _check_size("bytes", size, MAX_BYTES)
        emulation = Emulation(self._target, call)
        kernel = dataclasses.replace(emulation.kernel, **naming.names(self._described, call))
        emulation.kernel = kernel
        _check_size("threads", threads := math.prod((*kernel.grid, *kernel.block)), MAX_THREADS)
        return functools.partial(self._run, emulation, MAX_WORK // (threads + _OVERHEAD))

    def _run(self, emulation: Any, limit: int, *inputs: Any) -> Any:
        try:
            outputs, launch = emulation.run(*inputs, most_instructions=limit)
        except (Fault, Unsupported) as error:
            self.errors.append(type(error)(f"`{emulation.name}`: {error}"))
            if not (finished := getattr(error, "run", None)):
                raise
            outputs, launch = finished
        self.done.append(dataclasses.asdict(launch))
        return outputs


def _stopped_by(error: Exception, f: Callable[..., Any]) -> dict[str, str]:
    if isinstance(error, Fault | Unsupported | Interpreted):
        return {"fault" if isinstance(error, Fault) else "unsupported": str(error)}
    return {"refusal": mistakes.with_its_text(mistakes.explain(error, f, otherwise=""), error)}


def _work(target: str, f: Callable[..., Any], args: Any) -> dict[str, Any]:
    """What the compilers' process does."""
    from pallas_lab.compilers.emulator import hook  # It needs private parts of the compilers' JAX.

    on_arrays, arrays = traced_arrays(f, args)
    launches = _Launches(target, described := list[Call]())
    try:
        with hook.playing(target, launches.prepare):
            with hook.tracing_each_line():
                traced = trace_natively(target, on_arrays, arrays)
                written = trace(f, *args)[1]  # The same kernels, with their BlockSpecs and names.
            with contextlib.suppress(CannotTell):
                described += [describe(*launch) for launch in written]
            result = jax.device_get(traced.lower().compile()(arrays))
        with simulate(target):
            findings = list(bounds.examine(written))
    except Exception as error:
        return _stopped_by((*launches.errors, error)[0], f)
    strays = [Fault(finding.message) for finding in findings if finding.kind == "out_of_bounds"]
    unchecked = [finding.message for finding in findings if finding.kind == "unanalysed"]
    found = {"launches": launches.done, "result": result, "unchecked": [*dict.fromkeys(unchecked)]}
    faults = [*launches.errors, *strays]
    return found | (_stopped_by(faults[0], f) if faults else {})


def _on_copies(f: Callable[..., Any], places: list[int], *args: Any) -> Any:
    """`f`, with new Refs for the leaves of `args` at these places. It also returns their values."""
    leaves, tree = jax.tree.flatten(args)
    leaves = [jax.new_ref(x) if i in places else x for i, x in enumerate(leaves)]
    return f(*jax.tree.unflatten(tree, leaves)), [leaves[i][...] for i in places]


def _obtain(target: str, f: Callable[..., Any], args: Any, record: str | None) -> Any:
    """A Ref cannot go to another process, so its value goes, and its new value comes back."""
    leaves, tree = jax.tree.flatten(args)
    refs = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Ref)}
    leaves = jax.device_get([leaf[...] if i in refs else leaf for i, leaf in enumerate(leaves)])
    for leaf in leaves:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise TypeError(
                "emulate runs the kernel, so it needs arrays, and not only their shapes."
            )
        _check_size("bytes", getattr(leaf, "nbytes", 0), MAX_BYTES)
    job = functools.partial(_on_copies, f, list(refs)) if refs else f
    found, source = jobs.obtain(record, _work, target, job, jax.tree.unflatten(tree, leaves))
    if refs and "result" in found:
        found["result"], values = found["result"]
        for ref, value in zip(refs.values(), values, strict=True):
            ref[...] = value
    return found, source


def emulate(target: str, f: Callable[..., Any], *args: Any, record: str | None = None) -> Run:
    """Compile the kernels in `f(*args)` for a GPU, such as "T4" or "H200", and run that code here.

        run = emulate("T4", transpose, x)
        run.result, run.launches[0].sectors, run.launches[0].bank_conflicts

    `f` is jitted, and what it does outside its kernels is not counted. This needs the compilers,
    from `install_compilers`, and says nothing about time.

    Args:
        target: The GPU to compile for.
        f: A function that launches kernels.
        *args: Its arguments. Arrays must be small, and have values. A `jax.new_ref` among them is
            updated, as a call of `f` would update it.
        record: The name of a saved result that ships with the course. Only lessons use this.

    Raises:
        Fault: On that GPU, a kernel would crash, hang, or compute a result that is undefined.
        Unsupported: A kernel would be interpreted on that GPU, is too large to emulate, uses a
            feature that the emulator lacks, or cannot be sent to the compilers' process unchanged.
        ValueError: `f` does not trace or compile. The message has the original error's text.
    """
    if target not in GPUS:
        raise ValueError(f"target must be one of {GPUS}, got {target!r}.")
    check_function(f)
    found, source = _obtain(target, f, args, record)
    if "unsupported" in found:
        raise Unsupported(found["unsupported"])
    if "refusal" in found:
        raise ValueError(f"This does not compile for {DEVICES[target].name}. {found['refusal']}")
    evidence = f"Emulated for {DEVICES[target].name}, with JAX {found['jax']}; {source}."
    launches = [
        Launch(**fields | {"arrays": {n: Traffic(**t) for n, t in fields["arrays"].items()}})
        for fields in found.get("launches", ())
    ]
    run = Run(found.get("result"), launches, target, evidence, tuple(found.get("unchecked", ())))
    if "fault" in found:
        fault = Fault(f"{found['fault'].rstrip('.')}. ({evidence})")
        fault.run = run if "launches" in found else None
        raise fault
    return run
