"""Run an unmodified program with its pair layers, and other libraries' ops, on these kernels."""

import argparse
import contextlib
import importlib.util
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from importlib.machinery import PathFinder
from typing import NoReturn

from evoformer import compat
from evoformer.errors import EvoformerError

_ENV = re.compile(r"\s*\S*/env(\s+-S)?\s")
_FLAGS = re.compile(r"-[bBdEiIOPqsSuvxcm]+")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--precision {model,fast}] [-m] PROGRAM [ARGS ...]"
    parser.epilog = (
        f"To replace less, set {compat.VARIABLE} to some of {','.join(compat.LIBRARIES)}."
    )
    parser.add_argument(
        "--precision",
        choices=compat.PRECISIONS,
        help="keep the model's own, which is the default, or predict with 16-bit operands",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module")
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM",
        help="a command or a .py file, then its own arguments",
    )


def run(arguments: argparse.Namespace) -> NoReturn:
    """Becomes the program, so that its signals and exit status are its own."""
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise EvoformerError("no program was given. Name one, as in `evoformer run train.py`.")
    command = [active_python(), "-m", *words] if arguments.is_module else _resolve(*words)
    environment = {
        **os.environ,
        compat.VARIABLE: ",".join(compat.requested_libraries() or compat.LIBRARIES),
        compat.RUN_VARIABLE: str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(
            filter(None, [compat.STARTUP_FOLDER, os.environ.get("PYTHONPATH")])
        ),
    }
    if arguments.precision:
        environment[compat.PRECISION_VARIABLE] = arguments.precision
    else:
        compat.requested_precision()  # refuses a bad one now, and not once the model has loaded
    _warn_if_isolated(command, environment)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        raise EvoformerError(
            f"{command[0]} cannot be started ({error.strerror}). If it is a script, check its #! "
            "line, or name its interpreter before it."
        ) from None


def _warn_if_isolated(command: list[str], environment: dict[str, str]) -> None:
    """Python's -I, -E and -S can each keep the hook from starting, so that Python is asked."""
    with contextlib.suppress(OSError), open(command[0], "rb") as file:
        if (line := file.readline(256)).startswith(b"#!"):
            command = _ENV.sub("", os.fsdecode(line[2:]), 1).split()
    if not (command and os.path.basename(command[0]).startswith("python")):
        return
    options = itertools.takewhile(
        lambda word: word[:1] == "-" and word[1:2] not in "cm", command[1:]
    )
    flags = sorted(
        {f"-{c}" for word in options if _FLAGS.fullmatch(word) for c in word if c in "IES"}
    )
    if not flags:
        return
    has_hook = "import sys; sys.exit('evoformer.compat.hook' not in repr(sys.meta_path))"
    with contextlib.suppress(OSError):
        if subprocess.run([command[0], *flags, "-c", has_hook], env=environment).returncode:
            compat.say_once(
                f"WARNING: nothing will be replaced, since Python's {' '.join(flags)} keeps the "
                "hook from starting. Leave that out."
            )


def active_python() -> str:
    """The first on PATH, unless ours is plainly a model's and the user has chosen no other."""
    if os.path.basename(sys.argv[0]) == "__main__.py":  # `python -m evoformer` names its Python
        is_ours = any(map(importlib.util.find_spec, compat.FRAMEWORKS))
    else:
        # conda's base is active in many a shell whose user never asked for it.
        conda = os.environ.get("CONDA_PREFIX") and os.environ.get("CONDA_DEFAULT_ENV") != "base"
        # A framework on PYTHONPATH comes from a module, which has a Python of its own.
        lent = {
            os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep)
        }
        own = [path for path in sys.path if path not in lent]
        has_framework = any(PathFinder.find_spec(name, own) for name in compat.FRAMEWORKS)
        is_ours = has_framework and not (conda or os.environ.get("VIRTUAL_ENV"))
    found = (
        shutil.which(name, path=folder)
        for folder in os.get_exec_path()
        for name in ("python", "python3")
    )
    return sys.executable if is_ours else next(filter(None, found), sys.executable)


def _resolve(program: str, *arguments: str) -> list[str]:
    if program.endswith(".py") and os.path.isfile(program):
        return [active_python(), program, *arguments]
    # The second serves an environment that was not activated.
    found = shutil.which(program) or shutil.which(program, path=os.path.dirname(sys.executable))
    if found:
        return [found, *arguments]
    if os.path.isfile(program):
        raise EvoformerError(
            f"{program} is not an executable command. Name its interpreter before it, as in "
            f"`evoformer run bash {program}`."
        )
    raise EvoformerError(
        f"{program!r} is neither a command on PATH nor a .py file. For a module, use -m."
    )
