"""Gives any Python this evoformer and its import hook: put this folder on PYTHONPATH.

Every Python 3 that a job starts runs this file, however old and whether or not it has
evoformer, so it keeps to old syntax and the folder holds nothing else.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

_FOLDER = os.path.dirname(os.path.realpath(__file__))
_HOME = os.path.dirname(os.path.dirname(_FOLDER))  # its other packages stay out of sight
_IS_TOO_OLD = sys.hexversion < 0x030A0000
_CURE = "Use Python 3.10 or later."


class _LastResort:
    """Finds our package for a Python that has no other of its name."""

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "evoformer":
            return None
        if _IS_TOO_OLD:
            raise ImportError("evoformer cannot run in " + _python() + ". " + _CURE)
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [_HOME])


class _TooOld:
    """Speaks up once, and only in the programs that expected to be served."""

    def __init__(self) -> None:
        self._has_spoken = False
        self._compat = _read_compat()
        if os.environ.get(self._compat["RUN_VARIABLE"]) == str(os.getpid()):
            self._speak()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Programs of every kind probe for DeepSpeed, with importlib.util.find_spec.
        is_a_probe = sys._getframe(2).f_code.co_name == "find_spec"
        is_library = name == "cuequivariance_torch" or (name == "deepspeed" and not is_a_probe)
        if is_library or self._compat["model_of"](name):
            self._speak()

    def _speak(self) -> None:
        if not self._has_spoken:
            self._has_spoken = True
            sys.stderr.write("evoformer: nothing is replaced in " + _python() + ". " + _CURE + "\n")


def offer_package() -> None:
    sys.meta_path.append(_LastResort())


def _python() -> str:
    return "Python " + sys.version.split()[0]


def _read_compat() -> "dict[str, Any]":
    """The names in compat/__init__.py, with no import of a package that this Python cannot run."""
    import __future__

    names = {"__file__": os.path.join(os.path.dirname(_FOLDER), "compat", "__init__.py")}
    with open(names["__file__"], "rb") as file:
        exec(compile(file.read(), file.name, "exec", __future__.annotations.compiler_flag), names)
    return names


def _activate() -> None:
    if _IS_TOO_OLD:
        if sys.hexversion >= 0x03070000:  # no model that we know runs on an older one
            sys.meta_path.insert(0, _TooOld())
        return
    # A Python's own evoformer comes before ours, but a program's own evoformer.py is neither.
    homes = [*sys.path, _HOME]
    hook = os.path.join("evoformer", "compat", "hook.py")
    sys.path.insert(0, next(home for home in homes if os.path.isfile(os.path.join(home, hook))))
    try:
        from evoformer.compat.hook import activate
    finally:
        sys.path.pop(0)
    activate()


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if not _is_this_folder(entry)]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


def _is_this_folder(entry: str) -> bool:
    # The name is checked first, since resolving a path is slow on a network file system.
    return entry == os.path.dirname(__file__) or (
        entry.endswith("_startup") and os.path.realpath(entry) == _FOLDER
    )


if __name__ == "sitecustomize":
    try:
        offer_package()
        if os.environ.get("EVOFORMER_REPLACE"):
            _activate()
    finally:
        _run_the_hidden_sitecustomize()
