"""The benchmark, run on the CPU with a clock that gives scripted times."""

import json
from types import SimpleNamespace

import pytest
import torch

from benchmarks import cases, floor, measure, run
from benchmarks.__main__ import main
from benchmarks.cases import Case

SMALL = {
    "models": [Case("plain", 6, 16), Case("padded", 16, 16, padding="half", baseline="plain")],
    "sweep": [Case(f"L{length}", 2, length, permuted_bias=True) for length in (8, 17)],
    "values": [
        Case("large", 2, 8, dtype="float32", tf32=True, deviation=20, masked_at=-100),
        Case("summed", 2, 8, summed=True),
    ],
    "host": [Case("tiny", 2, 8, bool_mask=True, deterministic=True)],
}
RATES = floor.Rates(exponentials=4e12, flops=8e14, bytes=3e12)


@pytest.fixture
def scripted(monkeypatch):
    """Forward and training take 1 and 3 ms for the first implementation, 2 and 12 for the next."""
    times = iter([1.0, 3.0, 2.0, 12.0] * 10)
    monkeypatch.setattr(cases, "SUITES", SMALL)
    monkeypatch.setattr(run, "make_inputs", lambda *args: cases.make_inputs(*args[:2], "cpu"))
    monkeypatch.setattr(floor, "measure_rates", lambda dtype: RATES)
    for clock in ("gpu_milliseconds", "host_milliseconds"):
        monkeypatch.setattr(measure, clock, lambda call, budget: next(times))
    monkeypatch.setattr(measure, "peak_mebibytes", lambda call: 5.0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Scripted")


def test_a_run_is_saved_shown_and_drawn(scripted, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    saved, plot = tmp_path / "run.json", tmp_path / "run.png"
    options = ["--suites", "all", "--implementations", "evoformer,sdpa", "--json", str(saved)]
    assert main(["run", *options]) == 0
    tables = capsys.readouterr().out
    assert "| plain | 6, 16, 4, 32 | 1 / 3 | 2 / 12 | 2 / 4 |" in tables
    assert "1 / 1 of plain" in tables and "speed-ups: 2 / 4" in tables
    assert all(0 < record["error"] < 0.01 for record in json.loads(saved.read_text())["records"])

    assert main(["show", str(saved), "--plot", str(plot)]) == 0
    assert capsys.readouterr().out == tables
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_wrong_answer_gets_no_time(scripted, monkeypatch, capsys):
    from evoformer import attention

    monkeypatch.setattr("evoformer.attention", lambda *args: attention(*args, scale=1.0))
    assert main(["run", "--implementations", "evoformer,sdpa", "--cases", "plain"]) == 1
    output = capsys.readouterr()
    assert "results are wrong" in output.err and "| fails |" in output.out


def test_time_that_the_gpu_spends_waiting_for_the_host_is_not_counted(monkeypatch):
    """The host needs 5 million cycles to queue a call that takes the GPU 2 ms."""
    spins = []

    def event(enable_timing):
        return SimpleNamespace(
            record=lambda: None,
            synchronize=lambda: None,
            query=lambda: spins[-1] < 5e6,
            elapsed_time=lambda end: 2 + max(5e6 - spins[-1], 0),
        )

    monkeypatch.setattr(torch, "empty", lambda *_, **__: torch.zeros(1))
    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "_sleep", spins.append)
    assert measure.gpu_milliseconds(lambda: None, 10) == 2


def test_an_unknown_suite_is_refused():
    with pytest.raises(SystemExit, match="no suite named 'nope'"):
        main(["run", "--suites", "nope"])


def test_the_floor_is_the_slowest_resource():
    narrow, wide, short = Case("", 768, 768), Case("", 768, 768, width=128), Case("", 768, 32)
    logits = 768**3 * 4
    assert floor.forward_floor_ms(narrow, RATES, 2) == pytest.approx(logits / 4e9)
    assert floor.forward_floor_ms(wide, RATES, 2) == pytest.approx(logits * 512 / 8e11)
    assert floor.forward_floor_ms(short, RATES, 2) == pytest.approx(768 * 32 * 128 * 8 / 3e9)


def test_every_baseline_is_in_its_suite():
    for suite in cases.SUITES.values():
        assert {case.baseline for case in suite} <= {None, *(case.name for case in suite)}


@pytest.mark.gpu
def test_a_real_run(tmp_path):
    saved = tmp_path / "run.json"
    options = ["--suites", "models,host", "--cases", "tri128,tiny", "--json", str(saved)]
    assert main(["run", *options, "--implementations", "evoformer"]) == 0
    assert [r["forward_ms"] > 0 for r in json.loads(saved.read_text())["records"]] == [True, True]
