"""Each model's own command, from a sequence to a written structure, with and without us."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import evoformer
from tests.clients import shrunk

pytestmark = pytest.mark.prediction

LAYERS = {"triangle_multiplicative_update", "triangle_self_attention", "transition"}

# The model's console script, which also saves what the trunk is first given and what it returns.
SCRIPT = """\
#!{python}
import importlib, importlib.metadata, torch

module, _, name = {trunk!r}.rpartition(".")
trunk = getattr(importlib.import_module(module), name)

def record_once(self, s, z, *positional, **named):
    trunk.forward, before = forward, z.clone()
    after = forward(self, s, z, *positional, **named)
    torch.save([before, *after], "trunk.pt")
    return after

forward, trunk.forward = trunk.forward, record_once
(entry,) = importlib.metadata.entry_points(group="console_scripts", name={program!r})
entry.load()()
"""


# Boltz predicts under bfloat16 autocast, through 64 blocks. The others use float32 on a CPU.
@pytest.mark.parametrize(
    ("model", "limit"), [("boltz", 3e-2), ("protenix", 1e-4), ("openfold3", 1e-4)]
)
def test_a_whole_prediction(tmp_path, model, limit):
    command, variables, trunk = getattr(shrunk, model)(tmp_path)
    program = tmp_path / command.split()[0]
    program.write_text(SCRIPT.format(python=sys.executable, trunk=trunk, program=program.name))
    program.chmod(0o755)
    variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    home = Path(evoformer.__file__).parents[1]  # last, so that it hides nothing of a model's
    variables |= {"PYTHONPATH": f"{os.environ.get('PYTHONPATH', '')}:{home}"}
    variables |= {"EVOFORMER_REPLACE": "", "EVOFORMER_LOG": "log"}

    def predict(name, launcher, options=""):
        (folder := tmp_path / name).mkdir()
        words, environment = [*launcher, *command.split(), *options.split()], os.environ | variables
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        structures = [path.read_text() for path in folder.rglob("*.cif")]
        assert structures and not done.returncode, done.stdout[-2000:] + done.stderr[-4000:]
        assert all(text.count("\nATOM ") > 150 for text in structures)
        return folder, done.stderr

    plain, _ = predict("plain", [], shrunk.PLAIN_OPTIONS.get(model, ""))
    ours, said = predict("ours", [sys.executable, "-m", "evoformer", "run"])
    (before, *expected), (_, *found) = (torch.load(f / "trunk.pt") for f in (plain, ours))
    assert (expected[1] - before).norm() > 0.1 * expected[1].norm(), "the trunk did next to nothing"
    for got, truth in zip(found, expected, strict=True):
        assert got.dtype == truth.dtype and (got - truth).norm() < limit * truth.norm()

    assert not (plain / "log").exists()
    line = json.loads((ours / "log").read_text())
    assert line["model"] == model and line["calls"].keys() >= LAYERS
    assert said.splitlines()[-1].startswith("evoformer: served ")
    assert "evoformer: left" not in said
