"""Sends a pass to the kernels or to PyTorch. Only the tensors' device decides which."""

from torch import Tensor

from evoformer._ops.attention import cpu, gpu
from evoformer._ops.attention.geometry import Layout
from evoformer._torch import placement

Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    flags: int,
    want_statistics: bool,
) -> tuple[Tensor, Tensor | None]:
    place = placement.locate(q)
    if place is None:
        return cpu.forward(q, k, v, bias, mask, scale, layout, want_statistics)
    return gpu.forward(place, q, k, v, bias, mask, scale, layout, flags, want_statistics)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    scale: float | None,
    layout: Layout,
    flags: int,
    want_dbias: bool,
    want_dmask: bool,
) -> Gradients:
    place = placement.locate(q)
    if place is None:
        return cpu.backward(dout, q, k, v, bias, mask, scale, layout, want_dbias, want_dmask)
    return gpu.backward(
        place, dout, q, k, v, bias, mask, out, statistics, scale, layout, flags,
        want_dbias, want_dmask,
    )  # fmt: skip
