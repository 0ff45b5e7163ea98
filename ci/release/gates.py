"""What a wheel must pass before it ships. Runs in the builder image."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from ci.release import ReleaseError
from ci.release.matrix import Matrix, load_matrix
from evoformer.runtime.manifest import LAUNCHER_NAME, Manifest, load_manifest

_IMPORT_TEST = """
import evoformer
from evoformer.runtime.launcher import Launcher
from evoformer.runtime.manifest import load_manifest, native_dir
Launcher(load_manifest(native_dir()))
"""

# `evoformer targets` refuses a launcher for another CPU, and the image has no Python for that CPU.
_RUN_AS_ON_CPU = """
import os, runpy, sys
_, cpu, *sys.argv = sys.argv
system = os.uname_result((*os.uname()[:4], cpu))
os.uname = lambda: system
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def check_size(wheel: Path, matrix: Matrix) -> str:
    if (size := wheel.stat().st_size) > matrix.max_wheel_bytes:
        raise ReleaseError(
            f"It has {size} bytes, over the limit of {matrix.max_wheel_bytes}. Make the modules "
            "smaller, or raise max_wheel_bytes in ci/matrix.toml."
        )
    return f"{size} bytes"


def check_platform(name: str, verdict: str, cpu: str, glibc: str) -> str:
    """Both the file's name and auditwheel's `verdict` on its content must be old enough."""
    limit = tuple(map(int, glibc.split(".")))
    for what, text in (("Its name", name), ("auditwheel's verdict", verdict)):
        tags = re.findall(rf"manylinux_(\d+)_(\d+)_{cpu}", text)
        if not tags or min(tuple(map(int, tag)) for tag in tags) > limit:
            raise ReleaseError(
                f"{what} is {text}, which is not for {cpu} with glibc {glibc} or older. Build on "
                "the manylinux image."
            )
    if "-py3-none-" not in name:
        raise ReleaseError(f"{name} is tied to one Python. Check the tag in hatch_build.py.")
    return verdict


def check_libraries(site: Path) -> str:
    if strays := sorted(p.name for p in site.rglob("*.so*") if p.name != LAUNCHER_NAME):
        raise ReleaseError(
            f"It holds {', '.join(strays)}, but the launcher may need only glibc. Check LDFLAGS."
        )
    with (site / "evoformer/_native" / LAUNCHER_NAME).open("rb") as stream:
        tables = [s for s in ELFFile(stream).iter_segments() if isinstance(s, DynamicSegment)]
        tags = {tag["d_tag"] for table in tables for tag in table.iter_tags()}
    if tags & {"DT_RPATH", "DT_RUNPATH"}:
        raise ReleaseError(
            f"{LAUNCHER_NAME} has an RPATH, which would name a folder of the build machine. Take "
            "-rpath out of LDFLAGS and out of the compiler's specs."
        )
    return "one library, with no RPATH"


def check_compiler(manifest: Manifest, matrix: Matrix) -> str:
    found = sorted({str(module.compiler) for module in manifest.modules})
    if found != [matrix.nvrtc.rpartition(".")[0]]:
        raise ReleaseError(
            f"NVRTC {', '.join(found)} built it, not {matrix.nvrtc}. Build the modules again in "
            "the builder image."
        )
    return f"NVRTC {found[0]}"


def _check_audit(wheel: Path, archs: str, site: Path) -> str:
    _python(site, "-m", "evoformer", "audit", str(wheel), "--strict", f"--require={archs}")
    return f"no finding for {archs}"


def _check_import(archs: str, site: Path, cross_compiler: str | None, cpu: str) -> str:
    targets = [str(site / "bin/evoformer"), "targets", archs]
    if not cross_compiler:
        _output(*targets, site=site)
        _python(site, "-c", _IMPORT_TEST)
        return "it imports, and its launcher loads"
    run_as_on(cpu, site, *targets)
    probe, native = site / "probe", site / "evoformer/_native"
    source = Path(__file__).with_name("probe.cpp")
    _output(cross_compiler, "-Wl,--as-needed", str(source), "-o", str(probe), "-ldl")
    sysroot = _output(cross_compiler, "-print-sysroot").strip()
    answer = _output(f"qemu-{cpu}", "-L", sysroot, str(probe), str(native / LAUNCHER_NAME))
    if answer.strip() != load_manifest(native).abi_hash:
        raise ReleaseError(f"Its launcher has the ABI hash {answer!r}. Build the wheel again.")
    return f"it imports, and its launcher loads under qemu-{cpu}"


def run_as_on(cpu: str, site: Path, script: str, *arguments: str) -> str:
    return _python(site, "-c", _RUN_AS_ON_CPU, cpu, script, *arguments)


def _install(wheel: Path, site: Path) -> None:
    platforms = [f"--platform={tag}" for tag in wheel.stem.rpartition("-")[2].split(".")]
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"]
    _output(*pip, *platforms, f"--target={site}", str(wheel))


def _python(site: Path, *arguments: str) -> str:
    return _output(sys.executable, *arguments, site=site)


def _output(*command: str, site: Path | None = None) -> str:
    """With `site`, Python finds the installed wheel and not the source tree."""
    environment = {**os.environ, "PYTHONPATH": str(site)} if site else None
    try:
        done = subprocess.run(command, cwd=site, env=environment, capture_output=True, text=True)
    except FileNotFoundError:
        raise ReleaseError(f"{command[0]} was not found. Add it to the base image.") from None
    if done.returncode:
        raise ReleaseError(f"`{' '.join(command)}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("cpu")
    parser.add_argument("archs")
    parser.add_argument("--cross-compiler", help="given where this CPU cannot run the launcher")
    arguments = parser.parse_args()
    wheel, cpu, archs = arguments.wheel.resolve(), arguments.cpu, arguments.archs
    matrix = load_matrix()

    try:
        with tempfile.TemporaryDirectory() as scratch:
            site = Path(scratch)
            print("Size:      ", check_size(wheel, matrix))
            shown = _output(sys.executable, "-m", "auditwheel", "show", "--json", str(wheel))
            verdict = json.loads(shown)["overall_tag"]
            print("auditwheel:", check_platform(wheel.name, verdict, cpu, matrix.glibc))
            _install(wheel, site)
            print("Libraries: ", check_libraries(site))
            print("Compiler:  ", check_compiler(load_manifest(site / "evoformer/_native"), matrix))
            print("Audit:     ", _check_audit(wheel, archs, site))
            print("Install:   ", _check_import(archs, site, arguments.cross_compiler, cpu))
    except ReleaseError as error:
        print(f"{wheel.name} failed a gate. {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
