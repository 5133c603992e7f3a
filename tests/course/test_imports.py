"""What each package may need. `lint-imports` holds the directions, and these hold the rest."""

import ast
import json
import re
import shutil
import sys

import pytest

from pallas_scan.children import run_python
from tools import ROOT, lessons

ONLY_JAX = """
import sys
import jax, numpy as np
import jax.experimental.pallas

needed_by_jax = {name.split(".")[0] for name in sys.modules}
sys.modules["absl"] = None  # Only Mosaic GPU needs it, and JAX does not install it.
import indrnn_kernels

assert indrnn_kernels.indrnn(np.ones((3, 2), "f"), np.ones(2, "f"))[2, 1] == 3
added = {name.split(".")[0] for name, module in sys.modules.items() if module} - needed_by_jax
print(*sorted(added))
"""


def test_a_copy_of_the_kernels_needs_only_jax_and_numpy(tmp_path):
    shutil.copy(ROOT / "indrnn_kernels.py", tmp_path)
    shutil.copytree(ROOT / "pallas_scan", tmp_path / "pallas_scan")
    printed = run_python(
        "-c", ONLY_JAX, cwd=tmp_path, environment={"PYTHONPATH": None}, offline=True
    )
    assert set(printed.split()) - sys.stdlib_module_names == {"indrnn_kernels", "pallas_scan"}


def test_the_kernels_import_only_the_engine():
    source = (ROOT / "indrnn_kernels.py").read_text("utf-8")
    imports = re.findall(
        r"(?m)^ *(?:from|import) pallas_scan(?: import |\.)(.*?)(?: import.*)?$", source
    )
    assert set(imports) == {"engine"}


NO_TRITON = """
import sys
sys.modules["jaxlib.mlir._mlir_libs._triton_ext"] = None  # The Windows wheel lacks it.
import jax, pallas_lab as lab
from jax.experimental import pallas as pl

def kernel(x_ref, y_ref, out_ref):
    out_ref[...] = x_ref[...] * y_ref[...] + 1

def answer(x, y):
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, y)

print(lab.check("1a", answer).status)
"""


@pytest.mark.each_jax
def test_an_exercise_can_be_passed_where_jax_has_no_triton():
    assert run_python("-c", NO_TRITON, offline=True).split()[-1] == "passed"


COLLECT = """
import sys, pytest
from jax._src import xla_bridge

exercises = "--ignore=tests/lab/exercises/test_exercises.py"  # They suit the device at hand.
assert pytest.main(["--collect-only", "-qq", "-p", "no:cacheprovider", exercises, "tests"]) == 0
print(xla_bridge.backends_are_initialized())
"""


def test_collecting_the_tests_starts_no_back_end():
    assert run_python("-c", COLLECT, cwd=ROOT, offline=True).split()[-1] == "False"


def private_names(sources):
    """The underscore names that some code defines, and those that it takes from something."""
    defined, taken = set(), set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(attr=name, value=ast.Name(id="self"), ctx=ast.Store())
            ):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.alias(name=name):
                taken.add(name)
    return [{n for n in names if n[0] == "_" and n[-1] != "_"} for names in (defined, taken)]


def trespasses(packages):
    names = {package: private_names(sources) for package, sources in packages.items()}
    return {
        (package, name)
        for package, (own, taken) in names.items()
        for name in taken - own
        if any(name in defined for defined, _ in names.values())
    }


def test_no_package_uses_the_underscore_names_of_another():
    packages = {
        name: [path.read_text("utf-8") for path in ROOT.glob(f"{name}/**/*.py")]
        for name in ("pallas_scan", "pallas_lab", "tools")
    }
    packages["indrnn_kernels"] = [(ROOT / "indrnn_kernels.py").read_text("utf-8")]
    cells = [cell for path in lessons() for cell in json.loads(path.read_text("utf-8"))["cells"]]
    packages["notebooks"] = ["".join(c["source"]) for c in cells if c["cell_type"] == "code"]
    assert trespasses(packages) == set()


@pytest.mark.parametrize("use", ["from a import _f", "import a; a._f()", "thing()._f"])
def test_a_planted_use_of_an_underscore_name_is_found(use):
    assert trespasses({"a": ["def _f(): pass", use], "b": [use]}) == {("b", "_f")}
