"""On a GPU node: check the driver and torch or JAX, then run both passes on each GPU."""

import argparse
import json
import sys

from evoformer.cli import options, status, streams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python",
        metavar="PYTHON",
        help="check another environment: its Python, its folder, or a command that ends in a "
        "Python, such as 'apptainer exec --nv image.sif python'",
    )
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from evoformer.doctor import elsewhere, node, report

    if arguments.python is None:
        found = node.examine(lambda notice: streams.try_printing(notice, sys.stderr))
    else:
        try:
            output, code = elsewhere.run_doctor(arguments.python, ["--json"] * arguments.json)
        except elsewhere.NoReportError as error:
            found = node.without_python(str(error))
        else:
            print(output, end="")
            return code
    print(json.dumps(report.as_json(found)) if arguments.json else report.as_text(found))
    return status.OK if found.ok else status.FINDING
