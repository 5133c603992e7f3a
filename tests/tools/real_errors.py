"""Code that raises the errors in docs/troubleshooting.md, each under words from its entry's fix."""

import contextlib
import functools
import io
import json
import subprocess
import sys
import traceback
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from indrnn_kernels import indrnn
from pallas_lab import flash
from pallas_lab.compilers import jobs
from pallas_scan import fused_scan, trial
from pallas_scan.compat import UnknownJax
from pallas_scan.hardware import DEVICES
from tests.lab.compilers import test_atomics_and_hopper as hopper
from tests.lab.compilers.test_emulator import run

X = np.ones((8, 128), np.float32)
LIKE = jax.ShapeDtypeStruct(X.shape, X.dtype)
LANE = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
ROW = pl.BlockSpec((1, 128), lambda i: (i, 0))


def copy(x, out):
    out[...] = x[...]


def launch(kernel=copy, **options):
    return pl.pallas_call(kernel, LIKE, **{"interpret": True} | options)


def runs(kernel=copy, **options):
    return lambda: launch(kernel, **options)(X)


def stores(value, **options):
    return runs(lambda x, out: out.set(value(x)), **options)


def on_tpu(kernel, **options):
    return lambda: lab.lower_for("v5e", launch(kernel, interpret=False, **options), X)


def on_gpu(kernel, target="T4", **options):
    return lambda: lab.lower_for(target, plgpu.kernel(kernel, out_type=LIKE, **options), X)


def gpu_stores(value, **options):
    return on_gpu(lambda x, out: out.set(value(x)), **options)


def as_on(target, f, *args):
    def mistake():
        with lab.devices.simulate(target), warnings.catch_warnings(action="error"):
            jax.eval_shape(f, *args)

    return mistake


def runs_source(source):
    return lambda: exec(source, {"pl": pl, "pltpu": pltpu, "jax": jax})


def python_slice(x, out):
    i = pl.program_id(0)
    out[8 * i : 8 * i + 8] = x[8 * i : 8 * i + 8]


def stores_to_a_value(x, out):
    x[...][0] = 1


def with_an_output_pipeline(x, out):
    step = plgpu.emit_pipeline(
        lambda _, *refs: copy(*refs), grid=(8,), in_specs=[ROW], out_specs=[ROW]
    )
    step(x, out)


def waits_for_nothing(x, out, barrier):
    plgpu.barrier_wait(barrier)
    copy(x, out)


def never_ends():
    with plgpu.force_gpu_interpret_mode():
        call = plgpu.kernel(waits_for_nothing, out_type=LIKE, scratch_types=[plgpu.Barrier()])
        lab.never_hangs(call)(X)


def without_the_compilers():
    with mock.patch.dict("os.environ", {jobs.ENVIRONMENT: ""}):
        lab.emulate("T4", lab.pallas_call(copy, LIKE), X)


def in_a_shard_map():
    mesh = jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    jax.shard_map(launch(), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(X)


def on_a_bare_python(source):
    """-I and -S leave out every installed package."""
    command = [sys.executable, "-I", "-S", "-c", source]
    return lambda: subprocess.run(command, capture_output=True, text=True).stderr


def printed(f):
    def said():
        with contextlib.redirect_stdout(io.StringIO()) as text:
            f()
        return text.getvalue()

    return said


def saved(name, key):
    """What the real compilers said of a lesson's kernel."""

    def said():
        found = json.loads((jobs.RECORDS / f"{name}.json").read_text())
        return json.dumps(found[key])

    return said


def emulates(ptx, **how):
    return lambda: run(ptx, **how)


def unbound_axis():
    def kernel(x, out):
        out[...] = x[...] + lax.axis_index("i")

    plgpu.kernel(kernel, out_type=LIKE, grid=(1,), grid_names=("i",), interpret=True)(X)


def tpu_pipeline(x, out):
    pltpu.emit_pipeline(copy, grid=(8,), in_specs=[ROW], out_specs=[ROW])(x, out)


def in_two_layouts(x):
    layout = plgpu.Layout.WG_STRIDED(X.shape, vec_size=1)
    return x[...] + plgpu.layout_cast(jnp.zeros(X.shape), layout)


def from_zeros(x):
    return lax.fori_loop(0, 3, lambda _, total: total + x[...], jnp.zeros(X.shape))


def scans(x, reverse=False):
    return lax.scan(lambda h, row: (h + row, h), x[0], x[...], reverse=reverse)[1]


def sliced(x):
    return x[...] + lax.dynamic_slice(x[...], (0, 0), (1, 128))


def sharded_for_a_tpu():
    with lab.devices.simulate("v5e"):
        mesh = jax.sharding.AbstractMesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
        x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.NamedSharding(mesh, jax.P("i")))
    jax.jit(launch(interpret=False)).trace(x).lower(lowering_platforms=("tpu",))


