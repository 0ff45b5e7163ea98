"""Fewer atoms than a block has threads, and more, for compute-sanitizer."""

from evoformer._ops.rigid_alignment import OP
from evoformer._torch import dispatch
from tests.ops.common import normal


def calls(precision, dtype, device):
    for shape in [(3, 5), (2, 2100)] * (precision == "f32"):
        points = [normal((*shape, 3), seed=seed).to(device) for seed in (0, 1)]
        yield f"{shape}", [dispatch.call(OP, [*points, normal(shape).abs().to(device)], ())]
