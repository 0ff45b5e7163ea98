"""Times evoformer beside its peers on one GPU, and shows saved runs anywhere.

python -m benchmarks run --suites models,host --json run.json
python -m benchmarks show run.json --plot run.png
"""

import argparse
import importlib.util
import json
import os
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import benchmarks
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
    run.add_argument("--ops", help=f"some of {', '.join(_ops_with_a_benchmark())}; by default all")
    run.add_argument(
        "--suites",
        default="models",
        help="all, or some of models (the default), sweep, host and an op's own, such as shapes, "
        "values, padding, deterministic, layers and samples",
    )
    run.add_argument(
        "--implementations",
        help="such as evoformer, flex, sdpa, cuequivariance, bionemo, trifast, deepspeed, "
        "compiled; by default all that are installed. flex and compiled compile for every case, "
        "and deepspeed once, for many minutes",
    )
    run.add_argument("--cases", help="only the cases with these names")
    run.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    run.add_argument("--budget-ms", type=float, default=50, help="time spent on each figure")
    run.add_argument("--json", type=Path, help="save the run here")
    show = commands.add_parser("show", help="print a saved run's tables")
    show.set_defaults(command=_show)
    show.add_argument("json", type=Path)
    show.add_argument("--ops", help="only these ops")
    show.add_argument("--suites", default="all", help="only these suites")
    show.add_argument("--plot", type=Path, help="also draw it, to a .png or .svg file")
    arguments = parser.parse_args(argv)
    return int(arguments.command(arguments))


def _run(arguments: argparse.Namespace) -> int:
    import torch

    from benchmarks.op import Op
    from benchmarks.rates import measure_rates
    from benchmarks.run import describe_machine, run_case

    ops = [Op(name) for name in _choose("op", arguments.ops, _ops_with_a_benchmark())]
    suites = _choose("suite", arguments.suites, [suite for op in ops for suite in op.suites])
    installed = [name for op in ops for name in op.installed]
    names = _choose("installed implementation", arguments.implementations, installed)
    cases = [(op, s, case) for op in ops for s in suites for case in op.suites.get(s, [])]
    chosen = _choose("case", arguments.cases, [case.name for *_, case in cases])
    if os.environ.get("EVOFORMER_REPLACE"):
        raise SystemExit("EVOFORMER_REPLACE would make the peers run our kernels. Unset it.")
    if not torch.cuda.is_available():
        raise SystemExit("Measuring needs an NVIDIA GPU, and torch finds none.")

    dtype = getattr(torch, arguments.dtype)
    rates = measure_rates(dtype)
    run: dict[str, Any] = {"machine": describe_machine(dtype, rates), "records": []}
    for op, suite, case in cases:
        if case.name not in chosen:
            continue
        for record in run_case(op, suite, case, names, dtype, rates, arguments.budget_ms):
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
    ops = _choose("saved op", arguments.ops, [op for op, _ in saved])
    if unknown := sorted(set(ops) - set(_ops_with_a_benchmark())):
        raise SystemExit(
            f"This version has no benchmark of {unknown[0]}. Choose others with --ops."
        )
    suites = _choose("saved suite", arguments.suites, [suite for op, suite in saved if op in ops])
    run["records"] = [
        record
        for record in run["records"]
        if report.op_of(record) in ops and record["suite"] in suites
    ]
    print(report.render(run))
    if arguments.plot:
        from benchmarks.plot import draw

        draw(run, arguments.plot)
    return 0


def _ops_with_a_benchmark() -> list[str]:
    folders = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.ispkg]
    return [name for name in folders if importlib.util.find_spec(f"benchmarks.{name}.floor")]


def _choose(kind: str, given: str | None, choices: Iterable[str]) -> list[str]:
    known = list(dict.fromkeys(choices))
    names = known if given in (None, "all") else str(given).split(",")
    for name in names:
        if name not in known:
            raise SystemExit(f"There is no {kind} named {name!r}. Choose from {', '.join(known)}.")
    return names


if __name__ == "__main__":
    sys.exit(main())
