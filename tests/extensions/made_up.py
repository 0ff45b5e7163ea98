"""Merges wheels that no compiler made."""

import os
from pathlib import Path

from evoformer.archs.parser import parse_targets
from evoformer.extensions import merge
from evoformer.extensions.builder import Build
from tests.audit import made_up

WHEEL = "toy-1.0-py3-none-any.whl"
METADATA = {
    "toy-1.0.dist-info/METADATA": b"Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n",
    "toy-1.0.dist-info/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n",
    "toy-1.0.dist-info/RECORD": b"",
}


def merged(folder, archs, files_for):
    """`files_for` gives a build's files from its number, such as 70. Returns the merged tree."""
    targets, builds = parse_targets(archs), []
    for gpu in sorted({target.capability for target in targets}):
        files = METADATA | files_for(10 * gpu.major + gpu.minor)
        made_up.write_tree(folder / str(gpu), {WHEEL: made_up.wheel(files)})
        own = tuple(target for target in targets if target.capability == gpu)
        builds.append(Build(own, folder / str(gpu) / WHEEL, folder / "log", []))
    merge.merge(builds, folder / "site", Path("/mirror"))
    return folder / "site"


def without_gpu_choice():
    names = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "EVOFORMER_GPU"
    return {name: value for name, value in os.environ.items() if name not in names}
