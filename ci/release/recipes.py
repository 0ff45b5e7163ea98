"""Gives the committed recipes the location and checksums of one release.

An sdist cannot hold its own checksum, so the recipes in it name neither.
"""

import gzip
import io
import re
import tarfile
from pathlib import Path

from ci.release import ReleaseError
from ci.release.checksums import sha256


def write_archive(sdist: Path, wheels: list[Path], url: str, out: Path) -> None:
    """Copies recipes/ out of the sdist, stamped. `url` is the folder that serves the packages."""
    with (
        tarfile.open(sdist) as source,
        gzip.GzipFile(out, "wb", mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as archive,
    ):
        for member in source:
            member.name = member.name.partition("/")[2]
            if member.name.startswith("recipes/") and (file := source.extractfile(member)):
                text = stamp(member.name, file.read().decode(), sdist, wheels, url.rstrip("/"))
                member.size, member.pax_headers = len(text.encode()), {}
                archive.addfile(member, io.BytesIO(text.encode()))


def stamp(name: str, text: str, sdist: Path, wheels: list[Path], url: str) -> str:
    if name.endswith(".eb") and "/others/" not in name:  # those are for other projects' sources
        packages = wheels if name.endswith("-whl.eb") else [sdist]
        if packages == wheels:  # auditwheel chooses their tags
            rows = "".join(f"    '{_cpu_of(path)}': '{path.name}',\n" for path in wheels)
            text = _replace(name, text, r"^local_wheels = \{[^}]*", f"local_wheels = {{\n{rows}")
        sums = "".join(f"    '{path.name}':\n    '{sha256(path)}',\n" for path in packages)
        location = url.replace("%", "%%")  # EasyBuild expands templates in it
        text = _replace(name, text, "^source_urls = .*", f"source_urls = ['{location}']")
        return _replace(name, text, "^checksums = .*", f"checksums = [{{\n{sums}}}]")
    if name.endswith("/package.py"):
        version = sdist.name.removeprefix("evoformer-").removesuffix(".tar.gz")
        text = _replace(
            name, text, "^    url = .*\n.*manual_download.*", f'    url = "{url}/{sdist.name}"'
        )
        stamped = f'    version("{version}", sha256="{sha256(sdist)}")'
        return _replace(name, text, rf'^    version\("{re.escape(version)}"\).*', stamped)
    return text


def _cpu_of(wheel: Path) -> str:
    return re.sub(r".*linux(\d+|_\d+_\d+)_", "", wheel.stem)


def _replace(name: str, text: str, pattern: str, replacement: str) -> str:
    stamped, count = re.subn(pattern, lambda _: replacement, text, flags=re.MULTILINE)
    if count != 1:
        raise ReleaseError(
            f"{name} has {count} lines that match {pattern!r}, not 1. Mend the recipe, or "
            "ci/release/recipes.py."
        )
    return stamped
