"""Times one model on one route, in a process of its own.

Its argument is a `Job` as JSON. It warms up, says so, and waits for a line on its input. Then it
writes a row for each case.
"""

import contextlib
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks.predictions import bionemo, boltz, openfold3, protenix
from benchmarks.predictions.job import Case, Job, Row
from benchmarks.predictions.predictor import Predictor, seed_everything

BUILDERS = {"boltz": boltz.build, "protenix": protenix.build, "openfold3": openfold3.build}
BIONEMO_BUILDERS = {"boltz": bionemo.Boltz2, "openfold3": bionemo.OpenFold3}
# Enough for what is compiled, tuned or captured on a first or a second call.
WARM_UP_PASSES, WARM_UP_STEPS = 2, 6


def main(job: Job) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # models print

    def answer(message: Row) -> None:
        print(json.dumps(message), file=answers, flush=True)

    builders = BIONEMO_BUILDERS if job.route == "bionemo" else BUILDERS
    predictor = builders[job.model]("cuda" if torch.cuda.is_available() else "cpu", job.is_small)
    for case in job.cases:
        # The other workers may have the memory now. Any other fault will show again.
        with contextlib.suppress(Exception):
            warm_up(predictor, job, case)
        torch.cuda.empty_cache()
    device = torch.cuda.get_device_name() if predictor.is_on_gpu else "CPU"
    answer({"device": device, "torch": torch.__version__})
    if not sys.stdin.readline():  # the benchmark has ended
        return
    for case in job.cases:
        try:
            warm_up(predictor, job, case)  # again, since another shape may have pushed it out
            answer(measure(predictor, job, case, predictor.passes, job.steps, seed=0))
        except Exception as error:  # such as too little memory: the other cases still count
            traceback.print_exc()
            answer({"error": f"{type(error).__name__}: {error}"})
        torch.cuda.empty_cache()


def warm_up(predictor: Predictor, job: Job, case: Case) -> None:
    measure(predictor, job, case, WARM_UP_PASSES, WARM_UP_STEPS, seed=1)


def measure(predictor: Predictor, job: Job, case: Case, passes: int, steps: int, seed: int) -> Row:
    tokens, samples = case[0], case[1] or predictor.samples
    features = predictor.features(tokens, seed, job.templates, job.msa_rows)
    seconds = dict.fromkeys(("trunk", "diffusion", "rest", "all"), 0.0)

    @contextlib.contextmanager
    def clock(part: str) -> Iterator[None]:
        start = _time_when_idle()
        yield
        seconds[part] += _time_when_idle() - start

    seed_everything(seed)
    if predictor.is_on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with contextlib.ExitStack() as patches:
        # On the instance, and not by hooks: a module with a hook is not replayed.
        for part, methods in predictor.parts().items():
            for owner, name in methods:
                timed = clock(part)(getattr(owner, name))
                patches.enter_context(mock.patch.object(owner, name, timed))
        with clock("all"):
            coordinates = predictor.predict(features, passes, steps, samples)["coordinates"]
    if not coordinates.isfinite().all():
        raise ArithmeticError("the coordinates are not finite")
    seconds["rest"] = seconds["all"] - seconds["trunk"] - seconds["diffusion"]
    row: dict[str, Any] = {"samples": samples, "passes": passes, "seconds": seconds}
    if predictor.is_on_gpu:
        peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        row["peak_gib"] = {"allocated": peaks[0] / 2**30, "reserved": peaks[1] / 2**30}
    return row


def _time_when_idle() -> float:
    """On the clock, since a user waits for the host too."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
