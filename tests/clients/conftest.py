"""These tests run real models' layers, so they need the models and the hook: see ci/clients."""

import collections
import os

import pytest
import torch

from evoformer._torch.plain import attention as cpu
from evoformer.compat import hook, specs
from evoformer.runtime.abi import Stream
from evoformer.runtime.steps import Steps
from tests.clients.loading import load_module
from tests.ops.conftest import fast_backend, one_family  # noqa: F401

os.environ["LAYERNORM_TYPE"] = "torch"  # or Protenix compiles its own at import


@pytest.fixture(autouse=True, scope="package")
def _needs_the_hook():
    if not hook.is_active():
        pytest.skip("needs the models, under `evoformer run`; ci/clients does that")
    # It chooses its routes when it is imported, so no test may import it first in another way.
    load_module("openfold3.core.model.layers.triangular_attention")
    load_module("openfold3.core.model.layers.triangular_multiplicative_update")


@pytest.fixture
def real_deepspeed():
    if not specs.real("deepspeed"):
        pytest.skip("needs DeepSpeed itself")


class Site:
    """Where a test runs, and how many of attention's passes have run there."""

    def __init__(self, backend):
        self.backend = backend
        self.device = backend.device
        self.passes = collections.Counter()
        # Models keep short rows from the op: up to 16 tokens, or 100 with cuEquivariance's limit.
        self.tokens = 150 if self.device == "cuda" else 20

    def padding(self, batch):
        """[batch, tokens], with a different number of real tokens in each."""
        lengths = self.tokens * 7 // 8 - 3 * torch.arange(batch)
        return (torch.arange(self.tokens) < lengths[:, None]).float().to(self.device)

    def pair_padding(self, batch):
        mask = self.padding(batch)
        return mask[:, :, None] * mask[:, None, :]


@pytest.fixture
def site(one_family, monkeypatch):  # noqa: F811
    """Off the PyTorch path, a pass counts only when it reaches the launcher."""
    site = Site(one_family)

    def count(owner, name, kinds_of):
        function = getattr(owner, name)

        def counted(*arguments):
            site.passes.update(kinds_of(*arguments))
            return function(*arguments)

        monkeypatch.setattr(owner, name, counted)

    if one_family.name == "cpu":
        count(cpu, "forward", lambda *_: ["forward"])
        count(cpu, "backward", lambda *_: ["backward"])
    else:
        count(Steps, "run", _directions)
    return site


@pytest.fixture
def fast_site(fast_backend):  # noqa: F811
    return Site(fast_backend)


def _directions(steps, stream, *_):
    return [
        "backward"
        if any(b"backward" in kernel.name for kernel in plan.native.kernels)
        else "forward"
        for plan in steps._plans
        if plan.step == "attention" and stream != Stream.REHEARSAL
    ]
