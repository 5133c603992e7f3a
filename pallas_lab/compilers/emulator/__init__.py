"""Execute on a CPU the PTX that the real compiler makes for a GPU.

`hook.py` catches each launch, `extract.py` compiles it, and `machine.py` executes it, with
`barriers.py`, `copies.py`, `registers.py`, `warp.py` and `wgmma.py` for what threads do together.

A copy or a product takes effect at once here, so a missing wait would not change the values. To
find races, `order.py` and `races.py` track every access to every byte instead. The emulator takes
Mosaic GPU's kernels from JAX 0.11 on.
"""

from pallas_lab.compilers.emulator.errors import Fault, Unsupported
from pallas_lab.compilers.emulator.launch import Kernel, Launch, Traffic
from pallas_lab.compilers.emulator.machine import execute

__all__ = ["Fault", "Kernel", "Launch", "Traffic", "Unsupported", "execute"]
