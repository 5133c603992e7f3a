"""Rehearse Colab on a CPU: a lone lesson on each of its images, and what depends on its JAX.

Also use the course from outside the checkout, and compile for Colab's cards with its JAX and
its CUDA. Run this on Linux with Python 3.13, as Colab has. It needs only the standard library.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import ROOT, lessons
from tools.colab_images import CPU, GPU, TPU, Image, Runtime, build_common, run
from tools.stamp import stamp

WAYS = {GPU: "wheel", CPU: "zip", TPU: "git URL"}  # Of installing the course.
BEFORE_THE_FIRST_CELL = "import numpy"  # As Colab has.

KERNELS_ALONE = """
import sys
sys.modules.update(dict.fromkeys(["pallas_lab", "matplotlib", "tqdm", "absl"]))  # As if absent.
import numpy as np
import indrnn_kernels, pallas_scan
for module in (indrnn_kernels, pallas_scan):
    assert module.__file__.startswith(sys.argv[1]), module.__file__
assert indrnn_kernels.indrnn(np.ones((3, 1), "f"), np.ones(1, "f")).tolist() == [[1], [2], [3]]
"""

DATA_IS_INSTALLED = """
from pallas_lab.exercises import learning
from pallas_lab import results
assert results.recorded() and learning.long_adding_run()
assert learning.digits()[0][0].shape == (4000, 28, 28)
"""

# The tests in tests/cards that are repeated with Colab's JAX, by default and with --full.
ON_A_T4 = "1000_by_1000 or trial"
ON_EACH_CARD = f"{ON_A_T4} or rewrite or special_values or attention_on_cards"
# By default, the lessons that this JAX runs differently: its narrow loops, and its `plgpu.load`.
LESSONS = (5, 20)
PARTS = ("lessons", "T4", "cards")


def publish(repository: Path) -> None:
    """Commit a copy of the working tree, as the public repository will hold it."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    identity = ("-c", "user.name=rehearsal", "-c", "user.email=rehearsal@example.invalid")
    for step in (("init", "-qb", "main"), ("add", "-A"), (*identity, "commit", "-qm", "Copy")):
        run("git", *step, cwd=repository)


