"""Compiles every kernel source with each NVRTC in ci/matrix.toml, and reads the output back."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from ci.release import ReleaseError
from ci.release.matrix import ROOT, Matrix, load_matrix
from ci.toolkit_check.install import install
from ci.toolkit_check.sample import full_plan, sample
from evoformer.archs.parser import parse_targets
from evoformer.build import ninja, readback, steps, toolchain
from evoformer.build.sources import Sources
from evoformer.errors import EvoformerError


def main(argv: list[str] | None = None) -> int:
    matrix = load_matrix()
    parser = argparse.ArgumentParser(prog="ci/toolkits", description=__doc__)
    parser.add_argument("versions", nargs="*", metavar="VERSION", help="the default is all")
    parser.add_argument("--gate", action="store_true", help="only the oldest and the newest")
    parser.add_argument("--all", action="store_true", help="compile every unit, not a sample")
    parser.add_argument("--home", action="store_true", help="only install, and print the folder")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.versions) - matrix.toolkits.keys():
        parser.error(f"there is no toolkit {min(unknown)}. Choose from {' '.join(matrix.toolkits)}")

    versions = arguments.versions or list(matrix.toolkits)
    if arguments.gate:
        del versions[1:-1]
    faults = []
    for version in versions:
        try:
            home = install(matrix.toolkits[version], ROOT / "build/toolkits")
            if arguments.home:
                print(home)
            else:
                _check(version, home, matrix, arguments.all)
        except (ReleaseError, EvoformerError) as error:
            faults.append(f"ci/toolkits: {version} failed. {error}")
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


def _check(version: str, home: Path, matrix: Matrix, every_unit: bool) -> None:
    print(f"\n== NVRTC {version}", flush=True)
    start = time.monotonic()
    os.environ["EVOFORMER_CUDA_HOME"] = str(home)
    device = toolchain.find_device_compiler()
    if not f"{device.version}.".startswith(f"{version}."):
        raise ReleaseError(f"{device.library} is NVRTC {device.version}. Mend ci/matrix.toml.")
    sources = Sources(ROOT / "csrc")
    plan = full_plan(parse_targets(matrix.archs), sources.files, device)
    if not every_unit:
        # Wide units are the slowest to compile, and ci/wheel gives them all to a recent NVRTC.
        plan = sample(plan, each_width=version == matrix.oldest_nvrtc)
    units = steps.unit_steps(plan, sources, device)
    with tempfile.TemporaryDirectory(prefix="evoformer-") as folder:
        ninja.compile_steps(units, None, sources, Path(folder))
        readback.read_modules(plan, device.version, Path(folder))
    seconds = time.monotonic() - start
    print(f"NVRTC {device.version} passed with {len(units)} units, in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    sys.exit(main())
