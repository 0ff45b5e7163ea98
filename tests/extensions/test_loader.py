"""Which build a merged wheel loads, on a stand-in for NVML."""

import json
import os
import subprocess
import sys

import pytest

from evoformer.errors import BuildError
from evoformer.extensions.standalone import loader
from tests.extensions.made_up import merged, without_gpu_choice

SHOW = "-S", "-c", "import toy; print(toy.SM)"
BY_BUS = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def files(sm):
    module = f"SM = {sm}\nif __name__ == '__main__':\n    print(SM)\n".encode()
    return {
        "toy/__init__.py": b"from toy.inner import SM",
        **dict.fromkeys(["toy/inner.py", "toy/other.py", "toy/__main__.py", "single.py"], module),
        "toy/number.txt": str(sm).encode(),
        "shared/part/__init__.py": module,
        "toy-1.0.data/platlib/from_data.py": module,
        "toy-1.0.data/scripts/tool": b"#!python\n",
        "toy.pth": b"# the same in each\n",
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return merged(tmp_path_factory.mktemp("merged"), "9.0;7.0;8.0", files)


def visible(text):
    return {"CUDA_VISIBLE_DEVICES": text}


@pytest.mark.parametrize(
    ("node", "variables", "build"),
    [
        ("70", {}, 70),
        ("90 90 90 90", visible("2,3"), 90),
        ("86", {}, 80),
        ("80 89", {}, 80),
        ("70x 80", {}, 80),
        ("70x 80 90", visible("0") | BY_BUS, 80),
        ("70 90", visible("1") | BY_BUS, 90),
        ("70 90 80", visible("1,7,0") | BY_BUS, 90),
        ("70 90 80", visible("2,-1,0") | BY_BUS, 80),
        ("70 90", visible("GPU-200-abcdef"), 90),
        ("60 90", visible("GPU-2"), 90),
        ("70 80m 90m", visible("MIG-202-abcdef"), 80),
        ("70 80m 90m", visible("MIG-301"), 90),
        ("70 80m", visible("MIG-GPU-200-abcdef/1/0"), 80),
        ("70 90", {"EVOFORMER_GPU": "9.0"}, 90),
        ("70", {"EVOFORMER_GPU": " sm_86\r"}, 80),
        ("90", {"EVOFORMER_GPU": ""}, 90),
        # No GPU
        ("", {}, 70),
        ("60", visible(""), 70),
        ("60", visible("-1"), 70),
        ("60", visible("NoDevFiles"), 70),
        ("60", visible("1"), 70),
    ],
)
def test_the_choice_starts_no_cuda(site, on_node, tmp_path, node, variables, build):
    done = on_node(site, node, *SHOW, **variables)
    assert (done.stdout, done.stderr) == (f"{build}\n", "")
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    ("node", "variables"), [("70 90", visible("0")), ("70 90m", visible("0") | BY_BUS)]
)
def test_where_cuda_numbers_gpus_its_own_way_a_child_asks_it(
    site, on_node, tmp_path, node, variables
):
    code = "import os, toy; print(toy.SM, os.getpid())"
    build, pid = on_node(site, node, "-c", code, CUDA_SEES="90", **variables).stdout.split()
    assert build == "90"
    assert (tmp_path / "started").read_text() != pid


@pytest.mark.parametrize(
    ("node", "variables", "words"),
    [
        ("60", {}, "none for Model 60 (6.0). Build it again: evoformer wheel toy==1.0 --archs"),
        ("80 100", {}, "none for Model 100 (10.0)"),
        ("70 80 70", {}, "sees Model 70 (7.0) and Model 80 (8.0). Show it one kind"),
        ("70 80 90", visible("GPU-1,GPU-3"), "sees Model 70 (7.0) and Model 90 (9.0)"),
        ("70 80", visible("0"), "does not tell which GPU"),
        ("70", {"EVOFORMER_GPU": "6.0"}, "none for the GPU in EVOFORMER_GPU (6.0)"),
        ("70", {"EVOFORMER_GPU": "V100"}, "EVOFORMER_GPU is 'V100'. Set it to one of those"),
    ],
)
def test_a_refusal_is_not_taken_for_an_absent_package(site, on_node, node, variables, words):
    code = "try: import toy\nexcept ImportError: pass"
    done = on_node(site, node, "-c", code, **variables)
    assert "RuntimeError: toy has builds for 7.0, 8.0, 9.0, but" in done.stderr
    assert words in done.stderr


