"""Random producers and consumers round a ring, against a plain definition of a fault.

Each warpgroup is a list of steps. A slip swaps two neighbours or drops a fence or a wait for an
engine, and some slips are harmless. The definition draws every "happens before" as an edge
of a graph.
"""

import collections
import graphlib
import itertools
import random

import numpy as np

from pallas_lab.compilers.emulator import Fault
from tests.lab.compilers.test_emulator import run

SLOT, BARRIERS = 1024, 4096  # Bytes in a slot, and where the barriers start.
WRITES, ASYNCHRONOUS = ("store", "fetch"), ("fetch", "send", "multiply")
OPENING = """
    shr.u32 %group, %tid.x, 7; and.b32 %lane, %tid.x, 127; setp.eq.s32 %p1, %lane, 0;
    mov.b32 %base, scratch; mad.lo.s32 %mine, %lane, 8, %base; setp.eq.s32 %p3, %tid.x, 0;
    mad.wide.s32 %own, %group, 1024, %y0; mov.b32 %r2, 0; setp.ne.s32 %p4, 0, 0;
"""
ARRIVE = "mbarrier.arrive.shared.b64 _, [%base+{barrier}];"
PTX = {
    "wait": "$W{n}: mbarrier.try_wait.parity.shared.b64 %p2, [%base+{barrier}], {parity};"
    "@!%p2 bra $W{n};",
    "arrive": ARRIVE,
    "store": "st.shared.v2.b32 [%mine+{tile}], {{{n}, {n}}}; fence.proxy.async;",
    "fetch": "@%p1 mbarrier.arrive.expect_tx.shared.b64 _, [%base+{barrier}], 1024;"
    "@%p1 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
    " [%base+{tile}], [%x0+{source}], 1024, [%base+{barrier}]; @!%p1 " + ARRIVE,
    "load": "ld.shared.v2.b32 {{%r3, %r4}}, [%mine+{tile}];",
    "fence": "fence.proxy.async.shared::cta;",
    "send": "@%p1 cp.async.bulk.global.shared::cta.bulk_group"
    " [%own+{target}], [%base+{tile}], 1024; cp.async.bulk.commit_group;",
    "sent": "cp.async.bulk.wait_group 0;",
    "multiply": "add.s32 %r5, %base, {tile}; shr.u32 %r5, %r5, 4;"
    "mov.b64 %rd1, {{%r5, 0x40000040}};"
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r6, %r7, %r8, %r9}},"
    " {{%r2, %r2, %r2, %r2}}, %rd1, %p4, 1, 1, 0; wgmma.commit_group.sync.aligned;",
    "multiplied": "wgmma.wait_group.sync.aligned 0;",
}
USES = [["load", "fence"], ["send", "sent"], ["multiply", "multiplied"]]
Step = collections.namedtuple("Step", "kind turn slot barrier")


def draw(rng):
    """The warpgroups, the producer first, and how many of them arrive at each barrier."""
    slots, turns, consumers = rng.randint(1, 3), rng.randint(2, 6), rng.randint(1, 2)
    fill = rng.choice([["store", "arrive"], ["fetch"]])
    team = [[] for _ in range(1 + consumers)]
    uses = [rng.choice(USES) for _ in range(consumers)]
    for turn in range(turns):
        slot = turn % slots
        full, free = 2 * slot, 2 * slot + 1
        team[0] += [Step("wait", turn - slots, slot, free)] * (turn >= slots)
        team[0] += [Step(kind, turn, slot, full) for kind in fill]
        for steps, use in zip(team[1:], uses, strict=True):
            steps += [Step(kind, turn, slot, full) for kind in ("wait", *use)]
            steps += [Step("arrive", turn, slot, free)] * (turn + slots < turns)
    return team, slots, [1, consumers] * slots


def slip(rng, team):
    steps = rng.choice(team)
    at = rng.randrange(len(steps) - 1)
    if steps[at].kind in ("sent", "multiplied", "fence") and rng.random() < 0.5:
        del steps[at]
    else:
        steps[at : at + 2] = steps[at + 1], steps[at]


