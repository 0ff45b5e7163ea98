"""Checks that a call's arguments fit together, and that they are within the kernels' limits."""

import numbers

import torch
from torch import Tensor

from evoformer._ops.attention.checks import FLOATS
from evoformer._ops.attention.geometry import MAX_WIDTH, check_broadcast
from evoformer._ops.pair_layers.abi import MAX_CHANNELS, VECTOR
from evoformer._ops.pair_layers.layer import Inputs, Layer, Weights

_LARGEST_EPS = 1e38
# By axis: what it is, in a message, and the most that the kernels take.
_VECTORISED = {
    "C": ("the last axis of x", MAX_CHANNELS),
    "hidden": ("the last axis of p_out_weight", MAX_CHANNELS),
    "H·D": ("the first axis of q_weight", None),
    "width": ("the first axis of up_weight", None),
}


def measure(layer: Layer, inputs: Inputs) -> dict[str, int]:
    """The length of each named axis. Raises TypeError or ValueError on bad input."""
    x, mask, update_mask, weights = inputs
    _check_x(layer, x)
    if mask is not None:
        _check_pair_mask(mask, x)
    if update_mask is not None:
        _check_mask("update_mask", update_mask, x)
        check_broadcast("update_mask", update_mask.shape, x.shape, "the shape of x")
    for name, weight in weights.items():
        if weight is not None:
            _check_weight(name, weight, x)
    for name in layer.required:
        _check_matrix(layer, name, weights[name])

    sizes = {"C": x.shape[-1], **layer.measure(weights)}
    for name, weight in weights.items():
        axes = layer.axes[name]
        if weight is not None and list(weight.shape) != [sizes[axis] for axis in axes]:
            raise ValueError(
                f"{name} has shape {list(weight.shape)}, but must be [{', '.join(axes)}] = "
                f"{[sizes[axis] for axis in axes]}. {layer.origin}."
            )
    if weights.get("gate_bias") is not None and weights["gate_weight"] is None:
        raise ValueError("gate_bias was given without gate_weight. Pass both, or neither for ReLU.")
    if "H" in sizes and sizes["H·D"] % sizes["H"]:
        raise ValueError(
            f"q_weight has shape {[sizes['H·D'], sizes['C']]}, but must be [H·D, C] for the "
            f"{sizes['H']} heads of bias_weight, [H, C]. Give every head the same width."
        )
    return sizes


def past_limits(x: Tensor, sizes: dict[str, int]) -> Exception | None:
    """Why the kernels cannot take a call. Sizes count on the CPU too, where models are tried."""
    for axis, (where, most) in _VECTORISED.items():
        size = sizes.get(axis, VECTOR)
        if size % VECTOR or (most is not None and size > most):
            limit = "" if most is None else f" up to {most}"
            return ValueError(
                f"{axis}, {where}, is {size}, but must be a multiple of {VECTOR}{limit}. "
                "Keep this layer in plain PyTorch."
            )
    if "H" in sizes and sizes["H·D"] > MAX_WIDTH * sizes["H"]:
        return ValueError(
            f"the heads are {sizes['H·D'] // sizes['H']} wide, and the limit is {MAX_WIDTH}. "
            "Use more and narrower heads."
        )
    if x.is_cuda and x.dtype == torch.float64:
        return TypeError(
            "x is float64, which only the CPU path takes. "
            "Cast it to float32, or move it to the CPU."
        )
    return None


def check_overwritable(x: Tensor, weights: Weights) -> None:
    is_learning = any(weight is not None and weight.requires_grad for weight in weights.values())
    if x.requires_grad or (is_learning and torch.is_grad_enabled()):
        raise ValueError(
            "inplace=True would overwrite x, which autograd needs. Pass residual=True to train; "
            "to predict, call this under torch.no_grad() on an x that needs no gradient."
        )


def check_no_overlap(x: Tensor) -> None:
    reach = 1
    for step, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and step < reach and x.numel():
            raise ValueError(
                f"inplace=True needs an x whose elements are apart, but its shape {list(x.shape)} "
                f"and strides {list(x.stride())} may overlap. Pass x.clone(), or residual=True."
            )
        reach += step * (size - 1)


def as_eps(eps: object) -> float:
    if not isinstance(eps, (float, torch.SymFloat, numbers.Real)):
        raise TypeError(f"eps is a {type(eps).__name__}. Pass a Python number, such as 1e-5.")
    value = float(eps)
    if not 0 <= value < _LARGEST_EPS:
        raise ValueError(f"eps is {value}. Pass a small positive number, such as 1e-5.")
    return value


def _check_x(layer: Layer, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}. Pass a torch tensor.")
    if x.dtype not in FLOATS:
        raise TypeError(f"x is {x.dtype}. Cast it to float16, bfloat16 or float32.")
    if x.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"x is on {x.device}. Move the inputs to an NVIDIA GPU or to the CPU.")
    if layer.takes_pairs and (x.dim() < 3 or x.shape[-3] != x.shape[-2]):
        raise ValueError(f"x has shape {list(x.shape)}. Pass a pair tensor, [*, N, N, C].")
    if x.dim() == 0:
        raise ValueError("x has shape []. Pass a tensor of [*, C].")


def _check_mask(name: str, mask: object, x: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"{name} is a {type(mask).__name__}. Pass a torch tensor or None.")
    if mask.is_complex():
        raise TypeError(f"{name} is {mask.dtype}. Pass a bool tensor, or one of real numbers.")
    _check_device(name, mask, x)


def _check_pair_mask(mask: Tensor, x: Tensor) -> None:
    _check_mask("mask", mask, x)
    # A mask of single tokens would broadcast, as if it masked the columns alone.
    if mask.dim() < 2:
        raise ValueError(
            f"mask has shape {list(mask.shape)}, but must be [*, N, N] = {list(x.shape[:-1])}. "
            "From a mask of tokens, pass mask[..., :, None] * mask[..., None, :]."
        )
    check_broadcast("mask", mask.shape, x.shape[:-1], "[*, N, N]")


def _check_weight(name: str, weight: object, x: Tensor) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"{name} is a {type(weight).__name__}. Pass a torch tensor.")
    if weight.dtype not in FLOATS:
        raise TypeError(f"{name} is {weight.dtype}. Cast it to float16, bfloat16 or float32.")
    _check_device(name, weight, x)


def _check_matrix(layer: Layer, name: str, weight: Tensor | None) -> None:
    if weight is None:
        raise ValueError(
            f"{name} is None, and evoformer's {layer.name} makes up no weights. "
            f"Pass {', '.join(layer.required)}."
        )
    if weight.dim() != 2 or weight.numel() == 0:
        raise ValueError(
            f"{name} has shape {list(weight.shape)}, but must be "
            f"[{', '.join(layer.axes[name])}] and not empty, as nn.Linear holds it."
        )


def _check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(
            f"x is on {x.device} but {name} is on {tensor.device}. Move them to one device."
        )
