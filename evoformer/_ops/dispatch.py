"""Takes the cheapest route that is right for a call: a bare pass, a Function or a custom op."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from evoformer._ops import eager, kernels, passes
from evoformer._ops.geometry import Layout

_HAS_CUSTOM_OPS = hasattr(torch.library, "custom_op")
_TAKES_DTENSORS = torch.__version__ >= "2.5.0a0"  # torch compares these as versions
if _HAS_CUSTOM_OPS:
    from evoformer._ops import traced

    _is_compiling: Callable[[], bool] = torch.compiler.is_dynamo_compiling
else:
    _is_compiling = torch._utils.is_compiling

# A subclass may have no memory, or may need to see each op.
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})
_HALVES = (torch.float16, torch.bfloat16)
_FLOAT32 = torch.float32

_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_grad_enabled = torch.is_grad_enabled
_is_jit_tracing = torch._C._is_tracing
_is_transforming = torch._C._are_functorch_transforms_active
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    want_statistics: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output and, if they are wanted, statistics whose maximum is exact."""
    if _is_compiling():
        q, k, v = _autocast(q, k, v)
        return _attend_traced(q, k, v, bias, mask, scale, layout, want_statistics)
    if _is_any_autocast_enabled():
        q, k, v = _autocast(q, k, v)
    if _is_transforming() or forward_ad._current_level >= 0:
        _refuse_transforms(q, k, v, bias, mask)
    if (
        not _PLAIN_TYPES.issuperset((type(q), type(k), type(v), type(bias), type(mask)))
        or _count_dispatch_modes()
        or _is_jit_tracing()
    ):
        return _attend_traced(q, k, v, bias, mask, scale, layout, want_statistics)

    flags = kernels.precision_flags(q) if q.dtype is _FLOAT32 else 0
    if want_statistics:
        flags |= kernels.EXACT_MAXIMUM
    if _is_grad_enabled() and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (bias is not None and bias.requires_grad)
        or (mask is not None and mask.requires_grad)
    ):
        result = eager.attend(q, k, v, bias, mask, (scale, layout, flags))
        return result if want_statistics else (result, None)
    return passes.forward(q, k, v, bias, mask, scale, layout, flags, want_statistics)


def _attend_traced(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    want_statistics: bool,
) -> tuple[Tensor, Tensor]:
    if not _HAS_CUSTOM_OPS:
        raise NotImplementedError(
            "evoformer attention needs torch 2.4 or later to be traced, to run under a dispatch "
            f"mode or to take a tensor subclass, and this is {torch.__version__}. Upgrade torch, "
            "or call it on plain tensors in eager mode."
        )
    if _has_dtensor(q, k, v, bias, mask):
        from evoformer._ops import sharded

        return sharded.attend(q, k, v, bias, mask, scale, layout, want_statistics)
    return traced.attend(q, k, v, bias, mask, scale, layout, want_statistics)


def _has_dtensor(*tensors: Tensor | None) -> bool:
    """Not by isinstance: importing DTensor is slow, and some builds of torch lack it."""
    if _TAKES_DTENSORS:
        return any(hasattr(tensor, "device_mesh") for tensor in tensors)
    # By name, because Dynamo in torch 2.4 cannot trace hasattr.
    if any(type(tensor).__name__ == "DTensor" for tensor in tensors):
        raise NotImplementedError(
            "evoformer attention needs torch 2.5 or later to take DTensors, and this is "
            f"{torch.__version__}. Upgrade torch, or pass each rank's to_local() part."
        )
    return False


def _refuse_transforms(*tensors: Tensor | None) -> None:
    if _is_transforming():
        raise NotImplementedError(
            "evoformer attention does not work under torch.func transforms. In place of vmap, "
            "give the inputs more batch axes; in place of grad, use torch.autograd.grad."
        )
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError(
            "evoformer attention has no forward-mode derivative. Use backward()."
        )


def _autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The biases keep their dtype, and so do q, k and v where the caller has chosen 16 bits."""
    if q.dtype in _HALVES and k.dtype == q.dtype and v.dtype == q.dtype:
        return q, k, v
    dtype = _autocast_dtype(q)
    if dtype is None:
        return q, k, v
    q, k, v = [t.to(dtype) if t.dtype in (*_HALVES, torch.float32) else t for t in (q, k, v)]
    return q, k, v


def _autocast_dtype(q: Tensor) -> torch.dtype | None:
    device = "cuda" if q.is_cuda else "cpu"
    if _HAS_CUSTOM_OPS:  # these two took a device in the same release
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if device == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
