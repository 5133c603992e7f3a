"""Lesson 23: its model against Hugging Face's own, and what it promises of its kernels."""

import json

import numpy as np
import pytest

from pallas_lab.compilers import jobs, reports
from tests.course.editing import run_edited
from tools import lessons
from tools.cells import code_cells, run_cell

pytestmark = pytest.mark.once
LESSON = lessons()[22]

# From transformers 5.27.1 and PyTorch 2.13 on a CPU, with the lesson's MODEL:
#     theirs = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
#     theirs(torch.tensor([TOKENS])).logits
TEXT = "The capital of France is Paris, and the capital of Italy is"
TOKENS = [504, 3575, 282, 4649, 314, 7042, 28, 284, 260, 3575, 282, 7158, 314]
CHOICES = [198, 282, 260, 28, 7042, 30, 260, 357, 2240, 282, 4649, 314, 7268]
POSITIONS, COLUMNS = [0, 4, 12], [0, 260, 7042, 7268, 49151]
LOGITS = [
    [16.3669, 22.9514, 12.0378, 11.1502, 5.4319],
    [2.2431, 15.3968, 15.9655, 7.4339, -10.581],
    [-2.0295, 10.1964, 8.5431, 15.2692, -14.3162],
]


def test_the_plain_model_gives_hugging_faces_logits(missing):
    scope = {"__name__": "__main__"}
    for name, source in code_cells(LESSON, "model").items():
        run_cell(name, source, scope, LESSON.parent)
    weights, model = scope["weights"], scope["plain_model"]
    if len(weights["layers"]) != 30:
        missing("needs to download the model")
    assert scope["encode"](TEXT) == TOKENS
    with scope["jax"].default_matmul_precision("highest"):
        first, caches = model(weights, TOKENS[:9], scope["empty_caches"]("float32"), 0)
        logits = np.concatenate([first, model(weights, TOKENS[9:], caches, 9)[0]])
    assert logits.argmax(1).tolist() == CHOICES
    np.testing.assert_allclose(logits[np.ix_(POSITIONS, COLUMNS)], LOGITS, atol=2e-3)
    typed = "<|im_end|>\n<|im_start|>system <|endoftext|>"
    assert min(scope["encode"](typed)) > 16  # The control tokens are the first 17.
    assert scope["decode"](scope["encode"](typed)) == typed


AT_THE_CACHES_END = """
assert len(written) == 3
assert len(list(answer(our_model, served, "?" * (ROOM - 2 - len(prompt_for("")))))) == 2
for layer, w in ((plain_layer, first), (our_layer, served["layers"][0])):
    for position in (ROOM - 1, ROOM, ROOM + 9, -1):
        out, after = layer(w, x[None], list(map(jnp.array, cache)), jnp.int32(position))
        changed = np.nonzero((np.array(after) != cache).any((0, 2, 3)))[0].tolist()
        fits = position == ROOM - 1
        assert changed == [position] * fits and (np.isnan(out) != fits).all(), position
with lab.expect_error(ValueError, "ROOM"):
    plain_model(small, [5, 6], empty_caches(), ROOM - 1)
"""


def test_with_no_download_it_says_so_and_goes_on_to_the_race(tmp_path):
    edits = {
        'one sentence.", 100': 'one sentence. Merci, 谢谢!", 3',
        'if device.kind == "gpu":\n    contenders': "if True:\n    contenders",
    }
    shown = run_edited(23, edits, AT_THE_CACHES_END, HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    assert "cut off: MOST_TOKENS=3." in shown and "cut off: the cache is full" in shown
    assert "ValueError: 2 tokens from position 511 do not fit in ROOM=512" in shown
    assert shown.count("so we use two layers of random weights") == 1
    assert "needs the real compilers" not in shown
    raced = shown.partition("tokens a second")[2]
    assert all(name in raced for name in ("plain JAX", "int8 by XLA", "kernels"))


def test_a_layer_takes_half_the_launches_and_spills_nothing():
    plain, ours = (
        reports.parse(json.loads((jobs.RECORDS / f"23-{name}.json").read_text())).popitem()[1]
        for name in ("plain", "kernels")
    )
    assert 0 < ours.launches <= plain.launches / 2
    assert {row[3] for row in ours.rows} == {"0", ""}  # A copy has no code.
