"""A whole build, from a list of GPUs to a native directory."""

import fcntl
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from evoformer.archs.parser import format_targets, requested_targets
from evoformer.archs.targets import Target
from evoformer.build import merge, ninja, publish, readback, steps, toolchain
from evoformer.build.plan import make_plan
from evoformer.build.report import format_resources
from evoformer.build.sources import Sources
from evoformer.errors import BuildError
from evoformer.runtime.coverage import format_coverage, select_each
from evoformer.runtime.manifest import LAUNCHER_NAME, Manifest, Module, hash_launcher
from evoformer.runtime.version import VERSION


def build_native(archs: str | None, source_tree: Path, out: Path, build_dir: Path) -> Manifest:
    """Builds every GPU in `archs` (else the environment's list) into `out`, or raises.

    `out` is not touched until everything has compiled and passed its checks.
    """
    requested, origin = requested_targets(archs)
    device = toolchain.find_device_compiler()
    plan = make_plan(requested, device)
    host = toolchain.find_host_compiler()
    _say(f"GPUs:          {format_targets(requested)} (from {origin})")
    _say(f"Modules:       {' '.join(str(module.target) for module in plan)}")
    _say(f"CUDA compiler: NVRTC {device.version} ({device.library})")
    _say(f"Host compiler: {host.version}")
    _say(f"Build folder:  {build_dir}")

    def make(sources: Sources) -> tuple[list[Module], dict[str, bytes]]:
        launcher = steps.launcher_step(sources, host, build_dir)
        ninja.compile_steps(steps.unit_steps(plan, sources, device), launcher, sources, build_dir)
        return readback.read_modules(plan, device.version, build_dir)

    return _assemble(make, requested, source_tree, out, build_dir)


def build_from_modules(merged: Path, source_tree: Path, out: Path, build_dir: Path) -> Manifest:
    """Like build_native, but takes the modules from `merged` and compiles only the launcher."""
    requested, origin = requested_targets()
    host = toolchain.find_host_compiler()
    _say(f"GPUs:          {format_targets(requested)} (from {origin})")
    _say(f"Modules:       already built, in {merged}")
    _say(f"Host compiler: {host.version}")

    def make(sources: Sources) -> tuple[list[Module], dict[str, bytes]]:
        collected = merge.collect([merged], requested, sources)
        ninja.compile_steps([], steps.launcher_step(sources, host, build_dir), sources, build_dir)
        return collected

    return _assemble(make, requested, source_tree, out, build_dir)


def _assemble(
    make: Callable[[Sources], tuple[list[Module], dict[str, bytes]]],
    requested: Iterable[Target],
    source_tree: Path,
    out: Path,
    build_dir: Path,
) -> Manifest:
    """`make` returns the checked modules and their files, and leaves a launcher in `build_dir`."""
    try:
        publish.earlier_files(out)  # refuses an unusable `out` now, not after compiling
        sources = Sources(source_tree / "csrc")
        with _exclusive(build_dir):
            modules, files = make(sources)
            files[LAUNCHER_NAME] = launcher = readback.read_launcher(sources, build_dir)
            hashes = sources.abi_hash, sources.source_hash, hash_launcher(launcher)
            manifest = Manifest(out, *hashes, tuple(modules), VERSION)
            publish.publish(manifest, files)
    except OSError as error:
        raise BuildError(
            f"The build stopped: {error}. Check the free space in, and your rights to, "
            f"{build_dir} and {out}."
        ) from None

    selections = select_each(manifest, sorted({target.capability for target in requested}))
    _say(f"\n{format_resources(manifest)}\n\n{format_coverage(selections)}")
    return manifest


@contextmanager
def _exclusive(build_dir: Path) -> Iterator[None]:
    """Makes builds that share a folder take turns."""
    lock_file = build_dir / ".evoformer-build"
    build_dir.mkdir(parents=True, exist_ok=True)
    # The build replaces csrc/ in this folder, so it must never be a folder of the user's.
    if any(build_dir.iterdir()) and not lock_file.exists():
        raise BuildError(f"{build_dir} holds other files. Choose a new or empty build folder.")
    with lock_file.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say(f"Waiting for another build in {build_dir}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:  # some cluster file systems have no locks
            _say(f"Cannot lock {build_dir} ({error.strerror}): run one build there at a time")
        yield


def _say(text: str) -> None:
    print(text, flush=True)  # ninja writes to the same stream
