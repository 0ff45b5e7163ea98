"""Builds a release in containers. With no STEP: every module, merge, every wheel, assemble."""

import argparse
import json
import re
import sys
from dataclasses import replace

from ci.release import ReleaseError
from ci.release.matrix import ROOT, Matrix, load_matrix, project_version
from ci.release.steps import Release, job_name
from evoformer.archs.parser import format_targets, parse_targets
from evoformer.errors import EvoformerError


def main(argv: list[str] | None = None) -> int:
    matrix = load_matrix()
    arguments = _parser(matrix).parse_args(argv)
    try:
        if arguments.archs is not None:
            targets = format_targets(parse_targets(arguments.archs)).split(";")
            matrix = replace(matrix, targets=targets)
        _run(matrix, arguments)
    except (ReleaseError, EvoformerError) as error:
        print(f"ci/matrix: {error}", file=sys.stderr)
        return 1
    return 0


def _run(matrix: Matrix, arguments: argparse.Namespace) -> None:
    release = Release(matrix, ROOT / "build/matrix", arguments.base_image, arguments.cross)
    step = arguments.step
    if arguments.url is not None and not re.fullmatch(
        r"(https?|file)://[^\s'\"\\]+", arguments.url
    ):
        raise ReleaseError(f"{arguments.url!r} is not a URL. Start it with https:// or file://.")
    if step == "plan":
        _plan(matrix, arguments.tag)
    if step is None:
        release.images()
    if step in (None, "module"):
        for target in [arguments.target] if step else matrix.targets:
            release.module(target)
    if step in (None, "merge"):
        release.merge()
    if step in (None, "wheel"):
        for cpu in [arguments.cpu] if step else matrix.cpus:
            release.wheel(cpu)
    if step in (None, "assemble"):
        release.assemble(ROOT / "dist/release", arguments.url)
    if step == "compare":
        release.compare()


def _plan(matrix: Matrix, tag: str | None) -> None:
    if tag and tag != (expected := f"v{project_version()}"):
        raise ReleaseError(f"The tag is {tag}, but __version__ makes it {expected}. Mend one.")
    modules = [{"target": target, "job": job_name(target)} for target in matrix.targets]
    wheels = [{"cpu": name, "runner": cpu.runner} for name, cpu in matrix.cpus.items()]
    print(f"modules={json.dumps(modules)}\nwheels={json.dumps(wheels)}")


def _parser(matrix: Matrix) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ci/matrix", description=__doc__)
    parser.add_argument("--archs", metavar="LIST", help="GPUs to build in place of the matrix's")
    parser.add_argument(
        "--base-image", metavar="IMAGE", help="in place of manylinux; {cpu} stands for the CPU type"
    )
    parser.add_argument(
        "--cross",
        action="store_true",
        help="build for other CPU types with the image's CPU-linux-gnu-g++, not under emulation",
    )
    parser.add_argument(
        "--url", help="the folder that will serve the release, for its recipes (default: its path)"
    )
    steps = parser.add_subparsers(dest="step", metavar="STEP")
    plan = steps.add_parser("plan", help="print the jobs, as outputs for GitHub Actions")
    plan.add_argument("--tag", help="refuse a tag that is not this version's")
    steps.add_parser("module", help="build one target").add_argument("target")
    steps.add_parser("merge", help="join the modules, unless one is missing or of other sources")
    wheel = steps.add_parser("wheel", help="build one wheel and pass it through the gates")
    wheel.add_argument("cpu", choices=list(matrix.cpus))
    steps.add_parser("assemble", help="write dist/release")
    steps.add_parser("compare", help="check the wheels' modules against a one-step build")
    return parser


if __name__ == "__main__":
    sys.exit(main())
