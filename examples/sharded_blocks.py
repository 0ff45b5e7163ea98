"""A stack of pair blocks, with the rows of the pair tensor split over GPUs or CPU processes.

torchrun --standalone --nproc-per-node 2 examples/sharded_blocks.py [TOKENS]
"""

import sys

import torch
from ranks import run_on_mesh
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh

import evoformer

tokens = int(sys.argv[1]) if len(sys.argv) > 1 else 256
blocks, channels, heads = 2, 128, 4


def block(z: Tensor, parameters: list[Tensor]) -> Tensor:
    def draw(**heights: int) -> dict[str, Tensor]:
        weights = {
            f"{name}_weight": (torch.randn(height, channels) / channels**0.5).to(z.device)
            for name, height in heights.items()
        }
        parameters.extend(weight.requires_grad_() for weight in weights.values())
        return weights

    for direction in "outgoing", "incoming":
        weights = draw(p_in=2 * channels, g_in=2 * channels, p_out=channels, g_out=channels)
        z = evoformer.triangle_multiplicative_update(z, direction, **weights, residual=True)
    for node in "starting", "ending":
        weights = draw(q=channels, k=channels, v=channels, gate=channels, out=channels, bias=heads)
        z = evoformer.triangle_self_attention(z, node, norm_weight=None, **weights, residual=True)
    weights = draw(up=channels, gate=channels, down=channels)
    return evoformer.transition(z, norm_weight=None, **weights, residual=True)


def train(mesh: DeviceMesh) -> None:
    torch.manual_seed(0)  # so that every rank draws the same weights
    parameters: list[Tensor] = []

    # Each rank makes only its own rows.
    z = dtensor.zeros(1, tokens, tokens, channels, device_mesh=mesh, placements=[dtensor.Shard(1)])
    z.to_local().normal_(generator=torch.Generator(mesh.device_type).manual_seed(mesh.get_rank()))
    with torch.autocast(mesh.device_type, torch.bfloat16):
        for _ in range(blocks):
            z = block(z, parameters)
    z.to_local().square().sum().backward()  # the layers sum the weights' gradients over the ranks

    sys.stdout.write(
        f"rank {mesh.get_rank()}: {z.to_local().shape[1]} of {tokens} rows, "
        f"first weight's gradient norm {parameters[0].grad.norm():.4f}\n"
    )


run_on_mesh(train)
