"""Times evoformer beside its peers on one GPU, and shows saved runs anywhere.

python -m benchmarks run --suites models,host --json run.json
python -m benchmarks show run.json --plot run.png
"""

import argparse
import json
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from benchmarks import report


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(required=True)
    run = commands.add_parser("run", help="measure on the current GPU")
    run.set_defaults(command=_run)
    run.add_argument(
        "--suites",
        default="models",
        help="all, or some of models (the default), sweep, shapes, values, padding, deterministic "
        "and host",
    )
    run.add_argument(
        "--implementations",
        help="some of evoformer, flex, sdpa, cuequivariance, trifast, deepspeed; by default all "
        "that are installed. flex compiles for every case, and deepspeed once, for many minutes",
    )
    run.add_argument("--cases", help="only the cases with these names")
    run.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    run.add_argument("--budget-ms", type=float, default=50, help="time spent on each figure")
    run.add_argument("--json", type=Path, help="save the run here")
    show = commands.add_parser("show", help="print a saved run's tables")
    show.set_defaults(command=_show)
    show.add_argument("json", type=Path)
    show.add_argument("--suites", default="all", help="only these suites")
    show.add_argument("--plot", type=Path, help="also draw it, to a .png or .svg file")
    arguments = parser.parse_args(argv)
    return int(arguments.command(arguments))


def _run(arguments: argparse.Namespace) -> int:
    import torch

    from benchmarks.cases import SUITES
    from benchmarks.floor import measure_rates
    from benchmarks.implementations import IMPLEMENTATIONS, is_installed
    from benchmarks.run import describe_machine, run_case

    suites = _choose("suite", arguments.suites, SUITES)
    installed = [name for name in IMPLEMENTATIONS if is_installed(name)]
    names = _choose("installed implementation", arguments.implementations, installed)
    cases = [(suite, case) for suite in suites for case in SUITES[suite]]
    chosen = _choose("case", arguments.cases, dict.fromkeys(case.name for _, case in cases))
    if os.environ.get("EVOFORMER_REPLACE"):
        raise SystemExit("EVOFORMER_REPLACE would make the peers run our kernels. Unset it.")
    if not torch.cuda.is_available():
        raise SystemExit("Measuring needs an NVIDIA GPU, and torch finds none.")

    dtype = getattr(torch, arguments.dtype)
    rates = measure_rates(dtype)
    run: dict[str, Any] = {"machine": describe_machine(dtype, rates), "records": []}
    for suite, case in cases:
        if case.name not in chosen:
            continue
        for record in run_case(suite, case, names, dtype, rates, arguments.budget_ms):
            run["records"].append(record)
            if "failure" in record:
                print(case.name, record["implementation"], record["failure"], file=sys.stderr)
            if arguments.json:  # at every step, so that a run cut short keeps its figures
                arguments.json.write_text(json.dumps(run, indent=1) + "\n")
    print(report.render(run))
    return any("failure" in r and r["implementation"] == report.OURS for r in run["records"])


def _show(arguments: argparse.Namespace) -> int:
    try:
        run = json.loads(arguments.json.read_text())
        saved = report.index(run["records"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{arguments.json} is not a saved run: {error}") from error
    suites = _choose("saved suite", arguments.suites, saved)
    run["records"] = [record for record in run["records"] if record["suite"] in suites]
    print(report.render(run))
    if arguments.plot:
        from benchmarks.plot import draw

        draw(run, arguments.plot)
    return 0


def _choose(kind: str, given: str | None, known: Collection[str]) -> list[str]:
    names = list(known) if given in (None, "all") else str(given).split(",")
    for name in names:
        if name not in known:
            raise SystemExit(f"There is no {kind} named {name!r}. Choose from {', '.join(known)}.")
    return names


if __name__ == "__main__":
    sys.exit(main())
