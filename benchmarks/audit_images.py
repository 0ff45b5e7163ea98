"""Audits a site-packages folder, and images that hold it at their top. Compares the answers.

    python -m benchmarks.audit_images site-packages torch.sif torch.tar

Exits 1 if an answer differs, or an audit takes 1 GB or more. ci/images makes such images.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

AUDIT = [sys.executable, "-m", "evoformer", "audit", "--json", "--details"]
REQUIRED = "--require=7.0;7.5;8.0;9.0;10.0;12.0"
MOST_BYTES = 10**9
SAMPLE_SECONDS = 0.1


class Run(NamedTuple):
    status: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def children_bytes(pid: int) -> int:
    total = 0
    for task in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in task.read_text().split():
                # Until it has started its own program, a child shows its parent's memory.
                if os.readlink(f"/proc/{child}/exe") != os.readlink(f"/proc/{pid}/exe"):
                    pages = Path(f"/proc/{child}/statm").read_text().split()[1]
                    total += int(pages) * os.sysconf("SC_PAGE_SIZE")
    return total


def audit(path: Path, report: Path) -> Run:
    """The peak is the audit's own plus its children's, such as unsquashfs, as if they coincided."""
    with report.open("wb") as output:
        start, children = time.perf_counter(), 0
        process = subprocess.Popen([*AUDIT, REQUIRED, path], stdout=output)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            children = max(children, children_bytes(process.pid))
            time.sleep(SAMPLE_SECONDS)
    seconds, (_, status, usage) = time.perf_counter() - start, ended
    process.returncode = os.waitstatus_to_exitcode(status)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Run(process.returncode, seconds, cpu_seconds, usage.ru_maxrss * 1024 + children)


def answer(report: Path, folder: Path) -> Any:
    return json.loads(report.read_text().replace(json.dumps(str(folder))[1:-1], "") or "{}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    arguments = parser.parse_args()
    folder, passed = arguments.folder.resolve(), True
    paths = [folder, *(image.resolve() for image in arguments.images)]
    with tempfile.TemporaryDirectory() as temporary:
        reports = [Path(temporary, str(index)) for index in range(len(paths))]
        # A child's peak starts at its parent's, so no report is loaded until all are made.
        runs = list(map(audit, paths, reports))
        expected = answer(reports[0], folder)
        files = [file for package in expected.get("packages", ()) for file in package["files"]]
        if not files:
            sys.exit(f"The audit finds no device code in {folder}, so there is nothing to compare.")
        print(f"{len(expected['packages'])} packages, {len(files)} files with device code")
        for path, report, run in zip(paths, reports, runs, strict=True):
            if path == folder:
                size, agreement = "", ""
            else:
                size = f"{path.stat().st_size / 1e9:.1f} GB"
                agrees = (run.status, answer(report, path / folder.name)) == (
                    runs[0].status,
                    expected,
                )
                agreement = "the same answer" if agrees else "ANOTHER ANSWER"
                passed &= agrees
            passed &= run.peak_bytes < MOST_BYTES
            times = f"{run.seconds:6.1f} s, {run.cpu_seconds:6.1f} s of CPU"
            print(f"{path.name:18} {size:7} {times}, {run.peak_bytes / 1e6:5,.0f} MB  {agreement}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
