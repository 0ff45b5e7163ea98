"""Opens a tar file, a conda package, a squashfs or a SIF as a file system."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from evoformer.audit.reader.archives import zip_members
from evoformer.audit.reader.compression import decompressed
from evoformer.audit.reader.formats import Format
from evoformer.audit.reader.limits import Unreadable
from evoformer.audit.reader.rootfs import RootFileSystem
from evoformer.audit.reader.sif import list_sif
from evoformer.audit.reader.sources import Opener, Source, opener_of
from evoformer.audit.reader.squashfs import list_overlay, list_squashfs
from evoformer.audit.reader.tar import list_tar


@dataclass
class OpenPackage:
    system: RootFileSystem
    others: dict[str, Opener] = field(default_factory=dict)  # what lies beside the file system
    faults: list[str] = field(default_factory=list)  # of parts that were not read


@contextmanager
def open_package(kind: Format, source: Source, path: str) -> Iterator[OpenPackage]:
    with ExitStack() as stack, closing(RootFileSystem(path)) as system:
        package = OpenPackage(system)
        if kind is Format.TAR:
            system.apply(list_tar(source))
        elif kind is Format.SQUASHFS:
            system.apply(list_squashfs(source))
        elif kind is Format.SIF:
            _open_sif(source, package)
        else:
            _open_conda(source, package, stack)
        yield package


def _open_sif(source: Source, package: OpenPackage) -> None:
    sif = list_sif(source)
    package.faults = sif.faults
    for layer in sif.layers[:1]:
        package.system.apply(list_squashfs(layer))
    for layer in sif.layers[1:]:
        package.system.apply(list_overlay(layer), has_whiteouts=True)
    for name, blob in sif.layout.items():
        package.others[f"{package.system.root}/{name}"] = opener_of(blob)
    for number, other in sif.others.items():
        package.others[f"{package.system.root}[{number}]"] = opener_of(other)


def _open_conda(source: Source, package: OpenPackage, stack: ExitStack) -> None:
    """A zip of two tar files, which are unpacked into one folder."""
    members = zip_members(source)
    if not any(name.startswith("pkg-") for name in members):
        raise Unreadable("it is corrupt: it lacks the pkg-*.tar.zst of a conda package")
    for name, opener in members.items():
        if name.startswith(("info-", "pkg-")):
            package.system.apply(list_tar(decompressed(stack.enter_context(opener()))))
        else:
            package.others[f"{package.system.root}/{name}"] = opener
