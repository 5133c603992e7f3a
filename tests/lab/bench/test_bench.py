"""The benchmark's bookkeeping. Nothing here asserts a speed."""

import dataclasses
import json
import os
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from indrnn_kernels import indrnn_scan
from pallas_lab import bench, current_device, race, results
from pallas_lab.bench import attention, cases, command, figures, tables
from pallas_lab.measure import profiles
from pallas_lab.results import Timing
from pallas_scan.hardware import DEVICES

FORMAT_1 = Path(__file__).parents[2] / "data/format-1.json"


def a_run(device="Some GPU", **fields):
    timing = Timing(2, 1, 3, 5, 100)
    result = results.Result("scan", results.HEADLINE_SHAPE, "BTC", "jit", "ok", timing=timing)
    fields = {"complete": True, "results": [result]} | fields
    return results.Run(device, "gpu", "2026-01-01", {"jax": "0.11.2"}, **fields)


def only_these(monkeypatch, *fields):
    planned = [
        cases.Heat((1, 4 + i, 3), "BTC", "jit", [cases.Case(*case) for case in field.items()])
        for i, field in enumerate(fields)
    ]
    monkeypatch.setattr(command, "plan", lambda device, quick: planned)
    return planned


def test_quick_run_keeps_every_other_file(tmp_path, capsys):
    kept = [
        results.write(tmp_path / "data", a_run(name)) for name in ("GPU", current_device().name)
    ]
    before = [path.read_bytes() for path in kept]
    assert bench.main(["--quick", "--out", str(tmp_path)]) == 0
    assert [path.read_bytes() for path in kept] == before
    (path,) = tmp_path.glob("data/*.quick.json")
    run = results.read(path)
    assert run.complete and run.versions["jax"] and run.device in capsys.readouterr().out
    assert {(r.layout, r.mode) for r in run.results} == {
        ("BTC", "jit"),
        ("TBC", "jit"),
        ("BTC", "eager"),
        ("BTC", "grad"),
        ("TBC", "grad"),
    }
    assert {r.sweep for r in run.results if r.peak_bytes} == {
        "",
        *cases.SWEEPS,
        cases.GATED,
        cases.SELECTIVE,
        cases.ATTENTION,
        cases.DECODING,
        cases.SPECULATIVE,
    }
    assert "TFLOP/s" in tables.report(run) and "GB/s" in tables.report(run)
    assert {"loop", "scan", "scan unroll=8", "indrnn", "copy"} <= set(run.timings((2, 16, 128)))
    assert run.kind != "cpu" or all(r.device_ms > 0 for r in run.results if r.timing)
    assert (tmp_path / f"{run.stem}.png").stat().st_size > 10_000


def test_a_failing_case_loses_nothing_else(tmp_path, monkeypatch, capsys):
    field = {"wrong": lambda x, whh: x, "broken": lambda x, whh: 1 / 0, "scan": indrnn_scan}
    only_these(monkeypatch, field)
    assert bench.main(["--out", str(tmp_path)]) == 1
    (run,) = results.recorded(tmp_path / "data")
    assert [r.status for r in run.results] == ["failed", "failed", "ok"]
    printed = capsys.readouterr().out
    assert "wrong is wrong at" in printed and "ZeroDivisionError" in printed
    assert (tmp_path / f"{run.stem}.png").exists()


def test_an_interruption_keeps_what_was_measured_and_the_last_full_run(tmp_path, monkeypatch):
    def interrupt(x, whh):
        raise KeyboardInterrupt

    earlier = results.write(tmp_path / "data", a_run(current_device().name))
    only_these(monkeypatch, {"scan": indrnn_scan}, {"stop": interrupt})
    assert bench.main(["--out", str(tmp_path)]) == 130
    partial = results.read(earlier.with_suffix(".partial.json"))
    assert [(r.status, r.note) for r in partial.results] == [("ok", ""), ("skipped", "interrupted")]
    assert results.recorded(tmp_path / "data") == [a_run(current_device().name)]


