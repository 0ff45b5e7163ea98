"""Gives the project its next version, and records the last one's kernels for the audit."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from ci.release import ReleaseError
from ci.release.matrix import ROOT, project_version

# These name no version but the present one.
NAMING_IT = (
    "evoformer/__init__.py",
    "containers/*",
    "recipes/easybuild/**/*.eb",
    "recipes/spack/**/package.py",
    "docs/sites.md",
    "docs/releasing.md",
)
_LIST_UNITS = """
import json
from evoformer._ops.registry import UNITS
print(json.dumps([(u.name, family, sorted(u.kernels)) for family in UNITS for u in UNITS[family]]))
"""


def bump(root: Path, old: str, new: str, commit: str) -> None:
    if not re.fullmatch(r"\d+\.\d+\.\d+", new) or _numbers(new) <= _numbers(old):
        raise ReleaseError(f"{new!r} is not a version after {old}. Give three numbers.")
    record = root / f"evoformer/_ops/released/{old}.json"
    rows = ",\n".join(map(json.dumps, _units_at(root, commit, old)))
    record.parent.mkdir(exist_ok=True)
    record.write_text(f"[\n{rows}\n]\n")
    alone = re.compile(rf"(?<![\d.]){re.escape(old)}(?!\.?\d)")
    for path in [path for pattern in NAMING_IT for path in root.glob(pattern)]:
        path.write_text(alone.sub(new, path.read_text()))
        path.rename(path.with_name(alone.sub(new, path.name)))


def _units_at(root: Path, commit: str, version: str) -> list[tuple[str, list[str], list[str]]]:
    """From the commit, since the kernels may have changed after it."""
    archive = subprocess.run(["git", "archive", commit, "evoformer"], cwd=root, capture_output=True)
    if archive.returncode:
        raise ReleaseError(f"git has no {commit}. Name the commit that released {version}.")
    with tempfile.TemporaryDirectory() as tree:
        subprocess.run(["tar", "--extract"], input=archive.stdout, cwd=tree, check=True)
        if f'__version__ = "{version}"' not in Path(tree, "evoformer/__init__.py").read_text():
            raise ReleaseError(f"{commit} is not of {version}. Name the commit that released it.")
        listed = subprocess.check_output([sys.executable, "-ES", "-c", _LIST_UNITS], cwd=tree)
    families = defaultdict(list)
    for unit, family, kernels in json.loads(listed):
        families[unit, tuple(kernels)].append(family)
    return [(unit, names, list(kernels)) for (unit, kernels), names in sorted(families.items())]


def _numbers(version: str) -> list[int]:
    return [int(number) for number in version.split(".")]


def main() -> None:
    old = project_version()
    parser = argparse.ArgumentParser(prog="ci/release/bump", description=__doc__)
    parser.add_argument("version")
    parser.add_argument("commit", nargs="?", default=f"v{old}", help=f"that released {old}")
    arguments = parser.parse_args()
    try:
        bump(ROOT, old, arguments.version, arguments.commit)
    except ReleaseError as error:
        sys.exit(f"ci/release/bump: {error}")
    print(f"The version is {arguments.version}. Start its section of CHANGELOG.md, and rebuild.")


if __name__ == "__main__":
    main()
