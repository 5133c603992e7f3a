"""What the lessons say of their records. A reader may edit a kernel, so no cell asserts these."""

import json
import re

from pallas_lab.compilers import jobs, reports
from tools import lessons


def record(name):
    return json.loads((jobs.RECORDS / f"{name}.json").read_text())


def test_lesson_05_loading_ahead_puts_loads_in_flight():
    _, first, tuned = reports.parse(record("05-ahead")).values()
    assert tuned.loads_in_flight >= 4 * first.loads_in_flight and not tuned.spilled_bytes


def test_lesson_08_each_rung_changes_its_own_figure():
    _, coalesced, ahead, unfenced, vectors, *_ = ladder = reports.parse(
        record("08-ladder")
    ).values()
    assert ahead.loads_in_flight >= 8 * coalesced.loads_in_flight
    assert ahead.barriers > unfenced.barriers == 0
    assert vectors.load_bits > unfenced.load_bits
    assert [bool(rung.spilled_bytes) for rung in ladder] == [False] * 6 + [True]


def test_lesson_18_a_t4_lacks_the_maximum_and_a_reduction_is_five_shuffles():
    refused, accepted = reports.parse(record("18-max")).values()
    assert ".NaN" in refused.refusal and accepted.instructions["SHFL"] == 2 * 5


def test_lesson_19_the_swizzled_rung_loads_each_number_once():
    (launch,) = record("19-swizzled-run")["launches"]
    assert all(array["moved"] == array["needed"] for array in launch["arrays"].values())


def test_lesson_20_memory_visits_and_banks():
    memory = {n: r.scratch_bytes / 2**20 for n, r in reports.parse(record("20-memory")).items()}
    assert memory["pallas 32768"] < 1 < 4096 <= memory["XLA 32768"]
    launches = [record(f"20-run-{n}")["launches"][0] for n in range(3)]
    keys = [list(launch["arrays"].values())[1] for launch in launches]
    assert [k["moved"] / k["needed"] for k in keys] == [64 / 8, 36 / 8, 15 / 8]
    assert not any(launch["bank_conflicts"] for launch in launches)


def test_lesson_22_both_models_compile():
    assert not any(report.refusal for report in reports.parse(record("22-step")).values())


def test_lesson_10_the_rival_does_not_learn_to_add():
    (error,) = re.findall(r"tanh RNN (\d\.\d+)", lessons()[9].read_text("utf-8"))
    assert float(error) > 0.1
