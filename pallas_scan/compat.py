"""JAX's optional back ends, its private modules, and what differs between its versions."""

from __future__ import annotations

import contextlib
import functools
import importlib
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Jaxpr, Var
from jax.interpreters import mlir

Ref: TypeAlias = Any  # Pallas has no public Ref type in every supported JAX.


NEWEST_KNOWN = (0, 12, 2)  # The last JAX that the tests have passed on.


def jax_is_before(*version: int) -> bool:
    return jax.__version_info__ < version


def jax_is_unknown() -> bool:
    return jax.__version_info__ > NEWEST_KNOWN


def small_loops_are_quadratic() -> bool:
    """Whether a CPU loop that moves under 1 KiB a step copies a whole array to write one row of it.

    XLA compiles such a loop as a single function, and in one version that function does not update
    arrays in place (github.com/jax-ml/jax/issues/40101). `backends/cpu.py` has the workaround.
    """
    return jax.__version_info__ == (0, 11, 1)


class UnknownJax(RuntimeError):
    """JAX has moved something private that this code relies on. The caller is not to blame."""

    def __init__(self, what: str) -> None:
        known = ".".join(map(str, NEWEST_KNOWN))
        super().__init__(
            f"JAX {jax.__version__} is newer than the course knows: {what}. Update the course, "
            f"or go back with `pip install jax=={known}`."
        )


@contextlib.contextmanager
def reading_jax() -> Iterator[None]:
    """For code that reads JAX's records of a kernel, whose fields a new JAX may have renamed."""
    try:
        yield
    except (AttributeError, ImportError, KeyError) as error:
        if jax_is_unknown():
            raise UnknownJax(f"reading a kernel raised {error!r}") from error
        raise


def _private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise UnknownJax(f"it has moved `{module}.{name}`") from error


def pallas_module(name: str) -> Any:
    """Import "mosaic_gpu", "tpu" or "triton". Each may be absent."""
    return importlib.import_module(f"jax.experimental.pallas.{name}")


def is_tracing() -> bool:
    """Whether operations are now being recorded, as under `jax.jit`, and not carried out."""
    return not _private("jax._src.core", "trace_state_clean")()


def reset_interpreters() -> None:
    """An error or an interrupt leaves a kernel's memory behind, and then no other can start."""
    pallas_module("tpu").reset_tpu_interpret_mode_state()
    home = "jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks"
    with contextlib.suppress(UnknownJax):  # Most kernels do not need it.
        _private(home, "reset_gpu_interpret_mode_state")()


def import_back_ends() -> None:
    """Importing one adds a setting to the key of JAX's caches, so do it before any tracing.

    Otherwise it happens during the first trace of a caller's function, and the second call misses
    the cache and compiles everything again.
    """
    for name in ("mosaic_gpu", "tpu"):
        with contextlib.suppress(ImportError):
            pallas_module(name)


def _rewrite_when_interpreting(primitive: Any, rewrite: Callable[[Any, Any], list[Any]]) -> None:
    """Have Mosaic GPU's interpreter replace each such operation with some that it knows."""
    module = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.jaxpr_interpret")
    original = module.JaxprInterpreter.interpret

    def interpret(self: Any, jaxpr: Any, *args: Any) -> Any:
        rewritten = (rewrite(self, e) if e.primitive is primitive else [e] for e in jaxpr.eqns)
        return original(self, jaxpr.replace(eqns=[e for each in rewritten for e in each]), *args)

    module.JaxprInterpreter.interpret = interpret


def _load_as_a_read(_: Any, e: Any) -> list[Any]:
    """`plgpu.load` is `ref[...]` with a layout, which the interpreter knows from JAX 0.11.2."""
    get = _private("jax._src.state.primitives", "get_p")
    steps = e.params["tree"].unflatten(e.invars[1:])
    if not (
        steps and isinstance(steps[-1], _private("jax._src.state.types", "TransposeTransform"))
    ):
        return [e.replace(primitive=get, params={"tree": e.params["tree"]})]
    # The interpreter cannot read a transposed Ref, so read the plain one and transpose that.
    order, result = steps[-1].permutation, e.outvars[0].aval
    plain = Var(result.update(shape=[result.shape[order.index(i)] for i in sorted(order)]))
    tree = jax.tree.structure(steps[:-1])
    return [
        e.replace(primitive=get, params={"tree": tree}, outvars=[plain]),
        e.replace(primitive=jax.lax.transpose_p, params={"permutation": order}, invars=[plain]),
    ]


