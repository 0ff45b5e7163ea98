"""The benchmark, run on the CPU with a clock that gives scripted times."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import benchmarks
from benchmarks import measure, rates, run
from benchmarks.__main__ import main
from benchmarks.attention import cases, floor
from benchmarks.attention.cases import Case
from benchmarks.diffusion_transformer import cases as diffusion_cases
from benchmarks.diffusion_transformer import floor as diffusion_floor
from benchmarks.diffusion_transformer import implementations as diffusion_implementations
from benchmarks.pair_layers import cases as layer_cases
from benchmarks.pair_layers import implementations as layer_implementations
from evoformer._ops import passes
from evoformer._torch import programs
from tests.audit.made_up import write_tree

SMALL = {
    "models": [Case("plain", 6, 16), Case("padded", 16, 16, padding="half", baseline="plain")],
    "sweep": [Case(f"L{length}", 2, length, permuted_bias=True) for length in (8, 17)],
    "values": [
        Case("large", 2, 8, dtype="float32", tf32=True, deviation=20, masked_at=-100),
        Case("summed", 2, 8, summed=True),
    ],
    "host": [Case("tiny", 2, 8, bool_mask=True, deterministic=True)],
}
SMALL_LAYERS = {"models": [layer_cases.Case("block", layer_cases.BLOCK, 9, 16, 2, float32_x=True)]}
TOKENS = diffusion_cases.Case("tokens", 9, 2, layers=7, channels=64, condition=24, heads=2)
ATOMS = dataclasses.replace(TOKENS, name="atoms", tokens=96, layers=2, has_windows=True)
SMALL_DIFFUSION = {
    "models": [
        dataclasses.replace(ATOMS, has_key_norm=True),
        dataclasses.replace(ATOMS, name="fast", has_factor=True, is_fast=True, baseline="atoms"),
    ],
    "sweep": [TOKENS, dataclasses.replace(TOKENS, name="long", tokens=32, tf32=True)],
}
RATES = rates.Rates(exponentials=4e12, flops=8e14, bytes=3e12)

LAYER = {
    "__init__.py": b"""
AXES, SWEPT, WORK = {"T": "tokens"}, "T", "token"
def work(case): return case["tokens"]
""",
    "cases.py": b"""
import dataclasses, torch
from benchmarks.op import BaseCase
@dataclasses.dataclass(frozen=True)
class Case(BaseCase):
    tokens: int
SUITES = {"sweep": [Case("short", 4), Case("long", 8)]}
def make_inputs(case, dtype, device): return torch.ones(case.tokens, 3)
""",
    "implementations.py": b"""
import torch
from benchmarks.op import Contender
def linear(x):
    layer = torch.nn.Linear(3, 3)
    return Contender(lambda: layer(x), tuple(layer.parameters()), x, lambda out: out)
