"""The audit and the survey on merged wheels, and the command that they give as a cure."""

import json

import pytest

from evoformer.cli import main
from evoformer.extensions import archive
from tests.audit import made_up
from tests.audit.outcome import Outcome
from tests.extensions.made_up import WHEEL, merged
from tests.survey.made_up import SINFO

FILL_FLOAT, FILL_DOUBLE, OTHER = "_Z4fillIfEvPv", "_Z4fillIdEvPv", "_Z5otherv"


def library(sm, kernels=("k",)):
    return made_up.library(made_up.fatbin(made_up.entry(f"sm_{sm}", kernels)))


def tree(folder, archs="7.0;8.0", kernels=lambda sm: ("k",)):
    def files(sm):
        return dict.fromkeys(["top.abi3.so", "toy/lib/libop.so"], library(sm, kernels(sm)))

    return merged(folder, archs, files)


def wheel(folder, *arguments):
    archive.pack(tree(folder, *arguments), folder / WHEEL)
    return folder / WHEEL


@pytest.mark.parametrize("make", [tree, wheel])
def test_each_gpu_is_judged_by_its_own_build(tmp_path, make):
    found = Outcome(make(tmp_path, "7.0;8.0;8.6"), "--strict", "--require", "7.0;7.5;8.0;8.6;8.9")
    assert (found.status, found.findings) == (0, [])
    assert set(found.code.values()) == {"machine code"}


def test_a_gpu_with_no_build_has_no_code(tmp_path):
    path = wheel(tmp_path)
    found = Outcome(path, "--require", "7.0;9.0")
    assert found.code == {"7.0": "machine code", "9.0": "none"}
    assert "(sm70, sm80), and none with kernels for 9.0" in found.finding("no-code")["message"]
    assert Outcome(path).covered == ["7.0", "7.2", "7.5", "8.0", "8.6", "8.7", "8.8", "8.9"]


def test_code_in_another_gpus_build_does_not_count(tmp_path):
    site = merged(tmp_path, "7.0;8.0", lambda sm: {"top.abi3.so": library(150 - sm)})
    assert Outcome(site, "--require", "7.0;8.0").code == {"7.0": "none", "8.0": "none"}


@pytest.mark.parametrize(
    ("in_70", "in_80", "errors"),
    [
        ([FILL_FLOAT], [FILL_DOUBLE], []),
        ([OTHER], [OTHER, FILL_DOUBLE], ["kernels-differ"]),
        ({OTHER: 256}, {OTHER: 4096}, ["near-empty"]),
        ([], [OTHER], ["no-code"]),
    ],
)
def test_splitting_hides_no_missing_kernel(tmp_path, in_70, in_80, errors):
    path = wheel(tmp_path, "7.0;8.0", {70: in_70, 80: in_80}.get)
    found = Outcome(path, "--strict", "--require", "7.0;8.0")
    assert found.rules("error") == errors
    assert found.covered == ["7.0", "8.0"][len(errors) :]


@pytest.mark.parametrize(
    ("text", "words"),
    [('{"format": 2}', "newer evoformer"), ("{", "corrupt"), ('{"format":1,"gpus":[]}', "corrupt")],
)
def test_a_manifest_that_cannot_be_read(tmp_path, text, words):
    site = tree(tmp_path)
    (site / "_toy_builds/gpu-builds.json").write_text(text)
    found = Outcome(site, "--require", "8.0")
    assert found.status == 1 and words in found.finding("unknown")["message"]


@pytest.mark.parametrize(
    ("path", "requirement"),
    [
        ("causal_conv1d-1.7.0+cu12-cp311-cp311-linux_x86_64.whl", "causal_conv1d==1.7.0"),
        ("site-packages", "torch_scatter==2.1.2"),
        ("torch-2.7.1-cp311-cp311-linux_x86_64.whl", None),
        ("gromacs-2024.4", None),
    ],
)
def test_the_cure_for_a_python_package_is_the_command(tmp_path, path, requirement):
    files = {"op.so": library(80)}
    others = made_up.installed("torch_scatter-2.1.2", files) | {"gromacs-2024.4/a.so": library(80)}
    made_up.write_tree(tmp_path, {path: made_up.wheel(files)} if path.endswith(".whl") else others)
    message = Outcome(tmp_path / path, "--require", "A100,V100").finding("no-code")["message"]
    command = f"`evoformer wheel {requirement} --archs '7.0;8.0' --out dist`"
    assert command in message if requirement else "evoformer wheel" not in message


def test_the_survey_names_the_partition_and_the_command(tmp_path, capsys, monkeypatch):
    (tmp_path / "sinfo").write_text(SINFO)
    path = wheel(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))  # no Slurm
    assert main(["survey", "--json", str(tmp_path / "sinfo"), "--software", str(path)]) == 1
    report = json.loads(capsys.readouterr().out)
    cells = {name: cell["label"] for name, cell in report["software"][0]["partitions"].items()}
    assert cells == {"ampere": "machine code", "hopper": "no code", "volta": "machine code"}
    (problem,) = report["problems"]
    assert "evoformer wheel toy==1.0 --archs '7.0;8.0;9.0' --out dist" in problem["cure"]
