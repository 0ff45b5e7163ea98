"""`targets`, `audit` and `doctor` agree about an install that is not whole."""

import json
import os
import subprocess
import sys

import pytest

from evoformer import __version__
from evoformer._binary.elf import Elf
from evoformer.cli import main
from tests.audit.made_up import wheel
from tests.audit.outcome import Outcome
from tests.released import stored
from tests.standin.compiler import ROOT

OTHER_CPU, OTHER_MACHINE = ("x86_64", 62) if os.uname().machine == "aarch64" else ("aarch64", 183)


@pytest.fixture
def native(tmp_path, monkeypatch):
    folder = stored.install(tmp_path / "site/evoformer/_native", has_loaded_hash=True)
    monkeypatch.setenv("_EVOFORMER_NATIVE_DIR", str(folder))
    monkeypatch.delenv("EVOFORMER_TARGET", raising=False)
    return folder


@pytest.fixture
def verdicts(native, capsys):
    """The status and the output of each command, with no GPU required."""

    def run():
        commands = ["targets"], ["audit", str(native)]
        return [(main(command), "".join(capsys.readouterr())) for command in commands]

    return run


def edit_manifest(native, edit):
    document = json.loads((native / "manifest.json").read_text())
    edit(document)
    (native / "manifest.json").write_text(json.dumps(document))


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def volta(document):
    return next(module for module in document["modules"] if module["target"] == "sm_70")


def test_a_whole_install_passes(verdicts):
    assert [status for status, _ in verdicts()] == [0, 0]


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda d: volta(d)["units"].clear(), "it has no files"),
        (lambda d: volta(d)["units"].pop("bf16_d64"), "it lacks bf16_d64"),
        (lambda d: volta(d)["units"]["staging"]["kernels"].clear(), "lacks evoformer_gather_dbias"),
        (lambda d: volta(d).update(family="sm75"), "family sm75, not sm70"),
        (lambda d: volta(d).update(target="sm_35"), "no kernels are made for that GPU"),
        (lambda d: d.update(abi_hash="0" * 64), "ABI hash is not the launcher's"),
        (lambda d: d.update(abi_hash=""), "ABI hash is not the launcher's"),
        (lambda d: d["modules"].clear(), "it lists no module"),
    ],
)
def test_a_manifest_that_falls_short(native, verdicts, edit, said):
    edit_manifest(native, edit)
    for status, output in verdicts():
        assert status == 1
        assert said in output


@pytest.mark.parametrize("part", [".dynamic", ".rela.dyn", ".init_array", "the CPU type"])
def test_a_launcher_that_would_not_load(native, verdicts, part):
    path = native / "libevoformer.so"
    if section := Elf(path.read_bytes()).section(part).data:
        overwrite(path, Elf(path.read_bytes()).section(part).offset, bytes(len(section)))
    else:
        overwrite(path, 18, OTHER_MACHINE.to_bytes(2, "little"))
    # In a process of its own, which a crash would end. It has no torch, and so starts quickly.
    command = [sys.executable, "-S", "-m", "evoformer", "doctor"]
    doctor = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    for status, output in [*verdicts(), (doctor.returncode, doctor.stdout)]:
        assert status == 1
        assert "libevoformer.so" in output
        assert (f"another CPU type ({OTHER_CPU}," in output) == (not section)


@pytest.mark.parametrize("tag", ["linux_{}", "manylinux2014_{}", "manylinux_2_28_{}"])
@pytest.mark.parametrize(("cpu", "status"), [(OTHER_CPU, 0), (os.uname().machine, 1)])
def test_a_wheel_is_audited_for_the_cpu_of_its_tag(native, tmp_path, tag, cpu, status):
    overwrite(native / "libevoformer.so", 18, OTHER_MACHINE.to_bytes(2, "little"))
    edit_manifest(native, lambda d: d["launcher"].pop("loaded_sha256"))
    site = tmp_path / "site"
    files = {str(p.relative_to(site)): p.read_bytes() for p in site.rglob("*") if p.is_file()}
    files["evoformer-0.1.0.dist-info/WHEEL"] = f"Tag: py3-none-{tag.format(cpu)}\n"
    (tmp_path / "evoformer.whl").write_bytes(wheel(files))
    assert Outcome(tmp_path / "evoformer.whl", "--require=V100").status == status


def test_a_unit_added_since_is_asked_only_of_this_version(native, verdicts, monkeypatch):
    """The stored modules are from before the pair layers."""
    assert [status for status, _ in verdicts()] == [0, 0]

    edit_manifest(native, lambda document: document.update(version=__version__))
    monkeypatch.setattr("evoformer.audit.contents.packaged_native_dir", lambda: native)
    findings = [found for found in Outcome(native.parent).findings if found["rule"] == "damaged"]
    assert any(found["message"].startswith("sm_70: it lacks atom_sums") for found in findings)
    status, output = verdicts()[0]
    assert status == 1 and "it lacks atom_sums" in output


@pytest.mark.parametrize("name", ["sm_70/staging.cubin", "libevoformer.so", "manifest.json"])
def test_a_fifo_in_place_of_a_file(native, name):
    (native / name).unlink()
    os.mkfifo(native / name)
    # The doctor reads a unit only where there is a GPU; test_doctor.py has that case.
    commands = [["targets"], ["audit", native], *([["doctor"]] if "/" not in name else [])]
    for command in commands:
        command = [sys.executable, "-S", "-m", "evoformer", *command]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
        assert done.returncode == 2
        assert name in done.stderr and "is not a regular file" in done.stderr
