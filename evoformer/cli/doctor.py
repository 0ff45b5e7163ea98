"""On a GPU node: check the driver and torch, then run forward and backward on each GPU."""

import argparse
import json
import sys

from evoformer.cli import options, status, streams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from evoformer.doctor import node, report

    found = node.examine(lambda notice: streams.try_printing(notice, sys.stderr))
    print(json.dumps(report.as_json(found)) if arguments.json else report.as_text(found))
    return status.OK if found.ok else status.FINDING
