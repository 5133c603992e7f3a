"""What a real compiler makes of a function: live where one is installed, else from a record."""

from __future__ import annotations

import collections
import dataclasses
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_lab.compilers import jobs
from pallas_lab.compilers.compiler import compile_for
from pallas_lab.compilers.machine_code import MachineCode
from pallas_lab.compilers.occupancy import limits
from pallas_lab.compilers.schedule import Scheduled
from pallas_lab.diagnosis.analysis.tracing import Interpreted, trace_natively
from pallas_lab.diagnosis.mistakes import summary, with_its_text
from pallas_lab.show import display
from pallas_scan.hardware import DEVICES, Device

__all__ = ["compile_reports"]

_COLLECTIVE = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
_LOOP_LINES = 120
_COLUMNS = {
    "registers": "registers",
    "spilled bytes": "spilled_bytes",
    "shared bytes": "shared_bytes",
    "loads in flight": "loads_in_flight",
    "barriers": "barriers",
    "programs": "programs",
    "fit on an SM": "programs_per_core",
    "limited by": "limited_by",
    "waves": "waves",
}
_MOST_NAMED = 4  # Of the launches that leave most of the GPU idle.


@dataclasses.dataclass(frozen=True)
class Report:
    """What a compiler made of one function. It displays as a table with a row for each launch.

    The attributes from `launches` on are for a GPU. Those from `registers` to `waves` describe
    the function's largest kernel.

    Attributes:
        seconds: How long it took to compile, on a CPU.
        refusal: Why it did not compile, or None if it did.
        scratch_bytes: The device memory that one call needs, besides its arguments and results.
        collectives: How often each kind of exchange between devices occurs.
        launches: The kernels and copies in one call, counting every iteration of a loop.
        registers: Registers for each thread.
        spilled_bytes: For each thread, the bytes that did not fit in registers.
        loads_in_flight: The most loads that the main loop starts before it uses one.
        load_bits: The width of the widest load in the main loop.
        loop: The first lines of the main loop's machine code.
        barriers: The barriers in one iteration of that loop.
        shared_bytes: Shared memory for each program.
        instructions: How often each machine instruction occurs in the kernel.
        programs: The programs (thread blocks) in the launch.
        programs_per_core: How many of them fit on one SM at a time.
        limited_by: What sets that limit: "registers", "shared memory", "warps" or "SM".
        waves: `programs`, divided by the number that the whole GPU holds at a time.
        idle: A sentence for each launch that would leave most of the SMs idle.
        rows: The cells of the table.
    """

    seconds: float = dataclasses.field(compare=False)
    refusal: str | None = None
    scratch_bytes: int = 0
    collectives: dict[str, int] = dataclasses.field(default_factory=dict)
    launches: int = 0
    registers: int = 0
    spilled_bytes: int = 0
    loads_in_flight: int = 0
    load_bits: int = 0
    loop: list[str] = dataclasses.field(default_factory=list)
    barriers: int = 0
    shared_bytes: int = 0
    instructions: dict[str, int] = dataclasses.field(default_factory=dict)
    programs: int = 0
    programs_per_core: int = 0
    limited_by: str = ""
    waves: float = 0
    idle: str = ""
    rows: list[list[str]] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        if self.refusal:
            return f"Refused: {self.refusal}"
        facts = [f"Launches: {self.launches:,}."] if self.rows else []
        facts += [f"Scratch memory: {self.scratch_bytes:,} bytes."]
        facts += [f"{name.capitalize()}: {count}." for name, count in self.collectives.items()]
        table = [display.markdown_table(("launch", "times", *_COLUMNS), self.rows)]
        return "\n\n".join([" ".join(facts), *(table if self.rows else []), self.idle]).strip()

    _repr_markdown_ = __repr__


class Reports(dict[str, Report]):
    """Reports by name, which display as a table each."""

    def __repr__(self) -> str:
        return "\n\n".join(f"`{name}`. {report!r}" for name, report in self.items())

    _repr_markdown_ = __repr__


def _figures(card: Device, code: MachineCode) -> dict[str, Any]:
    """What a report has in each of its columns."""
    room = limits(card, max(code.threads, 1), code.registers, code.shared_bytes)
    least = min(room, key=room.__getitem__)
    waves = float(f"{code.programs / (card.cores * max(room[least], 1)):.3g}")
    found = {"programs_per_core": room[least], "limited_by": least, "waves": waves}
    return {field: getattr(code, field, found.get(field)) for field in _COLUMNS.values()}


