"""A model under DDP or FSDP gets the gradients of one process that sees the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

import evoformer
from tests.ops.attention.reference import plain
from tests.ops.common import F64, normal
from tests.ops.pair_layers import cases
from tests.ops.pair_layers import reference as layers
from tests.ops.pair_layers.cases import ONE_OF_EACH, draw

pytestmark = pytest.mark.slow

TOKENS = 6
LAYERS = [layers.in_float64(draw(layer, TOKENS, 8, 8, residual=True)) for layer in ONE_OF_EACH]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 3 * 2 * 4, bias=False)
        # It reaches the op as it is, so the op saves memory that FSDP frees and fills again.
        self.bias = nn.Parameter(torch.randn(2, TOKENS, TOKENS))
        self.layers = nn.ModuleList(
            nn.ParameterDict({name: weight.clone() for name, weight in case.weights.items()})
            for case in LAYERS
        )

    def forward(self, pair, attend):
        q, k, v = self.project(pair).unflatten(-1, (3, 2, 4)).unbind(-3)
        pair = pair + attend(q, k, v, self.bias, None, None).flatten(-2)
        call = layers.plain if attend is plain else cases.ours
        for case, weights in zip(LAYERS, self.layers, strict=True):
            pair = call(case, pair, dict(weights.items()))
        return pair


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, pair, attend):
        pair = self.blocks[0](pair, attend)
        return checkpoint(self.blocks[1], pair, attend, use_reentrant=False).square().mean()


def _check(wrapper):
    torch.manual_seed(0)
    # In float64, so that the rounding of eight layers cannot hide a fault.
    model, pairs = Model().double(), normal((2, TOKENS, TOKENS, 8), F64)
    alone = copy.deepcopy(model)
    alone(pairs, plain).backward()

    if wrapper == "DDP":
        parallel = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = dist.init_device_mesh("cpu", (2,))
        *_, parallel = (fsdp.fully_shard(part, mesh=mesh) for part in (*model.blocks, model))
    parallel(pairs[dist.get_rank(), None], evoformer.attention).backward()
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        gradient = ours.grad if wrapper == "DDP" else ours.grad.full_tensor()
        torch.testing.assert_close(gradient, theirs.grad, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP"])
def test_gradients(ranks, wrapper):
    if wrapper == "FSDP" and torch.__version__ < "2.9":
        pytest.skip("before torch 2.9, FSDP on gloo does not average any model's gradients")
    ranks.run(_check, wrapper)
