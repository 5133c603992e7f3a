"""`diagnose` against JAX's interpreters, which fill fresh memory with NaN and detect races."""

import re

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as tpu_interpreter
from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as gpu_interpreter
from jax.experimental.pallas import tpu as pltpu

from pallas_scan.compat import gpu_interpreter as gpu_params
from pallas_scan.compat import jax_is_before
from pallas_scan.hardware import DEVICES, standing_in
from tests.lab.diagnosis.random_kernels import MUTATIONS, draw, gpu_pipeline, judge, seeds


def cases(device):
    """By default one mutation of each family, and with --full every plan three times."""
    return [
        pytest.param(family, seed, marks=() if seed == 1 else pytest.mark.full)
        for family in MUTATIONS
        if family.__name__.startswith(device)
        for seed in range(3 * seeds(family))
    ]


def what_goes_wrong(case, params, races):
    try:
        with jax.default_device("cpu"):
            output = np.asarray(case.launch(params)(case.x))
    except Exception as error:
        if not (said := re.search("RACE DETECTED|bounds", str(error))):
            raise
        return said[0]
    if races().races_found:
        return "a race"
    return None if np.array_equal(output, case.expected) else "wrong values"


@pytest.mark.parametrize(("family", "seed"), cases("tpu"))
def test_against_the_tpu_interpreter(family, seed):
    case, choices = draw(family, seed)
    fault = None
    for cores in (1, 2):
        params = pltpu.InterpretParams(
            detect_races=True, random_seed=seed + cores, num_cores_or_threads=cores
        )
        with standing_in(DEVICES["v5e"]):  # A pipeline asks which TPU it is on.
            fault = fault or what_goes_wrong(case, params, lambda: tpu_interpreter.races)
        pltpu.reset_tpu_interpret_mode_state()
    judge(case, choices, fault, "tpu")


@pytest.mark.parametrize(("family", "seed"), cases("gpu"))
def test_against_the_mosaic_gpu_interpreter(family, seed):
    case, choices = draw(family, seed)
    # The detector objects to `emit_pipeline` itself, whenever that refills a buffer.
    params = gpu_params(detect_races=family is not gpu_pipeline)
    fault = what_goes_wrong(case, params, gpu_interpreter.get_races)
    gpu_interpreter.gpu_callbacks.reset_gpu_interpret_mode_state()
    if choices.made.get("programs to a row", 1) > 1 and jax_is_before(0, 11):
        fault = fault or "a race"  # That JAX's detector misses it.
    judge(case, choices, fault, "H100")
