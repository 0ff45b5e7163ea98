"""Say which GPUs any wheel, library, installed tree or image can run on. Needs no GPU."""

import argparse
import io
import json
import sys

from evoformer.archs import cpus
from evoformer.cli import options, status
from evoformer.errors import EvoformerError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a wheel, conda package, container image (SIF, squashfs, docker or OCI archive), tar "
        "file, library, object file, executable, cubin, fatbin, PTX file or folder",
    )
    parser.add_argument(
        "--require",
        action="append",
        metavar="LIST",
        help="GPUs that every package must have code for, such as '7.0;8.0' or V100,A100; or a "
        "file of them, or - for standard input",
    )
    parser.add_argument(
        "--cpu",
        type=lambda word: cpus.identify(word) or word,
        choices=sorted(cpus.BY_ELF_MACHINE.values()),
        help="the nodes' CPU type (default: what the list tells, or else any)",
    )
    options.add_driver(parser)
    parser.add_argument(
        "--strict", action="store_true", help="treat warnings about a required GPU as errors"
    )
    add_policy(parser)
    parser.add_argument(
        "--allow-cpu-only", action="store_true", help="pass even if no PATH has any device code"
    )
    parser.add_argument(
        "-v", "--details", action="store_true", help="show each file, and every kernel concerned"
    )
    options.add_json(parser)


def add_policy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--policy", metavar="FILE", help="the site's waivers and severities (TOML)")


def run(arguments: argparse.Namespace) -> int:
    from evoformer.audit import policy, report, site_policy, terminal, verdict
    from evoformer.audit.reader.scan import scan

    required = options.read_lists(arguments.require)
    if arguments.cpu and not required.gpus:
        raise EvoformerError("--cpu needs --require. Add that too.")
    pairs = frozenset((gpu, arguments.cpu) for gpu in required.gpus if arguments.cpu)
    site = None if arguments.policy is None else site_policy.load(arguments.policy)
    with terminal.progress(sys.stderr) as on_file:
        inventory = scan(arguments.paths, on_file)
    demand = policy.Demand(
        required.gpus,
        arguments.driver,
        arguments.allow_cpu_only,
        pairs or required.cpus,
        required.notes,
    )
    found = verdict.judge(inventory, demand, arguments.strict, site)

    if arguments.json:
        print(json.dumps(report.as_json(found, arguments.details)))
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # names need not suit the locale
        print(report.as_text(found, arguments.details))
    for path, fault in inventory.unusable.items():
        print(terminal.printable(f"evoformer audit: {path}: {fault}."), file=sys.stderr)
    if found.has_unusable_path:
        return status.UNUSABLE_INPUT
    return status.OK if found.ok else status.FINDING
