"""Build anyone's CUDA package, unedited, into one wheel for every GPU in a list. Needs no GPU."""

import argparse
import os
import sys
from pathlib import Path

from evoformer.cli import audit, options, status
from evoformer.cli.run import active_python


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a folder, an sdist, a git URL or a requirement, as for pip",
    )
    parser.add_argument(
        "--archs",
        action="append",
        required=True,
        metavar="LIST",
        help="the GPUs, such as '7.0;8.0' or V100,A100; or a file of them, or - for standard input",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where to put it")
    parser.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable for the build. With {sm} (70) or {cc} (7.0) in it, each GPU gets a build",
    )
    parser.add_argument(
        "--python", help="the Python whose pip and torch build it (default: the active one)"
    )
    parser.add_argument(
        "--image", help="build in this container image, which has that Python and nvcc"
    )
    audit.add_policy(parser)
    parser.add_argument(
        "--build-dir",
        type=Path,
        metavar="DIR",
        help="where to keep logs and finished builds (default: ~/.cache/evoformer/wheels)",
    )


def run(arguments: argparse.Namespace) -> int:
    from evoformer.audit import report, site_policy
    from evoformer.extensions import pipeline, source, variables, verdicts

    def say(line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    policy = arguments.policy
    request = pipeline.Request(
        source=source.parse(arguments.source),
        gpus=options.read_lists(arguments.archs),
        out=arguments.out.resolve(),
        variables=variables.parse(arguments.env),
        python=arguments.python or (active_python() if arguments.image is None else "python3"),
        image=arguments.image,
        policy=site_policy.SitePolicy() if policy is None else site_policy.load(policy),
        build_dir=(arguments.build_dir or cache / "evoformer/wheels").resolve(),
    )
    for note in request.gpus.notes:
        say(note)
    try:
        wheel, found = pipeline.build_wheel(request, say)
    except verdicts.Refused as refusal:
        say(f"evoformer wheel: {refusal}")
        return status.FINDING
    say(f"\n{report.as_text(found, details=False)}")
    print(wheel)
    return status.OK
