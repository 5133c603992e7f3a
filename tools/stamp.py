"""Write the course's git URL into every set-up cell, with Colab badges if it is on GitHub."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path

from tools import ROOT, lessons

BADGE = "[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]"
OLD_BADGE = re.compile(rf"\n\n{re.escape(BADGE)}\(\S+\)")


def _with_badge(text: str, url: str, branch: str, lesson: Path) -> str:
    """Put the badge, if any, under the title."""
    title, newline, rest = OLD_BADGE.sub("", text).partition("\n")
    if github := re.fullmatch(r"https://github\.com/([^/]+/[^/]+?)(\.git)?/?", url):
        link = f"https://colab.research.google.com/github/{github[1]}/blob/{branch}"
        title += f"\n\n{BADGE}({link}/notebooks/{lesson.name})"
    return title + newline + rest


def stamp(url: str, branch: str | None = None, root: Path = ROOT) -> None:
    if not re.fullmatch(r"(https|file)://[\w.~%+:/-]+", url):
        raise ValueError(f"the URL must look like https://host/owner/name, got {url!r}")
    if branch and not re.fullmatch(r"[\w./-]+", branch):
        raise ValueError(f"{branch!r} is not the name of a branch")
    assignment = f'REPOSITORY = "{url}@{branch}"' if branch else f'REPOSITORY = "{url}"'
    changes = {}
    for path in lessons(root):
        notebook = json.loads(path.read_text("utf-8"))
        title, *cells = notebook["cells"]
        setup = next(cell for cell in cells if cell["cell_type"] == "code")
        code, count = re.subn(r'(?m)^REPOSITORY = ".*"$', assignment, "".join(setup["source"]))
        if count != 1:
            raise ValueError(f"{path} has no set-up cell")
        setup["source"] = code.splitlines(keepends=True)
        text = _with_badge("".join(title["source"]), url, branch or "main", path)
        title["source"] = text.splitlines(keepends=True)
        changes[path] = json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
    readme = root / "README.md"
    changes[readme] = _with_badge(
        readme.read_text("utf-8"), url, branch or "main", lessons(root)[0]
    )
    for path, text in changes.items():  # Nothing is written until everything has been read.
        path.write_text(text, "utf-8", newline="\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.stamp", description=__doc__)
    parser.add_argument("url", help="the repository, as given to git clone")
    parser.add_argument("--branch", help="if it is not main")
    options = parser.parse_args()
    try:
        stamp(options.url, options.branch)
    except ValueError as error:
        parser.error(str(error))
    print(f"Stamped {options.url} into {len(lessons())} lessons.")


if __name__ == "__main__":
    main()
