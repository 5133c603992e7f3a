"""Change a lesson as its reader would, and run it in a real Jupyter kernel."""

import os

import nbformat
from nbclient import NotebookClient

from pallas_lab.show import display
from tools import lessons

NO_COMPILERS = {"PALLAS_LAB_COMPILERS": "", "JAX_PLATFORMS": "cpu"}


def run_edited(number, edits, then="", **variables):
    """All that the lesson shows as text. `then` is a last cell, and None unsets a variable."""
    path = lessons()[number - 1]
    notebook = nbformat.read(path, as_version=4)
    for old, new in edits.items():
        (cell,) = (c for c in notebook.cells if c.cell_type == "code" and old in c.source)
        cell.source = cell.source.replace(old, new, 1)
    notebook.cells.append(nbformat.v4.new_code_cell(then))
    environment = os.environ | {display.STATIC: "1", "JAX_NUM_CPU_DEVICES": None} | variables
    client = NotebookClient(notebook, resources={"metadata": {"path": path.parent}})
    client.execute(env={name: value for name, value in environment.items() if value is not None})
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return "\n".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)
