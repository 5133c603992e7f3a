"""Halve and double every setting of every lesson, in a real Jupyter kernel.

A setting is a top-level name in capitals, whose value is written as numbers or picked by device.
The lesson must then run to its end, or stop at a sentence that names the setting.
"""

import ast
import re

import pytest
from nbclient.exceptions import CellExecutionError

from tests.course.editing import NO_COMPILERS, run_edited
from tools import lessons
from tools.cells import code_cells

SCALED = """(lambda f, x: tuple(map(f, x)) if isinstance(x, tuple) else f(x))(
    lambda x: max(int(x * {factor}), 1) if isinstance(x, int) else x * {factor}, {name})"""


def is_a_number(node):
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) == "device.pick"
    if isinstance(node, ast.BinOp):
        return is_a_number(node.left) and is_a_number(node.right)
    if isinstance(node, ast.Tuple):
        return all(map(is_a_number, node.elts))
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def settings(lesson):
    """Each setting's name, and the statement that sets it."""
    found = {}
    for source in code_cells(lesson).values():
        for statement in (s for s in ast.parse(source).body if isinstance(s, ast.Assign)):
            target, value = statement.targets[0], statement.value
            names = getattr(target, "elts", [target])
            values = value.elts if len(names) > 1 and isinstance(value, ast.Tuple) else None
            for name, each in zip(names, values or [value] * len(names), strict=True):
                if getattr(name, "id", "").isupper() and is_a_number(each):
                    found[name.id] = ast.get_source_segment(source, statement)
    return found


def blamed(lesson, factors):
    """Run with these settings scaled. Give those that it stops to complain of, if it stops."""
    edits = {}
    for name, factor in factors.items():
        statement = settings(lesson)[name]
        again = f"\n{name} = {SCALED.format(name=name, factor=factor)}"
        edits[statement] = edits.get(statement, statement) + again
    try:
        run_edited(int(lesson.name[:2]), edits, **NO_COMPILERS)
    except CellExecutionError as error:
        named = [name for name in factors if re.search(rf"\b{name}\b", error.evalue)]
        assert error.ename in ("AssertionError", "ValueError") and named, f"{factors}: {error}"
        return named
    return []


@pytest.mark.full
@pytest.mark.parametrize("first", [0.5, 2])
@pytest.mark.parametrize("lesson", lessons(), ids=lambda path: path.stem)
def test_every_setting_can_be_halved_and_doubled(lesson, first):
    """The settings share a run. Neighbours go opposite ways, so that their ratio changes too."""
    factors = {name: 1 / first if i % 2 else first for i, name in enumerate(settings(lesson))}
    while factors and (named := blamed(lesson, factors)):
        together = {name: factors.pop(name) for name in named}
        for name in named if len(named) > 1 else ():  # Alone, each might have got further.
            blamed(lesson, {name: together[name]})


@pytest.mark.parametrize("lesson", lessons(), ids=lambda path: path.stem)
def test_a_lesson_has_settings_and_names_each_once(lesson):
    assigned = [
        name.id
        for source in code_cells(lesson).values()
        for statement in ast.parse(source).body
        for name in ast.walk(statement)
        if isinstance(statement, ast.Assign) and isinstance(getattr(name, "ctx", None), ast.Store)
        if isinstance(name, ast.Name)
    ]
    assert settings(lesson) and all(assigned.count(name) == 1 for name in settings(lesson))
