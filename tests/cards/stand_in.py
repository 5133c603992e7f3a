"""A host with one accelerator: what JAX shows of it, and how its native kernels are run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.interpreters import mlir

from pallas_lab.compilers.emulator.errors import TooLong, Unsupported
from pallas_lab.compilers.emulator.hook import Call, Emulation, Runner, playing
from pallas_scan import compat, jaxprs
from pallas_scan.hardware import DEVICES
from tests.cards.building import (
    build,
)

# Emulation is paid for in thread-instructions. Each kernel may spend a second or two's worth.
_ALLOWANCE, _COST_OF_AN_INSTRUCTION, _MOST_BYTES = 6e7, 2000, 2**24


@dataclasses.dataclass
class Tally:
    """Distinct native kernels, and how many of them have had their PTX executed to its end."""

    compiled: int = 0
    emulated: int = 0


def _as_pallas_call(call: Call, *inputs: Any) -> Any:
    """A `plgpu.kernel` over a plain grid, for the interpreter that XLA compiles."""
    (mesh,), (body,) = call.params["meshes"], call.params["jaxprs"]

    def apply(equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if name == "axis_index":
            return [pl.program_id(mesh.grid_names.index(params["axis_name"]))]
        if name == "run_scoped":
            inner = params["jaxpr"]
            if len(inner.constvars) + len(inner.invars) == len(operands):  # It has no scratch.
                return jaxprs.evaluate(inner, (), operands, apply=apply)
        return jaxprs.bind(equation, operands)

    def kernel(*refs: Any) -> None:
        jaxprs.evaluate(*jaxprs.opened(body), refs, apply=apply)

    aliases = dict(call.params["input_output_aliases"])
    launch = pl.pallas_call(
        kernel, call.outputs, grid=mesh.grid, input_output_aliases=aliases, interpret=True
    )
    return launch(*inputs)


def _pass_barriers() -> None:
    """JAX 0.10 cannot be emulated, so there an interpreter must get past `compat.barrier`."""
    from jax._src.pallas.mosaic_gpu.primitives import inline_mgpu_p

    def nothing(context: Any, *operands: Any, **params: Any) -> list[Any]:
        assert not (operands or context.avals_out), "only a barrier can be left out"
        return []

    mlir.register_lowering(inline_mgpu_p, nothing, platform="cpu")


def _interpreter(call: Call) -> Callable[..., Any]:
    """Mosaic GPU's own interpreter is slow, so it gets only what the plain one cannot take."""
    if "meshes" not in call.params:
        return jax.jit(functools.partial(call.bind, interpret=True, debug=False))
    compat.teach_interpreters()
    if compat.jax_is_before(0, 11):
        _pass_barriers()
    try:
        return jax.jit(functools.partial(_as_pallas_call, call)).lower(*call.inputs).compile()
    except Exception:
        return jax.jit(
            functools.partial(call.bind, interpret=compat.gpu_interpreter(), debug=False)
        )


class _Native:
    """A compiled kernel. It is emulated while its allowance lasts, and interpreted after that."""

    def __init__(self, card: str, call: Call, tally: Tally) -> None:
        self._tally, self._emulation, self._was_emulated = tally, None, False
        self._interpreter = functools.cache(functools.partial(_interpreter, call))
        self._mesh = jax.sharding.get_abstract_mesh()
        if DEVICES[card].kind == "gpu":
            with contextlib.suppress(*[Unsupported] * compat.jax_is_before(0, 11)):
                self._emulation = Emulation(card, call)
        else:
            build(card, functools.partial(call.bind, debug=False), *call.inputs)
        size = sum(a.size * a.dtype.itemsize for a in (*call.inputs, *call.outputs))
        self._allowance = _ALLOWANCE if size <= _MOST_BYTES else 0
        if "inline_mgpu" in str(call):  # No interpreter can take over.
            self._allowance = math.inf
        tally.compiled += 1

    def __call__(self, *inputs: Any) -> Sequence[np.ndarray]:
        if self._emulation and self._allowance > 0:
            kernel = self._emulation.kernel
            cost = _COST_OF_AN_INSTRUCTION + math.prod(kernel.grid) * math.prod(kernel.block)
            try:
                outputs, launch = self._emulation.run(
                    *inputs, most_instructions=self._allowance / cost
                )
            except TooLong:
                self._allowance = 0
            else:
                self._allowance -= cost * launch.instructions
                self._tally.emulated += not self._was_emulated
                self._was_emulated = True
                return outputs
        with jax.default_device("cpu"), jax.sharding.use_abstract_mesh(self._mesh):
            return [np.asarray(a) for a in self._interpreter()(*map(np.asarray, inputs))]


def _identity(call: Call) -> str:
    """A call's text leaves out its index maps."""
    mappings = getattr(call.params.get("grid_mapping"), "block_mappings", ())
    return f"{call} {[mapping.index_map_jaxpr for mapping in mappings]}"


@contextlib.contextmanager
def host_with(card: str) -> Iterator[Tally]:
    """Native kernels fail on this host's CPU, and interpreters with callbacks fail off it."""
    accelerator, *host = jax.devices("cpu")
    tally, known = Tally(), dict[str, Runner]()

    def prepare(call: Call) -> Runner:
        if (identity := _identity(call)) not in known:
            known[identity] = _Native(card, call, tally)
        return known[identity]

    def devices(backend: str | None = None) -> list[Any]:
        return list(host) if backend == "cpu" else [accelerator]

    with (
        playing(card, prepare),
        mock.patch.multiple(
            jax,
            devices=devices,
            device_count=lambda backend=None: len(devices(backend)),
            default_backend=lambda: DEVICES[card].kind,
        ),
    ):
        yield tally
