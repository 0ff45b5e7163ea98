"""Runs `evoformer doctor` on one node of each GPU partition."""

import json
import shlex
from pathlib import Path

import reframe as rfm
from reframe.core.builtins import run_after, sanity_function, variable
from reframe.core.exceptions import SanityError


@rfm.simple_test
class EvoformerDoctor(rfm.RunOnlyRegressionTest):
    descr = "evoformer gives right results on every GPU of a node"
    # Every partition, so that one with no GPU in its configuration shows as skipped.
    valid_systems = ["*"]
    valid_prog_environs = ["*"]
    modules = ["evoformer"]
    executable = "evoformer"
    executable_opts = ["doctor", "--json"]
    sourcesdir = None
    time_limit = "20m"  # the driver can take minutes to compile PTX
    tags = {"evoformer", "gpu"}
    # As for `evoformer doctor --python`. A module with no torch of its own needs one.
    python = variable(str, value="")

    @run_after("setup")
    def name_the_environment(self) -> None:
        if self.python:
            self.executable_opts = [*self.executable_opts, "--python", shlex.quote(self.python)]

    @run_after("setup")
    def request_every_gpu(self) -> None:
        partition = self.current_partition
        count = sum(device.num_devices for device in partition.select_devices("gpu"))
        self.skip_if(
            not count and "gpu" not in partition.features,
            f"{partition.fullname} has no 'gpu' device or feature in ReFrame's configuration",
        )
        self.num_gpus_per_node = self.num_gpus_per_node or count or 1

    @sanity_function
    def every_gpu_passed(self) -> bool:
        output, errors = (
            Path(self.stagedir, name).read_text() for name in (self.job.stdout, self.job.stderr)
        )
        # Prologues and modules print to the same stream.
        reports = [line for line in output.splitlines() if line.startswith('{"host"')]
        if not reports:
            raise SanityError(f"evoformer doctor gave no report. Check `modules`. {errors[-500:]}")
        report = json.loads(reports[-1])
        if not report["ok"]:
            raise SanityError(f"{report['host']}: {' '.join(report['problems'])}")
        if len(report["gpus"]) < self.num_gpus_per_node:
            raise SanityError(
                f"{report['host']}: the job saw {len(report['gpus'])} of {self.num_gpus_per_node} "
                "GPUs. Check nvidia-smi there, and the partition's '_rfm_gpu' resource."
            )
        return True
