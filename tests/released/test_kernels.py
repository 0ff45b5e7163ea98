"""The audit holds the second release of 0.1.0 to the kernels that it had, and no others."""

import hashlib
import json
import lzma
from dataclasses import replace
from pathlib import Path

import pytest

from evoformer._ops import registry
from tests.audit.made_up import cubin
from tests.audit.outcome import Outcome

STORED = Path(__file__).with_name("manifest-03816e3.json.xz")
TARGETS = "sm_60", "sm_70", "sm_75", "sm_80", "sm_90a"  # one of each family


def audit(folder, target, edit=lambda units: None):
    """The wheel's manifest, with a made-up file of the same kernels for each unit."""
    manifest = json.loads(lzma.decompress(STORED.read_bytes()))
    (module,) = (module for module in manifest["modules"] if module["target"] == target)
    edit(module["units"])
    (folder / target).mkdir()
    for unit in module["units"].values():
        (folder / unit["file"]).write_bytes(image := cubin(target, list(unit["kernels"])))
        unit["sha256"] = hashlib.sha256(image).hexdigest()
    manifest |= {"modules": [module], "launcher": None}
    (folder / "manifest.json").write_text(json.dumps(manifest, sort_keys=True))
    return Outcome(folder)


@pytest.mark.parametrize("target", TARGETS)
def test_it_passes_though_later_versions_rename_its_kernels(tmp_path, monkeypatch, target):
    for family, units in registry.UNITS.items():
        monkeypatch.setitem(registry.UNITS, family, [replace(u, kernels=("new",)) for u in units])
    assert audit(tmp_path, target).rules("error") == []


@pytest.mark.parametrize("target", TARGETS)
def test_a_unit_that_the_first_release_lacked_is_missed(tmp_path, target):
    outcome = audit(tmp_path, target, lambda units: units.pop("pair_layers_f16"))
    assert outcome.status == 1
    assert "it lacks pair_layers_f16" in outcome.finding("damaged")["message"]


def test_so_is_one_kernel(tmp_path):
    unit, kernel = "pair_layers_bf16_c256", "evoformer_edges_pair_layers_bf16_c256"
    outcome = audit(tmp_path, "sm_80", lambda units: units[unit]["kernels"].pop(kernel))
    assert f"it lacks {kernel}" in outcome.finding("damaged")["message"]
