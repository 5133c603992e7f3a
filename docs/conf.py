"""The Sphinx settings of `make site`. Its source is the whole repository, read and not run."""

import json
from typing import Any

project = html_title = "Pallas, from hello-world to IndRNN"
extensions = ["myst_nb"]
html_theme = "sphinx_book_theme"
html_theme_options = {
    "use_download_button": True,
    "home_page_in_toc": True,
    "navbar_persistent": [],  # The sidebar has a search box already.
}
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "notebooks/*.ipynb", "pallas_lab/exercises/*.md"]
exclude_patterns = [".*"]

nb_execution_mode = "off"
nb_render_markdown_format = "myst"  # The lessons' tables are Markdown outputs.
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

_CONTENTS = """
```{toctree}
:caption: Lessons
:glob:
:hidden:

notebooks/*
pallas_lab/exercises/solutions
```

```{toctree}
:caption: Manual
:glob:
:hidden:

docs/*
CHANGELOG
```
"""


def _adapt(_: Any, name: str, source: list[str]) -> None:
    """Give the README the table of contents, and fold the cells that JupyterLab folds."""
    if name == root_doc:
        source[0] += _CONTENTS
    elif name.startswith("notebooks/"):
        notebook = json.loads(source[0])
        for cell in notebook["cells"]:
            if cell["metadata"].get("jupyter", {}).get("source_hidden"):
                cell["metadata"].setdefault("tags", []).append("hide-input")
        source[0] = json.dumps(notebook)


def setup(app: Any) -> None:
    app.connect("source-read", _adapt)
