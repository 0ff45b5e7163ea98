"""The examples, under torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import evoformer

EXAMPLES = Path(__file__).parents[2] / "examples"
# A thread of gloo's that outlives the example aborts the process now and then, as Python exits.
THEN_COUNT_THREADS = """
import pathlib, runpy, sys
del sys.argv[0]
sys.path.insert(0, str(pathlib.Path(sys.argv[0]).parent))
kept = runpy.run_path(sys.argv[0], run_name="__main__")
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
sys.stdout.write(f"{sum('gloo_runloop' in name for name in names)} threads left\\n")
"""


@pytest.mark.parametrize("name", ["sharded_rows.py", "sharded_blocks.py"])
def test_the_ranks_agree_and_leave_no_thread_behind(tmp_path, name):
    pytest.importorskip("torch", minversion="2.5")
    (tmp_path / "rank.py").write_text(THEN_COUNT_THREADS)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "rank.py", EXAMPLES / name, "9"]
    package = Path(evoformer.__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": str(package), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    first, second = sorted(re.findall(r"(\d) of 9 rows, .* norm (\S+)", result.stdout))
    assert (first[0], second[0]) == ("4", "5") and float(first[1]) == float(second[1]) > 0
    assert result.stdout.count("0 threads left") == 2
