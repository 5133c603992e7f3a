"""These tests use the real compilers: `make compile-check` runs them once for each `--card`.

A process serves one card, since Mosaic GPU keeps the first architecture that it sees.
"""

import jax
import pytest

from pallas_lab.compilers import jobs
from pallas_scan.backends import compiler_for
from pallas_scan.hardware import DEVICES
from pallas_scan.plan import Refused


@pytest.fixture
def card(request):
    name = request.config.getoption("--card").replace("_", " ")
    try:
        compiler_for(DEVICES[name])
    except Refused as reason:
        pytest.skip(str(reason))
    return name


@pytest.fixture
def in_this_process(monkeypatch):
    """`lab.emulate` with no child. This process has the compilers, and saves their start-up."""

    def obtain(record, work, target, *job):
        return {"jax": jax.__version__, **work(target, *job)}, "just now"

    monkeypatch.setattr(jobs, "obtain", obtain)
