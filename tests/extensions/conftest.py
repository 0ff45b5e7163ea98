import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.extensions.made_up import without_gpu_choice


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    (folder / "libnvidia-ml.so.1").write_bytes((folder / "libcuda.so.1").read_bytes())
    return folder


@pytest.fixture
def on_node(driver, tmp_path):
    """Runs Python with `site` on its path, on a node with these GPUs. See driver.c."""

    def run(site, node, *arguments, python=sys.executable, **variables):
        environment = without_gpu_choice() | {
            "LD_LIBRARY_PATH": os.pathsep.join([str(driver), os.getenv("LD_LIBRARY_PATH", "")]),
            "PYTHONPATH": str(site),
            "STARTED": str(tmp_path / "started"),
            **({} if node is None else {"NODE": node}),
            **variables,
        }
        command = [python, *arguments]
        return subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )

    return run
