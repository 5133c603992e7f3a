"""The Sphinx settings of `make site`. Its source is the whole repository, read and not run."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tools.site import pages

project = html_title = "Pallas, from hello-world to IndRNN"
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx_copybutton",
    "tools.site.entries",
    "tools.site.extension",
    "tools.site.links",
]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/*.rst", "notebooks/*.ipynb"]
exclude_patterns = [".*"]
smartquotes = False  # They would spoil code that is quoted in prose.

html_theme = "sphinx_book_theme"
html_theme_options: dict[str, object] = {
    "home_page_in_toc": True,
    "navbar_persistent": [],  # The sidebar has a search box already.
    "footer_content_items": [],
}
if (github := pages.on_github()) is not None:
    html_theme_options |= {"repository_url": github.url, "use_repository_button": True}
html_static_path = ["../tools/site/static"]
html_css_files = ["course.css"]
html_math_renderer = "mathml"

nb_execution_mode = "off"
nb_render_markdown_format = "myst"  # The lessons' tables are Markdown outputs.
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

default_role = "code"
napoleon_use_ivar = True
autodoc_typehints = "none"
autodoc_preserve_defaults = True
toc_object_entries_show_parents = "hide"