def emulate(team, slots, arrivals):
    code, numbers = [OPENING], itertools.count(1)
    for barrier, count in enumerate(arrivals):
        code.append(
            f"@%p3 mbarrier.init.shared.b64 [%base+{BARRIERS + 8 * barrier}], {128 * count};"
        )
    code.append("bar.sync 0;")
    for group, steps in enumerate(team):
        code.append(f"setp.ne.s32 %p5, %group, {group}; @%p5 bra $G{group};")
        rounds = collections.Counter()
        for kind, turn, slot, barrier in steps:
            places = {"tile": SLOT * slot, "source": SLOT * turn, "target": 3 * SLOT * turn}
            places |= {"barrier": BARRIERS + 8 * barrier, "parity": rounds[barrier] % 2}
            code.append(PTX[kind].format(n=next(numbers), **places))
            rounds[barrier] += kind == "wait"
        code.append(f"$G{group}:")
    x, shape = np.arange(18 * SLOT // 4, dtype="i4"), {"programs": 1, "threads": 128 * len(team)}
    run("\n".join(code), x, **shape, shared=BARRIERS + 16 * slots, device="H100")


def plain_verdict(team):
    before, accesses, waits, arrivals = collections.defaultdict(set), [], [], []
    for group, steps in enumerate(team):
        rounds = collections.Counter()
        for i, (kind, _, slot, barrier) in enumerate(steps):
            start, end = (group, i), (group, i, "end") if kind in ASYNCHRONOUS else (group, i)
            before[start].add((group, i - 1))
            before[end] |= {start} - {end}
            if kind in (*WRITES, *ASYNCHRONOUS, "load"):
                accesses.append((slot, kind in WRITES, start, end))
            if kind in ("sent", "multiplied"):
                earlier = (j for j in range(i) if steps[j].kind in ASYNCHRONOUS)
                before[start] |= {(group, j, "end") for j in earlier}
            if kind in ("wait", "arrive", "fetch"):
                number = rounds[barrier]
                rounds[barrier] += 1
                (waits if kind == "wait" else arrivals).append((start, barrier, number))
                if kind == "wait":
                    before[start].add(("round", barrier, number))
                else:
                    before["round", barrier, number].add(end)
    known = {}
    try:
        for node in graphlib.TopologicalSorter(before).static_order():
            known[node] = set().union(*({n} | known[n] for n in before.get(node, ())))
    except graphlib.CycleError:
        return "deadlock"
    for (slot, writes, start, end), other in itertools.combinations(accesses, 2):
        meet = slot == other[0] and (writes or other[1])
        if meet and end not in known[other[2]] and other[3] not in known[start]:
            return "race"
    kinds = {(g, i): step for g, steps in enumerate(team) for i, step in enumerate(steps)}
    for (load, a), (fetch, b) in itertools.permutations(kinds.items(), 2):
        if (a.kind, b.kind, a.slot) == ("load", "fetch", b.slot) and load in known[fetch]:
            fences = (
                node for node in known[fetch] if node in kinds and kinds[node].kind == "fence"
            )
            if not any(load in known[fence] for fence in fences):
                return "unfenced"
    too_soon = any(n and ("round", b, n - 1) not in known[node] for node, b, n in arrivals)
    too_late = any(node not in known.get(("round", b, n + 1), {node}) for node, b, n in waits)
    if too_soon or too_late:
        return "overrun"
    last = set().union(*(known[group, len(steps) - 1] for group, steps in enumerate(team)))
    copies = (
        (g, i, "end") for g, s in enumerate(team) for i, x in enumerate(s) if x.kind == "send"
    )
    return "sound" if all(copy in last for copy in copies) else "unfinished"


def test_the_emulator_finds_a_fault_just_where_there_is_one():
    seen = collections.Counter()
    for seed in range(300):
        rng = random.Random(seed)
        team, slots, arrivals = draw(rng)
        if seed % 6:
            slip(rng, team)
        seen[verdict := plain_verdict(team)] += 1
        assert seed % 6 or verdict == "sound"
        try:
            emulate(team, slots, arrivals)
        except Fault as fault:
            assert verdict != "sound", f"seed {seed}: {fault}"
        else:
            assert verdict == "sound", f"seed {seed}"
    assert seen["race"] > 50 and seen["sound"] > 75 and seen["deadlock"] and seen["unfenced"]
