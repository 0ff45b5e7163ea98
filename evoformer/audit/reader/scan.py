"""Walks folders, archives and images, and hands each file to the reader for its format."""

import functools
import os
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from evoformer._binary import elf
from evoformer.archs import cpus
from evoformer.audit.inventory import Binary, Framework, Inventory, RuntimeCompiler, UnreadData
from evoformer.audit.reader import archives, formats, merged, oci, own
from evoformer.audit.reader.code import read_code
from evoformer.audit.reader.compression import decompressed
from evoformer.audit.reader.formats import Format
from evoformer.audit.reader.frameworks import find_framework
from evoformer.audit.reader.limits import Unreadable, check_nesting, within_memory
from evoformer.audit.reader.packages import open_package
from evoformer.audit.reader.sources import Opener, Source, open_file, opener_of
from evoformer.audit.reader.streams import on_disk
from evoformer.audit.reader.tree import FileSystem, list_tree
from evoformer.runtime.manifest import LAUNCHER_NAME, MANIFEST_NAME

_FORMATS = (
    "a wheel, conda package, container image, tar file, library, object file, executable, cubin, "
    "fatbin, PTX file or folder"
)


def scan(paths: Iterable[str], on_file: Callable[[str], None] = lambda path: None) -> Inventory:
    """`on_file` is called before each file is read."""
    scanner = _Scanner(on_file)
    for path in dict.fromkeys(path.rstrip("/") or path for path in paths):
        scanner.read_path(path)
    return scanner.inventory


class _Files(NamedTuple):
    openers: Mapping[str, Opener]  # in the order that is quickest to read
    package_of: Callable[[str], str]
    depth: int  # how many archives they are inside
    special: Container[str] = ()
    # The tar file or SIF that holds them, which is no level of nesting if it is an image's.
    wrapper: str | None = None


