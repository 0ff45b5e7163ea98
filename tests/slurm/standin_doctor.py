"""The doctor as a Slurm job, on the real launcher and the stand-in driver of its node.

Usage: python -m tests.slurm.standin_doctor FOLDER [--python PYTHON] --json

The arithmetic is left out, with torch: tests/cli/test_doctor.py covers it, in the emulator.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from evoformer.cli import main
from evoformer.doctor import node, torch_builds
from evoformer.doctor.report import Check
from tests.standin import driver, machine

GPUS = {"v": driver.V100, "a": driver.A100, "h": driver.H100}
TORCH = torch_builds.parse_build("2.10.0", "12.8", "sm_70 sm_80 sm_90")
CHECKS = SimpleNamespace(
    LIMITS={"float16": 1},
    run_torch_kernel=lambda ordinal: None,
    check_dtype=lambda ordinal, op, dtype, is_brief: Check(op.name, dtype, 0, 1, ""),
)


def run(folder, *arguments):
    name = os.environ["SLURMD_NODENAME"]
    plan = json.loads((folder / "plan.json").read_text())
    job = {"pid": os.getpid(), "account": os.environ.get("SLURM_JOB_ACCOUNT")}
    job |= {key: os.environ.get(f"SLURM_JOB_{key.upper()}") for key in ("partition", "reservation")}
    job["arguments"] = arguments
    (folder / f"{name}.partial").write_text(json.dumps(job))
    (folder / f"{name}.partial").replace(folder / f"{name}.job")
    if name in plan["hanging"]:
        time.sleep(600)
    gpus = [GPUS[name[0]]] * int(os.environ["SLURM_GPUS_ON_NODE"])
    with (
        tempfile.TemporaryDirectory() as scratch,
        # Already compiled; even finding that out takes a second.
        mock.patch.object(machine, "launcher_library", lambda: Path(plan["launcher"])),
        mock.patch.object(driver, "forwarding_library", lambda without: Path(plan["driver"])),
        mock.patch.object(node, "installed_torch", lambda: TORCH),
        mock.patch.dict(sys.modules, {"evoformer.doctor.checks": CHECKS}),
        machine.Machine(Path(scratch), gpus, version=plan["versions"].get(name, 12090)).active(),
    ):
        return main(["doctor", arguments[-1]])


if __name__ == "__main__":
    sys.exit(run(Path(sys.argv[1]), *sys.argv[2:]))
