"""A copy of a layer to try code on, which shares nothing with it that a call could change."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from evoformer.compat.models import structure
from evoformer.compat.models.replacement import Draw


def twin_of(layer: nn.Module, draw: Draw, device: torch.device, is_float32: bool) -> nn.Module:
    """It has no hooks, and has random weights, since zeros would hide any difference."""

    def placed(tensor: Tensor, like: Tensor) -> Tensor:
        is_widened = is_float32 and like.is_floating_point()
        return tensor.detach().to(device, torch.float32 if is_widened else like.dtype, copy=True)

    def drawn(name: str, like: Tensor) -> Tensor:
        values = draw.normal(*like.shape) * (like.shape[-1] ** -0.5 if like.dim() > 1 else 0.3)
        values += name == "weight" and like.dim() == 1
        # Rounded, so that twins of every precision have the same weights.
        return placed(values.bfloat16(), like).requires_grad_(is_float32)

    # What deepcopy is to put in place of each of these.
    copies: dict[int, Any] = {}
    for module in layer.modules():
        state = vars(module)
        copies |= {id(state[name]): OrderedDict() for name in structure.HOOKS}
        copies |= {id(state[name]): None for name in ("forward", "_hf_hook") if name in state}
        for name, value in (state | module._parameters | module._buffers).items():
            if isinstance(value, Tensor):
                is_weight = name in module._parameters or name in structure.WEIGHTS
                is_drawn = is_weight and value.dim() > 0
                copies[id(value)] = drawn(name, value) if is_drawn else placed(value, value)
    for module in layer.modules():
        if type(module).__name__ == "FusedLayerNorm":  # Protenix's, which needs a GPU
            copies[id(module)] = _as_torch_norm(module, copies)
    made = copy.deepcopy(layer, copies)
    for module in made.modules():
        vars(module).pop("forward", None)
    return made


def _as_torch_norm(norm: Any, copies: dict[int, Any]) -> nn.Module:
    made = nn.LayerNorm(norm.normalized_shape, norm.eps, elementwise_affine=False)
    made._parameters.update(weight=copies.get(id(norm.weight)), bias=copies.get(id(norm.bias)))
    return made
