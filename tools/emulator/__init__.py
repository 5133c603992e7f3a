"""Execute on a CPU the PTX that the real compiler makes for a GPU.

    with emulate("T4") as launches:
        states = indrnn(x, whh)
    print(launches[0].instructions, launches[0].sectors)

`emulate` needs the compilers' environment and one process for each target. It runs Mosaic GPU
from JAX 0.11 on, and Triton from 0.12 on. `execute` needs only PTX.

It raises `Fault` for an access that is out of bounds or misaligned, for programs or threads
that race, and for a launch past the card's limits. An output that nobody writes reads as NaN.
It raises `Unsupported` for TMA, `wgmma`, atomics, local and constant memory, and any other
instruction that it lacks. All threads advance in step, so it cannot see a missing barrier or
wait. Nor can it see time, the error of approximate instructions, or what ptxas and the driver do.
"""

from tools.emulator.errors import Fault, Unsupported
from tools.emulator.hook import emulate
from tools.emulator.machine import Kernel, Launch, execute

__all__ = ["Fault", "Kernel", "Launch", "Unsupported", "emulate", "execute"]
