"""Whole programs, offline and from random weights."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from evoformer import _usage
from tests.alphafolds import specimens

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
CHAINS = "MKTAYIAKQR", "GSHMLEDP"


@pytest.mark.skipif(not importlib.util.find_spec("colabfold"), reason="needs ColabFold")
@pytest.mark.parametrize(
    ("chains", "weights", "marker"),
    [
        (CHAINS[:1], "ptm", "download_finished"),
        (CHAINS, "multimer_v3", "download_complexes_multimer_v3_finished"),
    ],
    ids=["monomer", "multimer"],
)
def test_colabfold_batch_writes_a_structure(tmp_path, chains, weights, marker):
    (tmp_path / "params").mkdir()
    (tmp_path / "params" / f"{marker}.txt").touch()
    (tmp_path / "in.fasta").write_text(f">query\n{':'.join(chains)}\n")
    options = "--msa-mode single_sequence --model-order 3 --num-models 1 --num-recycle 0"
    options += " --max-msa 4:8 --save-pair-representations"
    # As a user's shell has it, without the `evoformer run` that these tests are under.
    shell = {n: v for n, v in os.environ.items() if "EVOFORMER" not in n} | {
        "PYTHONPATH": str(ROOT)
    }

    def run(name, *program):
        command = [*program, tmp_path / "in.fasta", tmp_path / name, "--data", tmp_path]
        done = subprocess.run(
            [*command, *options.split()], env=shell, capture_output=True, text=True, cwd=tmp_path
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stderr

    file = tmp_path / "params" / f"params_model_3_{weights}.npz"
    run("shapes", sys.executable, "-m", "tests.alphafolds.random_weights", file)
    for other in "1245":  # it loads all five, whichever it runs
        file.with_name(file.name.replace("3", other, 1)).symlink_to(file)
    shell["EVOFORMER_LOG"] = str(tmp_path / "log")
    said = run("ours", sys.executable, "-m", "evoformer", "run", "colabfold_batch")
    run("theirs", "colabfold_batch")
    file.unlink()

    (line,) = re.findall("evoformer: .*", said)
    assert re.match(r"evoformer: served \d+ traced calls \(attention \d+, transition ", line)
    record = json.loads((tmp_path / "log").read_text())
    assert (record["model"], record["left_alone"]) == ("alphafold", 0)
    assert record["calls"]["triangle_multiplicative_update"] >= 4

    (structure,) = (tmp_path / "ours").glob("*.pdb")
    assert structure.read_text().count(" CA ") == len("".join(chains))
    found, expected = (
        np.load(next((tmp_path / name).glob("*pair_repr*.npy"))) for name in ("ours", "theirs")
    )
    assert 0 < specimens.errors(found, expected)[""] < 0.1  # 52 blocks, in bfloat16


@pytest.mark.skipif("colabdesign" not in specimens.PROGRAMS, reason="needs ColabDesign")
def test_colabdesign_finds_the_same_gradient_for_a_sequence(monkeypatch):
    from colabdesign import mk_afdesign_model
    from colabdesign.af.alphafold.model import data, model

    def start(runner, config, *arguments, **options):
        config.model.embeddings_and_evoformer.evoformer_num_block = 2
        own_start(runner, config, *arguments, **options)
        apply = runner.apply

        def apply_random(_, key, features):
            shapes = jax.eval_shape(runner.init, key, features)
            return apply(specimens.random_weights(shapes), key, features)

        runner.apply = apply_random

    def gradient():
        designer = mk_afdesign_model("hallucination", use_bfloat16=False, model_names=["random"])
        designer.prep_inputs(length=12)
        designer.restart(seed=0)
        designer.set_opt(soft=True)
        designer.set_weights(plddt=1, pae=1)  # so short a chain has no contacts to learn from
        designer.run(backprop=True)
        return designer.aux["grad"], designer.aux["plddt"]

    own_start = model.RunModel.__init__
    monkeypatch.setattr(model.RunModel, "__init__", start)
    monkeypatch.setattr(data, "get_model_haiku_params", lambda **_: {})
    _usage.calls.clear(), _usage.left_alone.clear()
    with jax.default_matmul_precision("float32"):
        found = gradient()
        assert len(_usage.calls) == 4 and not _usage.left_alone
        with specimens.own_code():
            assert max(specimens.errors(found, gradient()).values()) < 1e-3
