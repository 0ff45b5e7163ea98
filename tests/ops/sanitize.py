"""Makes each folder's few tiny calls that reach all its kernels, for compute-sanitizer. See ci/gpu.

python -m tests.ops.sanitize [--ops OP...] [--precisions f16 bf16 f32 tf32]
"""

import argparse
import contextlib
import importlib
from pathlib import Path
from unittest import mock

import torch

from evoformer._program.abi import Product
from evoformer._program.program import Program, has_problem
from evoformer._torch import plain, programs
from evoformer._torch.cache import Cache
from tests.ops.common import BF16, F16, F32, matmul_precision

PRECISIONS = {"f16": F16, "bf16": BF16, "f32": F32, "tf32": F32}


def _multiply_on_the_cpu(problem, a, b, result):
    total = result.cpu()
    plain.basic.multiply(problem, a.cpu(), b.cpu(), total)
    result.copy_(total)


@contextlib.contextmanager
def for_the_sanitizers():
    """The same steps, but memcheck can see an overrun only if each buffer is an allocation.

    Products run on the CPU: under racecheck, a plain one in float16 faults on Hopper.
    """

    def lay_out(r, given, results):
        def is_launched(step):
            return has_problem(step) and not (r.is_plain or isinstance(step.work, Product))

        return Program(r, given, results, is_launched, is_apart=True)

    with (
        mock.patch.multiple(programs, lay_out=lay_out, cache=Cache()),
        mock.patch.dict(plain.STEPS, product=_multiply_on_the_cpu),
        # Python can abort if it exits while autograd's own thread, slowed here, is tidying up.
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


@for_the_sanitizers()
def main(argv=None):
    names = sorted(path.parent.name for path in Path(__file__).parent.glob("*/sanitize.py"))
    parser = argparse.ArgumentParser(description="Tiny calls for compute-sanitizer.")
    parser.add_argument("--ops", nargs="+", choices=names, default=names)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args(argv)
    torch.manual_seed(0)
    count = 0
    for name in arguments.ops:
        calls = importlib.import_module(f"tests.ops.{name}.sanitize").calls
        for precision in arguments.precisions:
            with matmul_precision("high" if precision == "tf32" else "highest"):
                for where, results in calls(precision, PRECISIONS[precision], arguments.device):
                    if not all(result.detach().cpu().isfinite().all() for result in results):
                        raise SystemExit(f"not finite: {name} in {precision}, {where}")
                    count += 1
    print(f"{count} calls finished")


if __name__ == "__main__":
    main()
