"""One attention call, with its rows split over a node's GPUs or over CPU processes.

torchrun --standalone --nproc-per-node 2 examples/sharded_rows.py [TOKENS]
"""

import sys

import torch
from ranks import run_on_mesh
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

import evoformer

tokens = int(sys.argv[1]) if len(sys.argv) > 1 else 256
heads, width = 4, 32


def train(mesh: DeviceMesh) -> None:
    def draw(placement: Placement, *shape: int) -> DTensor:
        whole = torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
        return distribute_tensor(whole, mesh, [placement])

    # Each rank holds some rows of q, k and v. Every row needs the whole pair bias.
    q, k, v = (draw(Shard(1), 1, tokens, tokens, heads, width) for _ in "qkv")
    bias = draw(Replicate(), 1, 1, heads, tokens, tokens)

    out = evoformer.attention(q, k, v, bias)
    out.float().square().sum().backward()  # sums the bias gradient over the ranks

    sys.stdout.write(
        f"rank {mesh.get_rank()}: {out.to_local().shape[1]} of {tokens} rows, "
        f"bias gradient norm {bias.grad.to_local().float().norm():.4f}\n"
    )


run_on_mesh(train)
