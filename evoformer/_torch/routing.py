"""Chooses the cheapest route that is right for a call."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

# A bare pass; an autograd.Function, at a third of a custom op's host time; or a custom op.
BARE, AUTOGRAD, TRACED = range(3)

HAS_CUSTOM_OPS = hasattr(torch.library, "custom_op")
_TAKES_DTENSORS = torch.__version__ >= "2.5.0a0"  # torch compares these as versions

is_compiling: Callable[[], bool] = (
    torch.compiler.is_dynamo_compiling if HAS_CUSTOM_OPS else torch._utils.is_compiling
)

# A subclass may have no memory, or may need to see each op.
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})

_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_grad_enabled = torch.is_grad_enabled
_is_jit_tracing = torch._C._is_tracing
_is_transforming = torch._C._are_functorch_transforms_active


def choose(op: str, *tensors: Tensor | None) -> int:
    """`op` names the op in errors. What is no tensor at all is left to the op's own checks."""
    if is_compiling():
        return _traced(op)
    if _is_transforming() or forward_ad._current_level >= 0:
        _refuse_transforms(op, tensors)
    if _count_dispatch_modes() or _is_jit_tracing():
        return _traced(op)
    if not _PLAIN_TYPES.issuperset(map(type, tensors)):
        stranger = next(tensor for tensor in tensors if type(tensor) not in _PLAIN_TYPES)
        return _traced(op) if isinstance(stranger, Tensor) else TRACED
    if _is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return AUTOGRAD
    return BARE


def has_dtensor(op: str, *tensors: Tensor | None) -> bool:
    """Not by isinstance: importing DTensor is slow, and some builds of torch lack it."""
    if _TAKES_DTENSORS:
        return any(hasattr(tensor, "device_mesh") for tensor in tensors)
    # By name, because Dynamo in torch 2.4 cannot trace hasattr.
    if any(type(tensor).__name__ == "DTensor" for tensor in tensors):
        raise NotImplementedError(
            f"evoformer {op} needs torch 2.5 or later to take DTensors, and this is "
            f"{torch.__version__}. Upgrade torch, or pass each rank's to_local() part."
        )
    return False


def _traced(op: str) -> int:
    if not HAS_CUSTOM_OPS:
        raise NotImplementedError(
            f"evoformer {op} needs torch 2.4 or later to be traced, to run under a dispatch "
            f"mode or to take a tensor subclass, and this is {torch.__version__}. Upgrade torch, "
            "or call it on plain tensors in eager mode."
        )
    return TRACED


def _refuse_transforms(op: str, tensors: tuple[Tensor | None, ...]) -> None:
    if _is_transforming():
        raise NotImplementedError(
            f"evoformer {op} does not work under torch.func transforms. In place of vmap, "
            "give the inputs more batch axes; in place of grad, use torch.autograd.grad."
        )
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError(f"evoformer {op} has no forward-mode derivative. Use backward().")
