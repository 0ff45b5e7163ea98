"""Tells what each file is, and hands it to the reader for that format."""

import functools
import os
from collections.abc import Callable, Container, Iterable, Mapping

from evoformer.audit.inventory import Binary, Inventory
from evoformer.audit.reader import archives, elf, fatbin, own, ptx
from evoformer.audit.reader.cubin import read_cubin
from evoformer.audit.reader.host import read_host
from evoformer.audit.reader.limits import MAX_NESTING, Unreadable, within_memory
from evoformer.audit.reader.sources import File, Opener, Source, open_file
from evoformer.audit.reader.tree import list_tree
from evoformer.runtime.manifest import MANIFEST_NAME

_SNIFF_BYTES = 4096
# Checkpoints and data sets are zip files too, and are not worth opening unless they are named.
_ZIP_SUFFIXES = (".whl", ".zip", ".egg")
_CODE_SUFFIXES = (".whl", ".cubin", ".fatbin")
_LIBRARY_SUFFIXES = (".so", ".o", ".a")
_FORMATS = "a wheel, library, object file, executable, cubin, fatbin, PTX file or folder"


def scan(paths: Iterable[str], on_file: Callable[[str], None] = lambda path: None) -> Inventory:
    """`on_file` is called before each file is read."""
    scanner = _Scanner(on_file)
    for path in dict.fromkeys(path.rstrip("/") or path for path in paths):
        scanner.read_path(path)
    return scanner.inventory


class _Scanner:
    def __init__(self, on_file: Callable[[str], None]) -> None:
        self.inventory = Inventory()
        self._on_file = on_file
        self._seen: set[tuple[str, tuple[int, int]]] = set()

    def read_path(self, path: str) -> None:
        binaries = self.inventory.binaries
        before = len(binaries)
        try:
            if os.path.isdir(path):
                self._read_tree(path)
            else:
                self._on_file(path)
                with open_file(path) as source:
                    if not self._read(source, path, path, depth=0, is_named=True):
                        raise Unreadable(f"it is not {_FORMATS}" if source.size else "it is empty")
        except Unreadable as fault:
            self.inventory.unusable[path] = str(fault)
            return
        if not any(map(_may_hold_kernels, binaries[before:])):
            self.inventory.without_code.append(path)

    @within_memory()
    def _read_tree(self, root: str) -> None:
        tree = list_tree(root)
        self.inventory.skipped_links |= tree.skipped_links
        for path, fault in tree.unreadable.items():
            self._add(Binary(path, tree.package_of(path), faults=[fault]))
        files = {path: functools.partial(open_file, path) for path in tree.files}
        self._read_files(files, tree.package_of, depth=0, special=tree.special)

    def _read_files(
        self,
        files: Mapping[str, Opener],
        package_of: Callable[[str], str],
        depth: int,
        special: Container[str] = (),
    ) -> None:
        done: set[str] = set()
        for path in own.find_own_folders(files):
            self._on_file(path)
            folder = own.OwnFolder(path, files, special)
            self._add(folder.read(package_of(os.path.join(path, MANIFEST_NAME))))
            done |= folder.files_read
            self.inventory.unusable |= folder.unusable
        for path, opener in files.items():
            if path not in done:
                self._on_file(path)
                package = path if path.endswith(".whl") else package_of(path)
                try:
                    with opener() as source:
                        if self._is_new(source, package):
                            self._read(source, path, package, depth)
                except Unreadable as fault:
                    self._add(Binary(path, package, faults=[str(fault)]))

    def _is_new(self, source: Source, package: str) -> bool:
        """False for a second name of one file, such as libx.so beside libx.so.1."""
        if not isinstance(source, File) or source.head(len(elf.MAGIC)) != elf.MAGIC:
            return True
        count = len(self._seen)
        self._seen.add((package, source.identity))
        return len(self._seen) > count

    @within_memory()
    def _read(
        self, source: Source, path: str, package: str, depth: int, is_named: bool = False
    ) -> bool:
        """Returns whether the format is one that can hold device code."""
        start = source.head(_SNIFF_BYTES)
        is_zip = start.startswith(archives.ZIP_MAGICS) and (
            is_named or path.endswith(_ZIP_SUFFIXES)
        )
        is_ar = start.startswith((archives.AR_MAGIC, archives.THIN_AR_MAGIC))
        if (is_zip or is_ar) and depth >= MAX_NESTING:
            raise Unreadable(f"it is an archive inside {MAX_NESTING} others, which is the limit")
        binary = Binary(path, package)
        if is_zip:
            members = {f"{path}/{n}": opener for n, opener in archives.zip_members(source).items()}
            self._read_files(members, lambda _: package, depth + 1)
        elif is_ar:
            for name, member in archives.ar_members(source):
                try:
                    self._read(member, f"{path}({name})", package, depth + 1)
                except Unreadable as fault:
                    self._add(Binary(f"{path}({name})", package, faults=[str(fault)]))
        elif start.startswith(elf.MAGIC):
            header = elf.read_header(source)
            if header.machine == elf.CUDA_MACHINE:
                binary.fatbins.append([read_cubin(source)])
            else:
                read_host(source, header, binary)
        elif start.startswith(fatbin.MAGIC):
            binary.fatbins += fatbin.read_fatbins(source)
        elif path.endswith(".ptx") or (is_named and ptx.looks_like_ptx(start)):
            binary.fatbins.append([ptx.read_ptx(source.whole())])
        elif _has_lost_its_start(path, start):
            raise Unreadable(
                "it is cut off or corrupt: it does not start as its name says it should"
            )
        else:
            return False
        self._add(binary)
        return True

    def _add(self, binary: Binary) -> None:
        if binary.fatbins or binary.faults or binary.own:
            self.inventory.binaries.append(binary)


def _has_lost_its_start(path: str, start: bytes) -> bool:
    if path.endswith(_LIBRARY_SUFFIXES) or ".so." in os.path.basename(path):
        # Linker scripts and LLVM bitcode go by these names too, so only a blank one is suspect.
        return elf.MAGIC.startswith(start[: len(elf.MAGIC)].rstrip(b"\0"))
    return path.endswith(_CODE_SUFFIXES)


def _may_hold_kernels(binary: Binary) -> bool:
    return bool(binary.faults or binary.own or any(i.kernels or i.fault for i in binary.images))
