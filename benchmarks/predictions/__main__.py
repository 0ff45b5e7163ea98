"""Times whole predictions of Boltz-2 2.2.1, Protenix 2.0.0 and OpenFold3 0.5.1 on the clock.

    python -m benchmarks.predictions boltz protenix openfold3 --cases 256,768x5

The models are unedited and have their full size, with random weights. The input is two made-up
chains. Passes, samples and precision are those of each model's own command.

    default     cuEquivariance for Boltz and Protenix, and OpenFold3's own Triton kernels
    evoformer   the same models under `evoformer run`
    fast        the same, with `--precision fast`
    bionemo     NVIDIA's versions of Boltz-2 and OpenFold3 in bfloat16, with the same weights

Each model and route has a process. They warm up together, and are then timed one at a time, each
case after a short run on another input of its shape. Diffusion is the sampler alone.
"""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.predictions.job import Case, Job, Row, Worker

MODELS = ("boltz", "protenix", "openfold3")
ROUTES = ("default", "evoformer", "fast", "bionemo")
HEADING = (
    *("Model", "Tokens x samples", "Route", "Trunk, s", "Diffusion, s", "The rest, s", "In all, s"),
    "Peak GiB, allocated / reserved",
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    settings = arguments.templates, arguments.msa_rows, arguments.steps, arguments.small
    variables = {name: os.environ[name] for name in os.environ if name.startswith("EVOFORMER_")}
    rows: list[Row] = []
    save(rows, arguments.json)  # now, in case it cannot be written
    with contextlib.ExitStack() as stack:
        workers = []
        for model, route in arguments.pairs:
            worker = Worker(Job(model, route, arguments.cases, *settings), arguments.timeout)
            workers.append(stack.enter_context(contextlib.closing(worker)))
        for worker in workers:
            worker.wait_until_warm()
        for machine in [worker.machine for worker in workers if worker.machine][:1]:
            print(f"{machine['device']}, torch {machine['torch']}.", end=" ")
        print("Templates: {}. MSA rows: {}. Steps: {}.\n".format(*settings))
        print(markdown(HEADING), "|---" * len(HEADING) + "|", sep="\n", flush=True)
        for worker in workers:
            for row in worker.rows():
                rows.append(row | {"variables": variables})
                save(rows, arguments.json)
                print(markdown(cells(row)), flush=True)
    return int(any("error" in row for row in rows))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.predictions",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("models", nargs="+", choices=MODELS, metavar="MODEL", help=", ".join(MODELS))
    add("--cases", type=cases, default="256,768", help="TOKENSxSAMPLES or TOKENS, with commas")
    add("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    add("--templates", type=int, default=1, help="real ones, padded as each pipeline does")
    add("--msa-rows", type=int, default=1024)
    add("--steps", type=int, default=200, help="of diffusion")
    add("--small", action="store_true", help="few blocks, to try the benchmark itself")
    add("--timeout", type=float, default=600, help="seconds for a warm-up, or for a case")
    add("--json", type=Path, metavar="FILE", help="also save the rows, as each is measured")
    arguments = parser.parse_args(argv)
    if arguments.templates < 0 or arguments.msa_rows < 1 or arguments.steps < 2:
        parser.error("the least values are --templates 0, --msa-rows 1 and --steps 2")
    arguments.pairs = [
        (model, route)
        for model in dict.fromkeys(arguments.models)
        for route in dict.fromkeys(arguments.routes)
        if route != "bionemo" or (model != "protenix" and not arguments.small)
    ]
    if not arguments.pairs:
        parser.error("BioNeMo has only boltz and openfold3, at their full size")
    return arguments


def cases(text: str) -> list[Case]:
    found = [re.fullmatch(r"([1-9]\d+)(?:x([1-9]\d*))?", word.strip()) for word in text.split(",")]
    if not all(found):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 256,768x5, with 10 tokens or more")
    return [(int(match[1]), match[2] and int(match[2])) for match in found]


def cells(row: Row) -> list[str]:
    case = "x".join(str(number) for number in (row["tokens"], row["samples"]) if number)
    if "error" in row:
        results = ["failed: " + row["error"].splitlines()[0][:120].replace("|", r"\|"), *[""] * 4]
    else:
        results = [f"{seconds:.2f}" for seconds in row["seconds"].values()]
        results.append(" / ".join(f"{peak:.1f}" for peak in row.get("peak_gib", {}).values()))
    return [row["model"], case, row["route"], *results]


def markdown(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def save(rows: list[Row], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    sys.exit(main())
