"""A GPU that is not here.

`install.py` installs its compilers, and `jobs.py` sends them work or reads a record of it.
`reports.py` says what they made, from `compiler.py` and `machine_code.py`. `emulation.py` runs what
they made, in `emulator/`.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from pallas_lab.compilers.emulator import Unsupported
from pallas_lab.compilers.jobs import NoCompilers, python_for

__all__ = ["if_compiled", "python_for"]


@contextlib.contextmanager
def if_compiled() -> Iterator[None]:
    """Run a block that needs the compilers. If they are missing, say so and skip the rest of it.

        with if_compiled():
            print(compile_reports("T4", {"mine": mine}, x))

    The block is also skipped if the emulator cannot run its kernel. A `Fault` is still raised.
    """
    try:
        yield
    except (NoCompilers, Unsupported) as reason:
        if os.environ.get("PALLAS_LAB_NEEDS_RECORDS"):  # CI's way to find one that is out of date.
            raise
        print(reason)
