"""The file system that an image's layers make. It is in memory, so no link can lead out of it."""

import errno
import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from evoformer.audit.reader.layers import (
    OPAQUE,
    WHITEOUT,
    Contents,
    Kind,
    Layer,
    Member,
    below_root,
)
from evoformer.audit.reader.limits import Unreadable, check_count
from evoformer.audit.reader.sources import Source
from evoformer.audit.reader.tree import DirEntry, FileSystem

_MAX_LINKS = 40  # in one path, as in Linux

Folder = dict[str, "Folder | Member"]


class RootFileSystem(FileSystem):
    """Its paths start with `root`, as if the image were a folder there."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._top: Folder = {}
        self._count = 0
        self._last_store: Source | None = None

    def apply(self, layer: Layer, has_whiteouts: bool = False) -> None:
        members = layer.members
        if has_whiteouts:
            # They hide only what is below, wherever they stand in their layer.
            for member in members:
                if _is_whiteout(member):
                    self._hide(member.name)
                elif member.kind is Kind.FOLDER:
                    self._add(member)  # it may replace a link, which a whiteout must not follow
            members = [member for member in members if not _is_whiteout(member)]
        for member in members:
            self._add(member)

    def close(self) -> None:
        if self._last_store:
            self._last_store.release()

    def entries(self, folder: str) -> Sequence[DirEntry]:
        children = self.find(folder)
        assert isinstance(children, dict)
        return [_Entry(self, name, f"{folder}/{name}", node) for name, node in children.items()]

    def real_path(self, path: str) -> str:
        return "/" + "/".join(self._walk(path.removeprefix(self.root))[0])

    def find(self, path: str) -> Folder | Member:
        return self._walk(path.removeprefix(self.root))[1]

    @contextmanager
    def open(self, path: str) -> Iterator[Source]:
        contents = self._contents(path)
        if contents.store.is_sequential and contents.store is not self._last_store:
            self.close()  # so that memory does not grow with the number of layers
            self._last_store = contents.store
        yield contents.source()

    def in_reading_order(self, files: list[str]) -> list[str]:
        def order(path: str) -> int:
            with suppress(Unreadable):
                return self._contents(path).order
            return -1

        return sorted(files, key=order)

    def _contents(self, path: str) -> Contents:
        try:
            node = self.find(path)
        except OSError as error:
            raise Unreadable(f"it cannot be read ({error.strerror})") from None
        if isinstance(node, Member) and node.kind is Kind.HARD_LINK:
            raise Unreadable(f"it is a hard link to {node.target}, which its archive lacks")
        if isinstance(node, dict) or not node.contents:
            raise Unreadable("it is not a regular file")
        return node.contents

    def _add(self, member: Member) -> None:
        parent, name = posixpath.split(member.name)
        if not name:
            return
        if member.kind is Kind.HARD_LINK:
            member = self._linked(member)
        try:
            folder = self._folder(parent, create=True)
        except OSError:
            raise Unreadable(f"it is corrupt: the links above {member.name} loop") from None
        if member.kind is not Kind.FOLDER:
            self._put(folder, name, member)
        elif not isinstance(folder.get(name), dict):
            self._put(folder, name, {})

    def _linked(self, link: Member) -> Member:
        """What the target is now. A later layer that replaces it does not change the link."""
        parent, name = posixpath.split(below_root(link.target))
        with suppress(OSError):
            if isinstance(target := self._folder(parent).get(name), Member):
                return target
        return link

    def _hide(self, whiteout: str) -> None:
        parent, name = posixpath.split(whiteout)
        with suppress(OSError):
            folder = self._folder(parent)
            if name == OPAQUE:
                folder.clear()
            else:
                folder.pop(name.removeprefix(WHITEOUT), None)

    def _put(self, folder: Folder, name: str, node: Folder | Member) -> None:
        self._count += name not in folder
        check_count(self._count, "files")
        folder[name] = node

    def _folder(self, path: str, create: bool = False) -> Folder:
        folder = self._walk(path + "/", create)[1]
        assert isinstance(folder, dict)
        return folder

    def _walk(self, path: str, create: bool = False) -> tuple[list[str], Folder | Member]:
        """Follows links as under chroot. Returns the real path's parts, and what is there."""
        names: list[str] = []
        folders, links = [self._top], 0
        pending = path.split("/")[::-1]
        while pending:
            name = pending.pop()
            if name == ".." and names:
                del names[-1], folders[-1]
            elif name in ("", ".", ".."):
                continue
            elif isinstance(node := folders[-1].get(name), dict):
                names.append(name)
                folders.append(node)
            elif node and node.kind is Kind.LINK:
                if (links := links + 1) > _MAX_LINKS:
                    raise _os_error(errno.ELOOP)
                if node.target.startswith("/"):
                    del names[:], folders[1:]
                pending += node.target.split("/")[::-1]
            elif create:
                self._put(folders[-1], name, {})
                pending.append(name)
            elif not node or pending:
                raise _os_error(errno.ENOTDIR if node else errno.ENOENT)
            else:
                return [*names, name], node
        return names, folders[-1]


@dataclass
class _Entry:
    system: RootFileSystem
    name: str
    path: str
    node: Folder | Member

    def is_symlink(self) -> bool:
        return isinstance(self.node, Member) and self.node.kind is Kind.LINK

    def stat(self) -> Folder | Member:
        return self.system.find(self.path) if self.is_symlink() else self.node

    def is_dir(self) -> bool:
        return isinstance(self.stat(), dict)

    def is_file(self) -> bool:
        node = self.stat()
        return isinstance(node, Member) and node.kind is not Kind.SPECIAL


def _is_whiteout(member: Member) -> bool:
    return posixpath.basename(member.name).startswith(WHITEOUT)


def _os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
