"""Runs the doctor in another Python, which need have no evoformer of its own."""

import os
import shlex
import signal
import subprocess

from evoformer.compat import STARTUP_FOLDER
from evoformer.errors import EvoformerError

# A container or a wrapper may print before and after Python does.
_MARK = "\n--- evoformer doctor: "
# For any Python that a user may name, 2 included. It starts no hook, so that the doctor sees
# whether a job's Python would.
_PROGRAM = """
import os, runpy, sys
def end(word):
    sys.stdout.write({mark!r} + word + "\\n")
    sys.stdout.flush()
if sys.hexversion < 0x030A0000:
    sys.exit(end("old"))
if not os.access({startup!r}, os.R_OK):
    sys.exit(end("hidden"))
sys.path[:] = filter(None, sys.path)
runpy.run_path({startup!r})["offer_package"]()
from evoformer.cli import main
end("start")
end(str(main({arguments!r})))
"""


class NoReportError(EvoformerError):
    """The other Python cannot run the doctor, and so could not run a job's kernels either."""


def run_doctor(python: str, arguments: list[str]) -> tuple[str, int]:
    """Its output and its exit status. Its standard error is ours."""
    startup = os.path.realpath(os.path.join(STARTUP_FOLDER, "sitecustomize.py"))
    program = _PROGRAM.format(mark=_MARK, startup=startup, arguments=["doctor", *arguments])
    command = _command(python)
    try:
        done = subprocess.run(
            [*command, "-c", program],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            errors="replace",
        )
    except OSError as error:
        raise NoReportError(
            f"{command[0]} cannot be started ({error.strerror}). Give --python a Python, an "
            "environment's folder, or a command that ends in a Python."
        ) from None
    parts = [part.partition("\n") for part in done.stdout.split(_MARK)[1:]]
    match [word for word, _, _ in parts]:
        case ["start", status]:
            return parts[0][2], int(status)
        case ["old"]:
            fault = "is older than Python 3.10. Give the environment a newer one."
        case ["hidden"]:
            package = os.path.dirname(os.path.dirname(startup))
            fault = (
                f"cannot read {package}. Bind that folder into the container at the same path, "
                "as with APPTAINER_BINDPATH or --bind."
            )
        case _:
            fault = (
                f"{_ending(done.returncode)} before the doctor could report. Check that it runs "
                "`-c 'import torch'`, or `-c 'import jax'`, on this node."
            )
    raise NoReportError(f"`{shlex.join(command)}` {fault}")


def _command(python: str) -> list[str]:
    path = os.path.expanduser(python.strip())
    try:
        words = [path] if os.path.exists(path) else shlex.split(python)  # a path may have spaces
    except ValueError as error:
        raise EvoformerError(f"--python is {python!r}: {error}. Quote it as for a shell.") from None
    if not words:
        raise EvoformerError("--python is empty. Name a Python, or leave the option out.")
    words = [os.path.expanduser(word) for word in words]
    in_folder = os.path.join(words[0], "bin", "python")
    return [in_folder] if len(words) == 1 and os.path.isfile(in_folder) else words


def _ending(status: int) -> str:
    if status < 0:
        return f"was killed ({signal.strsignal(-status)})"
    return f"ended with status {status}"
