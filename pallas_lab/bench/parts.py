"""A long run in parts. Each waits in a folder of its own until the last has finished."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from pallas_lab import results
from pallas_lab.bench.cases import Heat


@dataclasses.dataclass(frozen=True)
class Part:
    number: int  # From 1.
    count: int

    def share(self, heats: Sequence[Heat]) -> Sequence[Heat]:
        """Heats are dealt in turn, so that neighbours of like cost go to different parts."""
        return heats[self.number - 1 :: self.count]

    def folder(self, out: Path) -> Path:
        return out / f"part-{self.number}-of-{self.count}"


def parse(text: str) -> Part:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(
            f"must be K/N with K from 1 to N, such as 2/4, got {text!r}"
        )
    return Part(int(found[1]), int(found[2]))


def _paths(out: Path, run: results.Run, count: int) -> list[Path]:
    return [results.path_for(Part(k, count).folder(out), run) for k in range(1, count + 1)]


def missing(out: Path, run: results.Run, count: int) -> list[str]:
    """The parts that have not finished on the device, and with the versions, of `run`."""
    return [
        f"{number}/{count}"
        for number, path in enumerate(_paths(out, run, count), 1)
        if not path.exists() or results.read(path).versions != run.versions
    ]


def join(
    out: Path, run: results.Run, count: int, heats: Sequence[Heat]
) -> tuple[results.Run, Path]:
    """Save all the parts as one run, in the order of `heats`, and then remove them."""
    paths, order = _paths(out, run, count), {heat.key: i for i, heat in enumerate(heats)}
    rows = [result for path in paths for result in results.read(path).results]
    rows.sort(key=lambda r: order.get((r.shape, r.layout, r.mode, r.sweep), len(order)))
    whole = dataclasses.replace(run, results=rows)
    saved = results.write(out / "data", whole)
    for path in paths:
        path.unlink()
        with contextlib.suppress(OSError):  # It may hold another device's part.
            path.parent.rmdir()
    return whole, saved
