"""What the real compilers must make of the kernels in `indrnn_kernels.py`."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import pytest

import indrnn_kernels as kernels
from pallas_lab.compilers.compiler import Compiled
from pallas_lab.compilers.machine_code import MachineCode
from pallas_lab.measure import tuning
from pallas_scan import routes
from pallas_scan.backends import compiler_for
from pallas_scan.hardware import DEVICES
from pallas_scan.plan import Plan
from tests.cards.building import (
    MIN_LOADS_IN_FLIGHT,
    build,
    kernel_count,
    on,
)


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    dtype: str = "float32"
    seq_dim: int = 1
    activation: Callable[..., Any] = jax.nn.relu
    backward: bool = False
    ragged: bool = False  # With `lengths`, and reversed.

    def compile(self, card: str, f: Callable[..., Any], **options: Any) -> Compiled:
        def run(x: jax.Array, whh: jax.Array, g: jax.Array, lengths: jax.Array) -> Any:
            how: dict[str, Any] = {"lengths": lengths, "reverse": True} if self.ragged else {}
            how |= {"activation": self.activation, "seq_dim": self.seq_dim, **options}
            if not self.backward:
                return f(x, whh, **how)
            states, pull_back = jax.vjp(functools.partial(f, **how), x, whh)
            return states, pull_back(g)

        x = jax.ShapeDtypeStruct(self.shape, self.dtype)
        whh = jax.ShapeDtypeStruct(self.shape[-1:], "float32")
        lengths = jax.ShapeDtypeStruct(self.shape[:1], "int32")
        return build(card, run, x, whh, x, lengths, read="indrnn")


CASES = (
    Case((1, 1000, 1000), backward=True),
    Case((32, 2048, 2048)),
    Case((1000, 3, 1000), "bfloat16", seq_dim=0, backward=True),
    Case((3, 201, 333), "float16", activation=jnp.tanh, backward=True, ragged=True),
    Case((70_000, 50, 128), "bfloat16", activation=jax.nn.relu6),  # Past CUDA's 65,535 on an axis.
    Case((2, 1_000_000, 130), activation=jax.nn.silu),  # Far past a TPU's VMEM.
    Case((4096, 100, 16), activation=jax.nn.silu, backward=True),
    Case((5, 77, 3), "bfloat16"),
)


def check_machine_code(case: Case, compiled: Compiled) -> None:
    assert len(compiled.kernels) == 1 + case.backward, f"{case}: {len(compiled.kernels)} kernels"
    for code in compiled.kernels:
        what, loads = f"{code.name} on {case}", code.loads_in_flight
        assert code.spilled_bytes == 0, f"{what} spills {code.spilled_bytes} bytes"
        assert loads >= MIN_LOADS_IN_FLIGHT, f"{what} has {loads} loads in flight"
        if case.activation is jax.nn.relu:
            assert "FMNMX" not in code.sass, f"{what} uses a max that drops NaN"
        assert not any("BAR" in line for line in code.loop), f"{what} has a barrier in its loop"
        assert not re.search(r"\b(ATOMG?|RED)\b", code.sass), f"{what} adds in no fixed order"
    if case.shape[-1] >= 128:
        state_bytes = 4 * math.prod(case.shape) // case.shape[case.seq_dim]
        states = 8 if case.backward else 2
        assert compiled.scratch_bytes <= states * state_bytes + 4096, f"{case} copies its input"


@on("T4 A100 H100 v5e", full="L4 v6e A10G")
@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case.shape))
def test_machine_code(card, case):
    compiled = case.compile(card, kernels.indrnn)
    assert kernel_count(compiled) == 1 + case.backward
    if DEVICES[card].kind == "gpu":
        check_machine_code(case, compiled)


@on("T4 v5e", full="L4 A100 H100 v6e")
def test_parallel_in_time(card):
    backend = compiler_for(DEVICES[card]).name
    for case in (Case((1, 65536, 128)), Case((3, 211, 16), "bfloat16", backward=True)):
        compiled = case.compile(card, kernels.indrnn_parallel)
        names = " ".join([compiled.hlo, *(code.name for code in compiled.kernels)])
        for name in ("summarise", "combine", "in_turn", *(["backward"] if case.backward else [])):
            assert f"indrnn_{name}_{backend}" in names, f"{case} has no {name} kernel"
        assert not any(code.spilled_bytes for code in compiled.kernels), f"{case} spills"


@on("T4 v5e", full="L4 A100 H100 v6e")
def test_the_two_ends_of_what_the_autotuner_tries(card):
    backend = compiler_for(DEVICES[card])
    case, plan = Case((9, 600, 1000)), Plan(backend=backend, device=DEVICES[card], time_axis=1)
    configs = tuning.candidates(plan, case.shape, case.dtype)
    for config in (configs[1], configs[-1]):
        compiled = case.compile(card, kernels.indrnn, config=config)
        assert compiled.kernels or "tpu_custom_call" in compiled.hlo, f"{config} is interpreted"


@on("T4 v5e", full="L4 A100 H100 v6e A10G B200 RTX_5090")
def test_first_kernel(card):
    """Whatever `indrnn_pallas` would run natively must compile, up to the edge of its budget."""
    for shape, block in (
        ((1000, 1000), (1000, 1)),
        ((1000, 1000), (1000, 4)),
        ((1000, 1000), (1000, 32)),
        ((1000, 1000), (1000, 128)),
        ((1000, 1000), (1000, 1024)),
        ((7, 33, 200), (2, 33, 256)),
        ((7100, 256), (7100, 128)),
        ((1024, 3, 512), (256, 3, 128)),
    ):
        if not routes.why_not_block(DEVICES[card], shape, jnp.float32, block, len(shape) - 2):
            case = Case(shape, seq_dim=-2)
            compiled = case.compile(card, kernels.indrnn_pallas, block_shape=block)
            native = re.search("mosaic_gpu|tpu_custom_call", compiled.hlo)
            assert native, f"{block} was interpreted"


LOADS = "".join(f"LDG.E R{i}, [UR4] ;\n" for i in range(8))
SOUND = f"{LOADS}FADD R9, R0, R7 ;\n@P0 STG.E [UR6], R9 ;\n"


@on("T4")
@pytest.mark.parametrize(
    ("sass", "spilled", "scratch", "message"),
    [
        (SOUND, 4, 0, "spills 4 bytes"),
        (SOUND.replace("LDG.E R7", "MOV R7"), 0, 0, "has 7 loads in flight"),
        (f"{SOUND}FMNMX R9, R9, RZ ;", 0, 0, "drops NaN"),
        (f"{SOUND}BAR.SYNC 0 ;", 0, 0, "has a barrier"),
        (f"{SOUND}RED.E.ADD.F32 [UR6], R9 ;", 0, 0, "in no fixed order"),
        (SOUND, 0, 4 * 100 * 333, "copies its input"),
    ],
    ids=lambda value: "" if "\n" in str(value) else None,
)
def test_each_rule_for_machine_code_can_fail(sass, spilled, scratch, message):
    def check(sass, spilled, scratch):
        compiled = Compiled(scratch, "", (MachineCode("indrnn", 32, spilled, sass),), (), 0)
        check_machine_code(Case((1, 100, 333)), compiled)

    check(SOUND, 0, 0)
    with pytest.raises(AssertionError, match=message):
        check(sass, spilled, scratch)
