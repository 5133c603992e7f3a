"""Solve the adding problem at T = 1000 with lesson 10's own cells, and record the run."""

from __future__ import annotations

import argparse
import json
import time
from typing import Any

import jax

from pallas_lab.exercises.learning import ADDING_RECORD
from tools import ROOT
from tools.cells import run_lesson

LESSON = ROOT / "notebooks/10_training.ipynb"


def run(length: int, updates: int) -> dict[str, Any]:
    scope = run_lesson(LESSON, tag="adding")
    start, model = time.perf_counter(), scope["adder"](length)
    model, losses = scope["train"](model, scope["indrnn"], length, updates)
    return {
        "device": scope["device"].name,
        "jax": jax.__version__,
        "length": length,
        "updates": updates,
        "seconds": round(time.perf_counter() - start),
        "held_out": float(f"{scope['held_out'](model, scope['indrnn'], length):.3g}"),
        "losses": [float(f"{loss:.3g}") for loss in losses],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.adding_run", description=__doc__)
    parser.add_argument("--updates", type=int, default=8000, help="a multiple of 100")
    updates = parser.parse_args().updates
    if updates < 100 or updates % 100:
        parser.error(f"--updates must be a positive multiple of 100, got {updates}")
    record = run(1000, updates)
    ADDING_RECORD.write_text(json.dumps(record) + "\n")
    print(f"Held-out MSE {record['held_out']} in {record['seconds']} s. Saved {ADDING_RECORD}")


if __name__ == "__main__":
    main()
