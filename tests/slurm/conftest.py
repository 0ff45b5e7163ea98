import json
import shlex
import subprocess
import sys

import pytest

from tests.slurm.cluster import jobs, wait_until
from tests.standin import driver, machine


@pytest.fixture(autouse=True)
def empty_queue():
    wait_until(lambda: not jobs())


@pytest.fixture(scope="session")
def libraries():
    return {
        "launcher": str(machine.launcher_library()),
        "driver": str(driver.forwarding_library(())),
    }


@pytest.fixture
def doctor(tmp_path, libraries):
    def command(versions=(), hanging=()):
        plan = {**libraries, "versions": dict(versions), "hanging": hanging}
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        return shlex.join([sys.executable, "-m", "tests.slurm.standin_doctor", str(tmp_path)])

    return command


@pytest.fixture
def occupy():
    """Another user's job, which takes some of a node's GPUs."""
    started = []

    def start(node, partition, gpus):
        options = [f"--nodelist={node}", f"--partition={partition}", f"--gres=gpu:{gpus}"]
        started.append(subprocess.Popen(["srun", "--job-name=other", *options, "sleep", "600"]))
        wait_until(lambda: len(jobs("--states=running")) == len(started))

    yield start
    for process in started:
        process.terminate()
        process.wait()
