"""Inputs for the sums between atoms and tokens."""

import torch

from evoformer._ops.atom_sums import OP
from evoformer._torch import dispatch


def inputs_of(lines=37, terms=45, sums=11, channels=24, device="cpu"):
    """Some sums are empty, and some rows and terms do not exist."""
    options = {"generator": torch.Generator().manual_seed(0)}
    inputs = {
        "x": torch.randn(lines, channels, **options),
        "rows": torch.randint(-2, lines + 2, (terms,), **options).int(),
        "weights": torch.randn(terms, **options),
        "starts": torch.randint(-9, terms + 9, (sums + 1,), **options).sort()[0].int(),
        "addend": torch.randn(sums, channels, **options),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def ours(inputs, is_rectified=False):
    return dispatch.call(OP, [inputs.get(name) for name in OP.inputs], (is_rectified,))
