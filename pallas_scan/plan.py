"""What is settled before a kernel is traced: its back end, its device and its blocks."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_scan import trial
from pallas_scan.compat import pallas_module
from pallas_scan.hardware import Device
from pallas_scan.shapes import integer, with_axis, without
from pallas_scan.sweep import Arrays, Sweep

DISABLE = "INDRNN_DISABLE_BACKENDS"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """How a kernel cuts up its work. A field left as None follows the default rule.

        indrnn(x, whh, backend="mosaic_gpu", config=Config(lanes=256, ahead=8))

    The kernels see x as (rows, time, lanes). The axes before time are flattened into rows, and
    those after it into lanes. For (batch, time, channels), a row is a sequence and a lane is one
    of its channels. A config changes the speed, and not what is computed.

    Attributes:
        rows: Rows per program. On a CPU, the block size along the first axis.
        lanes: Lanes per program. On a CPU, the block size along the last axis.
        ahead: How many time steps are loaded before they are needed, on a GPU or a TPU.
        steps: Time steps per tile, on a TPU.
        chunks: For `fused_scan`, the chunks of time that run at once. 1 takes the steps in order.
    """

    rows: int | None = None
    lanes: int | None = None
    ahead: int | None = None
    steps: int | None = None
    chunks: int | None = None

    def __post_init__(self) -> None:
        for name, value in given(self).items():
            require(integer(f"config.{name}", value) >= 1, name, value, "be at least 1")
            object.__setattr__(self, name, int(value))

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={n}' for name, n in given(self).items())})"


def given(config: Config) -> dict[str, int]:
    """The fields of a config that are not None."""
    return {name: value for name, value in vars(config).items() if value is not None}


def require(legal: bool, field: str, value: int, rule: str) -> None:
    """Refuse a config by name."""
    if not legal:
        raise ValueError(f"config.{field} must {rule}, got {value}.")


class Refused(Exception):
    """A device cannot run a kernel natively. The message names the rule."""


def _as_it_is(
    device: Device, kernel: Any, out_shape: Any, args: Sequence[Any], **options: Any
) -> Callable[..., Any]:
    return pl.pallas_call(kernel, out_shape, **options)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Backend:
    """One way to run a sweep. Each file in `backends/` defines one."""

    name: str
    title: str
    launch: Callable[[Plan, Sweep, Arrays], Arrays]
    fields: tuple[str, ...] = ()  # Those of `Config` that apply.
    # A config with all those fields filled in, for sequences of a shape and an item size.
    blocks: Callable[[Plan, Sequence[int], int], Config] = lambda plan, shape, size: Config()
    # Sizes for an autotuner to try, the two that matter most first.
    search: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    # The rest is for a Pallas compiler, which gets its arrays as (rows, time, lanes).
    module: str = ""  # In jax.experimental.pallas.
    platform: str = ""
    refusal: Callable[[Device], str | None] = lambda device: None
    # Whether so many lanes of this item size would waste most of each vector or fetch.
    too_narrow: Callable[[int, int], bool] = lambda lanes, itemsize: False
    # For a kernel with BlockSpecs: (device, kernel, out_shape, args, **options) -> function.
    pallas_call: Callable[..., Callable[..., Any]] = _as_it_is
    # The rule against stepping through such blocks: (shape, dtype, block, time_axis) -> reason.
    why_not_block: Callable[..., str | None] = lambda shape, dtype, block, time_axis: None
    # The operations that it lacks or gets wrong on a device, for `portable` to rewrite.
    lacks: Callable[[Device], tuple[str, ...]] = lambda device: ()
    broadcasts: bool = False  # Whether it reads an array as it is, if that lacks some axes.
    saves_memory: bool = False  # Whether it takes a sweep's `sums`, `checkpoints` and `replay`.
    vector_multiple: int = 1  # Other sizes must be loaded one element at a time.

    def __repr__(self) -> str:
        return self.name

    @property
    def disabled(self) -> bool:
        return self.name in os.environ.get(DISABLE, "").replace(",", " ").split()

    def why_missing(self) -> str | None:
        """The reason that this JAX cannot import this back end, if there is one."""
        try:
            pallas_module(self.module)
        except ImportError as error:
            hint = " (pip install absl-py)" if "absl" in str(error) else ""
            return f"JAX cannot import {self.name}: {error}{hint}"
        return None

    def why_off(self) -> str | None:
        """The reason that it compiles for no device at all, if there is one."""
        return f"{DISABLE} turns {self.name} off" if self.disabled else self.why_missing()

    def why_not_native(self, device: Device, family: str) -> str | None:
        """`family` names the kernels that are wanted, as `trial.py` does."""
        if device.platform != self.platform:
            return f"{self.name} kernels do not run on {device.name}"
        return self.why_off() or self.refusal(device) or trial.why_failed(device, family)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Hashable, so that it can be one static argument of `jax.jit`."""

    backend: Backend
    device: Device
    time_axis: int
    interpret: Any = False
    config: Config = Config()
    or_cpu: bool = False  # Whether the computation may yet turn out to run on the CPU.
    caller: str = ""  # The function that a warning should name.
    automatic: bool = False  # Whether `lax.scan` may stand in for a kernel that is refused.
    # Dispatch fills these in for each launch.
    shape: tuple[int, ...] = ()  # Of a whole sequence.
    last_axis: int = 1  # Its size before the lanes were folded into one axis.
    sequences: int = 3  # Read and written.
    operations: int = 0
    one_per_thread: bool = False  # Whether a GPU's thread must take one lane, even of 16 bits.

    def replace(self, **changes: Any) -> Plan:
        return dataclasses.replace(self, **changes)

    def outputs(self, sweep: Sweep, arrays: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        like, axis, values = jax.ShapeDtypeStruct, self.time_axis, sweep.starts | arrays
        state = without(self.shape, axis)
        found = {name: like(self.shape, dtype) for name, dtype in sweep.writes.items()}
        for name, carry in sweep.checkpoints.items():
            stretches = pl.cdiv(self.shape[axis], sweep.every)
            found[name] = like(with_axis(state, axis, stretches), values[carry].dtype)
        return found | {name: like(state, values[name].dtype) for name in sweep.returns}

    def sizes(self, *fields: str) -> list[int]:
        """These fields of the config, which dispatch has filled in before any launch."""
        return [given(self.config)[field] for field in fields]
