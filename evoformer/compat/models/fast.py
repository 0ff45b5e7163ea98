"""The fast mode: a layer that would predict in float32 runs under bfloat16 autocast.

Before Ampere only the diffusion transformer changes, whose float16 operands are scaled. A trained
trunk's values can overflow plain float16.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from evoformer import _usage
from evoformer._program.recorder import Gpu
from evoformer._torch import precision, routing
from evoformer.compat import FAST, MARK, requested_precision
from evoformer.runtime import devices

DEVICES = {"cuda"}  # a CPU gains nothing
_DEFAULT = requested_precision()


def note(choice: str | None) -> None:
    if (choice or _DEFAULT) == FAST:
        _usage.precision = FAST


def is_chosen(layer: nn.Module) -> bool:
    mark = layer.__dict__.get(MARK)
    return (mark if type(mark) is str else _DEFAULT) == FAST


def lowered(forward: Callable[..., Any], layer: nn.Module, first: Any, **named: Any) -> Any:
    x = named["z"] if first is None else first
    is_lowered = x.dtype == precision.product_dtype(x) == torch.float32 and x.device.type in DEVICES
    is_lowered = is_lowered and not torch.is_grad_enabled()
    if not is_lowered or (x.is_cuda and not _has_bfloat16(x.device.index)):
        return forward(layer, first, **named)
    with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
        results = forward(layer, first, **named)
    return tree_map(_widened, results)


def exact_phases(layer: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """For a Fourier embedding of the noise level, whose rounding would be most of the error."""
    is_wanted = is_chosen(layer) and not routing.is_compiling()
    return _ExactPhases() if is_wanted else contextlib.nullcontext()


class _ExactPhases(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if (
            func not in (nn.functional.linear, torch.addmm)
            or len(args) < 2
            or args[1].shape[-1] != 1
        ):
            return func(*args, **(kwargs or {}))
        with torch.autocast(args[0].device.type, enabled=False):
            return func(*map(_widened, args), **(kwargs or {}))


def _has_bfloat16(ordinal: int) -> bool:
    return Gpu.of(devices.device(ordinal)).is_ampere_or_later


if routing.HAS_CUSTOM_OPS:
    _has_bfloat16 = torch.compiler.assume_constant_result(_has_bfloat16)


def _widened(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
