"""The whole command, with a real nvcc, on the packages in packages/. ci/extensions runs it."""

import base64
import csv
import hashlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.audit.outcome import Outcome

NVCC = os.environ.get("_EVOFORMER_TEST_NVCC")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not NVCC, reason="ci/extensions runs these")]

ROOT = Path(__file__).parents[2]
PACKAGES = Path(__file__).with_name("packages")
ORDERS = "7.5;8.0", "8.0;7.5"  # CUDA 13 starts at 7.5


class Built:
    def __init__(self, folder, source, *options, archs=ORDERS[0], **variables):
        command = [sys.executable, "-m", "evoformer", "wheel", source, "--archs", archs, *options]
        command += ["--out", folder / "dist", "--build-dir", folder / "work"]
        environment = os.environ | {"CUDA_HOME": str(Path(NVCC).parents[1])} | variables
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        self.status, self.said = done.returncode, done.stderr
        self.wheels = list(folder.glob("dist/*"))
        assert done.stdout.splitlines() == list(map(str, self.wheels)), self.said

    def audited(self, *options, archs=ORDERS[0]):
        assert self.status == 0, self.said
        found = Outcome(*self.wheels, "--strict", "--require", archs, *options)
        assert found.status == 0, found.findings
        return found

    def targets(self, *options, **named):
        return sorted(target for target, _ in self.audited(*options, **named).images())

    def refused(self, *words):
        assert (self.status, self.wheels) == (1, []), self.said
        assert all(word in self.said for word in words), self.said


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def copy_of(name, folder):
    return shutil.copytree(PACKAGES / name, folder / "source")


@pytest.mark.parametrize("archs", ORDERS)
@pytest.mark.parametrize("name", ["hardcoded", "with_cmake"])
def test_one_build_gets_exactly_the_list(tmp_path, name, archs):
    before = contents(PACKAGES / name)
    built = Built(tmp_path, PACKAGES / name, archs=archs)
    assert built.targets() == ["sm_75", "sm_80"]
    assert "compiled scale.cu" in built.said
    assert contents(PACKAGES / name) == before
    with zipfile.ZipFile(*built.wheels) as wheel:
        assert not any("_builds" in name for name in wheel.namelist())


def test_an_rpath_names_the_sites_toolkit_and_an_sdist_is_a_source(tmp_path):
    sdist = shutil.make_archive(tmp_path / "hardcoded-1.0", "gztar", PACKAGES, "hardcoded")
    built = Built(tmp_path, sdist, archs="8.0+PTX")
    assert built.targets(archs="8.0") == ["compute_80", "sm_80"]
    shutil.unpack_archive(*built.wheels, tmp_path / "site", "zip")
    command = ["patchelf", "--print-rpath", *tmp_path.glob("site/hardcoded/*.so")]
    folders = subprocess.check_output(command, text=True).strip().split(":")
    assert any(Path(folder).with_name("include").joinpath("cuda.h").exists() for folder in folders)


@pytest.fixture(scope="module", params=ORDERS)
def split(request, tmp_path_factory):
    """One order is split by the audit's finding, and the other by a template."""
    options = ["--env", "GPU_ARCH={sm}"] * (request.param == ORDERS[1])
    folder = tmp_path_factory.mktemp("split")
    built = Built(folder, PACKAGES / "faulty", *options, archs=request.param)
    assert ("GPU_ARCH names one" if options else "order of -gencode") in built.said
    return built


def test_each_gpu_has_its_own_kernel(split):
    kernels = [(f"sm_{sm}", [f"_Z9attentionILi{sm}EEvPi"]) for sm in (75, 80)]
    assert [image for image in sorted(split.audited().images()) if image[1]] == kernels


def test_the_record_verifies(split):
    with zipfile.ZipFile(*split.wheels) as wheel:
        rows = list(csv.reader(wheel.read("faulty-1.0.dist-info/RECORD").decode().splitlines()))
        assert [row[0] for row in rows] == wheel.namelist()
        for name, digest, size in rows[:-1]:
            data = wheel.read(name)
            expected = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode()
            assert (f"{digest}=", int(size)) == (f"sha256={expected}", len(data))


WAYS = {
    "import, and ctypes beside __file__": "import faulty; faulty.main()",
    "a top-level extension module, and $ORIGIN": (
        "import faulty_cuda as m; assert m.neighbour == 42; print(m.built_for)"
    ),
    "find_spec from inside the package": (
        "import ctypes, faulty, importlib.util as u\n"
        "print(ctypes.CDLL(u.find_spec('faulty_cuda').origin).built_for())"
    ),
}
LOAD_LIBRARY = """
import ctypes, importlib.machinery, os, faulty, torch
spec = importlib.machinery.PathFinder.find_spec("libattention", faulty.__path__)
torch.ops.load_library(spec.origin)
print(*(ctypes.CDLL(path).built_for() for path in torch.ops.loaded_libraries))
"""


