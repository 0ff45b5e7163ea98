"""What the tests of every op use."""

import contextlib
import subprocess
import sys
from pathlib import Path

import torch

import evoformer

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
DTYPES = (F16, BF16, F32)


def label(value):
    """A short test id."""
    return str(value).removeprefix("torch.").replace(" ", "")


def normal(shape, dtype=F32, seed=0, device="cpu"):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype)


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
