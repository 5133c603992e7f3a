"""Make the CPU play an accelerator: JAX lowers each native kernel to a call into Python."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import dispatch, source_info_util
from jax._src.interpreters import mlir
from jax._src.lax.control_flow import conditionals
from jax._src.pallas import mpmd, pallas_call

from pallas_lab.compilers.emulator.errors import Fault
from pallas_lab.compilers.emulator.extract import extract
from pallas_lab.compilers.emulator.launch import Launch
from pallas_lab.compilers.emulator.machine import check_limits, execute
from pallas_lab.compilers.emulator.memory import unwritten
from pallas_lab.devices import simulate
from pallas_scan.compat import teach_interpreters
from pallas_scan.hardware import DEVICES

Runner = Callable[..., Sequence[Any]]  # From a launch's inputs to its outputs.
_LAUNCHES = (pallas_call.pallas_call_p, mpmd.mpmd_map_p)
_CPU_OR_ELSE = (("cpu",), None)  # The branches of `hardware.where_it_runs`.
_NEVER_THE_FIRST = (("tpu",), None)
_serial_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Call:
    """One native launch, as JAX is about to lower it."""

    primitive: Any
    params: dict[str, Any]
    inputs: list[jax.ShapeDtypeStruct]
    outputs: list[jax.ShapeDtypeStruct]

    def bind(self, *args: Any, **changes: Any) -> Any:
        return self.primitive.bind(*args, **self.params | changes)


class Emulation:
    """A call, compiled for a GPU."""

    def __init__(self, target: str, call: Call) -> None:
        self._device, self._call = DEVICES[target], call
        self.name = re.sub(r"\W", "_", call.params["name"] or "kernel")
        aliases = {out: given for given, out in dict(call.params["input_output_aliases"]).items()}
        self._homes = [aliases.get(i, len(call.inputs) + i) for i in range(len(call.outputs))]
        changes: dict[str, Any] = {"debug": False}
        if "meshes" in call.params:  # Mosaic GPU dumps nothing for a kernel that it has seen.
            (body,), unique = call.params["jaxprs"], f"{self.name}_{next(_serial_numbers)}"
            renamed = body.debug_info.replace_func_name(unique)
            changes["jaxprs"] = (body.replace(debug_info=renamed),)
        self.kernel = extract(
            target,
            lambda *args: call.bind(*args, **changes),
            call.inputs,
            [*range(len(call.inputs)), *self._homes],
        )
        check_limits(self.kernel, self._device)

    def run(
        self, *inputs: Any, most_instructions: float = math.inf
    ) -> tuple[list[np.ndarray], Launch]:
        buffers = [*map(np.asarray, inputs), *map(unwritten, self._call.outputs)]
        try:
            finished = execute(
                self.kernel, buffers, self._device, most_instructions=most_instructions
            )
        except Fault as fault:
            fault.run = fault.run and self._outputs(*fault.run)
            raise
        return self._outputs(*finished)

    def _outputs(self, after: list[np.ndarray], launch: Launch) -> tuple[list[np.ndarray], Launch]:
        return [after[home] for home in self._homes], dataclasses.replace(launch, name=self.name)


def _is_the_accelerator(devices: Sequence[Any] | None) -> bool:
    """The first CPU device plays it, unless the CPU has been asked for by name."""
    chosen = jax.config.jax_default_device
    return not isinstance(chosen, str) and [device.id for device in devices or ()] == [0]


class _Lowerings:
    """CPU rules that take the accelerator's path in a program that is placed on it."""

    def __init__(self, prepare: Callable[[Call], Runner]) -> None:
        self._prepare, self._state = prepare, threading.local()
        self._lower_module = mlir.lower_jaxpr_to_module

    @property
    def _on_accelerator(self) -> bool:
        return getattr(self._state, "on_accelerator", False)

    def module(self, *args: Any, **options: Any) -> Any:
        devices = getattr(options["axis_context"], "device_assignment", None)
        outer, self._state.on_accelerator = self._on_accelerator, _is_the_accelerator(devices)
        try:
            return self._lower_module(*args, **options)
        finally:
            self._state.on_accelerator = outer

    def branch(self, primitive: Any, parameter: str) -> Callable[..., Any]:
        def rule(context: Any, *nodes: Any, **params: Any) -> Any:
            if self._on_accelerator and params.get(parameter) == _CPU_OR_ELSE:
                params[parameter] = _NEVER_THE_FIRST
            return mlir._lowerings[primitive].rule(context, *nodes, **params)

        return rule

    def launch(self, primitive: Any) -> Callable[..., Any]:
        def rule(context: Any, *nodes: Any, **params: Any) -> Any:
            interpret = params["interpret"]
            if self._on_accelerator and not isinstance(interpret, bool | None):
                raise RuntimeError(
                    f"{type(interpret).__name__} asks for an interpreter that JAX tests only on "
                    "a CPU, and this computation runs on the accelerator."
                )
            if interpret or not self._on_accelerator:  # JAX refuses a native kernel on the host.
                return mlir._lowerings[primitive].rule(context, *nodes, **params)
            inputs, outputs = (
                [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
                for avals in (context.avals_in, context.avals_out)
            )
            run = self._prepare(Call(primitive, params, inputs, outputs))
            callback = mlir.lower_fun(lambda *args: jax.pure_callback(run, outputs, *args))
            return callback(context, *nodes)

        return rule


@functools.cache
def _cite_only_the_users_lines() -> None:
    """JAX gives each instruction the innermost line that is not a library's. The course is one."""
    for package in ("pallas_lab", "pallas_scan"):
        source_info_util.register_exclusion(f"{Path(__file__).parents[3] / package}{os.sep}")


@contextlib.contextmanager
def _from_no_line() -> Iterator[None]:
    state = source_info_util._source_info_context
    outer, state.context = state.context, source_info_util.new_source_info()
    try:
        yield
    finally:
        state.context = outer


def tracing_each_line() -> contextlib.AbstractContextManager[Any]:
    """A context in which a backward kernel's operations keep their own lines.

    JAX would give them all the line of the forward call. It resets its stack of names whenever it
    starts to trace a function, so here that resets the line too.
    """
    return mock.patch.object(source_info_util, "reset_name_stack", _from_no_line)


@contextlib.contextmanager
def playing(target: str, prepare: Callable[[Call], Runner]) -> Iterator[None]:
    """`simulate(target)`, in which the first CPU device runs native kernels as `prepare` says.

    Every other CPU device is the host's, and so is what runs under `jax.default_device("cpu")`.
    """
    teach_interpreters()  # Now, since rules that are added inside this context end with it.
    _cite_only_the_users_lines()
    lowerings, index = _Lowerings(prepare), conditionals.platform_index_p
    rules = {primitive: lowerings.launch(primitive) for primitive in _LAUNCHES}
    rules[index] = lowerings.branch(index, "platforms")
    rules[conditionals.cond_p] = lowerings.branch(conditionals.cond_p, "branches_platforms")
    # JAX tells a lowering its devices, and caches it by them, only for these primitives.
    placed = dispatch.prim_requires_devices_during_lowering | {*_LAUNCHES, index}
    with (
        mock.patch.dict(mlir._platform_specific_lowerings["cpu"]),
        mock.patch.object(mlir, "lower_jaxpr_to_module", lowerings.module),
        mock.patch.object(dispatch, "prim_requires_devices_during_lowering", placed),
        simulate(target),
    ):
        for primitive, rule in rules.items():
            mlir.register_lowering(primitive, rule, platform="cpu")
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()
