"""The places where an op can run. A test names the fixture that suits its size."""

import contextlib
import functools
import math
from dataclasses import dataclass

import pytest
import torch

from evoformer._torch import placement, programs
from evoformer._torch.cache import Cache
from tests.ops.common import matmul_precision
from tests.standin.emulation import emulated
from tests.standin.families import FAMILIES

CPU = [pytest.param("cpu")]
CUDA = [pytest.param("cuda", marks=pytest.mark.gpu)]
EMULATED = [pytest.param(name, marks=[pytest.mark.slow, pytest.mark.emulated]) for name in FAMILIES]


@dataclass(frozen=True)
class Backend:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def is_emulated(self):
        return self.name in FAMILIES


def _locate_poisoned(locate, tensor):
    if (place := locate(tensor)) is None:
        return None
    ordinal, stream, allocate = place

    def allocate_poisoned(*buffer):
        result = allocate(*buffer)
        return result.fill_(math.nan if result.is_floating_point() else 0xFF)

    return ordinal, stream, allocate_poisoned


@contextlib.contextmanager
def _using(name):
    """Every result and workspace starts as NaN, so that memory left unwritten shows."""
    # Some containers turn TF32 on for every program.
    with matmul_precision("highest"), contextlib.ExitStack() as stack:
        if name in FAMILIES:
            stack.enter_context(emulated(name))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(placement, "locate", functools.partial(_locate_poisoned, placement.locate))
        patch.setattr(programs, "cache", Cache())  # a kept one ignores limits that tests lower
        yield Backend(name)


def backend_fixture(params, doc):
    def use(request):
        with _using(request.param) as backend:
            yield backend

    use.__doc__ = doc
    return pytest.fixture(params=params)(use)


backend = backend_fixture(
    CPU + EMULATED + CUDA, "The PyTorch path, each emulated family, and the GPU."
)
fast_backend = backend_fixture(CPU + CUDA, "For shapes too large to emulate.")
one_family = backend_fixture(CPU + EMULATED[-1:] + CUDA, "For host code, which all families share.")
cuda = backend_fixture(CUDA, "The GPU alone.")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
