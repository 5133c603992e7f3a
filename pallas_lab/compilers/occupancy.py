"""How many programs of a launch fit on an SM at once, as NVIDIA's `cuda_occupancy.h` counts.

In Nsight Compute's terms a program is a block, and each of `limits` is a "Block Limit".
"""

from __future__ import annotations

from pallas_scan.hardware import AMPERE, REGISTER_BYTES, WARP, Device
from pallas_scan.shapes import round_up

_QUARTERS = 4  # An SM's registers are in four parts, and a warp's must all lie in one.
_MOST_PROGRAMS: dict[tuple[int, ...], int] = {
    (7, 5): 16,
    (8, 0): 32,
    (8, 6): 16,
    (8, 9): 24,
    (9, 0): 32,
    (10, 0): 32,
    (12, 0): 24,
}


def limits(card: Device, threads: int, registers: int, shared_bytes: int) -> dict[str, int]:
    """How many programs each of an SM's resources has room for. The least one holds."""
    warps = round_up(threads, WARP) // WARP
    warps_in_a_quarter = REGISTER_BYTES // _QUARTERS // (4 * WARP * round_up(max(registers, 1), 8))
    found = {
        "warps": card.threads_per_core // WARP // warps,
        "registers": _QUARTERS * warps_in_a_quarter // warps,
        "SM": _MOST_PROGRAMS[card.capability],
    }
    # From Ampere on, the driver keeps a kilobyte of shared memory for each program.
    reserved, unit = (1024, 128) if card.capability >= AMPERE else (0, 256)
    if taken := round_up(shared_bytes + reserved, unit):
        found["shared memory"] = (card.local_bytes + reserved) // taken
    return found
