"""Random combinations of shape, strides, mask, dtype and gradients."""

import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.ops.attention.cases import (
    INPUTS,
    LAYOUTS,
    MASK_KINDS,
    as_mask,
    draw,
    spans,
    via_attention,
    via_triangle,
)
from tests.ops.attention.reference import check
from tests.ops.common import BF16, DTYPES, F16, F32, F64, normal

FLOATS = st.sampled_from([BF16, F16, F32, F64])


def _lengths(longest):
    edges = [n + step for n in (16, 32, 64, 128, 256) if n < longest for step in (-1, 0, 1)]
    return st.integers(1, longest) | st.sampled_from(edges)


@st.composite
def _masks(choose, case):
    *outer, keys, _, _ = case.k.shape
    kind = choose(st.sampled_from([*MASK_KINDS, "values", None]))
    if kind == "values":
        return 2 * normal((*outer, 1, 1, keys), choose(FLOATS), 1)
    ends = st.integers(0, keys)
    span = st.just((0, keys)) | st.tuples(st.just(0), ends) | st.tuples(ends, ends)
    keep = spans(keys, *(choose(span) for _ in range(outer[-1])))[0].expand(*outer, keys)
    if choose(st.booleans()):
        keep = keep & (normal(keep.shape, seed=2) > -1)
    dtype = choose(st.sampled_from([BF16, F16, F32]))
    return as_mask(keep[..., None, None, :].contiguous(), kind, dtype)


@st.composite
def _biases(choose, case):
    form = choose(st.sampled_from(["shared", "shared", "per row", "broadcast", None]))
    if form is None:
        return None
    shape = list(case.bias.shape)
    if form != "shared":
        shape[-4] = case.q.shape[-4]
    if form == "broadcast":
        shape = [choose(st.sampled_from([size, 1])) for size in shape]
    bias = normal(shape, choose(FLOATS), 3)
    if choose(st.integers(0, 3)) == 3:
        bias = bias.masked_fill(normal(shape, seed=4) > 0.5, -torch.inf)
    return bias


@st.composite
def calls(choose, longest, most_rows):
    width = choose(st.sampled_from([32, 16, 8, 24, 48, 64]) | st.integers(1, 128))
    case = draw(
        rows=choose(st.sampled_from([3, *range(1, most_rows + 1)])),
        queries=choose(_lengths(longest)),
        keys=choose(_lengths(longest)),
        heads=choose(st.integers(1, 3)),
        width=width,
        dtype=choose(st.sampled_from(DTYPES)),
        batch=choose(st.sampled_from([(1,), (), (2,), (1,), (2, 2)])),
        seed=choose(st.integers(0, 999)),
    )
    factor = choose(st.sampled_from([None, 0.5, -1.0, 0.0]))
    scale = factor and factor * width**-0.5
    case = case.but(mask=choose(_masks(case)), bias=choose(_biases(case)), scale=scale)

    # Half of the calls keep to the layouts that take the kernels' vector loads.
    layouts = choose(st.sampled_from([("contiguous", "heads first", "packed"), LAYOUTS]))
    layouts = {name: choose(st.sampled_from(layouts)) for name in case.tensors()}
    can_be_triangle = case.q.dim() > 4 and (case.mask is None or case.mask.dtype == torch.bool)
    call = via_triangle if can_be_triangle and choose(st.booleans()) else via_attention
    wanted = [name for name in INPUTS if choose(st.integers(0, 3)) < (1 if name == "mask" else 3)]
    return case, call, layouts, wanted


def test_any_call(backend):
    examples, longest, rows = (25, 140, 5) if backend.is_emulated else (150, 270, 6)
    # Shrinking takes hundreds of runs, which only the CPU path can spare.
    phases = [Phase.generate, Phase.shrink] if backend.name == "cpu" else [Phase.generate]

    @settings(max_examples=examples, phases=phases)
    @given(calls(longest, rows))
    def holds(arguments):
        check(backend, *arguments)

    holds()
