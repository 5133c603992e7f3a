"""Emulate in this process, where `lab.emulate` would start another. It must have the compilers."""

import contextlib

from pallas_lab.compilers.emulator.hook import Emulation, playing
from pallas_scan.hardware import GPUS


@contextlib.contextmanager
def emulating(target):
    """Choose as on a GPU, and execute each native kernel's PTX. The list gains every launch.

    A `Fault` or an `Unsupported` at run time reaches the caller inside an error of JAX's.
    """
    if target not in GPUS:
        raise ValueError(f"target must be one of {GPUS}, got {target!r}.")
    launches = []

    def prepare(call):
        emulation = Emulation(target, call)

        def run(*inputs):
            outputs, launch = emulation.run(*inputs)
            launches.append(launch)
            return outputs

        return run

    with playing(target, prepare):
        yield launches
