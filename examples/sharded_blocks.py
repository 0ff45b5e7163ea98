"""A stack of pair blocks, with the rows of the pair tensor split over GPUs or CPU processes.

torchrun --standalone --nproc-per-node 2 examples/sharded_blocks.py [TOKENS]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import init_device_mesh

import evoformer

tokens = int(sys.argv[1]) if len(sys.argv) > 1 else 256
blocks, channels, heads = 2, 128, 4

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))
torch.manual_seed(0)  # so that every rank draws the same weights
parameters: list[Tensor] = []


def draw(**heights: int) -> dict[str, Tensor]:
    weights = {
        f"{name}_weight": (torch.randn(height, channels) / channels**0.5).to(device)
        for name, height in heights.items()
    }
    parameters.extend(weight.requires_grad_() for weight in weights.values())
    return weights


def block(z: Tensor) -> Tensor:
    for direction in "outgoing", "incoming":
        weights = draw(p_in=2 * channels, g_in=2 * channels, p_out=channels, g_out=channels)
        z = evoformer.triangle_multiplicative_update(z, direction, **weights, residual=True)
    for node in "starting", "ending":
        weights = draw(q=channels, k=channels, v=channels, gate=channels, out=channels, bias=heads)
        z = evoformer.triangle_self_attention(z, node, norm_weight=None, **weights, residual=True)
    weights = draw(up=channels, gate=channels, down=channels)
    return evoformer.transition(z, norm_weight=None, **weights, residual=True)


# Each rank makes only its own rows.
z = dtensor.zeros(1, tokens, tokens, channels, device_mesh=mesh, placements=[dtensor.Shard(1)])
z.to_local().normal_(generator=torch.Generator(device).manual_seed(dist.get_rank()))
with torch.autocast(device, torch.bfloat16):
    for _ in range(blocks):
        z = block(z)
z.to_local().square().sum().backward()  # the layers sum the weights' gradients over the ranks

sys.stdout.write(
    f"rank {dist.get_rank()}: {z.to_local().shape[1]} of {tokens} rows, "
    f"first weight's gradient norm {parameters[0].grad.norm():.4f}\n"
)
dist.destroy_process_group()
