"""The reader's instruments: everything that the lessons use but do not teach.

Each is imported when it is first used, so that a model can take `flash` without the rest.
"""

import importlib
from typing import Any

from pallas_scan.compat import import_back_ends

import_back_ends()

_HOMES = {
    "compilers": ["emulation", "if_compiled"],
    "compilers.emulation": ["Fault", "emulate"],
    "compilers.install": ["install_compilers"],
    "compilers.reports": ["compile_reports"],
    "devices": ["current_device", "lower_for"],
    "diagnosis": ["diagnose"],
    "exercises": ["check", "data_parallel", "learning", "reveal", "todo"],
    "exercises.waits": ["never_hangs"],
    "launcher": ["pallas_call"],
    "measure": ["profiles"],
    "measure.reference": ["gradient_example", "indrnn_reference"],
    "measure.timing": ["race"],
    "measure.tuning": ["autotune", "tune"],
    "show": ["diagrams", "layouts", "plots"],
    "show.display": ["expect_error", "show_source", "show_table"],
    "show.viewer": ["show_blocks"],
    "tensor_cores": ["mma"],
}
_MODULES = {name: f"{__name__}.{home}" for home, names in _HOMES.items() for name in names}
__all__ = ["devices", "flash", "results", "tensor_cores"]
__all__ += _MODULES


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    return getattr(__import__(_MODULES[name], fromlist=[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
