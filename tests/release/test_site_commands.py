"""The commands that docs/sites.md and the runtime images give to tools that we cannot run here."""

import csv
import os
import re
import shlex
import subprocess
import sys

import pytest

from ci.release.matrix import ROOT
from evoformer.archs.parser import parse_gpus

DOCS = (ROOT / "docs/sites.md").read_text()
IMAGE = (ROOT / "containers/runtime.Containerfile").read_text()
DEFINITION = (ROOT / "containers/evoformer.def").read_text()
DEFAULTS = dict(re.findall(r"^ARG (\w+)=(.*)", IMAGE, re.M))
CUDA_INDEX = "https://download.pytorch.org/whl/cu128"


def documented(*start):
    """The words of each command in the docs that starts so."""
    lines = "".join(re.findall(r"```sh\n(.*?)```", DOCS, re.S)).replace("\\\n", "").splitlines()
    commands = []
    for line in lines:
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)  # an unquoted ; ends a word
        lexer.whitespace_split = True
        commands.append(list(lexer))
    return [words for words in commands if tuple(words[: len(start)]) == start]


def test_apptainer_takes_the_documented_list_of_gpus_whole():
    (words,) = documented("apptainer", "build")
    fields = next(csv.reader([words[words.index("--build-arg") + 1]]))  # as Apptainer splits it
    arguments = dict(field.split("=") for field in fields)
    assert arguments.keys() <= DEFAULTS.keys()
    assert parse_gpus(arguments["GPUS"]) == parse_gpus("V100,A100")


def test_the_spack_command_keeps_torchs_nccl_and_magma():
    (words,) = documented("spack", "install", "py-evoformer+torch")
    ours, *dependencies = " ".join(words[2:]).split(" ^")
    gpus = ours.removeprefix("py-evoformer+torch ")
    assert gpus.startswith("cuda_arch=")
    assert set(dependencies) == {"py-torch+nccl+magma", f"nccl {gpus}", f"magma {gpus}"}


def test_the_docs_take_torch_for_aarch64_from_an_index_with_cuda():
    commands = [
        " ".join(words) for words in documented("pip", "install") if DEFAULTS["TORCH"] in words
    ]
    indexes = {re.search(r"\*_(\w+)\.whl", text)[1]: CUDA_INDEX in text for text in commands}
    assert indexes == {"x86_64": False, "aarch64": True}


@pytest.fixture(params=["Containerfile", "definition"])
def build_image(request, tmp_path):
    """Runs an image's commands in a real shell and Python, with stand-ins for all else."""
    if request.param == "Containerfile":
        script = IMAGE.split("target=/wheels \\\n")[1].split("\n\n")[0]
    else:
        script = DEFINITION.split("%post\n")[1].split("\n\n")[0]
        script = "set -e\n" + re.sub(r"\{\{ (\w+) \}\}", r"${\1}", script)

    def build(cpu, cuda):
        programs = {
            "uname": f"echo {cpu}",
            "python": f'[ "$1" = -m ] && echo "$@" || exec {shlex.quote(sys.executable)} -S "$@"',
            "evoformer": "",
            "rm": "",
        }
        for name, body in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        (tmp_path / "evoformer.py").write_text("attention = None")
        (tmp_path / "torch.py").write_text(
            f"__version__ = '2.10.0'\nclass version: cuda = {cuda!r}"
        )
        environment = {**DEFAULTS, "PATH": os.fspath(tmp_path)}
        return subprocess.run(
            ["/bin/sh", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return build


@pytest.mark.parametrize("cpu", ["x86_64", "aarch64"])
def test_an_image_asks_pytorchs_index_for_torch_on_aarch64_alone(build_image, cpu):
    result = build_image(cpu, cuda="12.8")
    assert result.returncode == 0, result.stderr
    torch, ours = result.stdout.splitlines()
    assert torch.endswith(DEFAULTS["TORCH"])
    assert (f"--extra-index-url={CUDA_INDEX}" in torch) == (cpu == "aarch64")
    assert "--no-index" in ours


def test_an_image_whose_torch_has_no_cuda_is_not_built(build_image):
    result = build_image("aarch64", cuda=None)
    assert result.returncode == 1
    assert "torch 2.10.0 has no CUDA. Name a CUDA build in TORCH" in result.stderr
