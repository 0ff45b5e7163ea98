"""Hundreds of small calls. See sweep.py."""

import pytest

from tests.ops.pair_layers import sweep
from tests.ops.pair_layers.cases import run
from tests.ops.pair_layers.reference import assert_right

PARTS = 12


def assert_all_right(backend, calls):
    wrong = []
    for call in calls:
        with call.settings():
            got = run(call.case(backend.device))
        try:
            # On the CPU, since processes that share a GPU wait for each other at every copy.
            got = {name: result.cpu() for name, result in got.items()}
            assert_right(got, call.case("cpu"), call.precision == "tf32")
        except AssertionError as error:
            wrong.append(f"{call}: {error}")
    assert not wrong, "\n".join([f"{len(wrong)} of {len(calls)} calls are wrong:", *wrong])


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_the_whole_sweep(cuda, part):
    assert_all_right(cuda, sweep.calls()[part::PARTS])


def test_a_sample_of_the_sweep(backend):
    small = [call for call in sweep.calls() if call.side <= 16 and call.hidden <= 136]
    assert_all_right(backend, small[: 10 if backend.is_emulated else 100])
