"""Links a public name to its entry in the reference, where a section first mentions it as code."""

from __future__ import annotations

import functools
import re
from typing import Any

from docutils import nodes
from sphinx import addnodes

from tools import ROOT

REFERENCE = "docs/reference"
_AMBIGUOUS = {"race", "pallas_call", "mma"}  # Without `lab.`, these may mean something else.


@functools.cache
def _full_names() -> dict[str, str]:
    """The name of each entry, under each way in which the course writes it."""
    text = (ROOT / f"{REFERENCE}.rst").read_text("utf-8")
    names: dict[str, str] = {}
    for full in re.findall(r"(?m)^\.\. auto\w+:: (\S+)", text):
        short = full.partition(".")[2]
        names |= dict.fromkeys({full, full.removeprefix("pallas_"), short} - _AMBIGUOUS, full)
    return names


def _link(app: Any, tree: nodes.document) -> None:
    if app.env.docname == REFERENCE:
        return
    linked: set[str] = set()
    for node in list(tree.findall(lambda n: isinstance(n, nodes.section | nodes.literal))):
        if isinstance(node, nodes.section):
            linked = set()
            continue
        full = _full_names().get(node.astext().partition("(")[0])
        is_taken = isinstance(node.parent, nodes.title | nodes.reference | nodes.inline)
        if full and full not in linked and not is_taken:
            linked.add(full)
            link = addnodes.pending_xref(
                refdomain="py", reftype="obj", reftarget=full, refwarn=True
            )
            node.parent.replace(node, link)
            link += node


def setup(app: Any) -> None:
    app.connect("doctree-read", _link)
