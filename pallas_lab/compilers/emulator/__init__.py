"""Execute on a CPU the PTX that the real compiler makes for a GPU.

`hook.py` catches each launch, `extract.py` compiles it, and `machine.py` executes it, with
`barriers.py`, `copies.py`, `warp.py` and `wgmma.py` for what threads do together. A copy or a
product takes effect at once. So a race is found by keeping records, and never by losing it: see
`order.py` and `races.py`. The emulator cannot see time, the error of approximate instructions, or
what ptxas and the driver do. It takes Mosaic GPU's kernels from JAX 0.11 on.
"""

from pallas_lab.compilers.emulator.errors import Fault, Unsupported
from pallas_lab.compilers.emulator.launch import Kernel, Launch, Traffic
from pallas_lab.compilers.emulator.machine import execute

__all__ = ["Fault", "Kernel", "Launch", "Traffic", "Unsupported", "execute"]
