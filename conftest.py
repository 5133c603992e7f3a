"""A TPU serves one process, so there the notebooks run before pytest imports any test."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    may_have_tpu = os.environ.get("JAX_PLATFORMS") != "cpu" and importlib.util.find_spec("libtpu")
    if not (may_have_tpu and config.getoption("nbmake", False)):
        return None
    notebooks = [path for path in config.args if _is_notebooks(Path(path))]
    tests = [path for path in config.args if path not in notebooks]
    if not (notebooks and tests):
        return None
    options = [word for word in config.invocation_params.args if word not in config.args]
    statuses = {pytest.main([*options, *paths]) for paths in (notebooks, tests)}
    nothing_to_run = pytest.ExitCode.NO_TESTS_COLLECTED
    return max(statuses - {nothing_to_run}, default=nothing_to_run)


def _is_notebooks(path: Path) -> bool:
    return path.suffix == ".ipynb" or path.name == "notebooks"