def _atomic_as_a_read_and_a_write(interpreter: Any, e: Any) -> list[Any]:
    """The interpreter runs one program at a time, so no other program can come between the two."""
    if interpreter.num_threads_per_block > 1:
        raise NotImplementedError(
            "Atomics cannot be interpreted in a kernel with several warpgroups. Use `lab.emulate`."
        )
    get, swap = (_private("jax._src.state.primitives", name) for name in ("get_p", "swap_p"))
    ref, steps, value = e.params["args_tree"].unflatten(e.invars)
    indices, tree = jax.tree.flatten(steps)
    combine = getattr(jax.lax, f"{e.params['atomic_type'].name.lower()}_p")
    old, new, unused = (Var(value.aval) for _ in range(3))
    return [
        e.replace(primitive=get, params={"tree": tree}, invars=[ref, *indices], outvars=[old]),
        e.replace(primitive=combine, params={}, invars=[old, value], outvars=[new]),
        e.replace(
            primitive=swap, params={"tree": tree}, invars=[ref, new, *indices], outvars=[unused]
        ),
    ]


def _accumulators_in_their_own_scope(_: Any, e: Any) -> list[Any]:
    """The interpreter refuses a `plgpu.ACC` that is allocated together with anything else."""
    body = e.params["jaxpr"]
    accumulators = [v for v in body.invars if str(v.aval.memory_space).lower() == "regs"]
    others = [v for v in body.invars if v not in accumulators]
    if not (accumulators and (others or e.params["collective_axes"])):
        return [e]

    def scope(given: list[Any], own: list[Any], equations: list[Any], **changes: Any) -> Any:
        names = body.debug_info.with_unknown_names()
        # A newer JAX tells a jaxpr's constants from its inputs by counting their values.
        counted: dict[str, Any] = {"consts": given} if hasattr(body, "num_consts") else {}
        jaxpr = Jaxpr(given, own, body.outvars, equations, body.effects, names, **counted)
        if transforms := e.params.get("ref_transforms"):
            changes["ref_transforms"] = tuple(transforms[body.invars.index(v)] for v in own)
        return e.replace(params=e.params | changes | {"jaxpr": jaxpr})

    outside = [*body.constvars, *others]
    inner = scope(outside, accumulators, body.eqns, collective_axes=())
    return [scope(body.constvars, others, [inner.replace(invars=outside, outvars=body.outvars)])]


