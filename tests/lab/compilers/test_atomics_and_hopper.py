"""Atomics, proxy fences, the pool of registers and running products, on PTX written by hand."""

import numpy as np
import pytest

from pallas_lab.compilers.emulator import Fault
from tests.lab.compilers.test_emulator import COPY, FIRST, WORDS, run

BINS = "ld.global.b32 %r1, [%x]; and.b32 %r2, %i, 3; mad.wide.s32 %rd1, %r2, 4, %y0;"


@pytest.mark.parametrize(
    ("operation", "ufunc", "dtype"),
    [
        ("add.s32", np.add, "i4"),
        ("min.s32", np.minimum, "i4"),
        ("max.u32", np.maximum, "u4"),
        ("and.b32", np.bitwise_and, "i4"),
        ("or.b32", np.bitwise_or, "i4"),
        ("xor.b32", np.bitwise_xor, "i4"),
        ("add.f32", np.add, "f4"),
    ],
)
def test_atomics_from_every_thread_all_count(operation, ufunc, dtype):
    x, start = np.random.default_rng(0).integers(-999, 999, (2, 64)).astype(dtype)
    result, launch = run(f"{BINS} red.global.relaxed.gpu.{operation} [%rd1], %r1;", x, start)
    ufunc.at(expected := start.copy(), WORDS % 4, x)
    np.testing.assert_array_equal(result, expected)
    assert launch.unordered_sums == ["array 1"] * (dtype == "f4")


def test_a_sum_of_floats_that_has_only_one_order_is_not_flagged():
    add, ones = "red.global.add.f32 [%y], 0f3F800000;", np.ones(64, "f4")
    result, launch = run(add * 2, ones, ones)
    assert (result == 3).all() and not launch.unordered_sums


def test_each_thread_draws_its_own_ticket_from_shared_memory():
    body = """st.shared.b32 [scratch], 0; bar.sync 0;
        atom.shared.add.u32 %r1, [scratch], 1; st.global.b32 [%y], %r1;"""
    np.testing.assert_array_equal(np.sort(run(body, programs=1, threads=64, shared=4)[0]), WORDS)


@pytest.mark.parametrize("plain", ["ld.{}.b32 %r1, [{}]", "st.{}.b32 [{}], 0"])
@pytest.mark.parametrize("atomic_first", [True, False])
@pytest.mark.parametrize(
    ("space", "place", "programs"),
    [("global", "%y0", 2), ("global", "%y0", 1), ("shared", "scratch", 1)],
)
def test_an_atomic_races_with_a_plain_access(plain, atomic_first, space, place, programs):
    accesses = [f"@%p1 red.{space}.add.u32 [{place}], 1;", f"@%p2 {plain.format(space, place)};"]
    first, second = accesses if atomic_first else accesses[::-1]
    how = {"programs": programs, "threads": 64 // programs, "shared": 4}
    with pytest.raises(Fault, match="safe only against other atomics"):
        run(FIRST + first + second, **how)
    if programs == 1:
        run(f"{FIRST}{first} bar.sync 0; {second}", **how)


def test_a_race_lets_the_launch_finish_and_a_stray_access_does_not():
    race = "st.shared.b32 [scratch], %tid.x;"
    for then, finishes in ((COPY, True), ("ld.global.b32 %r1, [%x+4];", False)):
        with pytest.raises(Fault, match="store different values") as caught:
            run(race + then, shared=4)
        assert (caught.value.run is not None) == finishes
        assert not finishes or (caught.value.run[0][1] == WORDS).all()


HOPPER = {"programs": 1, "shared": 512, "device": "H100"}
SET_UP = f"{FIRST} @%p1 mbarrier.init.shared.b64 [scratch+256], 1; bar.sync 0;"
FETCH = """@%p1 mbarrier.arrive.expect_tx.shared.b64 _, [scratch+256], 128;
    @%p1 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes
    [scratch], [%y0], 128, [scratch+256];
    $W: mbarrier.try_wait.parity.shared.b64 %p3, [scratch+256], 0; @!%p3 bra $W;"""
SEND = """@%p1 cp.async.bulk.global.shared::cta.bulk_group [%y0], [scratch], 128;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""


@pytest.mark.parametrize(
    ("access", "copy", "space"),
    [
        ("ld.shared.b32 %r1, [%s];", FETCH, "shared::cta"),
        ("st.shared.b32 [%s], 1;", FETCH, "shared::cta"),
        ("red.shared.add.u32 [%s], 1;", SEND, "shared::cta"),
        ("st.global.b32 [%y], 1;", FETCH, "global"),
        ("st.global.b32 [%y], 1;", SEND, "global"),
        ("ld.global.b32 %r1, [%y];", SEND, "global"),
    ],
)
def test_the_tma_needs_a_fence_for_that_memory_after_a_threads_access(access, copy, space):
    other = "global" if space != "global" else "shared::cta"
    for fence in (f".{space}", ""):
        run(f"{SET_UP}{access} fence.proxy.async{fence}; bar.sync 0; {copy}", **HOPPER)
    for too_weak in (
        access,
        f"{access} fence.proxy.async.{other};",
        f"fence.proxy.async; {access}",
    ):
        with pytest.raises(Fault, match=r"no proxy fence.*commit_smem"):
            run(f"{SET_UP}{too_weak} bar.sync 0; {copy}", **HOPPER)


def test_threads_and_the_tma_may_both_read_with_no_fence():
    run(f"{SET_UP} ld.shared.b32 %r1, [%s]; {SEND}", **HOPPER)
    run(f"{SET_UP} ld.global.b32 %r1, [%y]; {FETCH}", **HOPPER)


def team(given, taken, between=""):
    body = f"""setp.ge.s32 %p1, %tid.x, 256; @!%p1 setmaxnreg.inc.sync.aligned.u32 {taken};
        {between} @%p1 setmaxnreg.dec.sync.aligned.u32 {given};"""
    run(body, threads=384, device="H100")


def test_warpgroups_share_the_registers_that_they_were_launched_with():
    team(40, 232)
    team(24, 240)
    with pytest.raises(Fault, match=r"240 \+ 240 \+ 32 = 512.*168 = 504.*memory_registers"):
        team(32, 240)
    with pytest.raises(Fault, match=r"Deadlock.*registers"):  # The giver waits for the takers.
        team(40, 232, between="bar.sync 0;")
    with pytest.raises(Fault, match="asks to increase that to 160"):
        team(40, 160)


PRODUCT = """mov.b64 %rd1, {0, 0x40000040}; setp.ne.s32 %p4, 0, 0;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
    {SUMS}, {%r2, %r2, %r2, %r2}, %rd1, %p4, 1, 1, 0; wgmma.commit_group.sync.aligned;"""


@pytest.mark.parametrize("use", ["add.f32 %r20, %r10, %r10;", "st.global.b32 [%y], %r10;"])
def test_an_accumulator_may_be_renamed_but_not_used_before_its_wait(use):
    first, second = (
        PRODUCT.replace("SUMS", ", ".join(f"%r{n + i}" for i in range(4))) for n in (3, 13)
    )
    how = {
        "programs": 1,
        "threads": 128,
        "shared": 1024,
        "device": "H100",
        "x": np.zeros(128, "i4"),
    }
    both = f"{first} mov.b32 %r10, %r3; {second}"
    run(f"{both} wgmma.wait_group.sync.aligned 1; {use}", **how)
    with pytest.raises(Fault, match="accumulator is read while its `wgmma` may still be running"):
        run(f"{both} wgmma.wait_group.sync.aligned 2; {use}", **how)
