"""The release folder, assembled from made-up packages and the real recipes."""

import hashlib
import io
import json
import subprocess
import tarfile
import zipfile
from types import SimpleNamespace

import pytest

from ci.release import ReleaseError, contents, recipes
from ci.release.matrix import ROOT, load_matrix, project_version
from ci.slow.spack_replay import Recipe
from evoformer.archs.gpus import Version
from evoformer.runtime.manifest import Manifest, Module, Unit
from tests.release.easyconfig import read_easyconfig

NAME = f"evoformer-{project_version()}"
CUBIN = b"device code"
WHEEL = {
    "evoformer/__init__.py": "",
    "evoformer/_native/sm_80/staging.cubin": CUBIN,
    f"{NAME}.dist-info/METADATA": f"Name: evoformer\nVersion: {project_version()}\n"
    "License: Apache-2.0\nRequires-Dist: torch>=2.1\nRequires-Dist: lz4>=4; extra == 'audit'\n",
}


def digest(data):
    return hashlib.sha256(data).hexdigest()


def write_wheel(path, files):
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in {**files, "evoformer/_native/libevoformer.so": path.name}.items():
            wheel.writestr(name, data)
    return path


@pytest.fixture
def release(tmp_path):
    sdist, out = tmp_path / f"{NAME}.tar.gz", tmp_path / "release"
    with tarfile.open(sdist, "w:gz") as archive:
        archive.add(ROOT / "recipes", f"{NAME}/recipes", filter=without_caches)
        archive.addfile(tarfile.TarInfo(f"{NAME}/evoformer/__init__.py"), io.BytesIO())
    tags = {"x86_64": "manylinux1_x86_64.manylinux_2_5_x86_64", "aarch64": "manylinux_2_28_aarch64"}
    wheels = {
        cpu: write_wheel(tmp_path / f"{NAME}-py3-none-{tag}.whl", WHEEL)
        for cpu, tag in tags.items()
    }
    (tmp_path / "sm_80").mkdir()
    (tmp_path / "sm_80/staging.cubin").write_bytes(CUBIN)
    units = {"staging": Unit("sm_80/staging.cubin", digest(CUBIN))}
    merged = Manifest(
        tmp_path, "abi", "src", None, (Module("sm_80", "sm80", Version(12, 9), units),)
    )

    def assemble():
        contents.assemble(load_matrix(), sdist, list(wheels.values()), merged, out, out.as_uri())
        subprocess.run(["tar", "-xf", out / f"{NAME}-recipes.tar.gz"], cwd=tmp_path, check=True)

    return SimpleNamespace(sdist=sdist, wheels=wheels, out=out, assemble=assemble)


def without_caches(member):
    return None if "__pycache__" in member.name else member


def test_the_checksums_cover_every_file_and_a_second_run_changes_none(release):
    release.assemble()
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=release.out, check=True)
    sums = (release.out / "SHA256SUMS").read_text()
    packages = [path.name for path in (release.sdist, *release.wheels.values())]
    extras = ["coverage.txt", f"{NAME}.cdx.json", f"{NAME}-recipes.tar.gz"]
    assert sorted(sums.split()[1::2]) == sorted(packages + extras)

    (release.out / "stale.whl").touch()
    release.assemble()
    assert (release.out / "SHA256SUMS").read_text() == sums
    assert not (release.out / "stale.whl").exists()


def test_the_coverage_table_admits_its_gaps(release):
    release.assemble()
    rows = {row.split()[0]: row for row in (release.out / "coverage.txt").read_text().splitlines()}
    assert "sm_80" in rows["8.6"]
    assert "NOT COVERED" in rows["7.0"]


def test_the_sbom_names_each_file_dependency_and_the_compiler(release):
    release.assemble()
    sbom = json.loads((release.out / f"{NAME}.cdx.json").read_text())
    *packages, module = sbom["metadata"]["component"]["components"]
    assert len(packages) == 3
    for entry in packages:
        assert entry["hashes"][0]["content"] == digest((release.out / entry["name"]).read_bytes())
    assert module["components"][0]["hashes"][0]["content"] == digest(CUBIN)
    assert {c["name"]: c["scope"] for c in sbom["components"]} == {
        "torch": "required",
        "lz4": "optional",
    }
    assert sbom["metadata"]["tools"]["components"][0]["version"] == load_matrix().nvrtc


@pytest.mark.parametrize("cpu", ["x86_64", "aarch64"])
def test_the_easyconfigs_get_the_real_location_and_checksum(release, tmp_path, cpu):
    release.assemble()
    paths = list(tmp_path.glob("recipes/easybuild/*.eb"))
    assert len(paths) == len(load_matrix().easybuild) + 3
    for path in paths:
        settings = read_easyconfig(path.read_text(), cpu)
        package = release.wheels[cpu] if path.stem.endswith("-whl") else release.sdist
        assert settings["sources"][0] % settings == package.name
        assert settings["source_urls"] == [release.out.as_uri()]
        assert settings["checksums"][0][package.name] == digest(package.read_bytes())


def test_the_easybuild_hook_ships_as_it_stands(release, tmp_path):
    release.assemble()
    name = "recipes/easybuild/evoformer_audit.py"
    assert (tmp_path / name).read_bytes() == (ROOT / name).read_bytes()


def test_the_spack_recipe_fetches_the_sdist_and_refuses_another(release, tmp_path):
    release.assemble()
    recipe = Recipe(next(tmp_path.rglob("package.py")), tmp_path / "prefix")
    assert not hasattr(recipe.package, "manual_download")
    assert recipe.fetch() == release.sdist.read_bytes()
    (release.out / release.sdist.name).write_bytes(b"another")
    with pytest.raises(SystemExit, match="lacks the recipe's checksum"):
        recipe.fetch()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("evoformer/_native/sm_80/staging.cubin", "differs from the merged modules"),
        ("evoformer/_native/sm_70/staging.cubin", "differs from the merged modules"),
        ("evoformer/__init__.py", f"differs from {NAME}.tar.gz"),
    ],
)
def test_a_wheel_from_an_earlier_run_is_refused(release, name, message):
    write_wheel(release.wheels["aarch64"], {**WHEEL, name: "stale"})
    with pytest.raises(ReleaseError, match=f"aarch64.whl {message} .* {name}"):
        release.assemble()
    assert not release.out.exists()


def test_a_recipe_that_cannot_be_stamped_stops_the_release(release):
    with pytest.raises(ReleaseError, match=r"new\.eb has 0 lines"):
        recipes.stamp("new.eb", "name = 'evoformer'\n", release.sdist, [], "file:///release")
