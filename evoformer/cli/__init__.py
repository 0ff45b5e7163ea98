"""The `evoformer` command. The command line is public; these modules are private.

A command is a module with `add_arguments(parser)` and `run(arguments) -> exit status`, listed in
_COMMANDS. Its docstring is its help. It imports anything heavy, such as torch, inside `run`.
"""

import argparse
import contextlib
import io
import json
import os
import signal
import sys
from collections.abc import Sequence

from evoformer import __version__
from evoformer.cli import audit, build, doctor, run, status, streams, survey, targets, wheel
from evoformer.errors import EvoformerError

_COMMANDS = {
    "targets": targets,
    "doctor": doctor,
    "audit": audit,
    "survey": survey,
    "wheel": wheel,
    "build": build,
    "run": run,
}


def main(argv: Sequence[str] | None = None) -> int:
    streams.replace_closed_stderr()
    arguments = argparse.Namespace(command="", json=False)
    try:
        _parse(argv, arguments)
        return _run(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`
        return 128 + signal.SIGPIPE
    except (EvoformerError, OSError, MemoryError) as error:
        # Python's own status for an exception is 1, which here means "not covered".
        message = _explain(error)
        if arguments.json:
            streams.try_printing(json.dumps({"error": message}), sys.stdout)
        streams.try_printing(f"evoformer {arguments.command}".rstrip() + f": {message}", sys.stderr)
        return status.UNUSABLE_INPUT
    finally:
        streams.drop_unwritable_text()


def _parse(argv: Sequence[str] | None, arguments: argparse.Namespace) -> None:
    # argparse would hide a failure to write its help or the version.
    help_text = io.StringIO()
    try:
        with contextlib.redirect_stdout(help_text):
            _parser().parse_args(argv, arguments)
    finally:
        if help_text.getvalue():
            print(help_text.getvalue(), end="", file=streams.stdout(), flush=True)


def _run(arguments: argparse.Namespace) -> int:
    try:
        os.getcwd()
    except FileNotFoundError:
        raise EvoformerError(
            "the working folder has been deleted. Change to one that exists."
        ) from None
    if arguments.command == "run":  # the output is then the program's own affair
        run.run(arguments)
    output = streams.stdout()
    code: int = _COMMANDS[arguments.command].run(arguments)
    output.flush()
    return code


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "it ran out of memory. Raise `ulimit -v`, or run it where there is more."
    if not isinstance(error, OSError):
        return str(error)
    if error.filename is None and error.errno in streams.WRITE_ERRORS:
        return f"cannot write its output ({error.strerror}). Send it to a file that has room."
    return f"{error}. Check the path, your rights to it, and the free space there."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="evoformer", description="Evoformer attention for every GPU in a cluster."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    return parser
