"""The benchmark of whole predictions, and the models that it and other tests are built on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.predictions.predictor import seed_everything
from tests.clients.whole_models import MODELS

pytestmark = pytest.mark.prediction


def run_benchmark(folder, words, first_on_path=()):
    path = os.pathsep.join([*first_on_path, os.environ.get("PYTHONPATH", "")])
    options = ["--small", "--steps", "3", "--msa-rows", "4", "--json", folder / "rows.json"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.predictions", *words.split(), *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    return done, json.loads((folder / "rows.json").read_text())


def test_each_route_is_timed_in_parts_though_another_model_is_broken(tmp_path):
    (tmp_path / "protenix.py").write_text("raise ImportError('this install is broken')")
    words = "protenix boltz --cases 12,20x2 --routes default fast"
    done, rows = run_benchmark(tmp_path, words, [str(tmp_path)])
    broken, timed = rows[:4], rows[4:]
    assert done.returncode == 1
    assert all("this install is broken" in row["error"] for row in broken)
    assert [(row["route"], row["tokens"], row["samples"], row["passes"]) for row in timed] == [
        (route, *case, 4) for route in ("default", "fast") for case in ((12, 1), (20, 2))
    ], done.stderr
    for row in timed:
        assert min(row["seconds"].values()) > 0
        times = " | ".join(f"{seconds:.2f}" for seconds in row["seconds"].values())
        case = f"{row['tokens']}x{row['samples']}"
        assert f"| boltz | {case} | {row['route']} | {times} |" in done.stdout
    assert "[boltz, fast] evoformer: served " in done.stderr and "the fast mode" in done.stderr
    assert "[boltz, default]" not in done.stderr


def test_a_worker_that_hangs_is_given_up(tmp_path):
    (tmp_path / "boltz.py").write_text("import time; time.sleep(600)")
    words = "boltz --cases 12 --routes default --timeout 0.5"
    done, (row,) = run_benchmark(tmp_path, words, [str(tmp_path)])
    assert done.returncode == 1 and "--timeout" in row["error"]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_predicts_from_its_input_and_restores_the_settings(name):
    precision = torch.get_float32_matmul_precision()
    predictor = MODELS[name]("cpu", is_small=True)
    assert all(parameter.any() for parameter in predictor.model.parameters())

    def predict(**options):
        features = predictor.features(12, msa_rows=4, **options)
        seed_everything(0)
        return features, predictor.predict(features, passes=1, steps=2, samples=2)

    (features, first), (others, second) = (predict(seed=seed, templates=1) for seed in (0, 1))
    assert all(features[key].shape == others[key].shape for key in features)
    assert first["coordinates"].shape[::2] == (2, 3)
    for key, result in first.items():
        assert result.isfinite().all() and not torch.equal(result, second[key])
    assert ("affinity" in first) == (name == "boltz2_affinity")
    assert torch.get_float32_matmul_precision() == precision and torch.is_grad_enabled()
    for methods in predictor.parts().values():
        assert methods and all(callable(getattr(*method)) for method in methods)