def test_a_shape_runs_alone_and_is_saved_apart(tmp_path, capsys):
    assert command.main(["--quick", "--shape", "2,5,130", "--out", str(tmp_path)]) == 0
    (run,) = results.recorded(tmp_path / "shapes/2x5x130")
    assert {(r.shape, r.status) for r in run.results} == {((2, 5, 130), "ok")}
    assert not list((tmp_path / "data").iterdir())
    with pytest.raises(SystemExit):
        command.main(["--shape", "1000x1000"])
    assert "such as 1,1000,1000" in capsys.readouterr().err


def test_out_must_be_a_folder(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit):
        bench.main(["--quick", "--out", str(tmp_path / "file")])
    assert "--out must be a folder" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["", "data"])
def test_a_read_only_folder_is_refused_before_measuring(tmp_path, monkeypatch, capsys, name):
    (tmp_path / "data").mkdir()
    (locked := tmp_path / name).chmod(0o555)
    if os.access(locked, os.W_OK):  # As root, and on Windows, the mode does not bind.
        real = tempfile.TemporaryFile

        def refusing(dir):
            if dir == locked:
                raise PermissionError(13, "Permission denied")
            return real(dir=dir)

        monkeypatch.setattr(tempfile, "TemporaryFile", refusing)
    monkeypatch.setattr(command, "run_heat", lambda *_: pytest.fail("It began to measure."))
    with pytest.raises(SystemExit):
        bench.main(["--quick", "--out", str(tmp_path)])
    locked.chmod(0o755)
    assert f"{locked}: Permission denied" in capsys.readouterr().err


def test_a_case_is_checked_by_its_field_and_not_its_name(tmp_path, monkeypatch):
    (heat,) = only_these(monkeypatch, {"copy": cases.FLOOR.f})
    heat.cases.append(dataclasses.replace(cases.FLOOR, name="floor"))
    assert bench.main(["--quick", "--out", str(tmp_path)]) == 1
    (run,) = results.recorded(tmp_path / "data")
    assert [(r.name, r.status) for r in run.results] == [("copy", "failed"), ("floor", "ok")]


def run_part(out, part):
    return bench.main(["--quick", "--out", str(out), "--part", part])


def test_parts_in_any_order_add_up_to_one_complete_run(tmp_path, monkeypatch, capsys):
    planned = only_these(monkeypatch, *[{"scan": indrnn_scan}] * 4)
    assert [run_part(tmp_path, part) for part in ("3/3", "1/3", "1/3")] == [0, 0, 0]
    assert results.recorded(tmp_path / "data") == []
    assert "versions: 2/3." in capsys.readouterr().out
    assert run_part(tmp_path, "2/3") == 0
    (run,) = results.recorded(tmp_path / "data")
    assert run.complete and [r.shape for r in run.results] == [heat.shape for heat in planned]
    assert {path.name for path in tmp_path.iterdir()} == {"data", f"{run.stem}.png"}


def test_an_interrupted_part_and_one_from_another_jax_do_not_count(tmp_path, monkeypatch, capsys):
    def interrupt(x, whh):
        raise KeyboardInterrupt

    only_these(monkeypatch, {"stop": interrupt}, {"scan": indrnn_scan}, {"scan": indrnn_scan})
    assert run_part(tmp_path, "1/3") == 130
    with monkeypatch.context() as patch:
        patch.setattr("jax.__version__", "0.1")
        assert run_part(tmp_path, "2/3") == 0
    capsys.readouterr()
    assert run_part(tmp_path, "3/3") == 0
    assert "versions: 1/3, 2/3." in capsys.readouterr().out
    assert results.recorded(tmp_path / "data") == []


@pytest.mark.parametrize("part", ["0/2", "3/2", "1", "a/b", "1/2/3"])
def test_a_bad_part_is_refused(tmp_path, capsys, part):
    with pytest.raises(SystemExit):
        run_part(tmp_path, part)
    assert f"such as 2/4, got {part!r}" in capsys.readouterr().err


