"""Our own modules, from the real builder, and then tampered with."""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest

from evoformer import __version__
from evoformer._ops import registry
from evoformer.build.pipeline import build_native
from evoformer.runtime.manifest import load_manifest, write_manifest
from tests.audit.made_up import cubin, ptx, wheel
from tests.audit.outcome import Outcome
from tests.build.tiny_tree import write_tiny_tree

pytestmark = pytest.mark.slow

STAGING = "sm_70/staging.cubin"
KERNELS = ["evoformer_stage", "evoformer_gather_dbias"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    with pytest.MonkeyPatch.context() as patch:
        for family, units in registry.UNITS.items():
            patch.setitem(registry.UNITS, family, units[:2])
        tree = write_tiny_tree(folder / "tree")
        build_native("7.0;8.0+PTX;9.0;10.0", tree, folder / "native", folder / "build")
        yield folder / "native"


@pytest.fixture
def native(built, tmp_path):
    return shutil.copytree(built, tmp_path / "site/evoformer/_native")


@pytest.fixture(params=["tree", "wheel"])
def check(request, native, tmp_path):
    def run(*options):
        path = site = tmp_path / "site"
        if request.param == "wheel":
            files = filter(lambda file: file.is_file(), site.rglob("*"))
            path = tmp_path / "evoformer.whl"
            path.write_bytes(wheel({str(f.relative_to(site)): f.read_bytes() for f in files}))
        return Outcome(path, *(options or ["--require=7.0;8.0"]))

    return run


def edit_module(native, target, edit):
    manifest = json.loads((native / "manifest.json").read_text())
    edit(next(module for module in manifest["modules"] if module["target"] == target))
    (native / "manifest.json").write_text(json.dumps(manifest))


def forge(native, file, data):
    """Replaces a staging unit, and has the manifest vouch for it."""
    (native / file).write_bytes(data)
    fields = {"sha256": hashlib.sha256(data).hexdigest()}
    edit_module(
        native, file.split("/")[0], lambda module: module["units"]["staging"].update(fields)
    )


def assert_only_volta_is_lost(outcome, cause):
    assert (outcome.status, outcome.rules("error"), outcome.covered) == (1, ["damaged"], ["8.0"])
    assert cause in outcome.finding("damaged")["message"]


def test_a_sound_install_passes(check):
    outcome = check("--require=7.0;8.6;9.0;10.3", "--strict")
    assert (outcome.status, outcome.findings) == (0, [])
    assert ("sm_90a", sorted(KERNELS)) in outcome.images()
    assert check("--require=6.0;12.0").code == {"6.0": "none", "12.0": "PTX"}
    assert check("--require=12.0", "--driver=12.0").rules("error") == ["no-code"]


def test_a_changed_byte_fails_the_hash(native, check):
    with (native / STAGING).open("ab") as file:
        file.write(b"\0")
    assert_only_volta_is_lost(check(), "hash")
    assert check("--require=8.0").status == 1


def test_a_missing_file(native, check):
    (native / STAGING).unlink()
    assert_only_volta_is_lost(check(), "missing")


def test_a_missing_kernel_that_the_manifest_does_not_list_either(native, check):
    forge(native, STAGING, cubin("sm_70", KERNELS[:1]))
    edit_module(native, "sm_70", lambda m: m["units"]["staging"]["kernels"].pop(KERNELS[1]))
    assert_only_volta_is_lost(check(), "lacks evoformer_gather_dbias")


def test_a_missing_kernel_that_the_manifest_lists(native, check):
    forge(native, STAGING, cubin("sm_70", KERNELS[:1]))
    assert_only_volta_is_lost(check(), "lacks evoformer_gather_dbias")


def test_a_unit_that_the_manifest_leaves_out(native, check):
    edit_module(native, "sm_70", lambda module: module["units"].pop("staging"))
    assert_only_volta_is_lost(check(), "lacks staging")


def test_code_for_another_gpu_under_a_true_hash(native, check):
    forge(native, STAGING, (native / "sm_80/staging.cubin").read_bytes())
    assert_only_volta_is_lost(check(), "holds code for sm_80")


def test_ptx_that_is_newer_than_the_manifest_says(native, check):
    forge(native, "compute_80/staging.ptx", ptx("compute_80", KERNELS, isa="9.9"))
    assert "CUDA 13.9" in check("--require=12.0").finding("damaged")["message"]


@pytest.mark.parametrize("name", ["manifest.json", "libevoformer.so"])
@pytest.mark.parametrize("remains", [None, 0.5])
def test_no_gpu_is_covered_without_the_manifest_or_the_launcher(native, check, name, remains):
    data = (native / name).read_bytes()
    (native / name).unlink()
    if remains:
        (native / name).write_bytes(data[: int(len(data) * remains)])
    outcome = check()
    assert (outcome.status, outcome.rules("error"), outcome.covered) == (1, ["damaged"], [])
    assert outcome.finding("damaged")["message"].startswith(name)


@pytest.mark.parametrize(("version", "status"), [(__version__, 1), ("99.0.0", 0), (None, 0)])
def test_only_this_version_is_held_to_its_kernels(native, check, monkeypatch, version, status):
    staging, *others = registry.UNITS["sm70"]
    grown = replace(staging, kernels=(*staging.kernels, "evoformer_added"))
    monkeypatch.setitem(registry.UNITS, "sm70", [grown, *others])
    manifest = load_manifest(native)
    assert manifest.version == __version__
    write_manifest(replace(manifest, version=version))
    assert check().status == status


def test_a_folder_from_the_build_command(built):
    assert Outcome(built, "--require=7.0;9.0", "--strict").status == 0
