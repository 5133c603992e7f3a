"""A JAX that has moved something private is not the reader's fault."""

import jax
import pytest
from jax._src.pallas import core

import pallas_lab as lab
from pallas_lab.diagnosis.analysis import launches
from pallas_lab.exercises import judging
from pallas_scan import compat
from tests.lab.exercises.pasting import multiply_add, paste, revealed


@pytest.fixture
def newer(monkeypatch):
    monkeypatch.setattr(compat, "NEWEST_KNOWN", (0, 9))


@pytest.fixture
def renamed_field(monkeypatch):
    monkeypatch.setattr(launches, "_pallas_call", lambda equation: equation.params["renamed"])


@pytest.mark.each_jax
def test_a_private_name_that_has_gone_is_named(monkeypatch):
    private = compat._private
    monkeypatch.setattr(compat, "_private", lambda module, name: private(module, f"{name}_2"))
    verdict = lab.check("1a", multiply_add)
    assert verdict.status == "unchecked"
    assert "newer than the course knows" in verdict.message and core.__name__ in verdict.message


@pytest.mark.usefixtures("newer", "renamed_field")
def test_every_instrument_blames_a_newer_jax_for_a_field_that_has_gone():
    assert lab.check("1a", multiply_add).status == "unchecked"
    x = jax.ShapeDtypeStruct((8, 128), "float32")
    for instrument in (lab.diagnose, lab.show_blocks):
        with pytest.raises(RuntimeError, match="newer than the course knows"):
            instrument(multiply_add, x, x)


@pytest.mark.usefixtures("newer")
def test_a_check_that_the_solution_fails_blames_nobody(monkeypatch):
    monkeypatch.setattr(judging, "why_not_a_kernel", lambda *_: "It launches no kernel.")
    assert paste("1a", revealed("1a")).status == "unchecked"


@pytest.mark.usefixtures("newer")
@pytest.mark.parametrize(
    ("name", "right", "wrong"),  # The check gets the function itself, a lambda and a partial.
    [("1a", "+ 1", "+ 2"), ("4a", "(1 - whh) * ", ""), ("7a", "1 - ", "2 - ")],
)
def test_a_newer_jax_that_works_still_tells_right_from_wrong(name, right, wrong):
    assert paste(name, revealed(name)).status == "passed"
    verdict = paste(name, revealed(name).replace(right, wrong))
    assert verdict.status == "failed" and "newer than the course knows" in verdict.message


@pytest.mark.usefixtures("newer")
def test_a_wrong_answer_under_a_name_of_its_own_is_still_wrong():
    assert lab.check("1a", lambda x, y: multiply_add(x, x)).status == "failed"
