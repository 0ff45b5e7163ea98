"""A cluster as Slurm and the doctor describe it."""

import copy
import json
from pathlib import Path

from tests.audit import made_up

RELEASED = json.loads((Path(__file__).parents[1] / "released/reports.json").read_text())
PRODUCTS = {"7.0": "Tesla V100-SXM2-32GB", "8.0": "NVIDIA A100-SXM4-80GB", "9.0": "NVIDIA H100"}
OLD_DRIVER = "evoformer has no module for it. Update the NVIDIA driver to one for CUDA 12.0."

SINFO = """\
NODELIST|PARTITION|STATE|GRES|AVAIL_FEATURES
v[01-03]|volta|idle|gpu:v100:2|(null)
a[01-02]|ampere*|mixed|gpu:a100_80:2(S:0-1),shard:8|(null)
h01|hopper|idle|gpu:2|h100,ib
c[1-9]|cpu|idle|(null)|(null)
"""


def report(host, capability, driver="12.9", problem=None, count=2, **keys):
    """A line as 0.1.0 wrote it, unless `keys` adds to it."""
    record = copy.copy(RELEASED["doctor"]["json"])
    name = PRODUCTS[capability]
    gpu = record["gpus"][0] | {"name": name, "capability": capability, "ok": not problem}
    record |= {
        "host": host,
        "ok": not problem,
        "driver": driver,
        "torch": {"version": "2.10.0", "cuda": "12.8", "targets": ["sm_70", "sm_80", "sm_90"]},
        "gpus": [gpu | {"index": index} for index in range(count)],
        "problems": [f"GPU {index} ({name}): {problem}" for index in range(count) if problem],
    }
    return json.dumps(record | keys) + "\n"


def reports(**drivers):
    """For every GPU node of SINFO. A driver before CUDA 12 fails."""
    names = "v01", "v02", "v03", "a01", "a02", "h01"
    capabilities = {"v": "7.0", "a": "8.0", "h": "9.0"}
    return "".join(
        report(name, capabilities[name[0]], driver, OLD_DRIVER if driver < "12" else None)
        for name in names
        for driver in [drivers.get(name, "12.9")]
    )


def wheel(*targets):
    return made_up.wheel({"lib.so": made_up.library(made_up.fatbin(*targets))})


def large_cluster(count, partitions=40):
    """What `scontrol show nodes` and the doctor print, with one node in 97 failed or down."""
    sample = (Path(__file__).parents[1] / "archs/slurm/scontrol-node.txt").read_text()
    nodes, lines = [], []
    for index in range(count):
        name, partition = f"r{index // 50:03}n{index % 50:02}", index * partitions // count
        kind, capability = [("v100", "7.0"), ("a100", "8.0"), ("h100", "9.0")][partition % 3]
        node = sample.replace("a01", name).replace("a100_80", kind)
        node = node.replace("Partitions=gpu", f"Partitions=p{partition:02}")
        if index % 97 == 1:
            node = node.replace("IDLE", "DOWN") + f"   Reason=ticket {index}\n"
        else:
            driver, problem = ("11.8", OLD_DRIVER) if index % 97 == 2 else ("12.9", None)
            lines.append(report(name, capability, driver, problem, count=4))
        nodes.append(node)
    return "".join(nodes), "".join(lines)
