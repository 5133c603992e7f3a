"""The Sphinx extension: it hands pages to `pages.py`, and finishes what Sphinx has parsed."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docutils import nodes
from hatchling.builders.sdist import SdistBuilder
from latex2mathml.converter import convert
from sphinx import addnodes

from tools import ROOT
from tools.site import pages

_linked_files: set[str] = set()


def _read(_: Any, page: str, source: list[str]) -> None:
    if page == "README":
        source[0] = pages.readme(source[0])
    elif page.startswith("notebooks/"):
        source[0] = pages.lesson(page, source[0])


def _show_linked_files(app: Any, tree: nodes.document) -> None:
    """A link to a file of code leads to a page, where Sphinx would have it downloaded."""
    page = app.env.docname
    for link in list(tree.findall(addnodes.download_reference)):
        file, _ = app.env.relfn2path(link["reftarget"], page)
        _linked_files.add(file)
        address = app.builder.get_relative_uri(page, f"_files/{file}")
        link.replace_self(nodes.reference("", "", *link.children, refuri=address))


def _pages_of_files(app: Any) -> Iterator[tuple[str, dict[str, str], str]]:
    for file in sorted(_linked_files):
        code = app.builder.highlighter.highlight_block((ROOT / file).read_text("utf-8"), "python")
        yield f"_files/{file}", {"title": file, "body": f"<h1>{file}</h1>{code}"}, "page.html"


def _finish_pictures(app: Any, tree: nodes.document) -> None:
    page, images = app.env.docname, list(tree.findall(nodes.image))
    if page.startswith("notebooks/"):
        described = pages.pictures((ROOT / f"{page}.ipynb").read_text("utf-8"))
        for image, description in zip(images, described, strict=True):
            image["alt"] = description
    for image in images:
        image["width"] = "100%"  # Sphinx links a picture that is given a size to its own file.


def _examples_as_code(*arguments: Any) -> None:
    """Our docstrings open with an example, which is only indented."""
    lines = arguments[-1]
    lines[:] = re.sub(r"(?<!:)\n\n(?=    \S)", "\n\n::\n\n", "\n".join(lines), count=1).split("\n")


def _mathml(translator: Any, node: nodes.Element) -> None:
    """Browsers draw MathML themselves, so mathematics needs no script."""
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    markup = convert(node.astext(), display=display)
    spaced = re.sub(r"<mi>\w\w+</mi>", r'\g<0><mspace width="0.17em"/>', markup)  # As after log.
    translator.body.append(spaced)
    raise nodes.SkipNode


def _write_archive(app: Any, error: Exception | None) -> None:
    """The files of a source distribution, which are all that git does not ignore."""
    with zipfile.ZipFile(Path(app.outdir, pages.ARCHIVE), "w", zipfile.ZIP_DEFLATED) as archive:
        for file in SdistBuilder(str(ROOT)).recurse_included_files():
            archive.write(file.path, f"pallas-course/{file.distribution_path}")


def setup(app: Any) -> None:
    app.connect("source-read", _read)
    for finish in (_show_linked_files, _finish_pictures):
        app.connect("doctree-read", finish, priority=400)  # Before Sphinx collects their files.
    app.connect("autodoc-process-docstring", _examples_as_code, priority=400)
    app.connect("html-collect-pages", _pages_of_files)
    app.connect("build-finished", _write_archive)
    app.add_html_math_renderer("mathml", (_mathml, None), (_mathml, None))
