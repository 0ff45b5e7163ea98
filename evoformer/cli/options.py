"""Options that several commands take."""

import argparse
import re
from collections.abc import Iterable

from evoformer.archs.gpus import Version
from evoformer.archs.parser import GpuList, read_list


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def add_driver(
    parser: argparse.ArgumentParser, meaning: str = "the nodes' driver", default: str = "any"
) -> None:
    parser.add_argument(
        "--driver",
        type=_cuda_version,
        metavar="X.Y",
        help=f"{meaning}, by the 'CUDA Version' that nvidia-smi shows (default: {default})",
    )


def read_lists(arguments: Iterable[str] | None) -> GpuList:
    """Each is read alone, so that an empty one, from an unset variable, is refused."""
    lists = list(map(read_list, arguments or ()))
    return GpuList(
        tuple(sorted({target for one in lists for target in one.targets})),
        frozenset(pair for one in lists for pair in one.cpus),
        tuple(note for one in lists for note in one.notes),
    )


def _cuda_version(text: str) -> Version:
    match = re.fullmatch(r"(?:cuda ?)?([1-9]\d?)(?:\.(\d\d?)(?:\.\d+)?)?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a CUDA version. Give the 'CUDA Version' that nvidia-smi shows, such "
            "as 12.4, not its 'Driver Version'"
        )
    return Version(int(match[1]), int(match[2] or 0))