IMPLEMENTATIONS = {"evoformer": ("torch", linear), "eager": ("torch", linear), "no": ("no.no", 0)}
""",
    "reference.py": b"def relative_error(contender, x): return 0.0",
    "floor.py": b"def forward_floor_ms(case, rates, element_bytes): return 0.5",
}


@pytest.fixture
def scripted(monkeypatch):
    """Forward and training take 1 and 3 ms for the first implementation, 2 and 12 for the next."""
    times = iter([1.0, 3.0, 2.0, 12.0] * 10)
    monkeypatch.setattr(cases, "SUITES", SMALL)
    monkeypatch.setattr(layer_cases, "SUITES", SMALL_LAYERS)
    monkeypatch.setattr(diffusion_cases, "SUITES", {})
    monkeypatch.setattr(run, "DEVICE", "cpu")
    monkeypatch.setattr(rates, "measure_rates", lambda dtype: RATES)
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
    assert "| block | 9, 16 | 1 / 3 | 2 / 12 | 2 / 4 |" in tables
    assert "1 / 1 of plain" in tables and "speed-ups: 2 / 4" in tables
    assert all(0 < record["error"] < 0.01 for record in json.loads(saved.read_text())["records"])

    assert main(["show", str(saved), "--plot", str(plot)]) == 0
    assert capsys.readouterr().out == tables
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_peer_that_cannot_train_is_compared_in_the_forward_pass(
    scripted, monkeypatch, tmp_path, capsys
):
    pytest.importorskip("matplotlib")
    module, set_up = layer_implementations.IMPLEMENTATIONS["sdpa"]
    peer = module, lambda inputs: dataclasses.replace(set_up(inputs), leaves=())
    monkeypatch.setitem(layer_implementations.IMPLEMENTATIONS, "sdpa", peer)
    saved = str(tmp_path / "run.json")
    options = ["--ops", "pair_layers", "--implementations", "evoformer,sdpa", "--json", saved]
    assert main(["run", *options]) == 0
    assert main(["show", saved, "--plot", str(tmp_path / "run.png")]) == 0
    assert capsys.readouterr().out.count("| block | 9, 16 | 1 / 3 | 2 | 2 |") == 2


def test_an_op_for_prediction_alone(scripted, monkeypatch, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(diffusion_cases, "SUITES", SMALL_DIFFUSION)
    saved, plot = tmp_path / "run.json", tmp_path / "run.png"
    options = ["--suites", "all", "--implementations", "evoformer,sdpa", "--json", str(saved)]
    assert main(["run", "--ops", "diffusion_transformer", *options]) == 0
    tables = capsys.readouterr().out
    assert "| tokens | 9, 2, 64, 7 | 1 | 3 | 3 |" in tables and "2 of atoms" in tables
    for record in json.loads(saved.read_text())["records"]:
        is_lowered = record["case"]["is_fast"] and record["implementation"] == "sdpa"
        assert 1e-3 < record["error"] < 0.02 if is_lowered else record["error"] < 1e-3
    assert main(["show", str(saved), "--plot", str(plot)]) == 0 and plot.stat().st_size


@pytest.mark.parametrize("case", [TOKENS, ATOMS], ids=lambda case: case.name)
def test_only_the_transformers_prepared_pass_is_timed(case):
    inputs = diffusion_cases.make_inputs(case, torch.bfloat16, "cpu")
    contender = diffusion_implementations.IMPLEMENTATIONS["evoformer"][1](inputs)
    with mock.patch.object(programs, "run", side_effect=programs.run) as runs, torch.no_grad():
        contender.forward()
    assert {call.args[1] for call in runs.mock_calls} == {passes.PREPARED}


def test_another_op_needs_only_its_folder(scripted, monkeypatch, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    write_tree(tmp_path / "layer", LAYER)
    saved, plot = str(tmp_path / "run.json"), tmp_path / "run.png"
    with monkeypatch.context() as patch:
        patch.setattr(benchmarks, "__path__", [*benchmarks.__path__, str(tmp_path)])
        options = ["--suites", "sweep", "--implementations", "evoformer,sdpa,eager"]
        assert main(["run", *options, "--json", saved]) == 0
        tables = capsys.readouterr().out
        assert "## attention: sweep" in tables and "## layer: sweep" in tables
        assert "| Case | T | evoformer | eager |" in tables and "ps per token" in tables
        assert "| long | 8 | 1 / 3 | 2 / 12 | 2 / 4 | 2 |" in tables

        assert main(["show", saved, "--ops", "layer", "--plot", str(plot)]) == 0
        assert "attention" not in capsys.readouterr().out and plot.stat().st_size
        with pytest.raises(SystemExit, match="no suite named 'models'"):
            main(["run", "--ops", "layer"])
    with pytest.raises(SystemExit, match="no benchmark of layer"):
        main(["show", saved])


def test_a_saved_run_that_names_no_op_is_shown_without_torch(tmp_path):
    case = {"name": "L8", "rows": 2, "length": 8, "heads": 4, "width": 32, "baseline": None}
    record = {"suite": "sweep", "case": case, "implementation": "evoformer"}
    machine = {"gpu": "Scripted", "torch": "2.9", "dtype": "bfloat16", "target": None}
    saved = {"machine": machine, "records": [record | {"forward_ms": 1, "train_ms": 3}]}
    (path := tmp_path / "run.json").write_text(json.dumps(saved))
    command = [sys.executable, "-S", "-m", "benchmarks", "show", path]
    tables = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert "| L8 | 2, 8, 4, 32 | 1 / 3 | 1953125 / 5859375 |" in tables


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


@pytest.mark.parametrize("kind", ["op", "suite", "case"])
def test_an_unknown_name_is_refused(kind):
    with pytest.raises(SystemExit, match=f"no {kind} named 'nope'"):
        main(["run", f"--{kind}s", "nope"])


def test_the_floor_is_the_slowest_resource():
    narrow, wide, short = Case("", 768, 768), Case("", 768, 768, width=128), Case("", 768, 32)
    logits = 768**3 * 4
    assert floor.forward_floor_ms(narrow, RATES, 2) == pytest.approx(logits / 4e9)
    assert floor.forward_floor_ms(wide, RATES, 2) == pytest.approx(logits * 512 / 8e11)
    assert floor.forward_floor_ms(short, RATES, 2) == pytest.approx(768 * 32 * 128 * 8 / 3e9)


def test_the_transformers_floor_is_its_weights_or_its_products():
    few, many = (diffusion_cases.Case("", 32, samples, tf32=True) for samples in (1, 100))
    weights, conditioning = 24 * 11 * 768**2, 24 * 6 * 768 * 384
    read = 2 * (weights + conditioning + 24 * 16 * 32**2)
    flops = 2 * 32 * (100 * (weights + 24 * 2 * 32 * 768) + conditioning)
    assert diffusion_floor.forward_floor_ms(few, RATES, 2) == pytest.approx(read / 3e9)
    assert diffusion_floor.forward_floor_ms(many, RATES, 2) == pytest.approx(flops / 8e11)


def test_every_baseline_is_in_its_suite():
    for suite in (s for op in (cases, layer_cases, diffusion_cases) for s in op.SUITES.values()):
        assert {case.baseline for case in suite} <= {None, *(case.name for case in suite)}


@pytest.mark.gpu
def test_a_real_run(tmp_path):
    saved = tmp_path / "run.json"
    names = "tri128,tiny,boltz256x1,protenix_atoms256x5"
    options = ["--suites", "models,host", "--cases", names, "--json", str(saved)]
    assert main(["run", *options, "--implementations", "evoformer"]) == 0
    assert [r["forward_ms"] > 0 for r in json.loads(saved.read_text())["records"]] == [True] * 4
