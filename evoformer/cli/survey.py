"""Give one verdict for a cluster: its nodes, and which software fits which partition."""

import argparse
import contextlib
import io
import json
import os
import shlex
import sys
from pathlib import Path

from evoformer.cli import audit, options, status
from evoformer.errors import EvoformerError

_DEFAULT_SECONDS = 300
# Options that do nothing without another.
_NEEDS = {
    "srun": "check",
    "doctor": "check",
    "python": "check",
    "wake": "check",
    "allow_preemption": "check",
    "time_limit": "check",
    "strict": "software",
    "policy": "software",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="a saved list of nodes, output of `evoformer doctor --json`, a saved survey or an "
        "EVOFORMER_LOG; - is standard input (default: ask Slurm)",
    )
    add = parser.add_argument
    add("-p", "--partition", action="append", metavar="NAMES", help="survey only these partitions")
    add(
        "-x",
        "--exclude",
        action="append",
        metavar="NAMES",
        help="leave out these nodes, such as gpu[01-04], or all the nodes of these partitions",
    )
    add(
        "--check",
        choices=("kinds", "all"),
        help="run the doctor through srun, on one node of each kind or on all",
    )
    add(
        "--srun",
        type=shlex.split,
        action="extend",
        metavar="OPTIONS",
        help="this site's options for srun, written as --srun='--account=ops --qos=debug'",
    )
    add(
        "--doctor",
        type=shlex.split,
        metavar="COMMAND",
        help="how to start the doctor on a node (default: that of this install)",
    )
    add(
        "--python",
        type=_command,
        metavar="PYTHON",
        help="have the doctor check this Python's environment; or an image's, by a command such "
        "as 'apptainer exec --nv image.sif python'",
    )
    add("--wake", action="append", metavar="NODES", help="powered-down nodes that Slurm may start")
    add(
        "--allow-preemption",
        action="store_true",
        help="check even where Slurm may stop another job to make room",
    )
    add(
        "--time-limit",
        type=_seconds,
        metavar="SECONDS",
        help=f"for the whole check, waiting included (default: {_DEFAULT_SECONDS})",
    )
    add(
        "--software",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="judge these for each partition; anything that `evoformer audit` reads",
    )
    add("--strict", action="store_true", help="judge the software as `audit --strict` does")
    audit.add_policy(parser)
    options.add_driver(parser, "what if every node had this driver", "each node's own")
    add("--add-gpu", action="append", metavar="LIST", help="what if the cluster had these GPUs too")
    add("--since", metavar="FILE", help="show what has changed since this saved survey")
    add("--save", metavar="FILE", help="save the survey, as --json prints it")
    add("--html", metavar="FILE", help="write the survey as one page")
    add("-v", "--details", action="store_true", help="show all, not only what fits on a screen")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from evoformer.audit import site_policy, terminal
    from evoformer.audit.reader.scan import scan
    from evoformer.survey import changes, check, gather, inputs, page, saved, software, text
    from evoformer.survey.guard import Permissions
    from evoformer.survey.problems import find_problems
    from evoformer.survey.selection import Selection

    # Whatever can be refused is refused before any job is submitted.
    _refuse_misuse(arguments)
    added = options.read_lists(arguments.add_gpu)
    selection = Selection(_names(arguments, "partition"), _names(arguments, "exclude"))
    may = Permissions(_names(arguments, "wake"), arguments.allow_preemption)
    earlier = inputs.read_saved(arguments.since) if arguments.since is not None else None
    judge = None
    if arguments.software:
        has_policy = arguments.policy is not None
        rules = site_policy.load(arguments.policy) if has_policy else site_policy.SitePolicy()
        with terminal.progress(sys.stderr) as on_file:
            inventory = scan(arguments.software, on_file)
        if faults := [f"{path}: {fault}." for path, fault in inventory.unusable.items()]:
            raise EvoformerError(
                terminal.printable(" ".join([*faults, "Check what --software names."]))
            )
        judge = software.Judge(inventory, arguments.strict, rules)

    doctor = arguments.doctor or [sys.executable, "-m", "evoformer", "doctor"]
    request = check.Request(
        arguments.check == "all",
        arguments.srun or (),
        # srun starts no shell, so the command reaches the doctor as one argument.
        [*doctor, "--python", arguments.python] if arguments.python else doctor,
        arguments.time_limit or _DEFAULT_SECONDS,
        may,
    )
    survey = gather.gather_nodes(
        arguments.files, selection, request if arguments.check else None, sys.stderr
    )
    survey.notes += added.notes
    if arguments.python:
        survey.notes.append(f"The doctor checked the environment of: {arguments.python}")
    if survey.software and not judge and (arguments.driver or added.gpus or not selection.is_whole):
        survey.notes.append("The saved software is left out; --software judges it anew.")
        survey.software, survey.software_problems = {}, []
    if judge or arguments.driver or added.gpus:
        survey.driver, survey.added_gpus = arguments.driver, added.gpus
    if judge:
        gather.judge_software(survey, judge, added.cpus)
    if earlier:
        earlier.nodes = list(filter(None, selection.narrow(earlier.nodes)))
        supposed = ", which was a what-if" if earlier.driver or earlier.added_gpus else ""
        survey.compared_with = f"the survey of {earlier.created}{supposed}"
        survey.changes = changes.compare(earlier, survey)

    problems = find_problems(survey)
    line = json.dumps(saved.as_json(survey, problems))
    try:
        if arguments.save:
            _write(arguments.save, line + "\n")
        if arguments.html:
            _write(arguments.html, page.as_html(survey, problems))
    finally:  # a full disk must not lose what the nodes said
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # names need not suit the locale
        print(line if arguments.json else text.as_text(survey, problems, arguments.details))
    return status.FINDING if any(problem.is_error for problem in problems) else status.OK


