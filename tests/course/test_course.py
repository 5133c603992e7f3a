"""The saved notebooks, the set-up cell and the docs."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pallas_lab import bench, results
from tools import ROOT, lessons
from tools.stamp import stamp

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def cells(path, kind):
    return [c for c in json.loads(path.read_text("utf-8"))["cells"] if c["cell_type"] == kind]


def setup_cell(path):
    return "".join(cells(path, "code")[0]["source"])


@pytest.mark.parametrize("path", lessons(), ids=lambda path: path.stem)
def test_a_lesson_is_saved_clean(path):
    code = cells(path, "code")
    outputs = [output for cell in code for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert not [o for o in outputs if o.get("name") == "stderr" or o["output_type"] == "error"]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not re.search(r"site-packages|ipykernel_|jupyter\.widget", path.read_text("utf-8"))
    assert path.stat().st_size < 500_000
    assert setup_cell(path) == setup_cell(lessons()[0])


@pytest.fixture
def run_setup(monkeypatch, tmp_path):
    """Run the set-up cell on a pretend machine, and return what it asked pip for."""

    def run(folder, installed, url="https://example.org/course", uploads=(), status=0):
        asked = []

        def pip(command, **_):
            asked.append(command[-1])
            return SimpleNamespace(returncode=status, stderr="pip said no")

        colab = SimpleNamespace(files=SimpleNamespace(upload=lambda: dict.fromkeys(uploads)))
        lab = SimpleNamespace(current_device=lambda: asked.append("trial"))
        cell = re.sub('REPOSITORY = ".*"', f'REPOSITORY = "{url}"', setup_cell(lessons()[0]))
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(os, "environ", os.environ.copy())
            patch.setattr(sys, "path", sys.path.copy())
            patch.setattr(subprocess, "run", pip)
            patch.setattr("importlib.util.find_spec", lambda name: name in installed)
            patch.setitem(sys.modules, "google.colab", colab)
            patch.setitem(sys.modules, "pallas_lab", lab)
            if "a loaded jax" not in installed:
                patch.delitem(sys.modules, "jax")
            exec(cell, {})
        return asked

    return run


def test_setup_installs_nothing_in_a_checkout_or_twice(run_setup, tmp_path):
    assert run_setup(ROOT / "notebooks", []) == run_setup(tmp_path, ["pallas_lab"]) == []


@pytest.mark.parametrize(
    ("installed", "jax"),
    [
        ([], "jax"),
        (["jax_cuda12_plugin"], "jax[cuda12]"),
        (["jax_cuda13_plugin"], "jax[cuda13]"),
        (["libtpu"], "jax[tpu]"),
    ],
)
def test_setup_installs_the_right_jax_then_the_course(run_setup, tmp_path, installed, jax):
    expected = [f"{jax}==0.11.2", "pallas-lab[lessons] @ git+https://example.org/course", "trial"]
    assert run_setup(tmp_path, installed) == expected


def test_setup_without_a_url_and_when_it_goes_wrong(run_setup, tmp_path):
    assert run_setup(tmp_path, [], "", ["course.zip"])[1] == os.path.realpath(
        tmp_path / "course.zip[lessons]"
    )
    with pytest.raises(AssertionError, match="No file was uploaded"):
        run_setup(tmp_path, [], "")
    with pytest.raises(AssertionError, match="pip said no"):
        run_setup(tmp_path, [], status=1)
    with pytest.raises(AssertionError, match="Restart the runtime"):
        run_setup(tmp_path, ["a loaded jax"])


def test_stamping(tmp_path):
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    readme = shutil.copy(ROOT / "README.md", tmp_path / "README.md")
    stamp("https://github.com/old/name", root=tmp_path)
    stamp("https://github.com/owner/name.git", "trunk", root=tmp_path)
    for path, original in zip(lessons(tmp_path), lessons(), strict=True):
        assert 'REPOSITORY = "https://github.com/owner/name.git@trunk"\n' in setup_cell(path)
        links = re.findall(r"colab\.research\.google\.com/github/(\S+)\)", path.read_text("utf-8"))
        assert links == [f"owner/name/blob/trunk/notebooks/{path.name}"]
        assert cells(path, "code")[1:] == cells(original, "code")[1:]
    assert readme.read_text("utf-8").count("Open in Colab]") == 1
    stamp("https://example.org/course", root=tmp_path)
    assert "Open in Colab]" not in readme.read_text("utf-8")
    with pytest.raises(ValueError, match="the URL must look like"):
        stamp('owner/name"', root=tmp_path)


@pytest.mark.parametrize("path", [*PAGES, *lessons()], ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    text = path.read_text("utf-8")
    if path.suffix == ".ipynb":
        text = "\n".join("".join(cell["source"]) for cell in cells(path, "markdown"))
    text = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", text)
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text)
    assert links or path.suffix == ".md"
    for file, anchor in links:
        target = path.parent / file if file else path
        assert target.is_file(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_each_lesson_is_in_the_readme_and_leads_to_the_next():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert re.findall(r"\(notebooks/(\w+\.ipynb)\) \|", readme) == [p.name for p in lessons()]
    for lesson, following in itertools.pairwise(lessons()):
        assert f"({following.name})" in "".join(cells(lesson, "markdown")[-1]["source"])


def test_the_quoted_figures_are_the_recorded_ones():
    page, readme = ((ROOT / name).read_text("utf-8") for name in ("docs/benchmark.md", "README.md"))
    quoted = [run for run in results.recorded() if f"Measured on {run.device}," in page]
    assert len(quoted) == page.count("Measured on ") > 0
    for run in quoted:
        assert bench.report(run).split("\nSkipped")[0].strip() in page
    headline = re.findall(r"\d\.\d\d×", readme)
    assert headline and all(f"{figure} scan" in page for figure in headline)


@pytest.mark.parametrize(
    "path", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_examples_in_the_docs_run(path):
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL):
        exec(example, scope)
