"""What the reader found. These are facts, with no judgement in them."""

from dataclasses import dataclass, field

from evoformer._binary.image import Image as Image
from evoformer.archs.gpus import Version
from evoformer.audit import names
from evoformer.runtime.manifest import Manifest

# Versions of one piece of code, of which a GPU loads one.
Fatbin = list[Image]


def kernels_of(fatbins: list[Fatbin]) -> set[str]:
    return set[str]().union(*(image.kernels for fatbin in fatbins for image in fatbin))


@dataclass(frozen=True)
class OwnModules:
    manifest: Manifest | None  # None where it is missing or damaged
    # By target. The key None holds what breaks every module, such as a damaged launcher.
    damage: dict[str | None, list[str]]


@dataclass
class Binary:
    """A file that holds device code, or may. A folder of evoformer's own modules counts as one."""

    path: str
    package: str
    fatbins: list[Fatbin] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # of parts that could be for any GPU
    unregistered: frozenset[str] = frozenset()  # kernels that the host code never names
    own: OwnModules | None = None
    cpu: str | None = None  # the type that its host code is for, if it has any

    @property
    def images(self) -> list[Image]:
        return [image for fatbin in self.fatbins for image in fatbin]


@dataclass(frozen=True)
class MergedBuilds:
    """A package with a folder for each GPU's build, of which its loader picks one."""

    manifest: str
    package: str
    folders: dict[Version, str | None]
    for_newer_gpus: str | None

    def folder_for(self, gpu: Version) -> str | None:
        return self.folders.get(gpu, self.for_newer_gpus)

    def folder_of(self, path: str) -> str | None:
        """The build that a file belongs to."""
        top = self.manifest.rpartition("/")[0] + "/"
        name, slash, _ = path.removeprefix(top).partition("/")
        return top + name if path.startswith(top) and slash else None

    def hides(self, path: str, gpu: Version) -> bool:
        return self.folder_of(path) not in (None, self.folder_for(gpu))


@dataclass(frozen=True)
class RuntimeCompiler:
    """A compiler that makes device code while a program runs, or one file's use of it."""

    path: str
    package: str
    name: str  # "NVRTC" or "ptxas"
    major: int | None = None  # its CUDA. A link to libnvrtc.so.12 tells no more than this
    version: Version | None = None  # where the minor version is known too


@dataclass(frozen=True)
class Framework:
    name: str  # "torch", "jaxlib" or "tensorflow"
    package: str
    has_cuda: bool
    cuda: Version | None = None  # known for torch


@dataclass(frozen=True)
class UnreadData:
    """A file that could not be read, and whose name says that it holds no device code."""

    path: str
    package: str
    reason: str


@dataclass
class Inventory:
    binaries: list[Binary] = field(default_factory=list)
    # Each of these maps a path to the reason.
    unusable: dict[str, str] = field(default_factory=dict)  # PATHs, and files of our own
    skipped_links: dict[str, str] = field(default_factory=dict)
    without_code: list[str] = field(default_factory=list)  # PATHs that were read, and hold none
    compiler_users: list[RuntimeCompiler] = field(default_factory=list)  # link or load one
    compilers: list[RuntimeCompiler] = field(default_factory=list)  # the compilers' own files
    unread_data: list[UnreadData] = field(default_factory=list)
    frameworks: list[Framework] = field(default_factory=list)
    merged: list[MergedBuilds] = field(default_factory=list)
    # The PATH that each package of these four lists, and of `binaries`, was found under.
    found_under: dict[str, str] = field(default_factory=dict)
    # The CPU types of all the programs in each package, and in each PATH.
    cpus: dict[str, set[str]] = field(default_factory=dict)

    def frameworks_beside(self, package: str) -> list[Framework]:
        """Those of the same Python environment, or of the same folder of wheels."""
        folder = names.folder_of(package)
        return [one for one in self.frameworks if names.folder_of(one.package) == folder]