def _names(arguments: argparse.Namespace, option: str) -> tuple[str, ...]:
    from evoformer.survey import hostlist

    lists = list(map(hostlist.split, getattr(arguments, option) or ()))
    if not all(lists):  # as from an unset variable
        raise EvoformerError(f"--{option} names nothing. Give it a name, or leave it out.")
    return tuple(name for names in lists for name in names)


def _command(text: str) -> str:
    with contextlib.suppress(ValueError):
        if os.path.exists(text) or shlex.split(text):
            return text
    raise argparse.ArgumentTypeError(f"{text!r} is empty, or has a quote that is not closed")


def _seconds(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 10**6):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, such as 600")
    return int(text)


def _refuse_misuse(arguments: argparse.Namespace) -> None:
    for option, needed in _NEEDS.items():
        if getattr(arguments, option) not in (None, False) and not getattr(arguments, needed):
            raise EvoformerError(f"--{option.replace('_', '-')} needs --{needed}. Add that too.")
    taken = {os.path.realpath(path) for path in [*arguments.files, *(arguments.software or ())]}
    for option in "save", "html":
        if option == "html" and arguments.since:  # --save alone may replace the earlier survey
            taken.add(os.path.realpath(arguments.since))
        if (path := getattr(arguments, option)) is None:
            continue
        real = os.path.realpath(path)
        if real in taken:
            raise EvoformerError(f"--{option} would overwrite {path!r}. Choose another name.")
        is_special = os.path.exists(path) and not os.path.isfile(path)
        if os.path.isdir(real) or not (is_special or os.access(os.path.dirname(real), os.W_OK)):
            raise EvoformerError(
                f"--{option} cannot write {path!r}. Name a file in a folder that you may write to."
            )
        taken.add(real)


def _write(path: str, content: str) -> None:
    """Replaces a file only with a whole new one."""
    if os.path.exists(path) and not os.path.isfile(path):  # such as /dev/stdout
        Path(path).write_text(content, encoding="utf-8")
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        partial.write_text(content, encoding="utf-8")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