class _Scanner:
    def __init__(self, on_file: Callable[[str], None]) -> None:
        self.inventory = Inventory()
        self._on_file = on_file
        self._path = ""  # the PATH that is being read
        self._seen: set[tuple[str, Hashable]] = set()

    def read_path(self, path: str) -> None:
        inventory = self.inventory
        lists: tuple[Sequence[Binary | RuntimeCompiler | UnreadData | Framework], ...] = (
            inventory.binaries,
            inventory.compilers,
            inventory.compiler_users,
            inventory.unread_data,
            inventory.frameworks,
        )
        self._path = path
        sizes = list(map(len, lists))
        try:
            if os.path.isdir(path):
                self._read_tree(path, FileSystem(), depth=0)
            else:
                self._on_file(path)
                with open_file(path) as file, _identified(file, path, True) as (kind, source):
                    if not kind:
                        raise Unreadable(f"it is not {_FORMATS}" if file.size else "it is empty")
                    self._read(kind, source, path, path, depth=0)
        except Unreadable as fault:
            inventory.unusable[path] = str(fault)
        else:
            if not any(map(_may_hold_kernels, inventory.binaries[sizes[0] :])):
                inventory.without_code.append(path)
        for found, size in zip(lists, sizes, strict=True):
            for one in found[size:]:
                inventory.found_under.setdefault(one.package, path)

    @within_memory()
    def _read_tree(self, root: str, system: FileSystem, depth: int, is_tar: bool = False) -> None:
        tree = list_tree(root, system)
        self.inventory.skipped_links |= tree.skipped_links
        for path, fault in tree.unreadable.items():
            self._add_fault(path, tree.package_of(path), fault)
        in_order = system.in_reading_order(tree.files)
        openers = {path: functools.partial(system.open, path) for path in in_order}
        files = _Files(openers, tree.package_of, depth, tree.special, root if is_tar else None)
        self._read_files(files, report_order=tree.files)

    def _read_files(self, files: _Files, report_order: Iterable[str] = ()) -> None:
        done: set[str] = set()
        for path in oci.find_layouts(files.openers):
            try:
                self._read_layout(path, files, done)
            except Unreadable as fault:
                if path == files.wrapper:
                    raise
                self._add_fault(path, path, fault)
        for path in own.find_own_folders(files.openers):
            self._on_file(path)
            folder = own.OwnFolder(path, files.openers, files.special)
            package = files.package_of(os.path.join(path, MANIFEST_NAME))
            self.inventory.binaries.append(binary := folder.read(package))
            binary.cpu = _cpu_of(files.openers.get(os.path.join(path, LAUNCHER_NAME)))
            done |= folder.files_read
            self.inventory.unusable |= folder.unusable
        for path in merged.find_manifests(files.openers):
            package = files.package_of(path)
            try:
                builds = merged.read_manifest(path, files.openers[path], package)
                self.inventory.merged.append(builds)
            except Unreadable as fault:
                self._add_fault(path, package, fault)
        binaries, found = self.inventory.binaries, {}
        for path, opener in files.openers.items():
            if path not in done:
                self._on_file(path)
                before = len(binaries)
                self._read_file(path, opener, files.package_of(path), files.depth)
                if len(binaries) > before:
                    found[path], binaries[before:] = binaries[before:], []
        for path in report_order or files.openers:
            binaries += found.get(path, ())

    def _read_file(self, path: str, opener: Opener, within: str, depth: int) -> None:
        package = path if formats.is_named_as_package(path) else within
        try:
            with opener() as file:
                if file.identity is not None and (within, file.identity) in self._seen:
                    return  # a second name, such as libx.so beside libx.so.1
                if framework := find_framework(file, path, package):
                    self.inventory.frameworks.append(framework)
                with _identified(file, path, False) as (kind, source):
                    if kind in formats.PACKAGES:
                        package = path
                    if kind in formats.PACKAGES or kind is Format.ELF:
                        self._seen.add((within, file.identity))
                    if kind:
                        self._read(kind, source, path, package, depth)
        except Unreadable as fault:
            if package == within and formats.is_named_as_data(path):
                self.inventory.unread_data.append(UnreadData(path, package, str(fault)))
            else:
                self._add_fault(path, package, fault)

    @within_memory()
    def _read(self, kind: Format, source: Source, path: str, package: str, depth: int) -> None:
        if kind in formats.NOT_READ:
            raise Unreadable(f"it is {kind.value}, which is not read, so unpack or mount it first")
        if kind not in formats.ARCHIVES:
            read_code(kind, source, binary := Binary(path, package), self.inventory)
            if binary.cpu:
                for owner in package, self._path:
                    self.inventory.cpus.setdefault(owner, set()).add(binary.cpu)
            return
        check_nesting(depth)
        if kind is Format.AR:
            for name, member in archives.ar_members(source):
                self._read_file(f"{path}({name})", opener_of(member), package, depth + 1)
        elif kind is Format.ZIP:
            members = {f"{path}/{n}": opener for n, opener in archives.zip_members(source).items()}
            self._read_files(_Files(members, lambda _: package, depth + 1))
        else:
            with open_package(kind, source, path) as opened:
                for fault in opened.faults:
                    self._add_fault(path, package, fault)
                self._read_tree(path, opened.system, depth + 1, is_tar=kind is Format.TAR)
                wrapper = path if kind is Format.SIF else None
                self._read_files(_Files(opened.others, lambda _: package, depth + 1, (), wrapper))

    def _read_layout(self, folder: str, files: _Files, done: set[str]) -> None:
        depth = files.depth - (folder == files.wrapper)
        check_nesting(depth)
        with ExitStack() as stack:
            layout = oci.Layout(folder, files.openers, stack)
            done |= layout.layer_files
            for path in layout.layer_files & files.openers.keys():  # links give them more names
                with suppress(Unreadable), files.openers[path]() as layer:
                    self._seen.add((files.package_of(path), layer.identity))
            for root, image in layout.roots().items():
                self._on_file(root)
                try:
                    with closing(layout.file_system(image, root)) as system:
                        self._read_tree(root, system, depth + 1)
                except Unreadable as fault:
                    if root == folder:
                        raise
                    self._add_fault(root, root, fault)

    def _add_fault(self, path: str, package: str, fault: Unreadable | str) -> None:
        self.inventory.binaries.append(Binary(path, package, faults=[str(fault)]))


@contextmanager
def _identified(file: Source, path: str, is_named: bool) -> Iterator[tuple[Format | None, Source]]:
    """A file's format, and its contents, decompressed and ready for that format's reader."""
    with within_memory(), ExitStack() as stack:
        source = decompressed(file)
        stack.callback(source.release)
        kind = formats.identify(source, path, is_named)
        if kind and kind not in formats.NOT_READ:
            if kind in (Format.SIF, Format.SQUASHFS) or (source is not file and kind != Format.TAR):
                source = stack.enter_context(on_disk(source))
            else:
                file.hold(0, file.size)
        yield kind, source


def _cpu_of(launcher: Opener | None) -> str | None:
    with suppress(Unreadable):
        if launcher:
            with launcher() as source:
                return cpus.BY_ELF_MACHINE.get(elf.read_header(source).machine)
    return None


def _may_hold_kernels(binary: Binary) -> bool:
    return bool(binary.faults or binary.own or any(i.kernels or i.fault for i in binary.images))
