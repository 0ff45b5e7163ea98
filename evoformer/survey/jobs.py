"""Runs one job on each of some nodes, and leaves none behind."""

import contextlib
import math
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from evoformer.errors import EvoformerError
from evoformer.survey import slurm
from evoformer.survey.guard import Guard, Job, Obstacle
from evoformer.survey.model import Health

JOBS_AT_ONCE = 64
_GRACE_SECONDS = 5
_POLL_SECONDS = 0.05
_ASK_SECONDS = 0.5  # between questions to Slurm's controller
_OUTPUT_BYTES = 1 << 20


class Outcome(NamedTuple):
    job: Job
    stdout: str
    stderr: str
    timed_out: bool


def require_programs() -> None:
    for program in "srun", "scancel", "scontrol", "squeue":
        if not shutil.which(program):
            raise EvoformerError(f"Slurm's {program} is not on PATH. Run --check on a login node.")


def longest_life(seconds: int) -> int:
    """From now to the end of the last job, if this process is killed and cancels none."""
    return seconds + _GRACE_SECONDS + 60 * _minutes(seconds + _GRACE_SECONDS)


def run_jobs(
    nodes: Sequence[str],
    guard: Guard,
    options: Sequence[str],
    command: Sequence[str],
    seconds: float,
    on_progress: Callable[[int], None],
) -> dict[str, Outcome | Obstacle]:
    """What became of each node that there was time for."""
    deadline, next_question = time.monotonic() + seconds, 0.0
    waiting = list(nodes)
    with _holding_signals() as signals, tempfile.TemporaryDirectory() as folder:
        jobs = _Jobs(guard, Path(folder))
        try:
            while (waiting or jobs.running) and not signals and time.monotonic() < deadline:
                if time.monotonic() >= next_question:
                    jobs.release_harmless()
                    room = JOBS_AT_ONCE - len(jobs.running)
                    batch, waiting = waiting[:room], waiting[room:]
                    jobs.submit(batch, options, command, deadline - time.monotonic())
                    next_question = time.monotonic() + _ASK_SECONDS
                time.sleep(_POLL_SECONDS)
                jobs.collect(is_time_up=False)
                on_progress(len(jobs.results))
            jobs.collect(is_time_up=True)  # before cancelling adds its own words
        finally:
            if jobs.running:
                _cancel([one.process for one in jobs.running.values()], jobs.name)
    return jobs.results


class _Running(NamedTuple):
    job: Job
    process: "subprocess.Popen[bytes]"
    stem: Path  # of its two output files


class _Jobs:
    def __init__(self, guard: Guard, folder: Path) -> None:
        self._guard, self._folder = guard, folder
        self._held: set[str] = set()
        self.name = f"evoformer-survey-{secrets.token_hex(4)}"
        self.running: dict[str, _Running] = {}
        self.results: dict[str, Outcome | Obstacle] = {}

    def submit(
        self, nodes: list[str], options: Sequence[str], command: Sequence[str], seconds: float
    ) -> None:
        for node, job in self._guard.plan(nodes).items():
            if isinstance(job, Obstacle):
                self.results[node] = job
                continue
            stem = self._folder / secrets.token_hex(8)
            process = _start([*self._srun(node, job, options, seconds), *command], stem)
            self.running[node] = _Running(job, process, stem)
            if self._guard.holds_jobs:
                self._held.add(node)

    def release_harmless(self) -> None:
        for job in slurm.held_jobs(self.name) if self._held else ():
            if job.node in self._held:
                self._held.remove(job.node)
                if obstacle := self._guard.obstacle_to(job) or _release(job):
                    self.results[job.node] = obstacle
                    self.running[job.node].process.terminate()  # srun withdraws its job

    def collect(self, is_time_up: bool) -> None:
        for node, (job, process, stem) in list(self.running.items()):
            has_ended = process.poll() is not None
            if has_ended or is_time_up:
                out, err = (_read_end(stem.with_suffix(name)) for name in (".out", ".err"))
                self.results.setdefault(node, Outcome(job, out, err, not has_ended))
            if has_ended:
                del self.running[node]
                self._held.discard(node)

    def _srun(self, node: str, job: Job, options: Sequence[str], seconds: float) -> list[str]:
        """The site's options override those before them, but not those after."""
        # With these limits, Slurm ends the job even if this process is killed.
        limit = math.ceil(seconds) + _GRACE_SECONDS
        return [
            *("srun", f"--time={_minutes(limit)}", f"--immediate={limit}"),
            f"--gres=gpu:{job.gpus}",
            *([f"--partition={','.join(job.partitions)}"] if job.partitions else []),
            *options,
            *(["--hold"] if self._guard.holds_jobs else []),
            *("--nodes=1", "--ntasks=1", f"--nodelist={node}", f"--job-name={self.name}"),
        ]


def _minutes(seconds: int) -> int:
    return math.ceil(seconds / 60)


def _release(job: slurm.HeldJob) -> Obstacle | None:
    try:
        done = slurm.run(["scontrol", "release", job.number])
    except subprocess.TimeoutExpired:
        return Obstacle(Health.REFUSED, "scontrol gave no answer")
    return Obstacle(Health.REFUSED, slurm.last_line(done.stderr)) if done.returncode else None


def _start(command: list[str], stem: Path) -> "subprocess.Popen[bytes]":
    with open(f"{stem}.out", "wb") as out, open(f"{stem}.err", "wb") as err:
        # In a session of its own, since srun takes a terminal's Ctrl-C as a request for status.
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            env=slurm.environment(),
            start_new_session=True,
        )


def _cancel(processes: "list[subprocess.Popen[bytes]]", job_name: str) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    # Only now can no more jobs arrive. If Slurm does not answer, its own limits end them.
    with contextlib.suppress(subprocess.TimeoutExpired):
        slurm.run(["scancel", f"--user={os.getuid()}", f"--name={job_name}"])


@contextlib.contextmanager
def _holding_signals() -> Iterator[list[int]]:
    """Notes a request to stop, and obeys it on leaving, so that nothing interrupts cancelling."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def _read_end(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _OUTPUT_BYTES))
        return file.read().decode(errors="replace")
