"""Execute the compiled kernels of `indrnn_kernels.py`, and compare with NumPy in float64."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from indrnn_kernels import indrnn, indrnn_pallas, indrnn_parallel
from pallas_lab.compilers.emulator import Launch
from pallas_lab.measure.reference import example, gradient_example, indrnn_reference
from pallas_lab.measure.timing import verify
from tests.cards.building import (
    emulated,
    on,
)
from tests.cards.emulating import emulating
from tests.course.manual import examples
from tools import ROOT

_MOST_TRAFFIC = 1.25  # Times the sectors of x and its states, for rows that are aligned.


pytestmark = emulated


def _both_passes(f: Callable[..., Any], shape: tuple[int, ...]) -> None:
    def run(x: jax.Array, whh: jax.Array, g: jax.Array) -> Any:
        states, pull_back = jax.vjp(f, x, whh)
        return states, *pull_back(g)

    arguments, truth = gradient_example(shape)
    verify(f"The kernel for {shape}", jax.jit(run)(*arguments), truth)


def _require_launched(launches: list[Launch], *names: str) -> None:
    ran = [launch.name for launch in launches]
    assert set(names) <= set(ran), f"Expected {names} to run, and {ran} did"


@on("T4 L4 A100 H100", full="H200 A10G")
def test_1000_by_1000_forward_and_with_gradients(card):
    (x, whh, _), (states, _, _) = gradient_example((1, 1000, 1000))
    with emulating(card) as launches:
        verify("indrnn", indrnn(x[0], whh), states[0])
        _both_passes(indrnn, x.shape)
    names = ["indrnn_mosaic_gpu", "indrnn_mosaic_gpu", "indrnn_backward_mosaic_gpu"]
    assert [launch.name for launch in launches] == names


@on("T4 A100 H100", full="L4 A10G")
def test_traffic_ragged_shapes_and_nan(card):
    with emulating(card) as launches:
        x, whh = example((2, 40, 256))
        verify("Aligned rows", indrnn(x, whh), indrnn_reference(x, whh))
        sectors, least = launches[0].sectors, 2 * x.nbytes // 32
        assert least <= sectors <= _MOST_TRAFFIC * least, f"{sectors} sectors, not {least}"

        for shape in ((3, 37, 333), (5, 21, 3)):
            _both_passes(indrnn, shape)

        x, whh = example((3, 37, 130))
        x, lengths = x.astype(jnp.bfloat16), (37, 1, 20)
        states = indrnn(x, whh, activation=jnp.tanh, reverse=True, lengths=lengths)
        for row, n in enumerate(lengths):
            truth = indrnn_reference(x[row, :n][::-1], whh, activation=np.tanh)[::-1]
            verify(f"Reversed bfloat16 row {row}", states[row, :n], truth, 2**-7)

        x, whh = example((2, 40, 256))
        x[1, 7, 200] = np.nan
        verify("A NaN", indrnn(x, whh), indrnn_reference(x, whh))
    _require_launched(launches, "indrnn_mosaic_gpu", "indrnn_backward_mosaic_gpu")


@on("T4", full="L4 A100 H100")
def test_parallel_in_time(card):
    with emulating(card) as launches:
        _both_passes(indrnn_parallel, (2, 53, 130))
    passes = ("summarise", "combine", "backward")
    _require_launched(launches, *(f"indrnn_{name}_mosaic_gpu" for name in passes))


@on("T4", full="L4 A100 H100 A10G B200 RTX_5090")
def test_first_kernel(card):
    x, whh = example((37, 202))
    with emulating(card) as launches:
        for width in (1, 4, 128):
            states = indrnn_pallas(x, whh, block_shape=(len(x), width))
            verify(f"Width {width}", states, indrnn_reference(x, whh))
    assert len(launches) == 3, f"{len(launches)} of three widths ran natively"


@emulated
@on("T4", full="A100 H100")
def test_the_file_without_the_lab(card):
    (source,), scope = examples(ROOT / "docs/without_the_lab.md"), {"__name__": "pasted"}
    exec(source, scope)
    with emulating(card) as launches:
        scope["test_against_lax_scan"]()
    assert len(launches) == 2
