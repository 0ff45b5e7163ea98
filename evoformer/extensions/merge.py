"""Joins the builds for several GPUs into the tree of one wheel.

    pkg/__init__.py               a stub for each top-level package or module
    _pkg_builds/__init__.py       the loader
    _pkg_builds/gpu-builds.json   which build serves which GPU
    _pkg_builds/sm70/pkg/...      a whole tree for each build

Two builds of one file always differ, by nvcc's temporary names, so none can be shared.
"""

import filecmp
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from evoformer.archs.gpus import GPUS, Version
from evoformer.archs.targets import Target
from evoformer.audit.reader.merged import FORMAT, MANIFEST_NAME
from evoformer.errors import BuildError
from evoformer.extensions import archive, paths
from evoformer.extensions.builder import Build
from evoformer.extensions.toolchain import STANDALONE

_MODULE = re.compile(r"(\w+)(?:\.py|(\.cpython-[\w-]+|\.abi3)?\.so)")
_STUB = '''"""Stands for {module}, of which {loader} holds a build for each GPU."""

__import__("{loader}").redirect(__name__, "{module}")
'''


def merge(builds: Sequence[Build], tree: Path, mirror_prefix: Path) -> None:
    """`builds` are in the order of their GPUs. A single one needs no loader."""
    if len(builds) == 1:
        archive.unpack(builds[0].wheel, tree)
        paths.forget_mirror(tree, mirror_prefix)
        return
    if len(names := {build.wheel.name for build in builds}) > 1:
        raise _disagreement(f"their names: {' and '.join(sorted(names))}")
    name, version = builds[0].wheel.name.split("-")[:2]
    loader = tree / f"_{name.lower().replace('.', '_')}_builds"
    folders = [loader / _folder_of(build) for build in builds]
    for build, folder in zip(builds, folders, strict=True):
        archive.unpack(build.wheel, folder)
        paths.forget_mirror(folder, mirror_prefix)
    _lift_shared_files(folders, tree)
    modules: dict[str, Path] = {}
    for folder in folders:
        paths.reach_neighbours(folder, depth=len(folder.relative_to(tree).parts))
        modules |= dict(_modules_in(folder, Path()))
    if not modules:
        raise BuildError(
            f"{name} has no module to import, so nothing could pick its build. Build a wheel for "
            "each GPU, with one GPU in --archs."
        )
    for module, stub in modules.items():
        (tree / stub).parent.mkdir(parents=True, exist_ok=True)
        (tree / stub).write_text(_STUB.format(module=module, loader=loader.name))
    shutil.copyfile(STANDALONE / "loader.py", loader / "__init__.py")
    manifest = {
        "format": FORMAT,
        "name": name,
        "version": version.partition("+")[0],
        "builds": {_folder_of(build): str(build.targets[0].capability) for build in builds},
        "gpus": {str(gpu): _build_for(gpu, builds) for gpu in GPUS},
        "newer_gpus": _build_for(Version(max(GPUS).major + 1, 0), builds),
        "modules": sorted(modules),
    }
    (loader / MANIFEST_NAME).write_text(json.dumps(manifest, indent=1) + "\n")


def _folder_of(build: Build) -> str:
    return "sm{}{}".format(*build.targets[0].capability)


def _build_for(gpu: Version, builds: Sequence[Build]) -> str | None:
    """As the driver chooses within a file: the closest machine code, else the closest PTX."""

    def rank(choice: tuple[Target, Build]) -> tuple[bool, Version]:
        return not choice[0].is_ptx, choice[0].capability

    fitting = [(t, build) for build in builds for t in build.targets if t.loads_on(gpu)]
    return _folder_of(max(fitting, key=rank)[1]) if fitting else None


def _lift_shared_files(folders: list[Path], tree: Path) -> None:
    """Metadata, scripts, data and .pth files work only from their usual places."""
    shared = {
        path
        for folder in folders
        for path in archive.files_in(folder)
        if path.parts[0].endswith((".dist-info", ".data", ".pth"))
    }
    for path in sorted(shared):
        first, *others = copies = [folder / path for folder in folders]
        is_in_all = all(copy.exists() for copy in copies)
        if not is_in_all or not all(filecmp.cmp(first, one, shallow=False) for one in others):
            raise _disagreement(f"{path}, which is installed where no loader can choose")
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        first.rename(tree / path)
        for other in others:
            other.unlink()
    for folder in folders:
        for emptied in [*folder.glob("*.dist-info"), *folder.glob("*.data")]:
            shutil.rmtree(emptied)


def _disagreement(what: str) -> BuildError:
    return BuildError(
        f"the builds cannot be merged, since they differ in {what}. Build a wheel for each GPU, "
        "with one GPU in --archs."
    )


def _modules_in(root: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    """Each outermost package or module, and its stub's path. Others may share a namespace."""
    for path in sorted((root / folder).iterdir()):
        inside = folder / path.name
        if path.is_dir() and path.name.isidentifier():
            if any(_module_name(file) == "__init__" for file in path.glob("__init__.*")):
                yield ".".join(inside.parts), inside / "__init__.py"
            else:
                yield from _modules_in(root, inside)
        elif path.is_file() and (name := _module_name(path)):
            yield ".".join([*folder.parts, name]), folder / f"{name}.py"


def _module_name(file: Path) -> str | None:
    if not (found := _MODULE.fullmatch(file.name)):
        return None
    is_plain_library = file.suffix == ".so" and not found[2] and b"PyInit_" not in file.read_bytes()
    return None if is_plain_library else found[1]
