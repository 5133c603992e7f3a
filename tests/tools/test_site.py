"""The built site, in headless Chromium, as a first visitor would use it."""

import functools
import http.server
import os
import re
import subprocess
import sys
import threading
import urllib.parse
import zipfile

import pytest

import pallas_lab as lab
from tests.tools import real_errors
from tools import ROOT, lessons

PAGES = [f"notebooks/{path.stem}" for path in lessons()]
PAGES += [
    "README",
    "CHANGELOG",
    "docs/reference",
    *(f"docs/{p.stem}" for p in ROOT.glob("docs/*.md")),
]
# The elements that scroll sideways, and the lines of a lesson's code that have had to wrap.
CUT_OFF = """() => [document.documentElement, ...document.querySelectorAll("article *")]
    .filter(e => e.scrollWidth > e.clientWidth + 1 && e.clientWidth > 1)
    .filter(e => e == document.documentElement || getComputedStyle(e).overflowX != "visible")
    .map(e => e.textContent.trim().slice(0, 60))"""
UNWRAP = ".bd-article .cell_input pre { white-space: pre !important }"


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Built afresh, unless PALLAS_LAB_SITE names the folder that `make site` has just made."""
    pytest.importorskip("myst_nb", reason="needs what `make site` installs")
    if not (folder := os.environ.get("PALLAS_LAB_SITE")):
        folder = tmp_path_factory.mktemp("site") / "html"
        build = ["-m", "sphinx", "--quiet", "--conf-dir", "docs", ".", folder]
        subprocess.run([sys.executable, *build], cwd=ROOT, check=True)
    handler = functools.partial(Quiet, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_lesson_offers_the_course_and_its_own_notebook(page, site):
    page.goto(f"{site}/{PAGES[3]}.html")

    def download(label):
        with page.expect_download() as started:
            page.locator(".how-to-run").get_by_role("link", name=label).click()
        return started.value.path()

    assert f"open {PAGES[3]}.ipynb" in page.locator(".how-to-run").inner_text()
    names = zipfile.ZipFile(download("the course's zip")).namelist()
    wanted = ["Makefile", "pyproject.toml", "pallas_lab/__init__.py", f"{PAGES[3]}.ipynb"]
    assert {f"pallas-course/{name}" for name in wanted} <= set(names)
    assert not [name for name in names if re.search(r"/\.(venv|site|git/)|__pycache__", name)]
    if 'REPOSITORY = \\"\\"' in lessons()[3].read_text("utf-8"):
        assert download("this notebook").read_bytes() == lessons()[3].read_bytes()


def test_a_stamped_lesson_opens_in_colab(monkeypatch, tmp_path):
    from tools.site import pages

    (stamped := tmp_path / "01.ipynb").write_text(r"REPOSITORY = \"https://github.com/a/b.git@c\"")
    monkeypatch.setattr(pages, "lessons", lambda: [stamped])
    shown = pages.lesson(PAGES[3], lessons()[3].read_text("utf-8"))
    assert f"(https://colab.research.google.com/github/a/b/blob/c/{PAGES[3]}.ipynb)" in shown


@pytest.mark.parametrize("width", [1280, 1920])
def test_nothing_is_cut_off_and_nothing_comes_from_outside(page, site, width):
    page.set_viewport_size({"width": width, "height": 900})
    outside, cut_off = [], {}
    page.on("request", lambda r: r.url.startswith((site, "data:")) or outside.append(r.url))
    for name in PAGES:
        page.goto(f"{site}/{name}.html")
        page.add_style_tag(content=UNWRAP)
        page.evaluate("document.querySelectorAll('article details').forEach(d => d.open = true)")
        cut_off[name] = page.evaluate(CUT_OFF)
        described = page.locator("article img").evaluate_all("all => all.map(img => img.alt)")
        assert all(" " in alt and not alt.endswith(".png") for alt in described), name
        assert not page.locator("article a.download").count(), name
    assert not outside and {name: found for name, found in cut_off.items() if found} == {}


def test_a_phone_can_enlarge_a_picture_and_copy_code(page, site):
    page.set_viewport_size({"width": 375, "height": 700})
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(f"{site}/{PAGES[19]}.html")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.locator("article math").count()
    code = page.locator(".cell_input .highlight", has_text="import pallas_lab as lab")
    code.hover()
    code.locator(".copybtn").click()
    assert "import pallas_lab as lab\n" in page.evaluate("navigator.clipboard.readText()")
    page.locator("article img").first.click()
    page.wait_for_url("**/*.png")


def search(page, site, query):
    page.goto(f"{site}/search.html?q={urllib.parse.quote(query)}")
    page.locator(".search-summary", has_text=re.compile("finished|did not match")).wait_for()
    page.wait_for_load_state("networkidle")
    return page.locator("#search-results li")


def test_a_solution_stays_hidden_until_it_is_asked_for(page, site):
    page.goto(f"{site}/{PAGES[22]}.html")
    solutions, shown = page.locator("details.solution"), page.locator("article").inner_text
    assert solutions.count() == 3 and "Set-up (folded)" in shown()
    assert "add_two_rows" not in shown() and "not attempted" not in shown()
    solutions.nth(1).locator("summary").click()
    assert "add_two_rows" in shown()
    assert search(page, site, "add_two_rows").count() == 0
    found = search(page, site, "four_bit_product").all_inner_texts()
    assert found and "packed_ref" not in "".join(found)


def test_every_real_error_finds_its_own_entry_first(page, site):
    search(page, site, "kernel")
    first = "query => entriesFor(query)[0] ?? {text: ''}"
    said = [(fix, real_errors.message(mistake)) for fix, mistake in real_errors.MISTAKES]
    found = [(fix, text, page.evaluate(first, text)) for fix, text in said]
    assert not [(fix, text[:300], entry) for fix, text, entry in found if fix not in entry["text"]]
    assert not page.evaluate(first, "NotImplementedError: a message that has no entry")["text"]
    every_entry = page.evaluate("ENTRIES.troubles.map(entry => entry.id)")
    assert sorted(every_entry) == sorted({entry["id"] for *_, entry in found})


def opens_at(page, selector):
    page.wait_for_function(
        f"document.querySelector('{selector}').getBoundingClientRect().top < 800"
    )
    return page.locator(selector).first.inner_text()


def test_a_pasted_error_opens_at_its_fix(page, site):
    error = real_errors.message(real_errors.gpu_stores(lambda x: x[...] + x[0].argmax()))
    search(page, site, error).first.locator("a").first.click()
    page.wait_for_url("**/troubleshooting.html*")
    assert "smallest column" in opens_at(page, "tr:target")


def test_a_search_for_a_term_opens_at_that_term(page, site):
    terms = {
        "kv cache": "KV cache",
        "SMs": "SM",
        "__syncthreads()": "barrier",
        "blockIdx": "program",
    }
    for query, term in terms.items():
        search(page, site, query).first.locator("a").first.click()
        page.wait_for_url("**/cheatsheet.html*")
        assert opens_at(page, "tr:target").split("\t")[0].strip() == term
    search(page, site, "paged KV cache").locator(f"a[href^='{PAGES[19]}.html#:~:']").click()
    page.wait_for_function("window.scrollY > 5000")


@pytest.mark.parametrize("width", [1280, 1440])
def test_a_long_lesson_has_its_contents_beside_it(page, site, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"{site}/{PAGES[19]}.html")
    link = page.locator(".bd-sidebar-secondary").get_by_role("link", name="Exercises")
    assert link.is_visible() and link.bounding_box()["x"] + link.bounding_box()["width"] <= width


def test_the_reference_has_every_argument_and_its_source(page, site):
    page.goto(f"{site}/docs/reference.html")
    described = set(page.locator("article .field-list strong").all_inner_texts())
    assert {"record", "mesh", "specs", "seq_dim", "channel_dim", "query_offset"} <= described
    assert {"init", "bank_conflicts"} <= described
    entries = page.locator("article dt[id]").evaluate_all("all => all.map(entry => entry.id)")
    functions = {f"pallas_lab.{name}" for name in lab.__all__ if callable(getattr(lab, name))}
    assert functions | {"pallas_lab.emulation.Unsupported"} <= set(entries)
    page.locator("[id='pallas_lab.emulate'] .viewcode-link").click()
    assert "def emulate(" in page.locator("article").inner_text()


def test_each_name_in_the_labs_table_leads_to_its_entry(page, site):
    page.goto(f"{site}/docs/lab.html")
    names = page.locator("article table").first.locator("td:first-child code")
    links = names.evaluate_all("all => all.map(code => [code.innerText, code.closest('a')?.hash])")
    assert links and all(link == f"#pallas_{name}" for name, link in links)
