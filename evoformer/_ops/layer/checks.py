"""Checks a layer's arguments, one by one."""

import numbers
from typing import cast

from evoformer._ops.op import FLOATS, Argument, check_broadcast
from evoformer._program.view import Shape

_LARGEST_EPS = 1e38


def as_eps(eps: object, symbols: tuple[type, ...] = ()) -> float:
    """`symbols` are the framework's own stand-ins for a number."""
    if not isinstance(eps, (float, *symbols, numbers.Real)):
        raise TypeError(f"eps is a {type(eps).__name__}. Pass a Python number, such as 1e-5.")
    return float(cast(float, eps))


def check_eps(eps: float) -> None:
    if not 0 <= eps < _LARGEST_EPS:
        raise ValueError(f"eps is {eps}. Pass a small positive number, such as 1e-5.")


def check_float(name: str, argument: Argument) -> None:
    if argument.type not in FLOATS:
        raise TypeError(f"{name} is {argument.dtype}. Cast it to float16, bfloat16 or float32.")


def check_x(x: Argument, must_be_pair: bool) -> None:
    check_float("x", x)
    if must_be_pair and (len(x.shape) < 3 or x.shape[-3] != x.shape[-2]):
        raise ValueError(f"x has shape {list(x.shape)}. Pass a pair tensor, [*, N, N, C].")
    if len(x.shape) == 0:
        raise ValueError("x has shape []. Pass a tensor of [*, C].")


def check_mask(name: str, mask: Argument, shape: Shape, axes: str) -> None:
    if "complex" in mask.dtype:
        raise TypeError(f"{name} is {mask.dtype}. Pass a bool tensor, or one of real numbers.")
    # A mask of single tokens would broadcast, as if it masked the columns alone.
    if name == "mask" and len(mask.shape) < 2:
        raise ValueError(
            f"mask has shape {list(mask.shape)}, but must be [*, N, N] = {list(shape)}. "
            "From a mask of tokens, pass mask[..., :, None] * mask[..., None, :]."
        )
    check_broadcast(name, mask.shape, shape, axes)


def check_multiple(axis: str, where: str, size: int, step: int, most: int | None) -> str | None:
    """Why the kernels cannot take an axis of this size."""
    if size % step == 0 and (most is None or size <= most):
        return None
    limit = "" if most is None else f" up to {most}"
    return (
        f"{axis}, {where}, is {size}, but must be a multiple of {step}{limit}. "
        "Keep this layer in the framework's own operations."
    )


def check_no_overlap(shape: Shape, strides: Shape) -> None:
    reach = 1
    for step, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and step < reach and 0 not in shape:
            raise ValueError(
                f"inplace=True needs an x whose elements are apart, but its shape {list(shape)} "
                f"and strides {list(strides)} may overlap. Pass x.clone(), or residual=True."
            )
        reach += step * (size - 1)


def is_incoming(direction: object, precision: object) -> bool:
    """Checks the multiplication's two options."""
    if not isinstance(direction, str) or direction not in ("outgoing", "incoming"):
        raise ValueError(
            f"direction is {_shown(direction)}. Pass 'outgoing' or 'incoming', and then the mask."
        )
    if precision is not None:
        raise ValueError(
            f"precision is {precision!r}, but evoformer's triangle_multiplicative_update follows "
            "the dtype of x and the framework's own settings. Pass None."
        )
    return direction == "incoming"


def is_ending(node: object) -> bool:
    if not isinstance(node, str) or node not in ("starting", "ending"):
        raise ValueError(f"node is {_shown(node)}. Pass 'starting' or 'ending', and then the mask.")
    return node == "ending"


def _shown(value: object) -> str:
    return repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
