"""Counts what a process asked of evoformer, and reports it at exit. Free of frameworks."""

import contextlib
import fcntl
import json
import multiprocessing
import multiprocessing.util
import os
import socket
import sys
import time
from collections import defaultdict
from datetime import datetime, timezone

from evoformer import _process_tree
from evoformer.runtime import devices
from evoformer.runtime.version import VERSION

VARIABLE = "EVOFORMER_LOG"
KEY, FORMAT = "log_format", 1

_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")
_LOCK_TRIES, _LOCK_PAUSE = 20, 0.05


def _start_count() -> int:
    _process_tree.speak_for_the_job()  # now, since a pool kills its workers
    return 0


# By public function. Not a Counter, whose items take three times as long to change.
calls: defaultdict[str, int] = defaultdict(_start_count)
passed_on: defaultdict[str, int] = defaultdict(_start_count)  # to a library, or to plain PyTorch
replayed: defaultdict[str, int] = defaultdict(int)  # "steps" of a denoiser, and "blocks"
models: dict[str, None] = {}  # those that were imported, in order
left_alone: dict[str, str] = {}  # the reason, by class
precision = "model"  # or "fast", once any layer has been given that


class _Exit:
    """Counting is always on. The line on stderr is only for programs that we were put under."""

    def __init__(self) -> None:
        self.is_spoken = self.has_layers = self.has_traced = self.is_done = False
        # Now, since the program may change its folder.
        self.log = os.environ.get(VARIABLE, "").strip()
        with contextlib.suppress(OSError):
            self.log = self.log and os.path.abspath(os.path.expanduser(self.log))

    def report(self) -> None:
        if self.is_done or not (calls or passed_on or models):
            return
        self.is_done = True
        # A data loader's workers import the model too, and rightly make no call. Nor need a
        # process whose workers made the calls.
        is_idle = not (calls or passed_on)
        if is_idle and (multiprocessing.parent_process() or _process_tree.is_spoken_below()):
            return
        _process_tree.speak_for_the_job()
        if self.is_spoken:
            _say(_describe(self.has_layers))
        if self.log:
            try:
                _append(self.log, json.dumps(_record()) + "\n")
            except OSError as error:
                _say(f"cannot add to {VARIABLE}, {self.log!r}: {error.strerror}")

    def start_afresh(self) -> None:
        calls.clear()
        passed_on.clear()
        replayed.clear()
        self.is_done = False
        self.report_at_exit()

    def report_at_exit(self) -> None:
        """Not by atexit, which a forked worker skips. Below 0, it waits for this one's workers."""
        multiprocessing.util.Finalize(None, self.report, exitpriority=-1)


_exit = _Exit()
_exit.report_at_exit()
if _exit.log:
    _process_tree.listen()
os.register_at_fork(after_in_child=_exit.start_afresh)
# A worker of multiprocessing drops every finalizer as it starts.
multiprocessing.util.register_after_fork(_exit, _Exit.report_at_exit)


def count_traced(function: str) -> None:
    """A traced call may run any number of times, and the line at exit says that it is one."""
    calls[function] += 1
    _exit.has_traced = True


def speak_at_exit(has_layers: bool = False) -> None:
    _process_tree.listen()
    _exit.is_spoken = True
    _exit.has_layers |= has_layers


def _describe(has_layers: bool) -> str:
    others = f"; passed on {_listed(passed_on)}" if passed_on else ""
    if replayed:
        counts = (
            f"{n:,} {kind[: -1 if n == 1 else None]}"
            for kind, n in sorted(replayed.items(), reverse=True)
        )
        others = f"; replayed {' and '.join(counts)}{others}"
    if calls:
        gpu, module = _place()
        where = f"{gpu} with {module}" if gpu else "the CPU"
        kind = "traced call" if _exit.has_traced else "call"
        mode = "" if precision == "model" else f", in the {precision} mode"
        return f"served {_listed(calls, kind)} on {where}{mode}{others}"
    if left_alone:
        reason = "Its layers were left alone, for the reasons above."
    elif has_layers:
        reason = "It ran no pair layer in this process, or is a version whose layers have moved."
    else:
        reason = "It did not choose a replaced library's route. Add layers to EVOFORMER_REPLACE."
    if not models:
        return f"served no call{others}"
    imported = f"{' and '.join(models)} {'was' if len(models) == 1 else 'were'} imported"
    return f"WARNING: {imported}, but no call arrived{others}. {reason}"


def _listed(counts: dict[str, int], kind: str = "call") -> str:
    total = sum(counts.values())
    parts = ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()))
    return f"{total:,} {kind}{'s' * (total != 1)} ({parts})"


def _place() -> tuple[str | None, str | None]:
    used = devices.in_use()
    gpus, modules = (", ".join(sorted({pair[i] for pair in used})) or None for i in (0, 1))
    return gpus, modules


def _record() -> dict[str, object]:
    """No user, path, argument or size."""
    gpu, module = _place()
    return {
        KEY: FORMAT,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "version": VERSION,
        "job": next(filter(None, map(os.environ.get, _JOB_VARIABLES)), None),
        "partition": os.environ.get("SLURM_JOB_PARTITION"),
        "node": os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        "model": ", ".join(models) or None,
        "gpu": gpu,
        "module": module,
        "precision": precision,
        "calls": dict(calls),
        "passed_on": dict(passed_on),
        "replayed": {kind: replayed.get(kind, 0) for kind in ("steps", "blocks")},
        "left_alone": len(left_alone),
    }


def _append(path: str, line: str) -> None:
    """In one write, and never waiting for long: the log must not hold up a job."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
    try:
        # NFS appends safely only under a lock.
        for _ in range(_LOCK_TRIES):
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                time.sleep(_LOCK_PAUSE)
                continue
            except OSError:  # a file system with no locks
                pass
            break
        os.write(descriptor, line.encode())
    finally:
        os.close(descriptor)


def _say(message: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be gone by now
        sys.stderr.write(f"evoformer: {message}\n")
