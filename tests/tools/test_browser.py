"""A lesson in JupyterLab, in headless Chromium, as a reader would use it."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from pallas_lab.show import display
from tests.tools.conftest import PATIENCE
from tools import ROOT, lessons

LESSON = lessons()[1]
PLACE = LESSON.relative_to(ROOT).as_posix()
RACE = 'lab.race({"copy": jnp.copy}, jnp.ones(8), seconds=0.1)'


@pytest.fixture
def address(page, tmp_path):
    """Serve the lesson as `make lab` does, but with a race at its end and no set-up cell."""
    import nbformat

    notebook = nbformat.read(LESSON, as_version=4)
    notebook.cells.remove(next(cell for cell in notebook.cells if cell.cell_type == "code"))
    notebook.cells.append(nbformat.v4.new_code_cell(RACE))
    (tmp_path / "notebooks").mkdir()
    nbformat.write(notebook, tmp_path / PLACE)
    shutil.copy(ROOT / "README.md", tmp_path)
    shutil.copytree(ROOT / "docs", tmp_path / "docs")

    home = tmp_path / ".jupyter"  # Nothing of the user's own Jupyter is read or changed.
    settings = home / "lab/user-settings/@jupyterlab/notebook-extension"
    settings.mkdir(parents=True)
    (settings / "tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')
    ours = ("PYTHONPATH", "JAX_COMPILATION_CACHE_DIR", display.STATIC)
    variables = {k: v for k, v in os.environ.items() if k not in ours}
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        variables[name] = str(home)
    variables["JAX_PLATFORMS"] = "cpu"  # This process may be holding the accelerator.
    trust = [sys.executable, "-m", "jupyter", "trust", PLACE]
    subprocess.run(trust, cwd=tmp_path, env=variables, check=True)
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0"),
        *("--allow-root", "--expose-app-in-browser", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with subprocess.Popen(command, cwd=tmp_path, env=variables) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while not any(home.glob("jpserver-*-open.html")):  # Written once it listens.
                assert server.poll() is None and time.monotonic() < deadline, "No JupyterLab."
                time.sleep(0.2)
            info = json.loads(next(home.glob("jpserver-*.json")).read_text())
            yield f"{info['url']}lab/tree/{PLACE}?token={info['token']}"
        finally:
            server.kill()  # A polite stop can hang. Kernels leave when they see that it has gone.


def command(page, name):
    """Choose from the menus once the kernel is ready, and wait until that is done."""
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
    )
    page.evaluate("async name => { await jupyterapp.commands.execute(name) }", name)


def test_a_slider_outlives_a_reload_and_a_saved_lesson_opens_clean(page, address, tmp_path):
    from playwright.sync_api import expect

    page.goto(address)
    command(page, "notebook:run-all-cells")
    cell = page.locator(".jp-CodeCell", has_text="lab.show_blocks(iota, PROGRAMS)")
    picture, race = cell.locator("img:visible"), page.locator(".jp-CodeCell").last
    assert not page.locator("[data-mime-type*=stderr]").all_inner_texts()
    expect(race).to_contain_text("first call")
    seen = [picture.get_attribute("src")]

    def move_to(program):
        cell.get_by_role("slider").press("ArrowRight")
        expect(cell.locator(".widget-hbox > .widget-label")).to_have_text(program)
        expect(picture).not_to_have_attribute("src", seen[-1])
        seen.append(picture.get_attribute("src"))  # It is an error if there are two pictures.

    move_to("0")
    command(page, "docmanager:save")
    assert "first call" in (tmp_path / PLACE).read_text("utf-8")
    page.reload()
    move_to("1")
    assert len(set(seen)) == 3
    expect(cell.get_by_text("get its slider back")).to_be_hidden()

    command(page, "notebook:shutdown-kernel")  # As on the next day.
    page.reload()
    expect(cell.get_by_text("get its slider back")).to_be_visible()
    expect(picture).to_have_attribute("src", seen[0])
    expect(race).to_contain_text("first call")
    expect(page.get_by_text("model not found").filter(visible=True)).to_have_count(0)


def test_a_half_run_lesson_keeps_its_slider_until_a_restart(page, address):
    from playwright.sync_api import expect

    page.goto(address)
    cell = page.locator(".jp-CodeCell", has_text="lab.show_blocks(iota, PROGRAMS)")
    page.locator(".jp-CodeCell", has_text="lab.show_blocks(stamp)").locator(".cm-content").click()
    command(page, "notebook:run-all-above")
    expect(cell.get_by_role("slider")).to_be_visible()
    first = cell.locator("img:visible").get_attribute("src")
    command(page, "docmanager:save")
    page.reload()
    cell.get_by_role("slider").press("ArrowRight")
    expect(cell.locator("img:visible")).not_to_have_attribute("src", first)

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(cell.get_by_text("get its slider back")).to_be_visible()
    expect(cell.get_by_role("slider")).to_be_hidden()
    expect(cell.locator("img:visible")).to_have_attribute("src", first)


@pytest.mark.parametrize(("link", "heading"), [("Glossary",) * 2, ("All lessons", "Lessons")])
def test_a_link_lands_on_its_section(page, address, link, heading):
    from playwright.sync_api import expect

    page.set_viewport_size({"width": 1000, "height": 500})
    page.goto(address)
    page.get_by_role("link", name=link, exact=True).click()
    title = page.locator(".jp-MarkdownViewer h2", has_text=heading)
    expect(title).to_be_in_viewport(timeout=20_000)