def test_without_nvml_only_a_node_with_no_gpu_gets_the_default(site, tmp_path, monkeypatch):
    def absent(name):
        raise OSError(name)

    manifest = json.loads((site / "_toy_builds/gpu-builds.json").read_text())
    monkeypatch.setattr(os, "environ", without_gpu_choice())
    monkeypatch.setattr(loader.ctypes, "CDLL", absent)
    monkeypatch.setattr(loader, "_DEVICE_FILES", f"{tmp_path}/nvidia[0-9]*")
    monkeypatch.setattr(loader, "_ask_cuda_in_a_child", lambda: [loader.Gpu("H100", "9.0")])
    assert loader.choose(manifest) == "sm70"
    (tmp_path / "nvidia0").touch()
    assert loader.choose(manifest) == "sm90"


@pytest.mark.parametrize(("node", "build"), [("75", 70), ("89", 80), ("120", 80), ("130", 80)])
def test_ptx_serves_later_gpus(tmp_path, on_node, node, build):
    assert on_node(merged(tmp_path, "7.0;8.0+PTX", files), node, *SHOW).stdout == f"{build}\n"


THREADS = """
from concurrent.futures import ThreadPoolExecutor as Pool
print(*set(Pool(8).map(lambda name: __import__(name).SM, ["toy", "single"] * 8)))
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ("-m", "toy"),
        ("-m", "toy.other"),
        ("-m", "single"),
        ("-c", "from toy.inner import SM; print(SM)"),
        ("-c", "from single import *; print(SM)"),
        ("-c", "import from_data; print(from_data.SM)"),
        ("-c", "import shared.part; print(shared.part.SM)"),
        ("-c", "import importlib, toy; print(importlib.reload(toy).SM)"),
        ("-c", "import pkgutil; print(int(pkgutil.get_data('toy', 'number.txt')))"),
        ("-c", "from importlib.resources import *; print((files('toy')/'number.txt').read_text())"),
        ("-c", THREADS),
    ],
)
def test_each_way_into_python_code(site, on_node, arguments):
    done = on_node(site, "80", *arguments)
    assert (done.stdout, done.stderr) == ("80\n", "")


def test_what_is_shared_stays_in_its_place(site):
    assert (site / "toy.pth").exists() and (site / "toy-1.0.data/scripts/tool").exists()
    assert not (site / "shared/__init__.py").exists()  # another package may use the namespace


@pytest.mark.parametrize("path", ["toy-1.0.data/scripts/tool", "toy-1.0.dist-info/METADATA"])
def test_what_no_loader_can_choose_must_not_differ(tmp_path, path):
    with pytest.raises(BuildError, match=f"differ in {path}"):
        merged(tmp_path, "7.0;8.0", lambda sm: files(sm) | {path: str(sm).encode()})


FORK = """
import os, toy, torch
if (pid := os.fork()) == 0:
    total = int(torch.ones(3).cuda().sum())
    print(toy.SM, "%d%d" % torch.cuda.get_device_capability(), total, flush=True)
    os._exit(0)
os.waitpid(pid, 0)
"""


@pytest.mark.gpu
def test_on_a_real_gpu_a_forked_child_can_start_cuda(tmp_path):
    import torch

    own = "{}.{}".format(*torch.cuda.get_device_capability())
    site = merged(tmp_path, f"5.0;{own}", files)
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", FORK], env=environment, text=True)
    assert output.split() == [own.replace(".", "")] * 2 + ["3"]