def reads_too_soon():
    product = hopper.PRODUCT.replace("SUMS", "%r3, %r4, %r5, %r6")
    how = {"programs": 1, "threads": 128, "shared": 1024, "device": "H100"}
    run(f"{product} add.f32 %r7, %r3, %r3;", np.zeros(128, "i4"), **how)


def after_a_trial(**verdict):
    def said():
        with mock.patch.object(trial, "_verdict", **verdict):
            reason = trial.outcome.__wrapped__(DEVICES["T4"], trial.SCANS)
        return f"indrnn is using lax.scan in place of a kernel: {reason}."

    return said


def newer_jax():
    raise UnknownJax("it has moved a module")


HALF = np.ones((1, 64, 1, 64), "float16")

TWICE = "@%p1 mbarrier.arrive.shared.b64 _, [scratch+256];" * 2
LATE_WAIT = "$W: mbarrier.try_wait.parity.shared.b64 %p3, [scratch+256], 1; @!%p3 bra $W;"


def on_hopper(ptx):
    return emulates(hopper.SET_UP + ptx, **hopper.HOPPER)


# Each function raises its message, or else returns it.
MISTAKES = [
    ("Load from it", stores(lambda x: x * x)),
    ("Load from it", stores(jnp.exp)),
    ("Store to the Ref", runs(stores_to_a_value)),
    ("one block index", runs(grid=(8,), in_specs=[pl.BlockSpec((1, 128), lambda i: i)])),
    ("A kernel takes a Ref", runs(lambda x: None)),
    ("A kernel takes a Ref", runs(lambda x, y, out: None)),
    ("one size for each axis", runs(grid=(8,), in_specs=[pl.BlockSpec((1,), lambda i: (i,))])),
    ("one BlockSpec for each", runs(grid=(8,), in_specs=[ROW, ROW])),
    ("count from 0", stores(lambda x: x[pl.ds(4, 8)])),
    ("whole carry", stores(lambda x: lax.fori_loop(0, 8, lambda t, h: h + x[...], jnp.zeros(1)))),
    ("pl.ds(8 * i, 8)", runs(python_slice, grid=(1,))),
    ("choose with jnp.where", stores(lambda x: x[...] if x[0, 0] else -x[...])),
    ("and index a Ref", stores(lambda x: sum(range(pl.program_id(0))), grid=(1,))),
    ("in place of np", stores(lambda x: np.exp(x[...]))),
    ("pl.ds(start, size)", stores(lambda x: x[...][pl.program_id(0) :], grid=(1,))),
    ("Divide with //", runs(grid=(8 / 2,))),
    ("Divide with //", runs(grid=(8,), in_specs=[pl.BlockSpec((1, 128), lambda i: (i / 2, 0))])),
    ("a start and a size", stores(lambda x: x[pl.ds(0, pl.program_id(0) + 1)], grid=(1,))),
    ("its own interpreter", unbound_axis),
    ("Make it an input", stores(lambda x: x[...] + X)),
    ("Store it", runs(lambda x, out: x[...])),
    ("astype(out_ref.dtype)", stores(lambda x: x[...].astype("int32"))),
    ("Print the shapes", stores(lambda x: x[:3])),
    ("Pass interpret=True", runs(interpret=False)),
    ("See Porting", as_on("H100", lambda: lab.lower_for("H100", launch(interpret=False), X))),
    ("simpler operations", gpu_stores(lambda x: lax.lgamma(x[...]))),
    ("simpler operations", on_tpu(lambda x, out: out.set(jnp.sort(x[...])))),
    ("plgpu.wgmma, as in", gpu_stores(lambda x: x[...] @ jnp.ones((128, 128)))),
    ("Slice the Ref: ", gpu_stores(sliced)),
    ("Slice the Ref: ", on_tpu(lambda x, out: out.set(sliced(x)))),
    ("smallest column", gpu_stores(lambda x: x[...] + x[0].argmax())),
    ("counter-based", gpu_stores(lambda x: jax.random.uniform(jax.random.key(0), x.shape))),
    ("stores each step", gpu_stores(scans)),
    ("stores each step", on_tpu(lambda x, out: out.set(scans(x, reverse=True)))),
    ("Load one number", gpu_stores(lambda x: x[...] + x[0, :6].sum())),
    ("Load one number", gpu_stores(lambda x: x[...] + x[0, :6].sum(), compiler_params=LANE)),
    ("Make the indices", gpu_stores(lambda x: x[...] + jnp.arange(128), compiler_params=LANE)),
    ("and one layout", gpu_stores(in_two_layouts, compiler_params=LANE)),
    ("from a loaded value", gpu_stores(from_zeros, compiler_params=LANE)),
    (
        "Convert both",
        as_on("T4", lab.mma, *(np.ones(s, "f4") for s in ((64, 8), (64, 16), (16, 8)))),
    ),
    ("reduce in integers", saved("18-max", "reports")),
    ("Drop out_specs", on_gpu(with_an_output_pipeline, "A100")),
    ("multiples of (8, 128)", on_tpu(copy, grid=(8,), in_specs=[ROW], out_specs=ROW)),
    ("pltpu.SMEM", on_tpu(lambda x, out: out.set(x[0, 0], (0, 0)))),
    ("Describe one", runs(tpu_pipeline)),
    ("Write a backward kernel", lambda: jax.grad(lambda x: launch()(x).sum())(X)),
    ('backend="xla"', lambda: jax.jacfwd(lambda x: indrnn(x, X[0]))(X)),
    ("Wrap the call", sharded_for_a_tpu),
    ("check_vma=False", in_a_shard_map),
    ("unsafe_no_auto_barriers", saved("06-no-barriers", "fault")),
    ("use only atomics", saved("18-racy-sum", "fault")),
    ("barrier_wait first", saved("21-late-wait", "fault")),
    ("Refill it only", saved("21-refills-early", "fault")),
    ("commit_smem", on_hopper(f"st.shared.b32 [%s], 1; bar.sync 0; {hopper.FETCH}")),
    ("acc_ref[...]", reads_too_soon),
    ("memory_registers", lambda: hopper.team(32, 240)),
    ("slot is free", on_hopper(TWICE + LATE_WAIT)),
    ("wait_smem_to_gmem(0)", on_hopper(hopper.SEND.partition("cp.async.bulk.wait")[0])),
    ("num_arrivals", never_ends),
    ("num_arrivals", saved("21-deadlock", "fault")),
    ("set-up cell", on_a_bare_python("import pallas_lab")),
    ("absl-py", on_a_bare_python("import absl")),
    ("Update the course", newer_jax),
    ("install_compilers", without_the_compilers),
    (
        "the kernel breaks",
        printed(as_on("T4", lab.pallas_call(copy, jax.typeof(X[0, :6])), X[0, :6])),
    ),
    ("split a sum", saved("08-ladder", "reports")),
    ("The warning says why", as_on("T4", lambda x: indrnn(x, X[0], activation=lax.lgamma), X)),
    ("before or after the scan", lambda: fused_scan(lambda h, x: (h.sum() + x, h), X[0], X)),
    ("The warning says which", as_on("T4", flash.attention, *[np.float32(HALF)] * 3)),
    ("Pass (query_ids", lambda: flash.attention(HALF[:, :1], HALF, HALF, segment_ids=[[0] * 64])),
    ("Update the driver", after_a_trial(return_value=(f"{trial.FAILED}it crashed", None))),
    ("Close whatever", after_a_trial(side_effect=trial._NotTried("out of memory"))),
    ("ref[index]", runs_source("pl.load")),
    ("ref[index]", runs_source("pl.store")),
    ("plgpu.atomic_add", runs_source("pl.atomic_add")),
    ("jnp.dot on a TPU", runs_source("pl.dot")),
    (
        "(block_shape, index_map)",
        runs(grid=(8,), in_specs=[pl.BlockSpec(lambda i: (i, 0), (1, 128))]),
    ),
    ("pl.Element", runs_source("pl.Unblocked")),
    ("pltpu.VMEM", runs_source("pltpu.TPUMemorySpace.VMEM")),
    ("pltpu.CompilerParams", runs_source("pltpu.TPUCompilerParams")),
    ("pltpu.CompilerParams", on_tpu(copy, compiler_params={"mosaic": {}})),
    ("from the same package", runs_source("from jax.experimental.pallas import gpu")),
    ("A plain function", runs_source("pl.kernel(print)")),
    ("pl.loop", runs_source("pl.for_loop")),
    ("with check_vma=", runs_source("jax.shard_map(print, out_specs=None, check_rep=False)")),
]

# These need a compiler, a long wait or a download, so the search is given typical words.
TYPED = {
    "cut the time axis": "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem.",
    "other than the last": "cannot statically prove that index in dimension 1 is a multiple of 8",
    "Pad each slot": "In program 0, the TMA is given a misaligned address in `tile`",
    "as an argument": "this function is not the same there, so nothing was compiled",
    "LoweringSemantics.Lane": "Pallas lowering takes minutes",
    "Connect to the network": "The download failed (ConnectError)",
}
MISTAKES += [(fix, functools.partial(str, words)) for fix, words in TYPED.items()]


def message(mistake):
    """What a reader would paste: the last lines of the traceback, or what was printed."""
    try:
        said = mistake()
    except Exception as error:
        return "".join(traceback.format_exception_only(error))
    assert isinstance(said, str), "This is no longer an error."
    return said
