"""The README and the lessons, as the site shows them."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from pallas_lab.exercises.solutions import solution
from tools import lessons
from tools.stamp import OLD_BADGE

ARCHIVE = "pallas-course.zip"
_NOT_ATTEMPTED = re.compile(r"Exercise \w+ is not attempted yet")
_SOLUTION = """<details class="solution"><summary>Solution</summary>

```{{code-block}} python
:class: no-search

{}```

</details>"""


class Repository(NamedTuple):
    url: str
    branch: str

    def in_colab(self, page: str) -> str:
        name = self.url.removeprefix("https://github.com/")
        return f"https://colab.research.google.com/github/{name}/blob/{self.branch}/{page}.ipynb"


def on_github() -> Repository | None:
    """The repository that `tools.stamp` wrote into the lessons, if it is on GitHub."""
    pattern = r'REPOSITORY = \\"(https://github\.com/[^@\\]+?)(?:\.git)?/?(?:@([^\\]+))?\\"'
    found = re.search(pattern, lessons()[0].read_text("utf-8"))
    return found and Repository(found[1], found[2] or "main")


def _under_the_title(text: str, note: str) -> str:
    """In place of the Colab badge, which is a picture from another site."""
    title, _, rest = OLD_BADGE.sub("", text).partition("\n")
    return f"{title}\n\n```{{note}}\n:class: how-to-run no-search\n\n{note}\n```\n{rest}"


def _download(label: str, address: str) -> str:
    return f'<a href="{address}" download>{label}</a>'


def readme(text: str) -> str:
    """With the table of contents. The manual's pages keep the order of the README's own list."""
    manual = re.findall(r"(?m)^\| \[.*?\]\((\S+)\.(?:md|rst)\) \|", text.partition("## Manual")[2])
    text = text.replace("[solutions](pallas_lab/exercises/solutions.md)", "solutions")
    for caption, names in (("Lessons", ["notebooks/*"]), ("Manual", manual)):
        options = f":caption: {caption}\n:glob:\n:hidden:\n\n"
        text += "\n```{toctree}\n" + options + "\n".join(names) + "\n```\n"
    note = f"To run the course, {_download('download it as a zip', ARCHIVE)}."
    if github := on_github():
        first = github.in_colab(f"notebooks/{lessons()[0].stem}")
        note += f" Or [clone it]({github.url}), or [open lesson 01 in Colab]({first})."
    return _under_the_title(text, note)


def _how_to_run(page: str) -> str:
    course = _download("download the course's zip", f"../{ARCHIVE}")
    at_home = f"{course}, unpack it, run `make lab` there, and open `{page}.ipynb`"
    if github := on_github():
        return f"To run this lesson, [open it in Colab]({github.in_colab(page)}). Or {at_home}."
    notebook = _download("download this notebook", f"../_sources/{page}.ipynb")
    return (
        f"To run this lesson, {at_home}. For Colab, also {notebook} and upload it there. Its first "
        "cell asks for the zip."
    )


def _for_the_site(cell: dict[str, Any]) -> list[dict[str, Any]]:
    """A cell that JupyterLab folds is folded, and an exercise is followed by its solution."""
    source, metadata = "".join(cell["source"]), cell["metadata"]
    if metadata.get("jupyter", {}).get("source_hidden"):
        said = re.match(r"# (.*?)[.:]", source)
        label = said[1] if said else "Code"
        metadata.setdefault("tags", []).append("hide-input")
        metadata["mystnb"] = {"code_prompt_show": f"{label} (folded)", "code_prompt_hide": label}
    exercise = re.search(r'(?m)^lab\.check\("(\w+)"', source) if "outputs" in cell else None
    if not exercise:
        return [cell]
    cell["outputs"] = [out for out in cell["outputs"] if not _NOT_ATTEMPTED.search(str(out))]
    answer = _SOLUTION.format(solution(exercise[1]))
    return [cell, {"cell_type": "markdown", "id": exercise[1], "metadata": {}, "source": answer}]


def lesson(page: str, text: str) -> str:
    notebook = json.loads(text)
    title, *cells = notebook["cells"]
    title["source"] = _under_the_title("".join(title["source"]), _how_to_run(page))
    notebook["cells"] = [title, *(new for cell in cells for new in _for_the_site(cell))]
    return json.dumps(notebook)


def pictures(text: str) -> list[str]:
    """What each of a lesson's pictures shows. Matplotlib's own text says only its size."""
    outputs = (out for cell in json.loads(text)["cells"] for out in cell.get("outputs", ()))
    said = ("".join(o["data"]["text/plain"]) for o in outputs if "image/png" in o.get("data", ()))
    return ["The plot that the code above draws" if s.startswith("<Figure") else s for s in said]