@pytest.mark.parametrize(("busy", "shown"), [(0.25, "0.25"), (None, "unknown")])
def test_time_on_the_device_is_stored_and_reported(tmp_path, monkeypatch, capsys, busy, shown):
    (heat,) = only_these(monkeypatch, {})
    heat.cases.extend([cases.BASELINE, cases.TUNED, cases.FLOOR])
    monkeypatch.setattr(profiles, "device_ms", lambda *_, **__: busy)
    assert bench.main(["--quick", "--out", str(tmp_path)]) == 0
    (run,) = results.recorded(tmp_path / "data")
    assert [r.device_ms for r in run.results] == [busy] * 3
    assert f"{shown} / {shown} / {shown}" in capsys.readouterr().out


def test_the_tables_on_a_case_worked_by_hand():
    def result(name, shape, ms, mode="jit"):
        return results.Result(name, shape, "BTC", mode, "ok", timing=Timing(ms, ms, ms, 5, ms))

    times = {(1, 2, 3): (8, 4, 1), (4, 5, 6): (16, 2, 1), cases.BANDWIDTH_SHAPE: (99, 1, 1)}
    rows = [
        result(name, shape, ms)
        for shape, three in times.items()
        for name, ms in zip(("scan", "indrnn", "copy"), three, strict=True)
    ]
    run, lacking = a_run(results=rows), a_run("Other", results=rows[3:6])
    table = " ".join(tables.tables([run, lacking]).split())
    assert "| Some GPU | (1, 2, 3) | 8 / 4 / 1 | 2.00× | 25% |" in table
    assert "| Other | (1, 2, 3)" not in table
    assert "| Some GPU | Geometric mean | | 4.00× |" in table
    assert "| Other | Geometric mean | | 8.00× |" in table


def test_the_gated_table_on_a_case_worked_by_hand():
    times = {"scan": 12, "associative_scan": 20, "fused_scan": 3, "copy": 1}
    rows = [
        results.Result(
            name,
            (1, 2, 3),
            "TBC",
            "jit",
            "ok",
            "",
            Timing(ms, ms, ms, 5, 503),
            0,
            7 * 10**6,
            "gated",
        )
        for name, ms in times.items()
    ]
    table = " ".join(tables.report(a_run(results=rows)).split())
    assert "| (1, 2, 3) | 12 / 20 / 3 / 1 | 4.00× | 50% | 7 | 0.50 |" in table


def test_redrawing_measures_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "run_heat", lambda *_: pytest.fail("It began to measure."))
    with pytest.raises(SystemExit):
        bench.main(["--redraw", "--out", str(tmp_path)])
    assert "holds no complete run" in capsys.readouterr().err
    run = results.read(FORMAT_1.with_stem("format-1-without-sweeps"))
    results.write(tmp_path / "data", run)
    assert bench.main(["--redraw", "--out", str(tmp_path)]) == 0
    assert {path.name for path in tmp_path.glob("*.png")} == {f"{run.stem}.png"}
    assert run.device in capsys.readouterr().out


def test_devices_with_alike_names_do_not_share_a_file(tmp_path):
    for name in ("GPU A", "gpu-a", "GPU A"):
        results.write(tmp_path, a_run(name))
    assert [run.device for run in results.recorded(tmp_path)] == ["GPU A", "gpu-a"]
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace('"format": 1', '"format": 99'),
        lambda text: text.replace('"device"', '"devise"'),
        lambda text: text.replace('"median": 2', '"median": "2"'),
        lambda text: text.replace('"median": 2', '"median": NaN'),
        lambda text: text.replace("[1, 1000, 1000]", "7"),
        lambda text: text.replace('"peak_bytes": null', '"peak_bytes": "7"'),
        lambda text: text.replace('"first_call": 100', '"first_call": null'),
    ],
)
def test_a_damaged_file_is_named_and_kept(tmp_path, capsys, damage):
    path = results.write(tmp_path, a_run())
    path.write_text(damaged := damage(path.read_text()))
    results.write(tmp_path, a_run())
    assert results.recorded(tmp_path) == [a_run()]
    assert str(path) in capsys.readouterr().out
    assert path.read_text() == damaged


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor_opens(tmp_path, encoding):
    path = results.write(tmp_path, a_run())
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert results.read(path) == a_run()


