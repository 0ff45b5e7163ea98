"""Lists the files under a folder, and the package that each belongs to."""

import csv
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Protocol

from evoformer.audit.reader.limits import MAX_FOLDER_DEPTH, Unreadable
from evoformer.audit.reader.sources import Source, open_file

_SITE_FOLDERS = ("site-packages", "dist-packages")


class DirEntry(Protocol):
    """What is needed of os.DirEntry."""

    @property
    def name(self) -> str: ...
    @property
    def path(self) -> str: ...
    def is_symlink(self) -> bool: ...
    def is_dir(self) -> bool: ...
    def is_file(self) -> bool: ...
    def stat(self) -> object: ...


class FileSystem:
    """This machine's. An image has its own, so that both are walked alike."""

    def entries(self, folder: str) -> Sequence[DirEntry]:
        with os.scandir(folder) as listing:
            return list(listing)

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    def open(self, path: str) -> AbstractContextManager[Source]:
        return open_file(path)

    def in_reading_order(self, files: list[str]) -> list[str]:
        return files


@dataclass
class Tree:
    """Paths start with the root's."""

    root: str
    files: list[str] = field(default_factory=list)
    special: set[str] = field(default_factory=set)  # FIFOs, sockets and devices
    unreadable: dict[str, str] = field(default_factory=dict)
    skipped_links: dict[str, str] = field(default_factory=dict)
    # For each folder that Python packages are installed in, the distribution that owns each file.
    _sites: dict[str, dict[str, str]] = field(default_factory=dict)

    def package_of(self, path: str) -> str:
        """A Python distribution where there is one, and else the root."""
        site = os.path.dirname(path)
        while site not in self._sites:
            if len(site) <= len(self.root):
                return self.root
            site = os.path.dirname(site)
        inside = os.path.relpath(path, site)
        return os.path.join(site, self._sites[site].get(inside) or inside.partition("/")[0])


def list_tree(root: str, system: FileSystem) -> Tree:
    """Follows links, since Spack views and uv installs are made of them. Raises if `root` fails."""
    tree = Tree(root)
    seen: set[str] = set()
    folders, links = [(root, 0)], list[tuple[str, int]]()
    while folders or links:
        # Links come last, so that a folder is reported under its real name.
        folder, depth = (folders or links).pop()
        real = system.real_path(folder)
        if depth and PurePath(system.real_path(os.path.dirname(folder))).is_relative_to(real):
            tree.skipped_links[folder] = "it loops back to a folder above it"
        elif depth > MAX_FOLDER_DEPTH:
            tree.unreadable[folder] = f"it is more than {MAX_FOLDER_DEPTH} folders deep"
        elif real not in seen:
            seen.add(real)
            for child in reversed(_list_folder(tree, folder, system)):
                (links if child.is_symlink() else folders).append((child.path, depth + 1))
    if root in tree.unreadable:
        raise Unreadable(tree.unreadable[root])
    return tree


def _list_folder(tree: Tree, folder: str, system: FileSystem) -> list[DirEntry]:
    """Adds the folder's files to the tree, and returns its folders."""
    try:
        entries = sorted(system.entries(folder), key=lambda entry: (entry.is_symlink(), entry.name))
    except OSError as error:
        tree.unreadable[folder] = f"it cannot be read ({error.strerror})"
        return []
    folders = []
    for entry in entries:
        try:
            if entry.is_symlink():
                entry.stat()
            if entry.is_dir():
                folders.append(entry)
            elif entry.is_file():
                tree.files.append(entry.path)
            else:
                tree.special.add(entry.path)
        except PermissionError as error:
            tree.unreadable[entry.path] = f"it cannot be read ({error.strerror})"
        except OSError as error:
            tree.skipped_links[entry.path] = f"it leads nowhere ({error.strerror})"
    records = [entry for entry in folders if entry.name.endswith(".dist-info")]
    if records or os.path.basename(folder) in _SITE_FOLDERS:
        tree._sites[folder] = {
            file: record.name.removesuffix(".dist-info")
            for record in records
            for file in _recorded_files(record.path, system)
        }
    return folders


def _recorded_files(dist_info: str, system: FileSystem) -> list[str]:
    """With no usable RECORD, the files are still read, and grouped by their top folder."""
    try:
        with system.open(os.path.join(dist_info, "RECORD")) as record:
            lines = record.whole().decode(errors="replace").splitlines()
        return [row[0] for row in csv.reader(lines) if row]
    except (Unreadable, csv.Error):
        return []
