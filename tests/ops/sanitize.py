"""Makes each op's few tiny calls that reach all its kernels, for compute-sanitizer. See ci/gpu.

python -m tests.ops.sanitize [--ops OP...] [--precisions f16 bf16 f32 tf32]
"""

import argparse
import importlib

import torch

from evoformer._ops.registry import ops
from tests.ops.common import BF16, F16, F32, matmul_precision

PRECISIONS = {"f16": F16, "bf16": BF16, "f32": F32, "tf32": F32}


def main(argv=None):
    names = [op.name for op in ops()]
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
