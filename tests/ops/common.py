"""What the tests of every op use."""

import contextlib
import subprocess
import sys
from pathlib import Path

import torch

import evoformer
from evoformer._ops.op import Op
from evoformer._ops.passes import PREDICTING
from evoformer._torch import precision, programs

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
DTYPES = (F16, BF16, F32)


def label(value):
    """A short test id."""
    return str(value).removeprefix("torch.").replace(" ", "")


def normal(shape, dtype=F32, seed=0, device="cpu"):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def recorded(steps, *tensors):
    """Runs `steps(recorder, *views)` as a pass of its own, and gives the views that it returns."""

    class Steps(Op):
        inputs, needs, options_type = tuple(map(str, range(len(tensors)))), (), tuple

        def check(self, arguments, options, is_on_gpu):
            return True

        def forward(self, r, views, options, is_saving):
            results = dict(enumerate(steps(r, *views.values())))
            self.outputs = tuple(results)
            return results

    return programs.run(Steps(), PREDICTING, tensors, (), precision.allows_tf32())


def fresh_python(program):
    """Runs with the evoformer under test, whether that is installed or a checkout."""
    home = Path(evoformer.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=home, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@contextlib.contextmanager
def matmul_precision(setting):
    torch.set_float32_matmul_precision(setting)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
