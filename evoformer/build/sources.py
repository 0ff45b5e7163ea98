"""A snapshot of csrc/. One build sees one state of the tree, whatever is edited meanwhile."""

import fnmatch
import hashlib
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from evoformer._ops.registry import kernel_sets
from evoformer.build import options
from evoformer.errors import BuildError

_SUFFIXES = {".cu", ".cuh", ".h", ".hpp", ".cpp", ".inc"}
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)


def find_source_tree() -> Path:
    """The current folder if it is a source tree, else the one that this package was run from."""
    for root in (Path.cwd(), Path(__file__).parents[2]):
        if (root / "csrc" / options.ABI_HEADER).is_file():
            return root
    raise BuildError(
        f"There is no csrc/ in {Path.cwd()}, and a wheel holds no kernel sources. Run this at the "
        "top of a checkout or an unpacked sdist."
    )


class Sources:
    def __init__(self, csrc: Path) -> None:
        self.files = {
            path.relative_to(csrc).as_posix(): path.read_bytes()
            for path in csrc.rglob("*")
            if path.suffix in _SUFFIXES and not path.name.startswith(".")
        }

    def hash(self, names: Iterable[str]) -> str:
        digest = hashlib.sha256()
        for name in sorted(names):
            digest.update(f"{name} {len(self.files[name])}\n".encode() + self.files[name])
        return digest.hexdigest()

    @property
    def source_hash(self) -> str:
        return self.hash(self.files)

    @property
    def abi_hash(self) -> str:
        """Of the .h files, which hold all that the host and the kernels must agree on."""
        return self.hash(name for name in self.files if name.endswith(".h"))

    @property
    def host_files(self) -> list[str]:
        """What the launcher is compiled from: its own code, and each op's."""
        found = []
        for folder in "launcher", "xla", *(f"ops/{s.name}/host" for s in kernel_sets()):
            if not (files := sorted(fnmatch.filter(self.files, f"{folder}/*.cpp"))):
                raise BuildError(
                    f"csrc/{folder}/*.cpp is missing. Build from a complete source tree."
                )
            found += files
        return found

    def headers_of(self, source: str) -> list[str]:
        """Every file of ours that `source` could include, directly or not."""
        if source not in self.files:
            raise BuildError(f"csrc/{source} is missing. Build from a complete source tree.")
        found: set[str] = set()
        pending = [source]
        while pending:
            included = {name.decode() for name in _INCLUDE.findall(self.files[pending.pop()])}
            new = (included & self.files.keys()) - found
            found |= new
            pending += new
        return sorted(found)

    def write_to(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
