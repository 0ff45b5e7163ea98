"""Says why a build's steps failed. An error, a crash and a kill each have another cure."""

import signal
from pathlib import Path

from evoformer.build import receipt
from evoformer.build.steps import Step

_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
_ERROR = "A compiler failed; its message is above, after FAILED."


def explain(steps: list[Step], ninja_status: int, build_dir: Path) -> str:
    reasons = [
        _reason(step, status)
        for step in steps
        if (status := receipt.exit_status(build_dir / step.receipt))
    ]
    if ninja_status < 0:
        reasons.append(_stopped("ninja", -ninja_status))
    return "\n".join(dict.fromkeys(reasons)) or _ERROR


def _reason(step: Step, status: int) -> str:
    if status > 0:
        return _ERROR
    if -status in _CRASHES:
        return (
            f"{step.compiler} crashed ({signal.Signals(-status).name}) on {step.subject}. That is "
            f"a fault in the compiler. {step.other_compiler}, and report this to evoformer."
        )
    return _stopped(f"{step.compiler}, at work on {step.subject},", -status)


def _stopped(program: str, number: int) -> str:
    if number == signal.SIGKILL:
        return f"{program} was killed, most likely for want of memory. Lower MAX_JOBS."
    return (
        f"{program} was stopped by signal {number} ({signal.strsignal(number)}). Check the job's "
        "limits, and run the build again."
    )
