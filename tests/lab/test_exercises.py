"""Each solution passes its check, and plausible slips in it do not."""

import inspect
import json
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

import pallas_lab as lab
from pallas_lab import exercises
from tools import lessons

ALL = {name: e for path in lessons() for name, e in exercises.of_lesson(int(path.name[:2])).items()}

# (exercise, what the solution says, what a reader might write, what they must be told)
SLIPS = [
    ("1a", "y_ref[...] + 1", "(y_ref[...] + 1)", "first is at row 0, column 0"),
    ("1a", "x_ref[...] * y_ref[...]", "x_ref * y_ref", "It raised"),
    ("1b", "out_ref[half:] = x_ref[:half]", "pass", r"row 4.*\*\*gap"),
    ("1b", "x_ref.shape[0] // 2", "4", r"float32\[2, 256\]"),
    ("1c", "jnp.sqrt(", "(", "values are wrong"),
    ("1c", "(x.shape[0], 1)", "x.shape", "It raised|should be float32 of shape"),
    ("2a", "- 1 - i", "- i", "out_of_bounds"),
    ("2a", "pl.num_programs(0) - 1", "7", r"float32\[5, 256\]"),
    ("2b", "grid=(len(x) - 1,)", "grid=(len(x),)", "out_of_bounds"),
    ("2b", "x_ref[pl.ds(i + 1, 1)] -", "x_ref[pl.ds(i + 1, 1)] +", "of program 0"),
    ("2c", "(i + j) % 2", "j % 2", r"row 8, column 0.*program \(1, 0\)"),
    ("2c", "pl.ds(128 * j", "pl.ds(j", "race"),
    ("3a", "grid[1] - 1 - j", "128 * (grid[1] - 1 - j)", "block indices"),
    ("3a", "grid[1] - 1 - j", "1 - j", r"float32\[24, 384\]"),
    ("3b", "lambda i, j: (0, j)", "lambda i, j: (i, j)", "`bias_ref`"),
    ("3b", "lambda i, j: (0, j)", "lambda i, j: (0, 0)", r"column 128.*program \(0, 1\)"),
    ("3c", "pl.cdiv(m, 8)", "m // 8", "row 16.*No program writes there"),
    ("3c", "-n % 128", "0", "overhang"),
    ("4a", "(1 - whh) * x_ref", "x_ref", "time step 0, channel"),
    ("4a", "whh * h +", "whh[:, :1] * h +", "time step 1, channel 1"),
    ("4b", "steps - 1 - i", "steps - i", "out_of_bounds"),
    ("4b", "steps - 1 - i", "i", "time step 0"),
    ("4c", "lax.fori_loop(0,", "lax.fori_loop(1,", "channel"),
    ("4c", "-channels % 128", "0", "overhang"),
    ("5a", "max(channels // 4, 128)", "128", r"should end in \(256,\)"),
    ("5a", "max(channels // 4, 128)", "channels // 4", "illegal_block"),
    ("5b", "[x_ref[pl.ds(4 * i + k, 1)] for k in range(4)]", "(x_ref[pl.ds(4 * i + k, 1)] for k in range(4))", "1 at a time"),
    ("5b", "x_ref[pl.ds(4 * i + k", "x_ref[pl.ds(i + k", "time step 4"),
    ("5c", "run(steps - steps % 8, steps % 8, h)", "pass", r"time step 16.*\*\*gap"),
    ("5c", "h = lax.fori_loop", "lax.fori_loop", "time step 16"),
    ("6a", "(2 * i, 0)", "(16 * i, 0)", "out_of_bounds"),
    ("6a", "(2 * i, 0)", "(i, 0)", "row 8.*of program 1"),
    ("6b", "pl.program_id(1) == 0", "pl.program_id(0) == 0", "values are wrong"),
    ("6b", "pl.cdiv(x.shape[1], 128)", "x.shape[1] // 128", "gap"),
    ("6c", "jnp.float32", "jnp.bfloat16", "time step"),
    ("6c", ", mask=inside, other=0.0", "", "overhang"),
    ("7a", "jnp.where(slope <= 0, 0.0, slope)", "slope", "values are wrong"),
    ("7b", "return elementwise(kernel, v, g)", "return elementwise(kernel, v + 0.0, g)", "`add` happens outside"),
    ("7b", "v_ref[...] - 1", "v_ref[...]", "row 0, column 0"),
    ("7c", "constant_values=-1e9", "constant_values=0", r"float32\[11, 5\]"),
    ("7c", "row - row.astype(jnp.int32).max().astype(row.dtype)", "row", "got nan"),
    ("8a", "128 * 4 // x.dtype.itemsize", "128", r"should end in \(256,\)"),
    ("8b", "128 // channels", "1", r"should end in \(8, 5, 16\)"),
    ("8b", "batch // rows", "batch // 8", "gap"),
    ("8c", "-jnp.inf", "0", "time step 0"),
    ("8c", "[x_ref[now] for now in times]", "(x_ref[now] for now in times)", "1 at a time"),
    ("9a", "(1 - h_ref[now] ** 2)", "(1 - jnp.tanh(h_ref[now]) ** 2)", "time step 0"),
    ("9b", "whh * lax.fori_loop", "lax.fori_loop", "values are wrong"),
    ("9c", "launch(g, True)", "launch(g, False)", "time step 0"),
    ("9c", "(launch(x, False), None)", "(x, None)", "time step 0"),
    ("10a", "jnp.where(whh < -bound, -bound, whh)", "whh", "time step"),
    ("10b", "t < lengths", "t <= lengths", "got nan"),
    ("10b", "jnp.where(t < lengths, new, h)", "jnp.where(t < lengths, new, 0.0)", "got 0"),
    ("10c", "w_ref[1:2]", "w_ref[0:1]", "time step 0"),
    ("11a", "v - spikes", "v * (1 - spikes)", "neuron"),
    ("11b", "DECAY * a + spikes", "DECAY * (a + spikes)", "time step 1"),
    ("11c", "word | (fired.astype(jnp.int32) << t)", "2 * word + fired", "neuron"),
    ("12a", "(tiles - 1 - i, j)", "(i, j)", "time step 0"),
    ("12b", "pl.program_id(1) == 0", "pl.program_id(1) >= 0", "time step 8"),
    ("12b", "pl.program_id(1) == 0", "pl.program_id(0) == 0", "values are wrong"),
    ("12c", "load(i).wait()", "pass", "values are wrong|It raised"),
    ("13a", "x_ref[pl.ds(t, 1)] + whh * b", "x_ref[pl.ds(t, 1)] + b", "chunk 0"),
    ("13b", "start_ref[...]", "jnp.zeros_like(start_ref)", "chunk 0"),
    ("13c", "jnp.full((1, 128), -jnp.inf, jnp.float32)", "jnp.zeros((1, 128))", "time step"),
    ("14a", 'jax.P(None, None, "all")', 'jax.P(None, "all", None)', "It raised|time step"),
    ("14b", 'lax.psum(mine, "all")', "mine", "values are wrong"),
    ("14c", "(i, i + 1)", "(i + 1, i)", "time step 0"),
    ("15a", "(columns < 4) | ", "", "query"),
    ("15b", "total * jnp.exp(most - new)", "total", "row"),
    ("15c", "jnp.minimum(j, last)", "j", "load only"),
    ("15c", "jnp.where(inside, x_ref[...], 0.0)", "x_ref[...]", "values are wrong"),
    ("16a", "order_ref[i], 0", "8 * order_ref[i], 0", "out_of_bounds"),
    ("16b", "lambda i, order_ref: (order_ref[i], 0)", "lambda i, order_ref: (order_ref[0], 0)", "gap"),
    ("16c", "(experts_ref[i], 0, 0)", "(0, 0, 0)", "row"),
]  # fmt: skip


