"""The table rows that `search.js` can lead to: error messages, and the glossary's terms."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from docutils import nodes

TROUBLESHOOTING, GLOSSARY = "docs/troubleshooting", "docs/cheatsheet"
_MESSAGES = (
    "The message says",
    "What it raises today",
)  # The headings of such tables' first columns.
_entries: dict[str, list[dict[str, Any]]] = {"troubles": [], "terms": []}


def _rows(tree: nodes.document, headings: tuple[str, ...]) -> Iterator[nodes.row]:
    for table in tree.findall(nodes.table):
        header, *rows = table.findall(nodes.row)
        if header.children[0].astext() in headings:
            yield from rows


def _add(kind: str, page: str, row: nodes.row, name: str, **fields: Any) -> None:
    row["ids"].append(nodes.make_id(name)[:60])
    _entries[kind].append({"page": page, "id": row["ids"][0], **fields})


def _collect(app: Any, tree: nodes.document) -> None:
    page = app.env.docname
    if page == TROUBLESHOOTING:
        for row in _rows(tree, _MESSAGES):
            message, _, fix = (cell.astext() for cell in row.children)
            quoted = [words.astext() for words in row.children[0].findall(nodes.literal)]
            title = f"Troubleshooting: {message}"
            _add("troubles", page, row, message, title=title, text=fix, quoted=quoted)
    if page == GLOSSARY:
        for row in _rows(tree, ("Term",)):
            term, meaning, *elsewhere, _ = (cell.astext() for cell in row.children)
            said = {"title": f"Glossary: {term}", "text": meaning}
            synonyms = [x for cell in elsewhere for x in cell.split(", ") if x not in ("", "same")]
            _add(
                "terms",
                page,
                row,
                f"term {term}",
                **said,
                names=term.split(", "),
                synonyms=synonyms,
            )


def _add_search(app: Any, page: str, *_: Any) -> None:
    if page == "search":
        app.add_js_file(None, body=f"const ENTRIES = {json.dumps(_entries)};")
        app.add_js_file("search.js")


def setup(app: Any) -> None:
    app.connect("doctree-read", _collect)
    app.connect("html-page-context", _add_search)
