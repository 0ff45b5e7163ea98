"""Each gate must stop the fault that it is for. ci/matrix shows that a sound wheel passes."""

import platform
import subprocess
from dataclasses import replace

import pytest

from ci.release import ReleaseError, gates
from ci.release.matrix import ROOT, load_matrix
from evoformer.archs.gpus import Version
from evoformer.runtime.manifest import Manifest, Module

MATRIX = load_matrix()


def site_with_launcher(site, *flags):
    launcher = site / "evoformer/_native/libevoformer.so"
    launcher.parent.mkdir(parents=True)
    command = ["g++", "-shared", "-x", "c++", "-", "-o", launcher, *flags]
    subprocess.run(command, input=b"int answer;", check=True)
    return site


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_a_search_path_of_either_kind_is_refused(tmp_path, tags):
    with pytest.raises(ReleaseError, match="has an RPATH"):
        gates.check_libraries(site_with_launcher(tmp_path, f"-Wl,{tags},-rpath,/opt/conda/lib"))


def test_a_grafted_library_is_refused(tmp_path):
    assert "no RPATH" in gates.check_libraries(site_with_launcher(tmp_path))
    (tmp_path / "libstdc++-1234.so.6").touch()
    with pytest.raises(ReleaseError, match=r"holds libstdc\+\+"):
        gates.check_libraries(tmp_path)


@pytest.mark.parametrize(
    ("tag", "verdict", "message"),
    [
        ("py3-none-manylinux_2_34_x86_64", "manylinux_2_17_x86_64", "Its name"),
        ("py3-none-linux_x86_64", "manylinux_2_17_x86_64", "Its name"),
        ("py3-none-manylinux_2_28_aarch64", "manylinux_2_28_aarch64", "not for x86_64"),
        ("py3-none-manylinux_2_28_x86_64", "manylinux_2_34_x86_64", "auditwheel's verdict"),
        ("py3-none-manylinux_2_28_x86_64", "linux_x86_64", "auditwheel's verdict"),
        ("cp311-cp311-manylinux_2_28_x86_64", "manylinux_2_5_x86_64", "tied to one Python"),
    ],
)
def test_a_wheel_for_another_platform_is_refused(tag, verdict, message):
    with pytest.raises(ReleaseError, match=message):
        gates.check_platform(f"evoformer-1-{tag}.whl", verdict, "x86_64", "2.28")


def test_glibc_versions_compare_as_numbers():
    name, verdict = "evoformer-1-py3-none-manylinux_2_5_x86_64.whl", "manylinux_2_5_x86_64"
    assert gates.check_platform(name, verdict, "x86_64", "2.28") == verdict


def test_a_wheel_over_the_limit_is_refused(tmp_path):
    (wheel := tmp_path / "a.whl").write_bytes(bytes(11))
    with pytest.raises(ReleaseError, match="11 bytes, over the limit of 10"):
        gates.check_size(wheel, replace(MATRIX, max_wheel_bytes=10))


def test_modules_from_another_compiler_are_refused(tmp_path):
    manifest = Manifest(tmp_path, "", "", None, (Module("sm_80", "sm80", Version(13, 0), {}),))
    with pytest.raises(ReleaseError, match=r"NVRTC 13\.0 built it"):
        gates.check_compiler(manifest, MATRIX)


def test_a_cross_built_launcher_is_judged_for_its_own_cpu(tmp_path):
    launcher = site_with_launcher(tmp_path) / "evoformer/_native/libevoformer.so"
    cpu, number = ("aarch64", 183) if platform.machine() == "x86_64" else ("x86_64", 62)
    image = bytearray(launcher.read_bytes())
    image[18] = number  # e_machine
    launcher.write_bytes(image)
    (script := tmp_path / "verify").write_text(
        "import pathlib, sys\n"
        "from evoformer.runtime import manifest as m\n"
        "path = pathlib.Path(sys.argv[1])\n"
        "hashes = m.hash_launcher(path.read_bytes())\n"
        "print(m.verify_launcher(m.Manifest(path.parent, '', '', hashes, ())))\n"
    )
    assert gates.run_as_on(cpu, ROOT, str(script), str(launcher)) == f"{launcher}\n"
    with pytest.raises(ReleaseError, match="another CPU type"):
        gates.run_as_on(platform.machine(), ROOT, str(script), str(launcher))
