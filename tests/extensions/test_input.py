"""What `evoformer wheel` settles before it builds."""

import os
import sys
from types import SimpleNamespace

import grimp
import pytest

from evoformer.archs.parser import parse_targets
from evoformer.cli import main
from evoformer.extensions import place, source, variables
from tests.audit.made_up import write_tree

NVCC_13 = "#!/bin/sh\necho 'release 13.0, V13.0.88 sm_75 sm_80 sm_90'\n"


@pytest.fixture
def here(tmp_path, monkeypatch):
    write_tree(tmp_path, {"cuda/bin/nvcc": NVCC_13.encode(), "toy/setup.py": b"", "file": b""})
    (tmp_path / "cuda/bin/nvcc").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "exported", "words"),
    [
        (["./toy", "--archs=V100"], {}, "cannot compile for 7.0 (V100). Set CUDA_HOME to CUDA 12"),
        (["./toy", "--archs=B200"], {}, "CUDA 12.8 or later"),
        (["./toy", "--archs=compute_90"], {}, "only PTX for 9.0"),
        (["./toy", "--archs="], {}, "names no GPU"),
        (["./toy", "--env=ARCH"], {}, "is not NAME=VALUE"),
        (["./toy", "--env=ARCH={SM}"], {}, "unknown placeholder {SM}"),
        (["./toy", "--out=file/dist"], {}, "not a folder that you can write to"),
        (["./toy", "--python=absent"], {}, "is not a program"),
        (["./toy", "--python=true"], {}, "gave no answer"),
        (["./toy", "--build-dir=a b"], {}, "Give another --build-dir"),
        (["./toy", "--image=site.sif"], {"PATH": "/absent"}, "needs apptainer or singularity"),
        (["./toy"], {"MAX_JOBS": "many"}, "MAX_JOBS is 'many'"),
        (["./toy"], {"CUDA_HOME": "/absent"}, "CUDA_HOME is /absent, which has no bin/nvcc"),
        (["./toy", "--env=CUDA_HOME=/absent"], {}, "CUDA_HOME is /absent"),
        (["toy"], {}, "Write ./toy for the folder"),
        (["./absent"], {}, "there is no file or folder"),
        (["./cuda"], {}, "has no pyproject.toml or setup.py"),
        (["toy-1.0-py3-none-any.whl"], {}, "is built already"),
        ([""], {}, "is no source"),
    ],
)
def test_bad_input_is_refused_at_once(here, monkeypatch, capsys, arguments, exported, words):
    for name, value in exported.items():
        monkeypatch.setenv(name, value)
    usual = ["--archs=8.0", "--out=dist", f"--python={sys.executable}"]
    assert main(["wheel", *usual, *arguments]) == 2
    assert words in capsys.readouterr().err
    assert not (here / "dist").exists()


def test_a_copy_leaves_out_earlier_builds_and_keeps_what_links_lead_to(here):
    stale = ["build/temp.linux/k.o", "cmake/CMakeCache.txt", ".venv/pyvenv.cfg", "dist/old.whl"]
    write_tree(here / "toy", dict.fromkeys([*stale, "build/script.py", "k.o", "k.cu"], b""))
    for name, target in {
        "out": "../cuda",
        "in": here / "toy/k.cu",
        "loop": "..",
        "no": "/no",
    }.items():
        (here / "toy" / name).symlink_to(target)

    def copy():
        return source.snapshot(
            source.parse(f"toy @ file://{here}/toy"), here / "c", [here / "toy/dist"]
        )

    first = copy()
    files = {str(path.relative_to(first.path)) for path in first.path.rglob("*") if path.is_file()}
    assert files == {"setup.py", "build/script.py", "k.o", "k.cu", "in", "out/bin/nvcc"}
    assert os.readlink(first.path / "in") == "k.cu"
    assert (first.path / "k.o").stat().st_mtime < (first.path / "k.cu").stat().st_mtime
    assert copy().identity == first.identity
    (here / "toy/k.cu").write_text("edited")
    assert copy().identity != first.identity


@pytest.mark.parametrize(
    ("text", "pinned"),
    [
        ("toy[extra]>=1", "toy==1.2"),
        ("git+ssh://git@host/toy.git", "git+ssh://git@host/toy.git@abc"),
        ("toy @ git+file:///toy@a/b#subdirectory=c", "git+file:///toy@abc#subdirectory=c"),
    ],
)
def test_each_build_gets_the_same_source(text, pinned):
    origin = {"vcs_info": {"commit_id": "abc"}} if "git+" in text else {}
    entry = {"metadata": {"name": "toy", "version": "1.2+cu12"}, "download_info": origin}
    assert source.pinned(source.parse(text), {"install": [entry]}).text == pinned


def settings(name, version, exported=(), given=()):
    tools = SimpleNamespace(environment=dict(exported), cutlass="/installed")
    return variables.combine(variables.known_for(name, version), tools, variables.parse(given))


def test_deepspeed_needs_no_env():
    found = settings("DeepSpeed", "0.18.5", {"DS_EVOFORMER_GPU_ARCH": "80"})
    assert variables.differ_by_gpu(found) == ["DS_EVOFORMER_GPU_ARCH"]
    assert variables.expand(found, parse_targets("V100"))["DS_EVOFORMER_GPU_ARCH"] == "70"
    assert found["CPATH"].startswith("/installed/include:")
    own = settings("deepspeed", "0.18.10", {"CUTLASS_PATH": "/own"}, ["DS_ACCELERATOR=x"])
    assert not variables.differ_by_gpu(own)
    assert own["CPATH"].startswith("/own/include:") and own["DS_ACCELERATOR"] == "x"


def test_lists_do_not_split_a_build():
    found = settings("flash_attn", "2.8", given=["A=-D{cc_list} ${HOME}=1"])
    assert not variables.differ_by_gpu(found)
    values = variables.expand(found, parse_targets("9.0+PTX;8.0"))
    assert values["FLASH_ATTN_CUDA_ARCHS"] == "80;90" and values["A"] == "-D8.0;9.0 ${HOME}=1"
    assert values["TORCH_CUDA_ARCH_LIST"] == "8.0;9.0+PTX"


@pytest.mark.parametrize(
    ("engine", "image", "mount"),
    [("podman", "site:1", "--volume={0}:{0}"), ("apptainer", "docker://site:1", "--bind={0}")],
)
def test_each_engine_sees_the_work_folder(tmp_path, monkeypatch, engine, image, mount):
    (tmp_path / engine).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CONTAINER_ENGINE", raising=False)
    monkeypatch.setenv("PIP_INDEX_URL", "https://user:secret@index.example")
    prefix = place.in_image(image, "python3", tmp_path).prefix
    assert (prefix[0], prefix[-1]) == (engine, image) and mount.format(tmp_path) in prefix
    assert "secret" not in " ".join(prefix)


def test_it_shares_nothing_with_our_own_build_and_what_is_copied_stands_alone():
    graph = grimp.build_graph("evoformer", include_external_packages=True, cache_dir=None)
    assert not graph.chain_exists("evoformer.extensions", "evoformer.build", as_packages=True)
    for module in graph.find_children("evoformer.extensions.standalone"):
        assert graph.find_modules_directly_imported_by(module) <= sys.stdlib_module_names
