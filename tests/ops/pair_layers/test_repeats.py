"""A call that is like an earlier one skips its checks and its recording."""

import itertools
import weakref

import pytest
import torch

from evoformer import _usage
from evoformer._ops import passes
from evoformer._torch import arguments, cache
from tests.ops.common import BF16, F16, F32
from tests.ops.pair_layers.cases import (
    LAYOUTS,
    MIXED,
    ONE_OF_EACH,
    Precision,
    arrange,
    draw,
    predict,
    run,
)
from tests.ops.pair_layers.reference import assert_right


def fused_case(backend, layer, seed=0, precision=MIXED):
    case = draw(layer, 3, 64, 64, precision, residual=True, dropout="each", seed=seed)
    return case.to(backend.device)


USES = {
    "new": lambda case: {"out": predict(case)},
    "in place": lambda case: {"out": predict(case.but(x=case.x.clone()), inplace=True)},
    "training": run,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_a_repeat_reads_its_own_tensors(fused, layer, use, monkeypatch):
    precision = Precision(F16, F32) if use == "new" else Precision(BF16, F32)
    USES[use](fused_case(fused, layer, 0, precision))
    case, calls = fused_case(fused, layer, 1, precision), sum(_usage.calls.values())
    monkeypatch.delattr(arguments, "check")
    monkeypatch.delattr(passes, "record")
    assert_right(USES[use](case), case)
    assert sum(_usage.calls.values()) == calls + 1


@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_a_call_that_differs_only_in_a_layout_is_no_repeat(fused, layer):
    case = fused_case(fused, layer)
    expected, (name, weight) = predict(case), list(case.weights.items())[2]
    for layout in LAYOUTS:
        others = [case.but(**{n: arrange(getattr(case, n), layout)}) for n in ("x", "update_mask")]
        if layout != "transposed":
            others.append(case.with_weights(**{name: arrange(weight, layout)}))
        for other in 2 * others:
            assert torch.equal(predict(other), expected), layout


@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_no_tensor_is_kept(fused, layer):
    case = fused_case(fused, layer)
    tensors = [predict(case), case.x, case.update_mask, *case.weights.values()]
    watched = list(map(weakref.ref, tensors))
    del case, tensors
    assert [tensor() for tensor in watched] == [None] * len(watched)


def test_a_bad_call_is_refused_each_time():
    case = draw("swiglu", channels=12)
    for _ in range(2):
        with pytest.raises(ValueError, match="multiple of 8"):
            predict(case)


@pytest.mark.parametrize("has_shortcuts", [True, False])
def test_the_cache_tells_tensors_apart_as_their_layouts_do(has_shortcuts, monkeypatch):
    if not has_shortcuts:
        monkeypatch.setattr(cache, "_TensorGuards", None)
    x, y = torch.zeros(2, 4, 4)
    others = [y, y.T, y[:2], y[None], y.half(), y.to("meta"), y._neg_view(), y[:1].expand(4, 4)]
    calls = [[x, *pair] for other in others for pair in ([other, None], [None, other])]
    kept, made = cache.Cache(), itertools.count()

    def find(tensors, kind="one"):
        return kept.find(kind, tensors, lambda *_: next(made))

    for mode in torch.enable_grad, torch.enable_grad, torch.inference_mode:
        with mode():
            assert [find(call) for call in calls] == [*range(len(calls))]
    alike = x, torch.nn.Parameter(y), y.clone().requires_grad_()
    assert [find([x, other, None]) for other in 2 * alike] == [0] * 6
    assert find(calls[0], "another") == len(calls)


def test_a_repeat_reads_no_layout_in_python(monkeypatch):
    case = draw("swiglu")
    expected = predict(case)
    monkeypatch.delattr(cache, "_layout")
    assert torch.equal(predict(case), expected)
