"""The set-up cell, on pretend machines. `tools.colab_check` runs it with the real pip."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata, util
from types import SimpleNamespace

import pytest

from tools import ROOT, lessons
from tools.cells import code_cells
from tools.stamp import stamp

COURSE = "pallas-lab[lessons] @ git+https://example.org/course"


def setup_cell(path):
    return next(iter(code_cells(path).values()))


@pytest.fixture
def run_setup(monkeypatch, tmp_path):
    """Run the cell where these versions are installed, and say what it asked of pip."""

    def run(
        have, folder=tmp_path, url="https://example.org/course", files=(), status=0, in_colab=True
    ):
        seen = SimpleNamespace(wanted=None, environment={})

        def pip(command, **_):
            seen.wanted = command[command.index("install") + 1 :]
            return SimpleNamespace(returncode=status, stdout="", stderr="pip said no")

        packages = [SimpleNamespace(name=name) for name in have]
        colab = SimpleNamespace(files=SimpleNamespace(upload=lambda: dict.fromkeys(files)))
        cell = re.sub('REPOSITORY = ".*"', f'REPOSITORY = "{url}"', setup_cell(lessons()[0]))
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(os, "environ", seen.environment)
            patch.setattr(sys, "path", sys.path.copy())
            patch.setattr(subprocess, "run", pip)
            patch.setattr(util, "find_spec", lambda name: name in have)
            patch.setattr(metadata, "distributions", lambda: packages)
            patch.setattr(metadata, "version", have.__getitem__)
            patch.setitem(sys.modules, "google.colab", colab if in_colab else None)
            exec(cell, {})
        return seen

    return run


def test_nothing_is_installed_in_a_checkout_or_twice_and_the_gpu_is_shared(run_setup):
    for seen in (run_setup({}, folder=ROOT / "notebooks"), run_setup({"pallas_lab": "0.1"})):
        assert seen.wanted is None
        assert seen.environment == {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def test_colabs_jax_and_scientific_libraries_are_kept(run_setup, tmp_path):
    have = {"jax": "0.11.1", "jaxlib": "0.11.1", "numpy": "2.1.3", "ml_dtypes": "0.4.0"}
    assert run_setup(have).wanted == [COURSE, "jax==0.11.1", "jaxlib==0.11.1", "numpy==2.1.3"]
    assert run_setup({}).wanted == [COURSE]
    assert not list(tmp_path.iterdir())


def test_without_a_url_and_when_it_goes_wrong(run_setup, tmp_path):
    uploaded = run_setup({}, url="", files=["course.zip"]).wanted[0]
    assert uploaded == os.path.realpath(tmp_path / "course.zip[lessons]")
    with pytest.raises(AssertionError, match="No file was uploaded"):
        run_setup({}, url="")
    with pytest.raises(AssertionError, match="pip said no"):
        run_setup({}, status=1)


def test_a_lone_notebook_or_an_old_runtime_is_told_what_to_do(run_setup):
    with pytest.raises(RuntimeError, match="Download the whole course"):
        run_setup({}, url="", in_colab=False)
    for version in ("0.7.2", "0.10.1"):
        with pytest.raises(AssertionError, match="choose the latest runtime"):
            run_setup({"jax": version}, url="")


def test_stamping(tmp_path):
    def later_cells(path):
        return json.loads(path.read_text("utf-8"))["cells"][2:]

    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    readme = shutil.copy(ROOT / "README.md", tmp_path / "README.md")
    stamp("https://github.com/old/name", root=tmp_path)
    stamp("https://github.com/owner/name.git", "trunk", root=tmp_path)
    for path, original in zip(lessons(tmp_path), lessons(), strict=True):
        assert 'REPOSITORY = "https://github.com/owner/name.git@trunk"\n' in setup_cell(path)
        links = re.findall(r"colab\.research\.google\.com/github/(\S+)\)", path.read_text("utf-8"))
        assert links == [f"owner/name/blob/trunk/notebooks/{path.name}"]
        assert later_cells(path) == later_cells(original)
    assert readme.read_text("utf-8").count("Open in Colab]") == 1
    stamp("https://example.org/course", root=tmp_path)
    assert "Open in Colab]" not in readme.read_text("utf-8")
    with pytest.raises(ValueError, match="the URL must look like"):
        stamp('owner/name"', root=tmp_path)
