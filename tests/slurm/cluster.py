"""Talks to the real Slurm cluster that ci/slurm starts."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

needs_cluster = pytest.mark.skipif(
    os.environ.get("_EVOFORMER_TEST_SLURM_CONF", "unset") != os.environ.get("SLURM_CONF"),
    reason="needs the cluster that ci/slurm starts",
)

ROOT = Path(__file__).parents[2]
SURVEY = [sys.executable, "-m", "evoformer", "survey"]


def output(*command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout


def survey(*arguments, **variables):
    command, environment = [*SURVEY, "--json", *map(str, arguments)], os.environ | variables
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return done.returncode, json.loads(done.stdout)


def by_node(report, key=lambda kind: kind["reason"] or kind["health"]):
    return {name: key(kind) for kind in report["kinds"] for name in kind["nodes"] if kind["gpus"]}


def jobs(*options):
    return output("squeue", "--noheader", "--format=%i %j", *options).splitlines()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
