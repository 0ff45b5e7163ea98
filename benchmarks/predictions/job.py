"""One model on one route, and the process that times it."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

Case = tuple[int, int | None]  # tokens, and samples unless they are the command's own
Row = dict[str, Any]

_TRACEBACK_LINES = 30


@dataclasses.dataclass
class Job:
    model: str
    route: str
    cases: list[Case]
    templates: int
    msa_rows: int
    steps: int
    is_small: bool


class Worker:
    """It starts to warm up at once. If it is silent for `timeout` seconds, it is killed."""

    def __init__(self, job: Job, timeout: float) -> None:
        self.job, self.timeout = job, timeout
        self.has_timed_out = False
        self.machine: Row | None = None
        self.log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        precision = {"evoformer": "model", "fast": "fast"}.get(job.route)
        launcher = ["-m", "evoformer", "run", "--precision", precision] if precision else []
        module = ["-m", "benchmarks.predictions.worker", json.dumps(dataclasses.asdict(job))]
        self.process = subprocess.Popen(
            [sys.executable, *launcher, *module],
            # A site may have set it. Without it nothing is replaced, or by `evoformer run` all.
            env=os.environ | {"EVOFORMER_REPLACE": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )

    def wait_until_warm(self) -> None:
        self.machine = self._answer()

    def rows(self) -> Iterator[Row]:
        """Lets it run. After the last row it has ended, and so has left the GPU."""
        with contextlib.suppress(BrokenPipeError), self.process.stdin as orders:
            orders.write("go\n")
        settings = dataclasses.asdict(self.job) | (self.machine or {})
        has_failed = False
        for tokens, samples in settings.pop("cases"):
            row = self._answer() or {"error": self._cause_of_death()}
            has_failed |= "error" in row
            yield settings | {"tokens": tokens, "samples": samples} | row
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(self.timeout)
        self.process.kill()
        lines = self._log_lines()
        ours = [line for line in lines if line.startswith("evoformer:")]
        for line in lines[-_TRACEBACK_LINES:] if has_failed else ours:
            print(f"[{self.job.model}, {self.job.route}] {line}", file=sys.stderr)

    def close(self) -> None:
        with self.log, self.process:
            self.process.kill()

    def _answer(self) -> Row | None:
        timer = threading.Timer(self.timeout, self._give_up)
        timer.start()
        try:
            line = self.process.stdout.readline()
        finally:
            timer.cancel()
        return json.loads(line) if line else None

    def _give_up(self) -> None:
        self.has_timed_out = True
        self.process.kill()

    def _cause_of_death(self) -> str:
        if self.has_timed_out:
            return f"no answer within --timeout, {self.timeout:g} s"
        return f"exit status {self.process.wait()}: {''.join(self._log_lines()[-1:])}"

    def _log_lines(self) -> list[str]:
        self.log.seek(0)
        return self.log.read().splitlines()
