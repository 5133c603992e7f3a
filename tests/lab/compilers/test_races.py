"""Random patterns of access, against a definition of a race that compares every pair."""

import dataclasses
import itertools
import random
import re

import numpy as np

from pallas_lab.compilers.emulator import Fault
from tests.lab.compilers.test_emulator import run

PROGRAMS, WARPS = 2, 8  # Two warpgroups in each program.
BASES = {"`array 0`": ("global", "%x0"), "`array 1`": ("global", "%y0")}
BASES["shared memory"] = ("shared", "scratch")


@dataclasses.dataclass(frozen=True)
class Access:
    time: int
    memory: str
    program: int
    warp: int
    bytes: range
    value: int | None  # The byte that a store writes everywhere.


def draw(seed):
    """PTX, its accesses, and its barriers as (time, the warps that meet)."""
    rng, lines, accesses, barriers = random.Random(seed), [], [], []
    memories = rng.sample(list(BASES), rng.choice([1, 1, 2]))
    parties = [(rng.random() < 0.25, rng.choice([0, 0, 1, 1, 4])) for _ in range(3)]
    for time in range(rng.randint(2, 7)):
        if rng.random() < 0.3:
            warps = rng.choice([range(8), range(8), range(4), range(4, 8)])
            meeting = f"setp.{'lt' if warps.start == 0 else 'ge'}.s32 %p1, %tid.x, "
            lines.append(f"{meeting}{32 * (warps.start or warps.stop)};")
            lines.append(f"@%p1 bar.sync 1, {32 * len(warps)};")
            barriers.append((time, warps))
            continue
        memory, size, value = rng.choice(memories), rng.choice([1, 2, 4]), rng.choice([None, 0, 7])
        (space, base), start = BASES[memory], size * rng.randrange(4 // size)
        chosen = set(rng.sample(parties, rng.choice([1, 1, 2])))
        lines.append("mov.pred %p1, 0;")
        for program, warp in chosen:  # One lane of each takes the same instruction.
            thread = 32 * (WARPS * program + warp)
            lines.append(f"setp.eq.or.s32 %p1, %i, {thread}, %p1;")
            span = range(start, start + size)
            accesses.append(Access(time, memory, int(program), warp, span, value))
        kind, place = f"{space}.u{8 * size}", f"[{base}+{start}]"
        if value is None:
            lines.append(f"@%p1 ld.{kind} %r1, {place};")
        else:
            lines.append(f"@%p1 st.{kind} {place}, {value * 0x01010101};")
    return "\n".join(lines), accesses, barriers


def is_a_race(a, b, barriers):
    if a.memory != b.memory or not set(a.bytes) & set(b.bytes) or a.value == b.value:
        return False  # Two loads have equal values too.
    if a.program != b.program:
        return a.memory != "shared memory"
    ordered = any(a.time < time < b.time and {a.warp, b.warp} <= {*met} for time, met in barriers)
    return a.warp != b.warp and not ordered


def test_the_emulator_finds_a_race_exactly_where_there_is_one():
    found = 0
    for seed in range(1000):
        ptx, accesses, barriers = draw(seed)
        races = [p for p in itertools.combinations(accesses, 2) if is_a_race(*p, barriers)]
        try:
            run(ptx, y=np.zeros(64, "i4"), programs=PROGRAMS, threads=32 * WARPS, shared=16)
        except Fault as fault:
            assert any(a.memory in str(fault) for a, _ in races), (seed, fault)
            first, second = re.findall(r"(?:program|warp|warpgroup) \d", str(fault))[-2:]
            assert first != second, (seed, fault)
            found += 1
        else:
            assert not races, (seed, races)
    assert 300 < found < 700
