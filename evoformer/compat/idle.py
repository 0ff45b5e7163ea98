"""The last line of an `evoformer run` in which no process had anything to report."""

import atexit
import os
import sys

from evoformer import _process_tree
from evoformer.compat import MODELS, RUN_VARIABLE, has_spoken, say_once

_FRAMEWORKS = ("torch", "jax")
_UNKNOWN = (
    "served no call. The program called none of the ops that evoformer replaces, and imported "
    f"none of the models that it knows: {', '.join(MODELS)}."
)


def watch() -> None:
    """In each Python that the run starts, other than by way of another Python."""
    if _process_tree.is_outermost():
        _process_tree.listen()
        atexit.register(_report, os.getpid())


def _report(pid: int) -> None:
    has_crashed = hasattr(sys, "last_value")  # its traceback should stay the last word
    if pid != os.getpid() or has_crashed or _process_tree.is_spoken_for():
        return
    # A shell script may start many a small Python that is no model.
    is_the_program = os.environ.get(RUN_VARIABLE) == str(pid)
    if is_the_program or any(name in sys.modules for name in _FRAMEWORKS):
        say_once("served no call, for the reason above." if has_spoken() else _UNKNOWN)
