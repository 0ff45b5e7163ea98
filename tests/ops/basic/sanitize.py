"""Ragged copies and sums, in one launch and in two, for compute-sanitizer."""

from evoformer.runtime.abi import Type
from tests.ops.common import normal, recorded


def steps(r, x):
    joined = r.concatenate([x[:3], x[5:6]], Type.F32, lines=5)
    return [joined, r.clone(x.T), r.sum(x, 0), r.sum(x, 1)]


def calls(precision, dtype, device):
    for shape in [(7, 5), (9001, 24)] * (precision != "tf32"):
        yield f"{shape}", recorded(steps, normal(shape, dtype).to(device))
