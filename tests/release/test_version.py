"""The version has one source, and the wheel says that it is typed."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from hatchling.builders.wheel import WheelBuilder

import evoformer
from ci.release import ReleaseError
from ci.release.bump import bump
from ci.release.matrix import ROOT
from evoformer._ops.registry import UNITS
from tests.build.tiny_tree import contents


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


@pytest.fixture
def project(tmp_path):
    """A repository whose tag has other kernels than its tree."""
    for name in "evoformer", "containers", "recipes", "docs":
        ignore = shutil.ignore_patterns("_native", "__pycache__", "*.png")
        shutil.copytree(ROOT / name, tmp_path / name, ignore=ignore)
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in "init -q", "add evoformer", "commit -qm Release", "tag released":
        subprocess.run([*git, *command.split()], check=True)
    with (tmp_path / "evoformer/_ops/registry.py").open("a") as file:
        file.write("UNITS.clear()\n")
    return tmp_path


def test_one_command_moves_every_file_to_the_next_version(project):
    old = evoformer.__version__
    bump(project, old, "99.0.0", "released")
    named = re.compile(rf"(?<![\d.]){re.escape(old)}")
    paths = [*project.glob("recipes/**/*.*"), *project.glob("containers/*")]
    assert not [path for path in paths if named.search(path.name + path.read_text())]
    assert '__version__ = "99.0.0"' in (project / "evoformer/__init__.py").read_text()
    rows = json.loads((project / f"evoformer/_ops/released/{old}.json").read_text())
    for family, units in UNITS.items():
        recorded = {unit: kernels for unit, families, kernels in rows if family in families}
        assert recorded == {unit.name: sorted(unit.kernels) for unit in units}


@pytest.mark.parametrize(
    ("old", "new", "commit", "said"),
    [
        (evoformer.__version__, "0.0.9", "released", "not a version after"),
        (evoformer.__version__, "99", "released", "three numbers"),
        (evoformer.__version__, "99.0.0", "absent", "git has no absent"),
        ("0.0.1", "99.0.0", "released", "is not of 0.0.1"),
    ],
)
def test_a_wrong_bump_is_refused_with_nothing_changed(project, old, new, commit, said):
    before = contents(project)
    with pytest.raises(ReleaseError, match=said):
        bump(project, old, new, commit)
    assert contents(project) == before
