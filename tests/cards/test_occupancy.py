"""Whether a launch fills the card, against the calculator that NVIDIA ships with the compilers."""

import importlib.util
import itertools
import shutil
import subprocess
from pathlib import Path

import jax
import pytest
from jax.experimental import pallas as pl

import pallas_lab as lab
from pallas_lab.compilers import occupancy, reports
from pallas_scan.hardware import DEVICES, GPUS
from tests.cards.building import on

# Shared memory in each SM, in KiB, as NVIDIA's programming guide gives it.
SHARED = {
    (7, 5): 64,
    (8, 0): 164,
    (8, 6): 100,
    (8, 9): 100,
    (9, 0): 228,
    (10, 0): 228,
    (12, 0): 100,
}
CALCULATOR = """
#include <iostream>
#include <cuda_occupancy.h>
int main() {
  cudaOccDeviceProp p; cudaOccFuncAttributes f; cudaOccDeviceState s; cudaOccResult r;
  p.maxThreadsPerBlock = f.maxThreadsPerBlock = 1024; p.warpSize = 32; p.numSms = 1;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536; p.sharedMemPerBlock = 49152;
  f.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  int threads, bytes;
  while (std::cin >> p.computeMajor >> p.computeMinor >> p.maxThreadsPerMultiprocessor
      >> p.sharedMemPerMultiprocessor >> threads >> f.numRegs >> bytes) {
    p.reservedSharedMemPerBlock = p.computeMajor < 8 ? 0 : 1024;
    p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor - p.reservedSharedMemPerBlock;
    f.maxDynamicSharedSizeBytes = p.sharedMemPerBlockOptin;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&r, &p, &f, &s, threads, bytes)) return 1;
    std::cout << r.activeBlocksPerMultiprocessor << " ";
  }
}
"""


@on("T4")
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_as_many_programs_fit_as_nvidias_calculator_says(tmp_path):
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    header = next(h for folder in folders for h in Path(folder).glob("*/include/cuda_occupancy.h"))
    build = ["c++", "-x", "c++", "-", "-I", header.parent, "-o", tmp_path / "fit"]
    subprocess.run(build, input=CALCULATOR, text=True, check=True)
    sizes = (32, 100, 128, 384, 1024), (10, 33, 64, 72, 168, 255), (0, 2000, 26_624, 33_000, 65_536)
    cases = list(itertools.product((DEVICES[key] for key in GPUS), *sizes))
    rows = [(*c.capability, c.threads_per_core, 1024 * SHARED[c.capability], *x) for c, *x in cases]
    asked = " ".join(str(number) for row in rows for number in row)
    theirs = subprocess.check_output([tmp_path / "fit"], input=asked, text=True).split()
    assert [min(occupancy.limits(*case).values()) for case in cases] == list(map(int, theirs))


@on("T4 H100")
@pytest.mark.parametrize("programs", [12, 5000])
def test_a_report_says_when_most_cores_would_be_idle(card, programs):
    def double(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    x, row = jax.ShapeDtypeStruct((programs, 128), "f4"), pl.BlockSpec((1, 128), lambda i: (i, 0))
    f = lab.pallas_call(double, x, grid=(programs,), in_specs=[row], out_specs=row)
    report = reports._report(card, lambda x: f(x), (x,), {"mesh": None, "specs": None})
    cores, fit = {"T4": (40, 8), "H100": (132, 16)}[card]
    assert (report.programs, report.programs_per_core, report.limited_by) == (
        programs,
        fit,
        "warps",
    )
    assert report.waves == pytest.approx(programs / cores / fit, rel=0.01)
    said = f"`double` has 12 programs, so {cores - 12} of the {cores} SMs would be idle."
    assert (said in repr(report)) == ("idle" in repr(report)) == (programs == 12)
