"""Times `evoformer survey` on a made-up cluster: python -m benchmarks.survey_speed [NODES]"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.survey.made_up import large_cluster, wheel

RUNS, PACKAGES = 5, 100
TARGETS = ("sm_70", "sm_80", "sm_90"), ("sm_80", "sm_90"), ("sm_70", "compute_80")


def time_survey(*arguments: object) -> str:
    seconds, before = [], os.times()
    for _ in range(RUNS):
        start = time.perf_counter()
        command = [sys.executable, "-m", "evoformer", "survey", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        seconds.append(time.perf_counter() - start)
        if done.returncode not in (0, 1):
            sys.exit(done.stderr)
    after = os.times()
    busy = (sum(after[2:4]) - sum(before[2:4])) / RUNS  # of the children
    spread = f"from {min(seconds):.2f} to {max(seconds):.2f}"
    return f"{statistics.median(seconds):.2f} s ({spread}), {busy:.2f} s of CPU time"


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        nodes, lines, saved, page, software = (Path(scratch, name) for name in "nlsph")
        for path, text in zip((nodes, lines), large_cluster(count), strict=True):
            path.write_text(text)
        software.mkdir()
        for index in range(PACKAGES):
            (software / f"package{index}.whl").write_bytes(wheel(*TARGETS[index % len(TARGETS)]))
        print(f"{count:,} nodes, and {lines.stat().st_size / 1e6:.0f} MB of reports")
        print("Inventory:", time_survey(nodes))
        print("With reports:", time_survey(nodes, lines, "--save", saved))
        more = "--software", software, "--since", saved, "--save", saved, "--html", page
        print(f"With {PACKAGES} packages, changes and a page:", time_survey(nodes, lines, *more))
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000)
