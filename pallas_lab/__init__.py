"""The reader's instruments: everything that the lessons use but do not teach."""

from pallas_lab import devices, results, tensor_cores
from pallas_lab.compilers import emulation, if_compiled
from pallas_lab.compilers.emulation import Fault, emulate
from pallas_lab.compilers.install import install_compilers
from pallas_lab.compilers.reports import compile_reports
from pallas_lab.devices import current_device, lower_for
from pallas_lab.diagnosis import diagnose
from pallas_lab.exercises import check, data_parallel, learning, reveal, todo
from pallas_lab.launcher import pallas_call
from pallas_lab.measure import profiles
from pallas_lab.measure.reference import gradient_example, indrnn_reference
from pallas_lab.measure.timing import race
from pallas_lab.measure.tuning import autotune, tune
from pallas_lab.show import diagrams, layouts, plots
from pallas_lab.show.display import expect_error, show_source, show_table
from pallas_lab.show.viewer import show_blocks
from pallas_lab.tensor_cores import mma

__all__ = [
    "Fault",
    "autotune",
    "check",
    "compile_reports",
    "current_device",
    "data_parallel",
    "devices",
    "diagnose",
    "diagrams",
    "emulate",
    "emulation",
    "expect_error",
    "gradient_example",
    "if_compiled",
    "indrnn_reference",
    "install_compilers",
    "layouts",
    "learning",
    "lower_for",
    "mma",
    "pallas_call",
    "plots",
    "profiles",
    "race",
    "results",
    "reveal",
    "show_blocks",
    "show_source",
    "show_table",
    "tensor_cores",
    "todo",
    "tune",
]
