import json
import subprocess
from dataclasses import replace

import pytest

from evoformer._binary.elf import Elf
from evoformer.errors import InstallationError
from evoformer.runtime.manifest import (
    load_manifest,
    native_dir,
    read_unit,
    verify_launcher,
    write_manifest,
)
from tests.runtime import made_up


@pytest.fixture
def manifest(tmp_path):
    return made_up.install("7.0;8.0+PTX", tmp_path)


def test_what_was_written_is_read_back(manifest):
    assert load_manifest(manifest.directory) == manifest
    assert read_unit(manifest, manifest.modules[0], "staging") == b"sm_70/staging.bin"
    assert verify_launcher(manifest) == manifest.directory / "libevoformer.so"


def test_the_order_of_modules_changes_no_byte(manifest):
    path = manifest.directory / "manifest.json"
    before = path.read_bytes()
    write_manifest(replace(manifest, modules=manifest.modules[::-1]))
    assert path.read_bytes() == before


def test_the_native_dir_is_in_the_package_unless_overridden(monkeypatch, tmp_path):
    monkeypatch.delenv("_EVOFORMER_NATIVE_DIR", raising=False)
    assert native_dir().parts[-2:] == ("evoformer", "_native")
    monkeypatch.setenv("_EVOFORMER_NATIVE_DIR", str(tmp_path))
    assert native_dir() == tmp_path


def test_an_unbuilt_tree_says_how_to_build(tmp_path):
    with pytest.raises(InstallationError, match=r"no compiled kernels.*pip install"):
        load_manifest(tmp_path)


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"null", b"\xff\x00", b'{"format": 1}'])
def test_a_damaged_manifest_is_refused(tmp_path, content):
    (tmp_path / "manifest.json").write_bytes(content)
    with pytest.raises(InstallationError, match=r"manifest.json is damaged.*Reinstall"):
        load_manifest(tmp_path)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda d: d.update(format=2), "has format 2"),
        (lambda d: d["modules"][0].update(target="v100"), "'v100' is not a target"),
        (lambda d: d["modules"][0].update(family="sm99"), "unknown family"),
        (lambda d: d["modules"][0].update(compiler=12), "damaged"),
        (lambda d: d["modules"][0]["units"]["staging"].update(file="../x"), "outside"),
    ],
)
def test_a_manifest_with_a_bad_field_is_refused(manifest, edit, said):
    path = manifest.directory / "manifest.json"
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))
    with pytest.raises(InstallationError, match=said):
        load_manifest(manifest.directory)


def test_a_changed_missing_or_unlisted_unit_is_refused(manifest):
    module = manifest.modules[0]
    path = manifest.directory / module.units["staging"].file
    path.write_text("other")
    with pytest.raises(InstallationError, match=r"sm_70/staging.bin is damaged.*Reinstall"):
        read_unit(manifest, module, "staging")
    path.unlink()
    with pytest.raises(InstallationError, match=r"sm_70/staging.bin is missing"):
        read_unit(manifest, module, "staging")
    with pytest.raises(InstallationError, match=r"sm_70 .* has no unit 'f16_d48'"):
        read_unit(manifest, module, "f16_d48")


def test_a_stripped_launcher_is_still_accepted(manifest):
    before = manifest.launcher.read_bytes()
    subprocess.run(["strip", "--remove-section=.note.gnu.build-id", manifest.launcher], check=True)
    assert manifest.launcher.read_bytes() != before
    assert verify_launcher(manifest) == manifest.launcher


def with_other_code(image):
    code = Elf(image).section(".text").data
    return image.replace(code, bytes(len(code)))


@pytest.mark.parametrize(
    "damage", [lambda image: image[: len(image) // 2], lambda image: b"", with_other_code]
)
def test_a_damaged_launcher_is_refused(manifest, damage):
    manifest.launcher.write_bytes(damage(manifest.launcher.read_bytes()))
    with pytest.raises(InstallationError, match=r"libevoformer.so is damaged"):
        verify_launcher(manifest)


def test_modules_alone_are_not_an_install(manifest):
    write_manifest(replace(manifest, launcher_hash=None))
    with pytest.raises(InstallationError, match="no launcher"):
        verify_launcher(load_manifest(manifest.directory))
