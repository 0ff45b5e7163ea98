"""docs/commands.md lists every command and every public variable."""

import re
from pathlib import Path

from evoformer.cli import _COMMANDS

ROOT = Path(__file__).parents[2]
TABLE = (ROOT / "docs/commands.md").read_text()
VARIABLE = re.compile(r"\bEVOFORMER_[A-Z_]+")


def test_every_command():
    assert set(re.findall(r"^\| \[`evoformer (\w+)", TABLE, re.M)) == _COMMANDS.keys()


def test_every_variable():
    paths = [*ROOT.glob("evoformer/**/*.py"), *ROOT.glob("recipes/**/*.py")]
    read = {name for path in paths for name in VARIABLE.findall(path.read_text())}
    assert read and read <= set(VARIABLE.findall(TABLE))
