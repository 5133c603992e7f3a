"""Progress bars, as a live notebook shows them."""

import numpy as np
import pytest

import pallas_lab as lab
from pallas_lab import display, learning, timing

pytestmark = pytest.mark.once


@pytest.fixture
def bars(monkeypatch):
    pytest.importorskip("ipywidgets")
    from tqdm import auto, notebook

    shown = []

    def recorded(**options):
        bar = notebook.tqdm(display=False, **options)
        shown.append(bar.container)
        return bar

    monkeypatch.delenv(display.STATIC, raising=False)
    monkeypatch.setattr(display, "in_notebook", lambda: True)
    monkeypatch.setattr(auto, "tqdm", recorded)
    return shown


@pytest.mark.parametrize(
    "work",
    [
        lambda x: lab.race({"copy": np.copy}, x, seconds=0),
        lambda x: lab.autotune(x, x[0] / 2, seconds=0, plot=False),
        lambda x: list(learning.rounds(3, "Epochs")),
    ],
    ids=["race", "autotune", "rounds"],
)
def test_finished_work_leaves_no_bar(bars, work):
    work(np.ones((4, 2), np.float32))
    (bar,) = bars
    assert bar.comm is None


def test_failed_work_leaves_a_red_bar(bars):
    with pytest.raises(ZeroDivisionError), timing.progress(2, "Dividing"):
        raise ZeroDivisionError
    (bar,) = bars
    assert bar.comm is not None
    assert bar.children[1].bar_style == "danger"
