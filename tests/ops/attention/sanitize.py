"""A few tiny ragged calls that reach every kernel, for compute-sanitizer.

Inputs are made on the CPU and each has an allocation of its own, so that any access past one shows.
"""

import torch

from evoformer import attention, triangle_attention

# For each compiled width, one that takes the vector loads and one that does not.
WIDTHS = [(8, 13), (32, 27), (48, 63), (128, 101)]
# Ragged against every tile, with enough rows to fill one block and part of another.
ROWS_HEADS_QUERIES, KEYS = (5, 1, 131), 75
# Enough for Hopper's blocks to reuse their buffers, and its dk/dv kernel to gather the gradient.
CROWDED = (25, 40, 9)


def leaf(shape, dtype, device, offset=0):
    memory = torch.randn(offset + torch.Size(shape).numel()).to(dtype).to(device)
    return memory[offset:].view(shape).requires_grad_()


def one_call(dtype, width, aligned, variant, device, sizes=ROWS_HEADS_QUERIES):
    """Variants: 0 a bool mask, 1 an additive one, 2 deterministic, 3 a bias for each row."""
    rows, heads, queries = sizes
    q, k, v, dout = (
        leaf((1, rows, length, heads, width), dtype, device, offset=0 if aligned else 1)
        for length in (queries, KEYS, KEYS, queries)
    )
    bias = leaf((1, rows if variant == 3 else 1, heads, queries, KEYS), dtype, device)
    if heads % 8 == 0:
        bias = bias.movedim(2, -1).contiguous().movedim(-1, 2)
    lengths = torch.tensor([KEYS, 0, 9, 66, 40] * rows)[:rows].int().view(1, rows, 1, 1, 1)
    keep = torch.arange(KEYS) < lengths
    leaves = [q, k, v, bias]
    torch.use_deterministic_algorithms(variant == 2)
    if variant == 0:
        out = attention(q, k, v, bias, keep.flip(-1).to(device))
    elif variant == 1:
        leaves.append(torch.where(keep, 0.0, -1e9).to(device).requires_grad_())
        out = attention(*leaves)
    else:
        q, k, v = (t.transpose(2, 3) for t in (q, k, v))
        out = triangle_attention(q, k, v, bias, kv_lengths=lengths.to(device)).transpose(2, 3)
    results = [out, *torch.autograd.grad(out, leaves, dout.detach())]
    torch.use_deterministic_algorithms(False)
    return f"width {width}, {aligned=}, variant {variant}", results


def calls(precision, dtype, device):
    """Makes each call, and yields its description and results."""
    turn = ("f16", "bf16", "f32", "tf32").index(precision)
    for bucket, (even, odd) in enumerate(WIDTHS):
        # A shared bias in the aligned call, since Hopper's own kernels take no other.
        shapes = [(even, True, (bucket + turn) % 3), (odd, False, (bucket + turn + 2) % 4)]
        if precision in ("f16", "bf16"):
            # A bias for each row can have kernels of its own, so both kinds get a call.
            shapes.append((odd, False, 0) if shapes[1][2] == 3 else (even, True, 3))
        for width, aligned, variant in shapes:
            yield one_call(dtype, width, aligned, variant, device)
    if precision == "f16":
        yield one_call(dtype, 8, True, 0, device, CROWDED)
