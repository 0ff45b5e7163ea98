"""What users wrote and stored with 0.1.0 still works. See README.md before changing a test here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.build.tiny_tree import write_tiny_tree
from tests.released import reports, stored
from tests.standin.compiler import ROOT

HERE = Path(__file__).parent
# These keep their type, but not their words or their value.
FREE = {"message", "cure", "error", "examples", "passed_over", "problems", "seconds"}


def differences(saved, found, where="", is_free=False):
    if type(found) is not type(saved):
        yield f"{where} was {saved!r}, and is {found!r}"
    elif isinstance(saved, dict):
        yield from (f"{where}.{key} is gone" for key in saved.keys() - found.keys())
        for key in saved.keys() & found.keys():
            yield from differences(saved[key], found[key], f"{where}.{key}", is_free or key in FREE)
    elif isinstance(saved, list) and len(saved) == len(found):
        for index, pair in enumerate(zip(saved, found, strict=True)):
            yield from differences(*pair, f"{where}[{index}]", is_free)
    elif found != saved and (isinstance(saved, list) or not is_free):
        yield f"{where} was {saved!r}, and is {found!r}"


def run_program(name, folder, search_path, **variables):
    ours = ("EVOFORMER_", "TORCH_CUDA_ARCH_LIST")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(ours)}
    environment |= variables | {"PYTHONPATH": os.pathsep.join(map(str, search_path))}
    command = [sys.executable, HERE / name]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("as released.\n")


def test_stored_modules_and_every_json_key(tmp_path):
    saved = json.loads((HERE / "reports.json").read_text())
    assert list(differences(saved, reports.collect(tmp_path))) == []


def test_a_lost_key_or_another_value_would_be_noticed():
    saved = {"gpus": [{"covered": True, "module": "sm_80", "cure": "Do this."}]}
    assert not list(differences(saved, {"gpus": [saved["gpus"][0] | {"cure": "Or", "new": 1}]}))
    assert len(list(differences(saved, {"gpus": [{"module": "sm_86", "cure": None}]}))) == 3


@pytest.mark.slow
def test_a_program_that_uses_the_library(tmp_path):
    search_path = ROOT / "evoformer/_startup", ROOT
    libraries = "deepspeed,cuequivariance"
    run_program("use_library.py", tmp_path, search_path, EVOFORMER_REPLACE=libraries)


@pytest.mark.slow
def test_a_script_that_uses_the_commands(tmp_path):
    native = stored.install(tmp_path / "modules")
    tree = write_tiny_tree(tmp_path / "tree")
    run_program("use_commands.py", tree, [ROOT], _EVOFORMER_NATIVE_DIR=str(native))
