"""The emulator on PTX that is written by hand, so that no compiler is needed."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

from pallas_lab.compilers.emulator import Fault, Kernel, Unsupported, execute
from pallas_lab.compilers.emulator.memory import unwritten
from pallas_scan.hardware import DEVICES

# %x and %y point at the thread's own word of each buffer, and %s at its word of shared memory.
OPENING = """
.extern .shared .align 16 .b8 scratch[];
.visible .entry planted(.param .u64 planted_param_0, .param .u64 planted_param_1)
{
    .reg .b32 %r<20>;
    ld.param.u64 %x0, [planted_param_0];
    ld.param.u64 %y0, [planted_param_1];
    mad.lo.s32 %i, %ctaid.x, %ntid.x, %tid.x;  // Among all the threads.
    mad.wide.s32 %x, %i, 4, %x0;
    mad.wide.s32 %y, %i, 4, %y0;
    mad.lo.s32 %s, %tid.x, 4, scratch;
"""
COPY = "ld.global.b32 %r1, [%x]; st.global.b32 [%y], %r1;"
WORDS = np.arange(64, dtype="i4")


def run(body, x=WORDS, y=None, *, programs=2, threads=32, shared=0, device="T4", **limits):
    grid = (programs, 1, 1) if isinstance(programs, int) else programs
    kernel = Kernel(f"{OPENING}{body}\nret;\n}}", grid, (threads, 1, 1), shared)
    kernel = dataclasses.replace(kernel, registers=168)
    buffers = [x, unwritten(x) if y is None else y]
    (_, result), launch = execute(kernel, buffers, DEVICES[device], **limits)
    return result, launch


def each(instruction, x, out=None):
    """Apply an instruction from %r1 to %r2 to each 32-bit word."""
    body = f"ld.global.b32 %r1, [%x]; {instruction}; st.global.b32 [%y], %r2;"
    return run(body, x, programs=1, threads=x.nbytes // 4)[0].view(out or x.dtype)


def test_a_copy_is_right_and_leaves_the_callers_arrays_alone():
    y = np.zeros_like(WORDS)
    result, launch = run(COPY, y=y)
    np.testing.assert_array_equal(result, WORDS)
    assert not y.any() and launch.name == "planted"


@pytest.mark.parametrize(("stride", "sectors"), [(0, 1), (4, 4), (8, 8), (32, 32), (64, 32)])
def test_sectors_are_counted_warp_by_warp(stride, sectors):
    body = f"mad.wide.s32 %rd1, %laneid, {stride}, %x0; ld.global.b32 %r1, [%rd1];"
    assert run(body, np.zeros(512, "i4"), threads=64)[1].sectors == 4 * sectors


@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.bfloat16])
def test_what_nobody_writes_is_nan(dtype):
    result, _ = run(COPY, np.ones(256 // np.dtype(dtype).itemsize, dtype), programs=1)
    written, rest = np.split(result.astype("f4"), 2)
    assert (written == 1).all() and np.isnan(rest).all()


def test_shared_memory_starts_as_nan():
    result, _ = run("ld.shared.b32 %r1, [%s]; st.global.b32 [%y], %r1;", shared=128)
    assert np.isnan(result.view("f4")).all()


FIRST = "setp.eq.s32 %p1, %i, 0; setp.eq.s32 %p2, %i, 32;"  # Of each program.
ADD_ONE = "ld.global.b32 %r1, [%y0]; add.s32 %r1, %r1, 1; st.global.b32 [%y0], %r1;"
FAULTS = [
    ("ld.global.b32 %r1, [%x+4];", "a load is outside `array"),
    ("ld.global.b32 %r1, [%x+-4];", "a load is outside `array"),
    ("st.global.b32 [%y+4], 0;", "a store is outside `array"),
    ("ld.global.b32 %r1, [%x0+2];", "4 bytes is misaligned"),
    ("st.global.v2.b32 [%y0+4], {%r1, %r2};", "8 bytes is misaligned"),
    ("ld.shared.b32 %r1, [%s+4];", "outside shared memory"),
    ("st.shared.b32 [%s+-4], 0;", "outside shared memory"),
    ("ld.shared.b32 %r1, [scratch+1];", "misaligned"),
    ("cp.async.ca.shared.global [%s], [%x+4], 4;", "a load is outside `array"),
    ("st.global.b32 [%y0], %tid.x;", "program 0 overwrites in .* what program 1 stored"),
    ("st.shared.b32 [scratch], %tid.x;", "threads 0 and 31 store different values"),
    (
        f"{FIRST} @%p1 st.global.b32 [%y0], 1; @%p2 st.global.b32 [%y0], 2;",
        "program 1 overwrites .* program 0 stored",
    ),
    (
        f"{FIRST} @%p1 st.global.b32 [%y0], 1; @%p2 ld.global.b32 %r1, [%y0];",
        "program 1 loads from `array 1` what program 0 stored",
    ),
    (
        f"{FIRST} @%p1 ld.global.b32 %r1, [%y0]; @%p2 st.global.b32 [%y0], 1;",
        "program 1 overwrites in `array 1` what program 0 loaded",
    ),
    (ADD_ONE, "program 0 overwrites in `array 1` what program 1 loaded"),
    (
        f"{FIRST} ld.global.b32 %r1, [%y0]; @%p2 st.global.b32 [%y0], 1;",
        "program 1 overwrites in `array 1` what program 0 loaded",
    ),
    ("setp.eq.s32 %p1, %i, 63; @%p1 trap;", "In program 1, the kernel traps"),
    ("st.local.b32 [0], 0;", "outside local memory"),
]


@pytest.mark.parametrize(("body", "message"), FAULTS)
def test_a_planted_fault_is_caught_and_its_instruction_is_named(body, message):
    with pytest.raises(Fault, match=f"{message}.*, at `.+`"):
        run(body, shared=128)


@pytest.mark.parametrize(
    "body",
    [
        "setp.lt.s32 %p1, %i, 63; @%p1 ld.global.b32 %r1, [%x+4];",
        f"{FIRST} @%p1 st.global.b32 [%y0], 1; @%p2 st.global.b32 [%y0], 1;",
        f"{COPY} ld.global.b32 %r1, [%y]; st.global.b32 [%y], 7;",
        "st.shared.b32 [scratch], %ctaid.x;",
    ],
    ids=["masked edge", "equal values", "its own output", "its own shared memory"],
)
def test_what_only_resembles_a_fault_runs(body):
    run(body, shared=128)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"shared": 65_537}, "65,537 bytes of shared memory"),
        ({"programs": (1, 65_536, 1)}, "a grid of"),
        ({"threads": 1025}, "1,025 threads"),
    ],
)
def test_a_launch_past_the_cards_limits_is_a_fault(launch, message):
    with pytest.raises(Fault, match=f"Tesla T4 cannot .*{message}"):
        run("", **launch)


def test_the_limits_are_the_named_cards():
    run("", shared=65_537, device="A100")
    run("", programs=65_536, threads=1)


@pytest.mark.parametrize(
    ("instruction", "lack"),
    [
        ("cp.async.bulk.shared::cluster.global.multicast::cluster [%s], [%x], 16", "clusters"),
        ("barrier.cluster.arrive", "clusters"),
        ("tcgen05.fence::before_thread_sync", "tensor memory"),
        ("wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {%r1}, %x, %y, p", "other types"),
        ("atom.global.cas.b32 %r1, [%y], 0, 1", "semaphores"),
        ("red.release.gpu.global.add.u32 [%y], 1", "semaphores"),
        ("atom.global.inc.u32 %r1, [%y], 9", "this atomic operation"),
        ("ld.const.b32 %r1, [table]", "constant memory"),
        ("brev.b32 %r1, %i", "the instruction brev"),
        ("add.cc.u32 %r1, %i, %i", "this form of add"),
        (".shared .align 4 .b8 fixed[64]; mov.u32 %r1, fixed", "the operand fixed"),
        ("mov.u32 %r1, %clock", "the operand %clock"),
        ("cp.async.ca.shared.global [%s], [%x], 4, 2", "a partial cp.async"),
        (
            "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%r1}, {%r2}, {%r3}, {%r4}",
            "form of mma",
        ),
    ],
)
def test_what_is_lacking_is_refused_by_name(instruction, lack):
    with pytest.raises(Unsupported, match=f"the emulator lacks .*{lack}.*, at `"):
        run(f"{instruction};", shared=128)


def test_an_endless_loop_is_given_up():
    with pytest.raises(Unsupported, match="more than 100 instructions"):
        run("again: bra again;", most_instructions=100)


def test_two_kernels_in_one_file_are_refused():
    with pytest.raises(Unsupported, match="holds 2 kernels"):
        run("} .entry second() {")


def test_threads_that_loop_for_different_times_meet_again():
    body = """
        mov.b32 %r1, 0; mov.b32 %r2, 0;
        again: add.s32 %r2, %r2, %r1; add.s32 %r1, %r1, 1;
        setp.le.s32 %p1, %r1, %i; @%p1 bra again;
        shfl.sync.bfly.b32 %r3, %r2, 1, 31, -1; st.global.b32 [%y], %r3;"""
    np.testing.assert_array_equal(run(body)[0], WORDS.cumsum()[WORDS ^ 1])


def test_an_asynchronous_copy_passes_through_shared_memory():
    body = """
        .shared .align 16 .b8 demoted; mad.lo.s32 %r3, %tid.x, 4, demoted;
        cp.async.ca.shared.global [%r3], [%x], 4; cp.async.wait_all; bar.sync 0;
        xor.b32 %r1, %s, 124; ld.shared.b32 %r2, [%r1]; st.global.b32 [%y], %r2;"""
    np.testing.assert_array_equal(run(body, shared=128)[0], WORDS ^ 31)


LANES = np.arange(32)
# With 64 threads, %o and %g are the words of the thread in the other warp.
OTHER = "xor.b32 %o, %s, 128; xor.b64 %g, %y, 128;"
PUT, GET, BAR = "st.shared.b32 [%s], %i;", "ld.shared.b32 %r1, [%o];", "bar.sync 1, 64;"
FETCH = "cp.async.ca.shared.global [%s], [%x], 4; cp.async.commit_group;"
AHEAD = FETCH.replace("%s", "%s+256")


@pytest.mark.parametrize(
    ("before", "between", "after", "message"),
    [
        (PUT, BAR, GET, r"loads from shared memory what warp \d stored"),
        (GET, BAR, PUT, r"overwrites in shared memory what warp \d loaded"),
        (PUT, BAR, "st.shared.b32 [%o], %i;", r"overwrites .* what warp \d stored"),
        (GET, BAR, FETCH, r"overwrites .* what warp \d loaded"),
        (FETCH, "cp.async.wait_group 0;", BAR + GET, "before the wait"),
        (FETCH + AHEAD, "cp.async.wait_group 1;", BAR + GET, "before the wait"),
        (FETCH + BAR + "cp.async.wait_all;", BAR, GET, r"what warp \d stored"),
        (COPY, BAR, "ld.global.b32 %r1, [%g];", r"loads from `array 1` what warp \d stored"),
    ],
)
def test_a_race_is_found_unless_something_comes_between(before, between, after, message):
    how = {"programs": 1, "threads": 64, "shared": 512}
    run(OTHER + before + between + after, **how)
    for too_weak in ("", "bar.warp.sync -1;", "cp.async.wait_group 2;"):
        with pytest.raises(Fault, match=message):
            run(OTHER + before + too_weak + after, **how)


def test_a_warpgroups_barrier_does_not_order_it_with_another():
    how = {"programs": 1, "threads": 256, "shared": 1024}
    run(f"{OTHER}{PUT} bar.sync 1, 128; {GET}", **how)
    run(f"xor.b32 %o, %s, 512; {PUT} bar.sync 0; {GET}", **how)
    with pytest.raises(Fault, match="warpgroup 0 loads from shared memory what warpgroup 1 stored"):
        run(f"xor.b32 %o, %s, 512; {PUT} bar.sync 1, 128; {GET}", **how)


@pytest.mark.parametrize(
    ("load", "stride", "extra_turns"),
    [
        ("ld.shared.b32 %r2", 0, 0),
        ("ld.shared.b32 %r2", 4, 0),
        ("ld.shared.b32 %r2", 8, 1),
        ("ld.shared.b32 %r2", 128, 31),
        ("ld.shared.b32 %r2", 132, 0),
        ("ld.shared.b16 %r2", 2, 0),
        ("ld.shared.v4.b32 {%r2, %r3, %r4, %r5}", 16, 0),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r2, %r3, %r4, %r5}", 128, 4 * 7),
    ],
)
def test_bank_conflicts_are_counted_warp_by_warp(load, stride, extra_turns):
    _, launch = run(f"mul.lo.s32 %r1, %laneid, {stride}; {load}, [%r1];", shared=8192)
    assert launch.bank_conflicts == 2 * extra_turns


def test_each_array_has_its_bytes_moved_and_needed():
    gather = "mad.wide.s32 %rd1, %i, 32, %x0; ld.global.b32 %r1, [%rd1]; bar.sync 0;"
    _, launch = run(f"{gather} {gather} st.global.b32 [%y], %r1;", np.zeros(512, "i4"))
    assert [(t.moved, t.needed) for t in launch.arrays.values()] == [(4096, 256), (256, 256)]
    assert launch.barriers == 2


@pytest.mark.parametrize(
    ("mode", "operands", "source"),
    [
        ("bfly", "5, 31", LANES ^ 5),
        ("idx", "7, 31", np.full(32, 7)),
        ("idx", "1, 0x181f", LANES // 8 * 8 + 1),
        ("down", "3, 31", np.where(LANES < 29, LANES + 3, LANES)),
        ("up", "3, 0", np.where(LANES >= 3, LANES - 3, LANES)),
    ],
)
def test_shuffles_stay_within_a_warp(mode, operands, source):
    taken = each(f"shfl.sync.{mode}.b32 %r2, %r1, {operands}, -1", WORDS)
    np.testing.assert_array_equal(taken, [*source, *source + 32])


def _signed(n):
    return (n + 2**31) % 2**32 - 2**31


@pytest.mark.parametrize(
    ("instruction", "rule"),
    [
        ("mad.lo.s32 %r2, %r1, %r1, -3", lambda n: n * n - 3),
        ("mul.hi.s32 %r2, %r1, -77777", lambda n: n * -77777 >> 32),
        ("mul.hi.u32 %r2, %r1, 77777", lambda n: n % 2**32 * 77777 >> 32),
        ("div.s32 %r2, %r1, 7", lambda n: int(n / 7)),
        ("rem.s32 %r2, %r1, 7", lambda n: n - 7 * int(n / 7)),
        ("shr.s32 %r2, %r1, 5", lambda n: n >> 5),
        ("shr.u32 %r2, %r1, 5", lambda n: n % 2**32 >> 5),
        ("shl.b32 %r2, %r1, 33", lambda n: 0),
        ("min.relu.s32 %r2, %r1, 9", lambda n: max(min(n, 9), 0)),
        ("min.u32 %r2, %r1, 9", lambda n: min(n % 2**32, 9)),
        ("bfe.u32 %r2, %r1, 4, 9", lambda n: n >> 4 & 511),
        ("bfi.b32 %r2, 5, %r1, 8, 4", lambda n: n & ~0xF00 | 0x500),
        ("prmt.b32 %r2, %r1, 0, 0x4401", lambda n: (n & 255) << 8 | n >> 8 & 255),
        ("cvt.s32.s8 %r2, %r1", lambda n: (n + 128) % 256 - 128),
        ("setp.lt.s32 %p1, %r1, 0; selp.b32 %r2, 1, 2, %p1", lambda n: 1 if n < 0 else 2),
    ],
)
def test_integers_agree_with_pythons(instruction, rule):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, 64, "i4")
    x[:5] = 0, 1, -1, -(2**31), 2**31 - 1
    assert each(instruction, x).tolist() == [_signed(rule(n)) for n in x.tolist()]


NAN, ZERO, ULP = np.nan, "0f00000000", 2.0**-23


@pytest.mark.parametrize(
    ("instruction", "given", "expected"),
    [
        (f"max.f32 %r2, %r1, {ZERO}", [NAN, -1, 2], [0, 0, 2]),
        (f"max.NaN.f32 %r2, %r1, {ZERO}", [NAN, -1, 2], [NAN, 0, 2]),
        (f"setp.ne.f32 %p1, %r1, {ZERO}; selp.f32 %r2, %r1, {ZERO}, %p1", [NAN, 3], [0, 3]),
        (f"setp.gtu.f32 %p1, %r1, {ZERO}; selp.f32 %r2, %r1, {ZERO}, %p1", [NAN, -3], [NAN, 0]),
        ("fma.rn.f32 %r2, %r1, %r1, 0fBF800000", [1 + 2.0**-12], [2.0**-11 + 2.0**-24]),
        ("add.rm.f32 %r2, %r1, 0f3F800000", [0.75 * ULP], [1]),
        ("add.rp.f32 %r2, %r1, 0f3F800000", [0.25 * ULP], [1 + ULP]),
        ("cvt.rni.f32.f32 %r2, %r1", [0.5, 1.5, -2.5], [0, 2, -2]),
        ("cvt.rzi.s32.f32 %r3, %r1; cvt.rn.f32.s32 %r2, %r3", [-1.9, NAN, 1e20], [-1, 0, 2**31]),
        ("cvt.rn.bf16.f32 %rs1, %r1; mov.b32 %r2, {0, %rs1}", [257, 259], [256, 260]),
        ("ex2.approx.f32 %r2, %r1", [3, -np.inf], [8, 0]),
    ],
)
def test_floats_round_and_treat_nan_as_ptx_defines(instruction, given, expected):
    np.testing.assert_array_equal(each(instruction, np.float32(given)), np.float32(expected))


def test_a_pair_of_halves_is_two_numbers():
    x = np.float16([1, -2, 0.5, 300])
    np.testing.assert_array_equal(each("mul.f16x2 %r2, %r1, %r1", x), [1, 4, 0.25, np.inf])


def test_a_pair_of_floats_is_two_numbers():
    squares = (
        "mov.b64 %rd1, {0f40400000, %r1}; mul.f32x2 %rd2, %rd1, %rd1; mov.b64 {%r3, %r4}, %rd2"
    )
    x = np.float32([1, -2, 0.5])
    np.testing.assert_array_equal(each(f"{squares}; sub.f32 %r2, %r4, %r3", x), x * x - 9)


def test_ldmatrix_and_mma_multiply_row_major_matrices():
    a, b = np.split(np.random.default_rng(0).integers(-4, 5, 384).astype("f2"), [256])
    body = """
        mad.wide.s32 %rd1, %i, 16, %x0; shl.b32 %r1, %i, 4;
        cp.async.cg.shared.global [%r1], [%rd1], 16;
        setp.lt.s32 %p1, %i, 16; @%p1 cp.async.cg.shared.global [%r1+512], [%rd1+512], 16;
        cp.async.wait_all; and.b32 %r2, %i, 15; and.b32 %r3, %i, 16; mad.lo.s32 %r4, %r2, 32, %r3;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r5, %r6, %r7, %r8}, [%r4];
        ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r9, %r10}, [%r1+512];
        mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
            {%f1, %f2, %f3, %f4}, {%r5, %r6, %r7, %r8}, {%r9, %r10}, {0, 0, 0, 0};
        mad.wide.s32 %rd2, %i, 8, %y0;
        st.global.v2.f32 [%rd2], {%f1, %f2}; st.global.v2.f32 [%rd2+256], {%f3, %f4};"""
    product, _ = run(body, np.hstack([a, b]), np.zeros((16, 8), "f4"), programs=1, shared=768)
    np.testing.assert_array_equal(product, a.reshape(16, 16) @ b.reshape(16, 8))


@pytest.mark.parametrize("turned", [False, True])
def test_stmatrix_puts_each_tiles_rows_where_eight_lanes_say(turned):
    tiles = np.arange(128, dtype="f2").reshape(2, 8, 8)
    body = f"""
        ld.global.b32 %r1, [%x]; ld.global.b32 %r2, [%x+128];
        xor.b32 %r3, %i, 7; shl.b32 %r3, %r3, 4;  // The rows of each tile go in from the last.
        stmatrix.sync.aligned.m8n8.x2{".trans" * turned}.shared.b16 [%r3], {{%r1, %r2}};
        ld.shared.b32 %r4, [%s]; ld.shared.b32 %r5, [%s+128];
        st.global.b32 [%y], %r4; st.global.b32 [%y+128], %r5;"""
    stored, _ = run(body, tiles, programs=1, shared=256, device="H100")
    np.testing.assert_array_equal(stored, (tiles.swapaxes(1, 2) if turned else tiles)[:, ::-1])


@pytest.mark.parametrize(("kind", "three"), [("f16", "0x4200"), ("bf16", "0x4040")])
def test_half_precision_operands_join_a_sum_in_float32(kind, three):
    x = np.float32([1 + 2**-20, -2, 70_000])
    load = f"mov.b16 %rs1, {three};"
    np.testing.assert_array_equal(each(f"{load} sub.f32.{kind} %r2, %rs1, %r1", x), 3 - x)
    np.testing.assert_array_equal(each(f"{load} fma.rn.f32.{kind} %r2, %rs1, %rs1, %r1", x), 9 + x)
    with pytest.raises(Unsupported, match="this form of add"):
        each(f"{load} add.f64.{kind} %r2, %rs1, %r1", x)
