"""The version has one source, and the wheel says that it is typed."""

import subprocess
import sys

from hatchling.builders.wheel import WheelBuilder

import evoformer
from ci.release.matrix import ROOT


def test_the_wheel_takes_the_packages_version_and_holds_py_typed():
    builder = WheelBuilder(str(ROOT))
    assert builder.metadata.version == evoformer.__version__
    files = {file.distribution_path for file in builder.recurse_included_files()}
    assert "evoformer/py.typed" in files


def test_a_source_tree_that_is_not_installed_prints_its_version():
    command = [sys.executable, "-S", "-m", "evoformer", "--version"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert printed == f"evoformer {evoformer.__version__}\n"


def test_the_version_costs_no_import():
    code = (
        "import sys; before = set(sys.modules); from evoformer import __version__;"
        "print(*sys.modules.keys() - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=ROOT, text=True)
    assert loaded.split() == ["evoformer"]
