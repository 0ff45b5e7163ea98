"""A view's methods pick the elements that torch's do."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evoformer._program.view import Buffer, View, dense_strides
from evoformer.runtime.abi import Type

MEMORY = torch.arange(4096.0)
shapes = st.lists(st.integers(1, 4), min_size=1, max_size=4).map(tuple)
slices = st.builds(slice, st.integers(0, 2), st.none() | st.integers(-2, 5), st.integers(1, 2))


def elements(view):
    return MEMORY.as_strided(view.shape, view.strides, view.offset)


@st.composite
def views(draw):
    shape = draw(shapes)
    view = View(Buffer(0), 3, shape, dense_strides(shape), Type.F32)
    view = view.permute(*draw(st.permutations(range(view.rank))))
    view = view[tuple(slice(0, draw(st.integers(1, size))) for size in view.shape)]
    return view.expand(*draw(st.sampled_from([(), (1,), (2,)])), *view.shape)


@given(views(), st.data())
def test_indexing(view, data):
    items = data.draw(st.lists(st.just(-1) | slices | st.none(), max_size=view.rank))
    items.insert(data.draw(st.integers(0, len(items))), ...)
    assert torch.equal(elements(view[tuple(items)]), elements(view)[tuple(items)])


@given(views(), st.data())
def test_another_shape_is_a_view_exactly_when_it_is_for_torch(view, data):
    shape, left = [], view.size
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
        left //= shape[-1]
    if found := view.try_view(*shape, -1):
        assert torch.equal(elements(found), elements(view).view(*shape, -1))
    else:
        with pytest.raises(RuntimeError, match="view size is not compatible"):
            elements(view).view(*shape, -1)


@given(views())
def test_its_span_and_whether_it_is_contiguous(view):
    tensor = elements(view)
    assert (view.is_contiguous, view.span) == (
        tensor.is_contiguous(),
        tensor.max() - tensor.min() + 1,
    )
