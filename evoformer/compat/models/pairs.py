"""Diffusion's pair conditioning, by blocks of rows, so that only its result is as large as z."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from evoformer.compat.models import diffusion, settings
from evoformer.compat.models.replacement import Unserved

_BLOCK = 2**16  # pairs: enough to fill a GPU


def by_rows(function: Callable[..., Tensor], *pairs: Tensor) -> Tensor:
    """Each is [..., rows, columns, channels], and the function takes each pair by itself."""
    rows, count = pairs[0].shape[-3], pairs[0].shape[:-1].numel()
    if count <= _BLOCK:
        return function(*pairs)
    step = max(_BLOCK * rows // count, 1)
    for first in range(0, rows, step):
        block = function(*(pair[..., first : first + step, :, :] for pair in pairs))
        if first == 0:
            result = block.new_empty((*block.shape[:-3], rows, *block.shape[-2:]))
        result[..., first : first + step, :, :] = block
    return result


def conditioned(
    parts: Sequence[Tensor], norm: Any, linear: Any, transitions: Iterable[Any], **options: Any
) -> Tensor:
    """`parts` are z and its relative encoding. The options are the transitions'."""
    z: Tensor = linear(norm(torch.cat(list(parts), -1)))
    for transition in transitions:
        z = z + transition(z, **options)
    return z


def biases(projections: Sequence[Any], pair: Tensor) -> Tensor:
    """Each starts with a norm and a linear. Their results lie side by side, from one product."""
    layers = [(projection[0], projection[1]) for projection in projections]
    weight = torch.cat([diffusion.after_norm(norm, linear).weight for norm, linear in layers])
    offset = torch.cat([(linear.weight * norm.bias).sum(-1) for norm, linear in layers])

    def project(block: Tensor) -> Tensor:
        standardised = torch.nn.functional.layer_norm(
            block.float(), block.shape[-1:], eps=layers[0][0].eps
        )
        return torch.nn.functional.linear(standardised, weight, offset)

    return torch.unflatten(by_rows(project, pair.flatten(1, -3)), 1, pair.shape[1:-2])


def check_biases(projections: Sequence[Any]) -> None:
    settings.expect_norms(*(projection[0] for projection in projections))
    settings.expect_no_bias(*(projection[1] for projection in projections))
    if any(projection[0].bias is None for projection in projections):
        raise Unserved("a norm of its pair bias has no offset")