def as_opened(lesson: Path, stamped: bool) -> str:
    """A lesson's JSON, after a cell that does what Colab has done by then."""
    notebook = json.loads(lesson.read_text("utf-8"))
    setup = next(cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    if not stamped:
        setup["source"] = re.sub('REPOSITORY = ".*"', 'REPOSITORY = ""', "".join(setup["source"]))
    notebook["cells"].insert(0, setup | {"id": "colab", "source": BEFORE_THE_FIRST_CELL})
    return json.dumps(notebook)


def upload_for(way: str, runtime: Runtime, repository: Path) -> Path | None:
    folder = runtime.empty_folder()
    if way == "wheel":
        runtime.run("-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    elif way == "zip":
        archive = folder / "course-main.zip"
        run("git", "archive", "--prefix=course-main/", "-o", archive, "HEAD", cwd=repository)
    return next(folder.iterdir(), None)


def check_nothing_was_replaced(runtime: Runtime, before: dict[str, str]) -> None:
    after = runtime.versions()
    if replaced := sorted(name for name in before if after.get(name) != before[name]):
        raise AssertionError(f"On {runtime.image.name}, the set-up cell replaced {replaced}.")


def use_outside_the_checkout(runtime: Runtime) -> None:
    runtime.run("-c", KERNELS_ALONE, runtime.site_packages)
    runtime.run("-c", DATA_IS_INSTALLED)


def use_a_copy(runtime: Runtime, repository: Path) -> None:
    """As the README tells those who want the kernels and not the course."""
    folder = runtime.empty_folder().resolve()
    shutil.copy(repository / "indrnn_kernels.py", folder)
    shutil.copytree(repository / "pallas_scan", folder / "pallas_scan")
    runtime.run("-c", KERNELS_ALONE, folder, cwd=folder)


def run_tests(runtime: Runtime, repository: Path, *arguments: str) -> None:
    """Only these tests read the machine code, so the image has no disassembler until now."""
    pins = repository / "pallas_lab/compilers/requirements.txt"
    more = ("nvidia-cuda-nvdisasm", "pytest", "pytest-xdist")
    runtime.run("-m", "pip", "install", "--constraint", pins, *more)
    # Mosaic GPU prefers a ptxas on PATH.
    path = f"{runtime.site_packages / 'nvidia/cu13/bin'}{os.pathsep}{os.environ['PATH']}"
    said = runtime.run("-m", "pytest", "-q", "-n2", *arguments, cwd=repository, PATH=path)
    print(f"With Colab's JAX and CUDA, {' '.join(arguments)}: {said.splitlines()[-1]}", flush=True)


def tests_for(part: str | None) -> list[tuple[str, ...]]:
    """The arguments of each run of pytest. None is the part that runs by default."""

    def on(card: str, chosen: str, *more: str) -> tuple[str, ...]:
        return "tests/cards", "--card", card, "-k", chosen, *more

    return {
        None: [("tests/indrnn/test_indrnn_narrow.py",), on("T4", ON_A_T4)],
        "lessons": [],
        "T4": [on("T4", f"{ON_EACH_CARD} or test_lessons_on_cards", "--full")],
        "cards": [on(card, ON_EACH_CARD, "--full") for card in ("L4", "A100", "H100")],
    }[part]


def open_lesson(runtime: Runtime, lesson: Path, upload: Path | None = None) -> None:
    runtime.open_alone(as_opened(lesson, stamped=upload is None), upload)
    print(f"{lesson.name} ran alone on {runtime.image.name}.", flush=True)


def rehearse(image: Image, home: Path, full: bool) -> Runtime:
    """Install the course by running lesson 01, or with `full` the one with most to install."""
    repository = home / "repository"
    runtime = Runtime(image, home / "common", Path(tempfile.mkdtemp(dir=home)))
    before, upload = runtime.versions(), upload_for(WAYS[image], runtime, repository)
    every = lessons(repository)
    for lesson in (every[9], every[0]) if full else every[:1]:
        open_lesson(runtime, lesson, upload)
        check_nothing_was_replaced(runtime, before)
    use_outside_the_checkout(runtime)
    if image is CPU:
        use_a_copy(runtime, repository)
    if full:
        runtime.run("-m", "pallas_lab.bench", "--quick", PALLAS_LAB_STATIC="1")
    return runtime


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.colab_check", description=__doc__)
    more = (
        "in place of that, all or some of: every lesson and the benchmark; every lesson's "
        "rehearsal and the kernels, for a T4; the kernels for the other cards"
    )
    parser.add_argument("--full", nargs="*", choices=PARTS, help=more)
    options = parser.parse_args()
    if sys.version_info[:2] != (3, 13) or sys.platform != "linux":
        parser.error("Colab has Python 3.13 on Linux. Run: make colab-check PYTHON=python3.13")
    parts: Sequence[str | None] = [None] if options.full is None else options.full or PARTS
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(2) as pool:
        home = Path(temporary)
        publish(repository := home / "repository")
        stamp(repository.as_uri(), root=repository)
        build_common(home / "common")
        every, opened = lessons(repository), {GPU: list[Path]()}
        if "lessons" in parts:
            opened = {GPU: every[1:], CPU: every[1:5], TPU: every[1:]}
        elif None in parts:
            opened = {GPU: [every[number - 1] for number in LESSONS], CPU: [], TPU: []}
        started = {
            image: pool.submit(rehearse, image, home, "lessons" in parts) for image in opened
        }
        runtimes = {image: job.result() for image, job in started.items()}
        for image, chosen in opened.items():
            list(pool.map(functools.partial(open_lesson, runtimes[image]), chosen))
        for arguments in itertools.chain(*map(tests_for, parts)):
            run_tests(runtimes[GPU], repository, *arguments)
    print("The Colab rehearsal passed.")


if __name__ == "__main__":
    main()
