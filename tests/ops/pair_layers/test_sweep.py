"""Hundreds of sequences of small calls. See sweep.py."""

import dataclasses
import itertools

import pytest
import torch.distributed as dist

from evoformer._ops.layer import call as layer_call
from tests.ops.common import BF16, F32
from tests.ops.pair_layers import sweep
from tests.ops.pair_layers.lines import assert_each_line_right

PARTS = 12


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _about_half_go_by_blocks_in_place(monkeypatch):
    monkeypatch.setattr(layer_call, "SMALLEST_LEAN_IN_PLACE", 2**14)


def assert_call_right(backend, call):
    got = call.results(backend.device)
    # Processes that share a GPU wait for each other at every copy, but only a GPU has TF32.
    device = backend.device if call.is_tf32 else "cpu"
    with call.settings():
        assert_each_line_right(
            {n: r.to(device) for n, r in got.items()}, call.case(device), call.is_tf32
        )


def assert_all_right(backend, sequences):
    calls, wrong = [call for sequence in sequences for call in sequence], []
    for call in calls:
        try:
            assert_call_right(backend, call)
        except AssertionError as error:
            wrong.append(f"{call}: {error}")
    assert not wrong, "\n".join([f"{len(wrong)} of {len(calls)} calls are wrong:", *wrong])


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_the_whole_sweep(cuda, part):
    assert_all_right(cuda, sweep.sequences()[part::PARTS])


@pytest.mark.parametrize("axis", sweep.SPLITS[1:])
def test_no_dtensor_call_runs_the_plan_of_another(one_family, axis):
    first = sweep.Call(
        "swiglu", 64, 128, 4, (BF16, None), 4, (2,), "contiguous", None, F32,
        0, 0, False, False, None, "prediction", None, seed=0,
    )  # fmt: skip
    changes = [
        {},
        {"split": axis},
        {"hidden": 256},
        {"side": 6},
        {"layer": "incoming", "hidden": 64},
    ]
    changes += [{"mask": "scattered"}, {"split": None}, {"split": axis}]
    calls = itertools.accumulate(
        changes, lambda c, new: dataclasses.replace(c, **new), initial=first
    )
    assert_all_right(one_family, [calls])


def test_a_sample_of_the_sweep(backend):
    def is_small(call):
        return call.side <= 17 and max(call.hidden, call.channels) <= 136 and not call.is_tf32

    small = [calls for calls in sweep.sequences() if all(map(is_small, calls))]
    assert_all_right(backend, small[: 4 if backend.is_emulated else 30])