@functools.cache
def teach_interpreters() -> None:
    """Make public what JAX 0.10 keeps private, and add the operations that an interpreter lacks."""
    plgpu, home = pallas_module("mosaic_gpu"), "jax._src.pallas.mosaic_gpu.interpret.params"
    for name in ("InterpretGPUParams", "force_gpu_interpret_mode", "set_gpu_interpret_mode"):
        if not hasattr(plgpu, name):
            setattr(plgpu, name, _private(home, name))

    def mma(total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return total + jax.lax.dot(a, b, preferred_element_type=total.dtype)

    primitive = functools.partial(_private, "jax._src.pallas.mosaic_gpu.primitives")
    if hasattr(plgpu, "mma"):
        mlir.register_lowering(primitive("mma_p"), mlir.lower_fun(mma, False), platform="cpu")
    _rewrite_when_interpreting(primitive("atomic_store_p"), _atomic_as_a_read_and_a_write)
    scoped = _private("jax._src.pallas.primitives", "run_scoped_p")
    _rewrite_when_interpreting(scoped, _accumulators_in_their_own_scope)
    if jax_is_before(0, 11, 2):
        _rewrite_when_interpreting(primitive("load_p"), _load_as_a_read)
        cast = importlib.import_module("jax._src.pallas.mosaic_gpu.core").layout_cast_p
        mlir.register_lowering(cast, lambda _, value, **layout: [value], platform="cpu")


def gpu_interpreter(**options: Any) -> Any:
    teach_interpreters()
    return pallas_module("mosaic_gpu").InterpretGPUParams(**options)


def barrier(*, interpret: bool) -> None:
    """Make a program's threads wait for each other, where the automatic barriers are off."""
    if not interpret:  # An interpreter runs all of a program's threads as one.
        below_pallas = importlib.import_module("jax.experimental.mosaic.gpu")
        pallas_module("mosaic_gpu").inline_mgpu()(lambda _: below_pallas.warpgroup_barrier())()


def scan_inputs(params: Any, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The inputs of a `scan` operation, as its constants, its carry and its rows."""
    if "ft_in" in params:
        consts, carry, rows = params["ft_in"].update(inputs).unpack()
    else:
        a, b = params["num_consts"], params["num_consts"] + params["num_carry"]
        consts, carry, rows = inputs[:a], inputs[a:b], inputs[b:]
    return list(consts), list(carry), list(rows)


def effect_ref(jaxpr: Any, effect: Any) -> Any:
    """The Ref that one of a jaxpr's effects reads or writes. An older JAX gives its number."""
    if hasattr(effect, "input_index"):
        return [*jaxpr.constvars, *jaxpr.invars][effect.input_index]
    return effect.input


def _prefers_mosaic_gpu() -> Any:
    config = importlib.import_module("jax._src.config")
    return getattr(config, "jax_pallas_use_mosaic_gpu", None) if jax_is_before(0, 11) else None


def default_gpu_backend() -> str:
    """Where this JAX sends a `pallas_call` that has no `compiler_params`."""
    return "mosaic_gpu" if getattr(_prefers_mosaic_gpu(), "value", False) else "triton"


def triton_by_default() -> contextlib.AbstractContextManager[Any]:
    """A context in which that is Triton, as it is from JAX 0.11 on."""
    setting = _prefers_mosaic_gpu()
    return setting(False) if setting is not None else contextlib.nullcontext()


def as_program(
    indices: Sequence[Any], grid: Sequence[int]
) -> contextlib.AbstractContextManager[Any]:
    """A context in which `pl.program_id` and `pl.num_programs` give these values."""
    axis, context = (_private("jax._src.pallas.core", name) for name in ("GridAxis", "grid_env"))
    return context(tuple(map(axis, indices, grid)))


def without_check_vma() -> contextlib.AbstractContextManager[Any]:
    """Inside a `shard_map`, a context that is as if it had been given `check_vma=False`."""
    return _private("jax._src.config", "_check_vma")(False)


# The defaults of the settings that change what a program computes, or make JAX refuse it.
_DEFAULT_SETTINGS = {
    "jax_array_garbage_collection_guard": "allow",
    "jax_check_static_indices": False,
    "jax_check_tracer_leaks": False,
    "jax_debug_infs": False,
    "jax_debug_nans": False,
    "jax_default_matmul_precision": None,
    "jax_disable_jit": False,
    "jax_enable_checks": False,
    "jax_enable_x64": False,
    "jax_no_execution": False,
    "jax_no_tracing": False,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_pallas_enable_debug_checks": False,
    "jax_raise_persistent_cache_errors": False,
    "jax_scan3": False,
}


@contextlib.contextmanager
def default_settings(keeping: Collection[str] = ()) -> Iterator[None]:
    """A context in which this thread ignores the user's `jax.config`, and a forced interpreter."""
    config = importlib.import_module("jax._src.config")
    settings = getattr(config, "config_states", {})
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.transfer_guard("allow"))
        for name in (_DEFAULT_SETTINGS.keys() & settings.keys()).difference(keeping):
            stack.enter_context(settings[name](_DEFAULT_SETTINGS[name]))
        if forced := getattr(config, "pallas_tpu_interpret_mode_context_manager", None):
            stack.callback(forced.set_local, forced.swap_local(None))
        yield


def tracing_settings() -> dict[str, Any]:
    """The settings that decide what a function traces to, with their values in this thread."""
    names = {*_private("jax._src.config", "trace_context_names")(), "jax_default_prng_impl"}
    names -= {"jax_default_device", "jax_disable_jit", "jax_enable_pgle", "jax_no_execution"}
    return {name: value for name, value in jax.config.values.items() if name in names}


def jit_options(jitted: Any) -> dict[str, Any]:
    """Those of the arguments given to `jax.jit` that change how the function is traced."""
    info = jitted._jit_info
    return {name: getattr(info, name) for name in ("static_argnums", "static_argnames", "inline")}


@contextlib.contextmanager
def with_a_cuda_version() -> Iterator[None]:
    """JAX's own attention kernel asks for CUDA's version as it is traced, even with no CUDA."""
    module: Any = pallas_module("ops.gpu.attention_mgpu")
    original = getattr(module, "cuda_versions", None)
    module.cuda_versions = original or types.SimpleNamespace(cuda_runtime_get_version=lambda: 13000)
    try:
        yield
    finally:
        module.cuda_versions = original


def _architecture_module() -> Any:
    for name in ("utils", "core"):
        module = importlib.import_module(f"jax.experimental.mosaic.gpu.{name}")
        if hasattr(module, "_infer_arch"):
            return module
    raise UnknownJax("it has moved Mosaic GPU's `_infer_arch`")


@contextlib.contextmanager
def mosaic_gpu_architecture(capability: Callable[[], tuple[int, ...]]) -> Iterator[None]:
    """With no GPU present Mosaic GPU assumes a Hopper, and has no public way to say else."""
    module = _architecture_module()
    original, module._infer_arch = module._infer_arch, capability
    try:
        yield
    finally:
        module._infer_arch = original