def test_each_way_of_loading_gets_the_right_build(split, tmp_path, on_node):
    environment = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    python, (site,) = environment / "bin/python", environment.glob("lib/*/site-packages")
    (site / "neighbour/lib").mkdir(parents=True)
    library = PACKAGES / "faulty/neighbour.c", "-o", site / "neighbour/lib/libneighbour.so"
    subprocess.run(["gcc", "-shared", "-fPIC", *library], check=True)
    before = set(environment.rglob("*"))
    pip = [sys.executable, "-m", "pip", "--python", python, "--quiet"]
    subprocess.run([*pip, "install", "--no-index", *split.wheels], check=True)

    for node, build in ("75", "75"), ("86", "80"), ("", "75"):
        for way, code in WAYS.items():
            done = on_node("", node, "-c", code, python=python)
            assert done.stdout == f"{build}\n", (way, done.stderr)
        assert on_node("", node, python=environment / "bin/faulty").stdout == f"{build}\n"
    assert on_node(site, "80", "-c", LOAD_LIBRARY).stdout == "80\n"

    subprocess.run([*pip, "uninstall", "--yes", "faulty"], check=True)
    assert set(environment.rglob("*")) == before


def test_a_failed_build_resumes_from_a_git_url(tmp_path):
    source = copy_of("faulty", tmp_path)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in ["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=All"]:
        subprocess.run([*git, *command], check=True)
    (tmp_path / "fail").write_text("80")
    arguments = tmp_path, f"git+file://{source}", "--env=GPU_ARCH={sm}"
    failed = Built(*arguments, FAIL_FOR=str(tmp_path / "fail"))
    assert (failed.status, failed.wheels) == (2, [])
    assert "the build of faulty for 8.0 failed" in failed.said and "make: ***" in failed.said
    assert "make: ***" in next(tmp_path.glob("work/*/logs/8.0.log")).read_text()
    (tmp_path / "fail").write_text("")
    resumed = Built(*arguments, FAIL_FOR=str(tmp_path / "fail"), MAX_JOBS="1")
    assert "Keeping the finished build for 7.5" in resumed.said
    assert resumed.said.count("compiled attention.cu") == 1
    resumed.audited()


def test_a_fault_that_splitting_does_not_cure_is_refused(tmp_path):
    source = copy_of("faulty", tmp_path)
    shutil.copyfile(ROOT / "tests/audit/fault.cu", source / "attention.cu")
    Built(tmp_path, source).refused("7.5", "--env 'NAME={sm}'")


def test_a_cpu_stub_is_refused(tmp_path):
    Built(tmp_path, PACKAGES / "hardcoded", "--env=STUB=1").refused("CPU stub", "7.5, 8.0", ".whl")


def test_a_downloaded_wheel_is_refused(tmp_path):
    source = copy_of("with_cmake", tmp_path)
    library = source / "with_cmake/ready.so"
    subprocess.run([NVCC, "-arch=sm_80", "-c", source / "scale.cu", "-o", library], check=True)
    (source / "setup.py").write_text(
        "import setuptools; setuptools.setup(packages=['with_cmake'], package_data={'': ['*.so']})"
    )
    Built(tmp_path, source).refused("no code for 7.5", "ready.so", "downloaded", "--env")


def test_a_file_for_hopper_alone_needs_a_waiver_and_no_second_build(tmp_path):
    arguments = tmp_path, PACKAGES / "hardcoded", "--env=WITH_HOPPER=1"
    Built(*arguments, archs="8.0;9.0").refused("8.0", "hopper.cu (sm_90a)", "--policy")
    policy = tmp_path / "policy.toml"
    policy.write_text('format = 1\n[[waiver]]\npackage = "hardcoded"\nreason = "It checks the GPU"')
    built = Built(*arguments, "--policy", policy, archs="8.0;9.0")
    assert "compiled" not in built.said
    targets = built.targets("--policy", policy, archs="8.0;9.0")
    assert targets == ["compute_90a", "sm_80", "sm_90a", "sm_90a"]


def test_an_image_gets_all_that_it_needs_through_the_engine(tmp_path):
    """The stand-in for podman keeps none of the caller's variables, as a container does."""
    engine = tmp_path / "podman"
    engine.write_text(
        f'#!/bin/sh\necho "$*" >>{tmp_path}/calls\nuntil [ "$1" = site:1 ]; do shift; done; shift\n'
        f'exec env -i PATH="$PATH" CUDA_HOME={Path(NVCC).parents[1]} "$@"\n'
    )
    engine.chmod(0o755)
    options = "--image=site:1", f"--python={sys.executable}"
    outside = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_HOME": "/absent", "STUB": "1"}
    built = Built(tmp_path, PACKAGES / "hardcoded", *options, CONTAINER_ENGINE="podman", **outside)
    assert built.targets() == ["sm_75", "sm_80"]
    calls = (tmp_path / "calls").read_text()
    assert calls.count("run --rm") == 3 and str(PACKAGES) not in calls
