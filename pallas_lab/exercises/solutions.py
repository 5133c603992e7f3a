"""The solutions in `solutions.md`, which are text to paste into a lesson."""

import re
from pathlib import Path

PAGE = Path(__file__).with_suffix(".md")


def solution(name: str) -> str:
    (code,) = re.findall(rf"(?s)### {name}\..*?```python\n(.*?)```", PAGE.read_text("utf-8"))
    return code
