"""Slows Python's collector of cycles while a model starts, where it takes a fifth of the time.

A start makes millions of objects and next to no garbage.
"""

import contextlib
import gc
import time
from collections.abc import Iterator

_THRESHOLDS = 200_000, 100, 100
_LONGEST = 30  # in seconds, for a program that never calls its model

_before: list[tuple[tuple[int, int, int], tuple[int, int, int], float]] = []


def slow_down() -> None:
    own = gc.get_threshold()
    if not _before and 0 < own[0] < _THRESHOLDS[0]:
        gc.set_threshold(*_THRESHOLDS)
        _before.append((own, gc.get_threshold(), time.monotonic() + _LONGEST))
        gc.callbacks.append(_restore_if_late)


def restore() -> None:
    """Before the model runs, since its garbage may hold a GPU's memory."""
    if _before:
        own, ours, _ = _before.pop()
        gc.callbacks.remove(_restore_if_late)
        if gc.get_threshold() == ours:  # or the program has chosen its own since
            gc.set_threshold(*own)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For work whose many objects soon die. Those that met it would bring a full collection on."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _restore_if_late(*_: object) -> None:
    if _before and time.monotonic() > _before[0][2]:
        restore()
