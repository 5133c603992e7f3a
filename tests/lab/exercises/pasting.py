"""Paste an answer into its exercise, as a reader does, without waiting for the whole lesson."""

import ast
import contextlib
import io
import symtable

import jax

import pallas_lab as lab
from tools import lessons
from tools.cells import code_cells, run_cell


def revealed(name):
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        lab.reveal(name)
    return shown.getvalue()


def global_names(statement):
    """Those that a statement binds, and those that it or the functions in it use."""
    tables = [symtable.symtable(ast.unparse(statement), "cell", "exec")]
    bound = {s.get_name() for s in tables[0].get_symbols() if s.is_assigned() or s.is_imported()}
    used = set()
    for table in tables:
        tables += table.get_children()
        used |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
    return bound, used


def needed_by(cell, earlier):
    """The statements of earlier cells that give this one its names, in their order."""
    wanted = {name for statement in ast.parse(cell).body for name in global_names(statement)[1]}
    kept = []
    for statement in reversed([s for source in earlier for s in ast.parse(source).body]):
        bound, used = global_names(statement)
        if bound & wanted:
            kept.append(statement)
            wanted = (wanted - bound) | used
    return "\n".join(map(ast.unparse, reversed(kept)))


def with_answer(cell, answer):
    """An exercise's cell, with `answer` over the function of that name. It sets `verdict`."""
    *statements, check = ast.parse(cell).body
    (stub,) = (s for s in statements if getattr(s, "name", "") == ast.parse(answer).body[0].name)
    lines = cell.splitlines()
    lines[check.lineno - 1] = f"verdict = {lines[check.lineno - 1]}"
    lines[stub.lineno - 1 : stub.end_lineno] = answer.strip().splitlines()
    return "\n".join(lines)


def paste(name, answer, **constants):
    """The verdict on `answer`, in a lesson where the reader has changed these constants."""
    (lesson,) = (path for path in lessons() if int(path.name[:2]) == int(name[:-1]))
    _, *cells = code_cells(lesson).values()
    (at,) = (i for i, cell in enumerate(cells) if f'lab.check("{name}"' in cell)
    cell, scope = with_answer(cells[at], answer), {"__name__": "__main__"}
    run_cell("lesson", needed_by(cell, cells[:at]), scope, lesson.parent)
    scope.update(constants)
    run_cell(f"exercise {name}", cell, scope, lesson.parent)
    return scope["verdict"]


def multiply_add(x, y):
    """A right answer to exercise 1a, for tests of the checker itself."""

    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] * y_ref[...] + 1

    return lab.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x, y)
