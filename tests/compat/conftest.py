"""The hook acts when Python starts, so each test starts a Python of its own."""

import os
import shutil
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

import evoformer

PACKAGE = Path(evoformer.__file__).parent
HOLLOW_MODEL = {"boltz/__init__.py": "", "boltz/model/__init__.py": "", "boltz/model/trunk.py": ""}
CALL = "from evoformer import _usage; _usage.calls['transition'] += 1\n"

# Lets a Python with no torch import the ops' names, in milliseconds.
_HOLLOW_OPS = {
    "_torch/api.py": "def attention(): ...\ndef triangle_attention(): ...\n"
    "def DS4Sci_EvoformerAttention(): ...\n"
    "def transition(): ...\ndef triangle_self_attention(): ...\n"
    "def triangle_multiplicative_update(): ...",
    "compat/deepspeed_ops.py": "class EvoformerFusedAttention: ...",
    "compat/cuequivariance_ops.py": "def mask_to_kv_lengths(): ...\n"
    "def serve(): ...\nattention = multiplication = lambda theirs: serve",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text) + "\n")
    return folder


class Environment:
    """A bare virtual environment, and a copy of evoformer whose ops are only names."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        self.python = folder / "venv/bin/python"
        self.site_packages = folder / "venv/lib/python{}.{}/site-packages".format(*sys.version_info)
        self.variables = {"PATH": os.environ["PATH"]}
        if "LD_LIBRARY_PATH" in os.environ:
            self.variables["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]

    def install(self):
        """As pip would."""
        shutil.copy(PACKAGE / "compat/evoformer.pth", self.site_packages)
        return self.copy_package(self.site_packages)

    def expose(self, *others):
        """As a module file would, in front of other folders."""
        package = self.copy_package(self.folder / "module")
        folders = (package / "_startup", package.parent, *others)
        self.variables["PYTHONPATH"] = os.pathsep.join(map(str, folders))
        return package

    def copy_package(self, folder):
        ignore = shutil.ignore_patterns("_native")
        return write(shutil.copytree(PACKAGE, folder / "evoformer", ignore=ignore), _HOLLOW_OPS)

    def start(self, *arguments, status=0, **variables):
        result = subprocess.run(
            [self.python, *arguments],
            cwd=self.folder,
            env=self.variables | variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, result.stderr
        return result

    def run(self, code, replace="deepspeed,cuequivariance", **options):
        variables = {} if replace is None else {"EVOFORMER_REPLACE": replace}
        return self.start("-c", textwrap.dedent(code), **variables, **options)


@pytest.fixture
def bare(tmp_path):
    return Environment(tmp_path)


@pytest.fixture
def installed(bare):
    bare.install()
    return bare