def _row(card: Device, launch: Scheduled) -> list[str]:
    figures = [_figures(card, code) for code in launch.code]
    columns = (sorted({each[field] for each in figures}) for field in _COLUMNS.values())
    cells = (" or ".join(x if isinstance(x, str) else f"{x:,}" for x in xs) for xs in columns)
    return [f"`{launch.name}`", f"{launch.times:,}", *cells]


def _idle(card: Device, launches: Sequence[Scheduled]) -> str:
    """A program never spans two SMs, so a launch with few programs uses few SMs."""
    used = ((launch.name, code.programs) for launch in launches for code in launch.code)
    small = [(name, count) for name, count in dict.fromkeys(used) if 0 < count < card.cores / 2]
    said = [
        f"`{name}` has {count} {'program' if count == 1 else 'programs'}, so "
        f"{card.cores - count} of the {card.cores} SMs would be idle."
        for name, count in small[:_MOST_NAMED]
    ]
    if more := len(small[_MOST_NAMED:]):
        said.append(f"Other launches that would use under half of the SMs: {more}.")
    return " ".join(said)


def _refusal(error: Exception) -> str:
    """NVIDIA's assembler repeats itself for every line, and names a temporary file each time."""
    found = re.search(r"ptxas \S+, line \d+; error\s*: (.*)", str(error))
    return f"ptxas: {found[1]}" if found else with_its_text(summary(error, 300), error)


def _report(target: str, f: Callable[..., Any], args: Any, options: dict[str, Any]) -> Report:
    start = time.perf_counter()
    try:
        if not options["mesh"]:
            trace_natively(target, f, *args)
        compiled = compile_for(target, f, *args, read="", **options)
    except Interpreted as reason:
        return Report(0, str(reason))
    except Exception as error:
        return Report(time.perf_counter() - start, _refusal(error))
    collectives = dict(collections.Counter(re.findall(_COLLECTIVE, compiled.hlo)))
    report = Report(round(compiled.seconds, 2), None, compiled.scratch_bytes, collectives)
    card = DEVICES[target]
    rows, idle = [_row(card, x) for x in compiled.schedule], _idle(card, compiled.schedule)
    report = dataclasses.replace(report, launches=compiled.launches, rows=rows, idle=idle)
    kernels = [*compiled.kernels, *(code for launch in compiled.schedule for code in launch.code)]
    if not kernels:
        return report
    code = max(kernels, key=lambda kernel: len(kernel.sass))
    return dataclasses.replace(
        report,
        **_figures(card, code),
        load_bits=code.load_bits,
        instructions=code.instructions,
        loop=[" ".join(m[1].split()) for x in code.loop if (m := re.search(r"\*/(.*);", x))][
            :_LOOP_LINES
        ],
    )


def _reports(target: str, functions: Any, args: Any, options: Any) -> dict[str, Any]:
    return {"reports": {n: vars(_report(target, f, args, options)) for n, f in functions.items()}}


def parse(record: dict[str, Any]) -> Reports:
    return Reports({name: Report(**fields) for name, fields in record["reports"].items()})


def compile_reports(
    target: str,
    functions: Mapping[str, Callable[..., Any]],
    *args: Any,
    record: str | None = None,
    mesh: Mapping[str, int] | None = None,
    specs: Any = None,
) -> Reports:
    """Compile each `f(*args)` for a target, such as "T4", "H200" or "v5e", and run nothing.

        compile_reports("H100", {"mine": my_kernel}, x)["mine"].registers

    A report displays as a row for each launch. Its `refusal` says why a function did not compile,
    or that it would be interpreted.

    Args:
        target: The device to compile for.
        functions: Each function, under the name that its report will have.
        *args: Pytrees of arrays or of shapes, which every function takes.
        record: The name of a saved result that ships with the course. Only lessons use this.
        mesh: For several TPU chips, the size of each axis.
        specs: With `mesh`, a `jax.P` for each argument.
    """
    if target not in DEVICES:
        raise ValueError(f"target must be one of {tuple(DEVICES)}, got {target!r}.")
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(np.shape(a), jnp.result_type(a)), args)
    options = {"mesh": mesh, "specs": specs}
    found, source = jobs.obtain(record, _reports, target, dict(functions), shapes, options)
    print(f"Compiled for {DEVICES[target].name} by JAX {found['jax']}, not run; {source}.")
    reports = parse(found)
    for name, report in reports.items():
        if report.refusal:  # Its figures are all 0, which a table would pass off as a result.
            print(f"{name} was refused: {report.refusal}")
    return reports
