"""What the tests of every op use."""

import contextlib

import torch

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
DTYPES = (F16, BF16, F32)


def label(value):
    """A short test id."""
    return str(value).removeprefix("torch.").replace(" ", "")


def normal(shape, dtype=F32, seed=0, device="cpu"):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype)


@contextlib.contextmanager
def matmul_precision(setting):
    torch.set_float32_matmul_precision(setting)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
