"""Describes a call to an op, which knows nothing of torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evoformer._ops.op import Argument, Op
from evoformer.runtime.abi import Type

Tensors = Sequence[Tensor | None]

TYPES = {
    torch.float16: Type.F16,
    torch.bfloat16: Type.BF16,
    torch.float32: Type.F32,
    torch.float64: Type.F64,
    torch.bool: Type.BOOL,
    torch.int32: Type.I32,
}
DTYPES = {element: dtype for dtype, element in TYPES.items()}


def as_options(op: Op, values: Sequence[Any]) -> Any:
    """A repeated call has them as a plain tuple with torch's dtypes, which is cheaper to make."""
    return op.options_type(*[_type_of(v) if isinstance(v, torch.dtype) else v for v in values])


def describe(op: Op, tensors: Tensors) -> dict[str, Argument | None]:
    return {
        name: None if t is None else Argument(tuple(t.shape), _type_of(t.dtype), str(t.dtype))
        for name, t in zip(op.inputs, tensors)  # noqa: B905 (Dynamo in torch 2.4 takes no `strict`)
    }


def check(op: Op, tensors: Tensors, options: Sequence[Any]) -> bool:
    """Raises TypeError or ValueError on bad input, and says whether the kernels can take it."""
    lead: Any = tensors[0]
    for index, name in enumerate(op.inputs):
        tensor, title = tensors[index], op.titles.get(name, name)
        if tensor is None and name not in op.needs:
            continue
        if not isinstance(tensor, Tensor):
            cure = "Pass a torch tensor." if name in op.needs else "Pass a torch tensor or None."
            raise TypeError(f"{title} is a {type(tensor).__name__}. {cure}")
        if tensor.device != lead.device:
            raise ValueError(
                f"{op.inputs[0]} is on {lead.device} but {title} is on {tensor.device}. "
                "Move them to one device."
            )
    if lead.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(
            f"{op.inputs[0]} is on {lead.device}. Move the inputs to an NVIDIA GPU or to the CPU."
        )
    return op.check(describe(op, tensors), as_options(op, options), lead.is_cuda)


def _type_of(dtype: torch.dtype) -> Type:
    return TYPES[dtype] if dtype in TYPES else Type.ABSENT  # noqa: SIM401
