"""The saved notebooks and the docs."""

import ast
import importlib.util
import itertools
import json
import os
import re
import subprocess
import sys
import sysconfig

import jax
import pytest

from pallas_lab import results
from pallas_lab.bench import tables
from tests.course.manual import examples
from tests.lab.diagnosis.optional import NO_TRITON
from tools import ROOT, lessons

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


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
        if anchor:  # JupyterLab's own ids keep their case and GitHub's do not, so we give one.
            found = re.search(rf'<a id="{anchor}"></a>\n\n#+ (.*)', target.read_text("utf-8"))
            assert found and re.sub(r"[^\w -]", "", found[1].lower()).replace(" ", "-") == anchor


def test_each_lesson_is_in_the_readme_and_leads_to_the_next():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert re.findall(r"\(notebooks/(\w+\.ipynb)\) \|", readme) == [p.name for p in lessons()]
    for lesson, following in itertools.pairwise(lessons()):
        assert f"({following.name})" in "".join(cells(lesson, "markdown")[-1]["source"])


def quoted_runs():
    page = (ROOT / "docs/benchmark.md").read_text("utf-8")
    return page, [run for run in results.recorded() if f"{run.device} (JAX" in page]


def test_the_benchmark_page_holds_the_recorded_figures_and_no_others():
    page, runs = quoted_runs()
    generated = tables.tables(runs)
    assert runs and generated in page
    assert not re.search(r"\d\.\d+×", page.replace(generated, ""))


def test_the_readme_quotes_the_range_of_the_recorded_cpus():
    readme, (_, runs) = (ROOT / "README.md").read_text("utf-8"), quoted_runs()
    cpus = [run for run in runs if run.kind == "cpu"]
    means = [tables.mean_speedup(run, table) for run in cpus for table in tables.INDRNN_TABLES]
    quoted = re.findall(r"(?:[\d.]+–)?\d+\.\d+×", readme)
    assert set(quoted) == {f"{min(means):.1f}–{max(means):.1f}×"}


def case(path, needs=None):
    return pytest.param(path, needs, id=f"{path.name}{f' with {needs}' if needs else ''}")


# An example that mentions one of these needs more than every supported JAX has.
SPECIAL = ("flax", "pltriton")
NEEDS_COMPILERS = ".emulate("  # tests/cards runs these.
EXAMPLES = [case(path) for path in PAGES if examples(path)]
EXAMPLES += [case(p, word) for p in PAGES for word in SPECIAL if word in "".join(examples(p))]


@pytest.mark.parametrize(("path", "needs"), EXAMPLES)
def test_examples_in_the_docs_run(path, needs, missing):
    """CI's oldest JAX can run them all, and there a skip is a failure."""
    cannot = missing if jax.__version_info__ < (0, 11) else pytest.skip
    if needs == "flax" and jax.__version_info__ >= (0, 12, 2):
        cannot("Flax 0.12.12 does not import with this JAX")
    if needs == "flax" and not importlib.util.find_spec("flax"):
        missing("needs Flax, from `make extras`")
    if needs == "pltriton" and NO_TRITON:
        cannot(NO_TRITON)
    for example in examples(path):
        if NEEDS_COMPILERS not in example and all(
            word == needs for word in SPECIAL if word in example
        ):
            exec(example, {"__name__": "pasted"})  # Each must run alone.


def test_the_file_without_the_lab_runs_with_the_course_not_installed(tmp_path):
    (source,) = examples(ROOT / "docs/without_the_lab.md")
    if jax.__version_info__ < (0, 11):  # As the page says.
        home = "jax._src.pallas.mosaic_gpu.interpret.params"
        source = f"import {home} as private\n" + source.replace("plgpu.set_gpu", "private.set_gpu")
    (tmp_path / "indrnn.py").write_text(source)

    def run(*arguments):  # -S skips the .pth file that installs the course.
        environment = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
        command = [sys.executable, "-S", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert "No module named 'pallas_scan'" in run("-c", "import pallas_scan").stderr
    done = run("indrnn.py")
    assert "agree with lax.scan" in done.stdout, done.stderr


@pytest.mark.parametrize("path", lessons(), ids=lambda path: path.stem)
def test_every_assertion_in_a_lesson_says_what_it_wanted(path):
    nodes = (
        n for cell in cells(path, "code") for n in ast.walk(ast.parse("".join(cell["source"])))
    )
    assert [ast.unparse(n) for n in nodes if isinstance(n, ast.Assert) and not n.msg] == []


@pytest.mark.parametrize("path", lessons(), ids=lambda path: path.stem)
def test_every_comparison_in_a_lesson_says_what_it_was_with(path):
    trees = (ast.parse("".join(cell["source"])) for cell in cells(path, "code"))
    calls = (ast.unparse(n) for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Call))
    comparisons = (call for call in calls if call.startswith(("np.testing", "partial(np.testing")))
    assert [call for call in comparisons if "compared with" not in call] == []
