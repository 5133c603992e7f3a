"""Run an elementwise recurrence as one Pallas kernel, on a CPU, a GPU or a TPU.

The package needs only JAX and NumPy, and knows no particular recurrence. Start reading
at `sweep.py`, which says what a recurrence is, and then `dispatch.py`, which runs one.
`fused.py` and `derive.py` make both sweeps from any step that you give them.
"""

from pallas_scan.fused import fused_scan
from pallas_scan.plan import Config

__all__ = ["Config", "fused_scan"]
