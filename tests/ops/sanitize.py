"""A few tiny ragged calls that reach every kernel, for compute-sanitizer. See ci/gpu.

    python tests/ops/sanitize.py [f16] [bf16] [f32] [tf32]

Inputs are made on the CPU and each has an allocation of its own, so that any access past one shows.
"""

import argparse

import torch

from evoformer import attention, triangle_attention

PRECISIONS = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "tf32": torch.float32,
}
# For each compiled width, one that takes the vector loads and one that does not.
WIDTHS = [(8, 13), (32, 27), (48, 63), (128, 101)]
# Ragged against every tile, with enough rows to fill one block and part of another.
ROWS_HEADS_QUERIES, KEYS = (5, 1, 131), 75
# Enough for Hopper's blocks to use their buffers again, and its key pass to gather the gradient.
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
    if not all(result.detach().cpu().isfinite().all() for result in results):
        raise SystemExit(f"not finite: {dtype}, width {width}, {aligned=}, variant {variant}")


def main():
    parser = argparse.ArgumentParser(description="Tiny calls for compute-sanitizer.")
    parser.add_argument("precisions", nargs="*", help=f"any of {', '.join(PRECISIONS)}")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    calls = 0
    for precision in arguments.precisions or PRECISIONS:
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        turn = list(PRECISIONS).index(precision)
        for bucket, (even, odd) in enumerate(WIDTHS):
            # A shared bias in the aligned call, since Hopper's own kernels take no other.
            shapes = [(even, True, (bucket + turn) % 3), (odd, False, (bucket + turn + 2) % 4)]
            if precision in ("f16", "bf16"):
                # A bias for each row can have kernels of its own, so both kinds get a call.
                shapes.append((odd, False, 0) if shapes[1][2] == 3 else (even, True, 3))
            for width, aligned, variant in shapes:
                one_call(PRECISIONS[precision], width, aligned, variant, arguments.device)
                calls += 1
        if precision == "f16":
            one_call(torch.float16, 8, True, 0, arguments.device, CROWDED)
            calls += 1
    print(f"{calls} calls finished")


if __name__ == "__main__":
    main()
