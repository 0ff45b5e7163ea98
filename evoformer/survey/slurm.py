"""Asks Slurm for its nodes, and runs one job on each of some. Nothing else here touches Slurm."""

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

from evoformer.archs import listings
from evoformer.errors import EvoformerError

JOBS_AT_ONCE = 64
_ANSWER_SECONDS = 60
_GRACE_SECONDS = 5
_POLL_SECONDS = 0.05
_OUTPUT_BYTES = 1 << 20


class Job(NamedTuple):
    node: str
    partitions: tuple[str, ...]
    gpus: int


class Outcome(NamedTuple):
    stdout: str
    stderr: str
    timed_out: bool


def list_rows() -> list[listings.Row]:
    """scontrol cuts no field short, and unlike its JSON, this output is alike in every version."""
    command = ["scontrol", "--all", "--details", "--oneliner", "show", "nodes"]
    cure = f"Run this on a login node, or name a file. {listings.SAVE_WITH}"
    try:
        done = _ask(command)
    except FileNotFoundError:
        raise EvoformerError(f"Slurm's scontrol is not on PATH. {cure}") from None
    except subprocess.TimeoutExpired:
        raise EvoformerError(f"scontrol gave no answer in {_ANSWER_SECONDS} s. {cure}") from None
    rows = [] if done.returncode else listings.read_listing(done.stdout)
    if not rows:
        said = last_line(done.stderr or done.stdout)
        raise EvoformerError(f"scontrol listed no node, and said {said!r}. {cure}")
    return rows


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:300]


def run_jobs(
    jobs: Sequence[Job],
    options: Sequence[str],
    command: Sequence[str],
    seconds: float,
    on_progress: Callable[[int], None],
) -> dict[str, Outcome]:
    """The outcome on each node that there was time to submit to. No job outlives this call."""
    for program in "srun", "scancel":
        if not shutil.which(program):
            raise EvoformerError(f"Slurm's {program} is not on PATH. Run --check on a login node.")
    job_name = f"evoformer-survey-{secrets.token_hex(4)}"
    deadline = time.monotonic() + seconds
    waiting = list(enumerate(jobs))[::-1]
    running: dict[int, subprocess.Popen[bytes]] = {}
    outcomes = {}
    with _holding_signals() as signals, tempfile.TemporaryDirectory() as folder:

        def collect(index: int, timed_out: bool) -> None:
            out, err = (_read_end(Path(folder, f"{index}.{name}")) for name in ("out", "err"))
            outcomes[jobs[index].node] = Outcome(out, err, timed_out)

        try:
            while (waiting or running) and not signals and time.monotonic() < deadline:
                if waiting and len(running) < JOBS_AT_ONCE:
                    index, job = waiting.pop()
                    srun = _srun(job, job_name, options, deadline - time.monotonic())
                    running[index] = _start([*srun, *command], Path(folder, str(index)))
                else:
                    time.sleep(_POLL_SECONDS)
                for index in [index for index in running if running[index].poll() is not None]:
                    del running[index]
                    collect(index, timed_out=False)
                on_progress(len(outcomes))
            for index in running:  # before cancelling adds its own words
                collect(index, timed_out=True)
        finally:
            if running:
                _cancel(list(running.values()), job_name)
    return outcomes


def _srun(job: Job, job_name: str, options: Sequence[str], seconds: float) -> list[str]:
    """The site's options override those before them, but not those after."""
    # With these limits, Slurm ends the job even if this process is killed.
    limit = math.ceil(seconds) + _GRACE_SECONDS
    return [
        *("srun", f"--time={math.ceil(limit / 60)}", f"--immediate={limit}"),
        f"--gres=gpu:{job.gpus}",
        *([f"--partition={','.join(job.partitions)}"] if job.partitions else []),
        *options,
        *("--nodes=1", "--ntasks=1", f"--nodelist={job.node}", f"--job-name={job_name}"),
    ]


def _start(command: list[str], stem: Path) -> "subprocess.Popen[bytes]":
    environment = dict(os.environ)
    if "SLURM_JOB_ID" in environment:  # as under scrontab: srun would stay inside that job
        kept = ("SLURM_CONF", "SLURM_JWT")
        environment = {
            name: value
            for name, value in environment.items()
            if not name.startswith("SLURM_") or name.startswith(kept)
        }
    with open(f"{stem}.out", "wb") as out, open(f"{stem}.err", "wb") as err:
        # In a session of its own, since srun takes a terminal's Ctrl-C as a request for status.
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            env=environment,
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
        _ask(["scancel", f"--user={os.getuid()}", f"--name={job_name}"])


def _ask(command: list[str]) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=_ANSWER_SECONDS,
        start_new_session=True,
    )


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
