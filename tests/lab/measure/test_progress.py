"""Progress bars, as a live notebook shows them."""

import itertools
import re
import types

import jax
import numpy as np
import pytest

import pallas_lab as lab
from pallas_lab.exercises import learning
from pallas_lab.measure import timing
from pallas_lab.show import display

X = np.ones((4, 2), np.float32)


@pytest.fixture
def lines(monkeypatch):
    """For each output of the cell, every text that it has held."""
    outputs = []

    def show(bundle, **options):
        outputs.append(texts := [bundle["text/plain"]])
        return types.SimpleNamespace(update=lambda bundle, raw: texts.append(bundle["text/plain"]))

    monkeypatch.delenv(display.STATIC, raising=False)
    monkeypatch.setattr(display, "in_notebook", lambda: True)
    monkeypatch.setattr(display, "show", show)
    monkeypatch.setattr("tqdm.std.time", itertools.count().__next__)  # Every update is drawn.
    return outputs


@pytest.mark.parametrize(
    ("work", "titles"),
    [
        (lambda: lab.race({"copy": np.copy}, X, seconds=0), ["Compiling", "Timing"]),
        (lambda: lab.autotune(X, X[0] / 2, seconds=0, plot=False), ["Autotuning", "Timing"]),
        (lambda: list(learning.rounds(3, "Epochs")), ["Epochs"]),
    ],
    ids=["race", "autotune", "rounds"],
)
def test_a_bar_moves_and_leaves_nothing(lines, work, titles):
    work()
    for texts, title in zip(lines, titles, strict=True):
        shares = [int(share) for share in re.findall(rf"{title}: +(\d+)%", "\n".join(texts))]
        assert shares == sorted(shares) and shares[0] == 0 and shares[-1] >= 80
        assert texts[-1] == ""


def test_failed_work_leaves_no_bar_either(lines):
    with pytest.raises(ZeroDivisionError), timing.progress(2, "Dividing"):
        raise ZeroDivisionError
    ((*_, bar, last),) = lines
    assert bar.startswith("Dividing") and last == ""


def test_a_lesson_that_is_being_saved_has_no_bar(lines, monkeypatch):
    monkeypatch.setenv(display.STATIC, "1")
    lab.race({"copy": np.copy}, X, seconds=0)
    assert not lines


def test_the_first_call_of_a_second_race_compiles_again():
    traced = []
    contenders = {"double": jax.jit(lambda x: traced.append(x) or 2 * x)}
    for _ in range(2):
        lab.race(contenders, X, seconds=0)
    assert len(traced) == 2
