"""What is built. Each build gets the same source, and a copy of any folder, so none is edited."""

import hashlib
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from evoformer.errors import BuildError

_ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")
_COMPILED = (".o", ".a", ".so", ".cubin", ".fatbin", ".ptx")
_NAMED_URL = re.compile(r"^[\w.\[\], -]+@\s*(?=[\w+]+:/)")


@dataclass(frozen=True)
class Source:
    text: str  # for pip, unless there is a path
    path: Path | None = None
    # These are known once pip has read it.
    name: str = ""
    version: str = ""
    identity: str = ""  # changes when the contents do


def parse(text: str) -> Source:
    text = text.strip()
    url = urlsplit(_NAMED_URL.sub("", text))
    if not text or text.startswith("-"):
        raise BuildError(f"{text!r} is no source. Give a folder, sdist, git URL or requirement.")
    if url.path.endswith(".whl"):
        raise BuildError(
            f"{text} is built already. Give its source, or run `evoformer audit` on it."
        )
    if url.scheme == "file":
        path = Path(unquote(url.path))
    elif "://" in text:
        return Source(text)
    elif "/" in text or text.startswith(".") or text.endswith(_ARCHIVES):
        path = Path(text).expanduser()
    elif _is_project(Path(text)):
        raise BuildError(
            f"{text} is a folder here, and pip would take it for a package on the index. Write "
            f"./{text} for the folder, or {text}==VERSION for the index."
        )
    else:
        return Source(text)
    if not path.exists():
        raise BuildError(f"there is no file or folder {path}. Check the path.")
    if path.is_dir() and not _is_project(path):
        raise BuildError(f"{path} has no pyproject.toml or setup.py. Give the folder that has.")
    return Source(str(path.resolve()), path.resolve())


def snapshot(source: Source, folder: Path, ours: Collection[Path]) -> Source:
    """Copies a local source into `folder`, less the folders that we write to."""
    if not source.path:
        return source
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    copy, digest = folder / source.path.name, hashlib.sha256()
    for path, link in _walk(source.path, source.path, ours):
        inside = path.relative_to(source.path)
        target = copy / inside
        if link:
            target.symlink_to(link)
            contents = os.fsencode(link)
        elif path.is_dir():
            target.mkdir()
            continue
        else:
            target.write_bytes(contents := path.read_bytes())
            status = path.stat()
            target.chmod(stat.S_IMODE(status.st_mode) | stat.S_IWUSR)
            # make must not take an object for other GPUs to be up to date.
            changed = 0 if path.suffix in _COMPILED else status.st_mtime_ns
            os.utime(target, ns=(changed, changed))
        if ".git" not in inside.parts:
            digest.update(bytes(inside) + b"\0" + hashlib.sha256(contents).digest())
    return replace(source, path=copy, identity=digest.hexdigest())


def pinned(source: Source, report: dict[str, Any]) -> Source:
    """Given pip's report, so that a branch or an index that moves cannot change the source."""
    if not report["install"]:
        raise BuildError(f"pip skips {source.text} on this machine. Leave out its marker.")
    metadata, origin = (report["install"][0][key] for key in ("metadata", "download_info"))
    source = replace(source, name=metadata["name"], version=metadata["version"])
    if source.path:
        return source
    text = source.text
    if commit := origin.get("vcs_info", {}).get("commit_id"):
        location, mark, fragment = _NAMED_URL.sub("", text).partition("#")
        path = urlsplit(location).path
        text = f"{location.removesuffix(path)}{path.rsplit('@', 1)[0]}@{commit}{mark}{fragment}"
    elif "://" not in text:
        text = f"{source.name}=={source.version.partition('+')[0]}"
    return replace(source, text=text, identity=f"{text} {origin.get('archive_info')}")


def fresh(source: Source, folder: Path) -> str:
    """The argument for pip, which builds a folder in place."""
    if not source.path or not source.path.is_dir():
        return str(source.path or source.text)
    shutil.rmtree(folder, ignore_errors=True)
    return str(shutil.copytree(source.path, folder / source.path.name, symlinks=True))


def _is_project(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("pyproject.toml", "setup.py"))


def _walk(path: Path, root: Path, ours: Collection[Path]) -> Iterator[tuple[Path, str]]:
    """Each path, with its target if it stays a link. One that leads out is copied."""
    real = Path(os.path.realpath(path))
    if path.is_symlink():
        above = [folder.resolve() for folder in path.parents]
        is_loop = any(folder.is_relative_to(real) for folder in above)
        if real.is_relative_to(root) and above[0].is_relative_to(root):
            yield path, os.path.relpath(real, above[0])
            return
        if is_loop or not path.exists():
            return
    if path.is_file():
        yield path, ""
    elif path.is_dir() and (path == root or not (real in ours or _is_left_over(path))):
        yield path, ""
        for child in sorted(path.iterdir()):
            yield from _walk(child, root, ours)


def _is_left_over(folder: Path) -> bool:
    """An earlier build's files, which may be for other GPUs, or a virtual environment."""
    is_setuptools = folder.parent.name == "build" and re.match(r"(temp|lib|bdist)\.", folder.name)
    marks = ("CMakeCache.txt", "pyvenv.cfg")
    is_marked = (
        any((folder / mark).exists() for mark in marks) and not (folder / "CMakeLists.txt").exists()
    )
    return bool(is_setuptools) or is_marked or folder.name == "__pycache__"