def test_format_1_opens_whole():
    stored = json.loads(FORMAT_1.read_text())
    del stored["format"]
    stored["results"] = [r | {"device_ms": None} for r in stored["results"]]
    assert json.loads(json.dumps(dataclasses.asdict(results.read(FORMAT_1)))) == stored


def test_format_1_opens_whole_without_its_optional_fields():
    path = FORMAT_1.with_stem("format-1-without-sweeps")
    stored = json.loads(path.read_text())
    del stored["format"]
    absent = {"sweep": "", "peak_bytes": None, "device_ms": None}
    stored["results"] = [r | absent for r in stored["results"]]
    assert json.loads(json.dumps(dataclasses.asdict(results.read(path)))) == stored


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sweep", None),
        ("note", 1),
        ("scratch_bytes", "1"),
        ("peak_bytes", "1"),
        ("device_ms", "1"),
        ("device_ms", -1),
    ],
)
def test_an_optional_field_of_the_wrong_type_is_named(tmp_path, key, value):
    path = results.write(tmp_path, a_run())
    stored = json.loads(path.read_text())
    stored["results"][0][key] = value
    path.write_text(json.dumps(stored))
    with pytest.raises(results.UnreadableResults, match=f"{key} is {value!r}"):
        results.read(path)


def test_the_recorded_runs_open(capsys):
    assert any(run.timings(results.HEADLINE_SHAPE) for run in results.recorded())
    assert capsys.readouterr().out == ""


def test_a_sweep_is_drawn_from_its_own_points():
    run = results.read(FORMAT_1)
    drawn = figures.series(run, "parallel", 1, lambda r, t: r.shape[2])
    assert drawn["parallel"] == dict.fromkeys((10**n for n in range(2, 7)), 16)
    assert [suffix for suffix, _ in figures.figures(run)] == ["", ".sweeps", ".parallel"]


@pytest.mark.parametrize(
    ("key", "backends", "skipped"),
    [
        ("cpu", set(), {"loop"}),
        ("T4", {"mosaic_gpu"}, set()),
        ("H100", {"mosaic_gpu"}, set()),
        ("v5e", {"mosaic_tpu"}, {"pallas (T, 1)", "pallas (T, 4)"}),
    ],
)
def test_the_plan_suits_the_device(simulate, key, backends, skipped):
    pytest.importorskip("absl")
    simulate(key, (0, 11, 2))
    planned = cases.plan(current_device(), quick=False)
    entered = [case for heat in planned for case in heat.cases]
    assert {c.name.split()[1] for c in entered if c.name.startswith("indrnn ")} == backends
    assert {c.name for c in entered if c.skip} == skipped
    assert any(heat.shape == cases.BANDWIDTH_SHAPE for heat in planned) == (key != "cpu")


def test_race_interleaves_and_refuses_a_wrong_answer():
    order = []
    contenders = {name: lambda x, name=name: order.append(name) or x for name in "ab"}
    timings = race(contenders, jnp.ones(2), expected=np.ones(2), seconds=0)
    assert [sorted(order[i : i + 2]) for i in range(0, len(order), 2)] == [["a", "b"]] * 6
    assert timings["a"].runs == 5 and "| b " in repr(timings)
    with pytest.raises(AssertionError, match=r"a is wrong at \(1,\)"):
        race(contenders, jnp.array([1, jnp.nan]), expected=np.ones(2))


@pytest.mark.parametrize(("card", "count"), [("T4", 2), ("A100", 3), ("H100", 5)])
def test_attention_meets_whatever_runs_on_a_card(card, count):
    assert len(attention.contenders(DEVICES[card], decoding=False)) == count


def test_the_rate_of_attention_is_counted_as_the_papers_count_it():
    """FlashAttention-3's 590 TFLOP/s at (4, 4096, 16, 128) is 0.93 ms."""
    rate = attention.rate((4, 4096, 2048), 0.932, decoding=False, both_passes=False)
    assert rate == pytest.approx(590, 1e-3)
    assert attention.rate((1, 1000, 250), 1, decoding=True, both_passes=False) == 1