@pytest.mark.parametrize("name", ALL)
def test_solution_passes_and_can_be_revealed(name, capsys):
    verdict = lab.check(name, ALL[name].solution)
    assert verdict.status == "passed", verdict
    lab.reveal(name)
    assert capsys.readouterr().out.startswith("def ")


@pytest.mark.once
@pytest.mark.parametrize(("name", "right", "wrong", "told"), SLIPS)
def test_a_slip_is_caught_and_located(name, right, wrong, told):
    written = ALL[name].shown or ALL[name].solution
    function = inspect.getsource(written)
    assert right in function
    source = Path(inspect.getfile(written)).read_text("utf-8").replace(function, function.replace(right, wrong))
    exec(source, scope := {})
    verdict = lab.check(name, scope["EXERCISES"][name].solution)
    assert verdict.status == "failed"
    assert re.search(told, verdict.message, re.DOTALL), verdict
    assert verdict.picture or re.search("It raised|outside the kernel", verdict.message)


def test_every_exercise_has_slips():
    assert {slip[0] for slip in SLIPS} == set(ALL)


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (lambda x, y: jnp.asarray(x) * y + 1, "does not come from a Pallas kernel"),
        (lambda x, y: (ALL["1a"].solution(x, y), x * y + 1)[1], "does not come from a Pallas"),
        (lambda x, y: ALL["1a"].solution(x * y, jnp.ones_like(y)), "`mul` happens outside"),
        (lambda x, y: None, "does not come from a Pallas kernel"),
    ],
)
def test_a_kernel_must_do_the_work(answer, told):
    verdict = lab.check("1a", answer)
    assert verdict.status == "failed" and told in verdict.message


def test_unattempted_and_unknown():
    assert lab.check("1a", lambda x, y: lab.todo()).status == "not attempted"
    for name in ("1z", "99a", "one", 1):
        with pytest.raises(ValueError, match="name must be an exercise such as '1a'"):
            lab.check(name, jnp.add)


@pytest.mark.parametrize("path", lessons(), ids=lambda path: path.stem)
def test_the_lesson_sets_each_exercise_with_hints_and_a_stub(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    texts = ["".join(cell["source"]) for cell in cells]
    names = list(exercises.of_lesson(int(path.name[:2])))
    assert len(names) >= 3
    for name in names:
        (at,) = (i for i, text in enumerate(texts) if f'lab.check("{name}"' in text)
        assert f"### {name}." in texts[at - 1] and texts[at - 1].count("<details>") >= 2
        assert "not attempted" in json.dumps(cells[at]["outputs"])
