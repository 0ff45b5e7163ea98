"""Standard output and error, either of which may be closed or lead to a full disk."""

import contextlib
import errno
import os
import sys
from typing import TextIO

WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF)


def stdout() -> TextIO:
    """Python has None for a descriptor that was closed at its start, and prints nothing to it."""
    if sys.stdout is None:
        raise OSError(errno.EBADF, "standard output is closed")
    return sys.stdout


def replace_closed_stderr() -> None:
    """Otherwise print() would send messages to standard output, among the JSON."""
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def try_printing(text: str, stream: TextIO | None) -> None:
    if stream is not None:
        with contextlib.suppress(OSError):
            print(text, file=stream, flush=True)


def drop_unwritable_text() -> None:
    """Python flushes once more as it exits, and a failure there would replace the exit status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
