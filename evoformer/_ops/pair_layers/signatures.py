"""Recognises a call whose tensors are like an earlier one's in all but their memory."""

from collections.abc import Sequence

from torch import Tensor

from evoformer._torch import plans


class Signature:
    """There is one for each kind of call, so it is cheap to hash."""

    __slots__ = ("is_checked",)

    def __init__(self) -> None:
        self.is_checked = False  # the tensors fit together, and are within the kernels' limits


def find(layer_name: str, tensors: Sequence[Tensor | None]) -> Signature:
    """For plain tensors, outside any tracer."""
    # A contiguous tensor's strides follow from its shape, and take four times as long to read.
    layouts = [
        t
        if t is None
        else (t.shape, t.is_contiguous() or t.stride(), t.dtype, t.device, t.is_neg())
        for t in tensors
    ]
    key = find, layer_name, *layouts
    return plans.cache.get(key) or plans.keep(key, Signature())
