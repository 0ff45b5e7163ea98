"""Thousands of small calls, across every axis that the launcher chooses by. See sweep.py."""

import functools

import pytest

from tests.ops.attention import sweep
from tests.ops.attention.reference import assert_right, assert_right_statistics, assert_same_bits

PARTS = 60

_calls = functools.cache(sweep.calls)


def assert_all_right(backend, calls):
    # Step by step for all, since processes that share a GPU wait for each other at every copy.
    cases = [call.case() for call in calls]
    placed = [case.to(backend.device) for case in cases]
    placed = [call.laid_out(case) for call, case in zip(calls, placed, strict=True)]
    runs = [
        [call.run(case) for _ in range(2 if call.use == "deterministic" else 1)]
        for call, case in zip(calls, placed, strict=True)
    ]
    wrong = []
    for call, case, ((got, statistics), *repeats) in zip(calls, cases, runs, strict=True):
        tf32 = call.precision == "tf32"
        try:
            assert_right(got, case, tf32)
            if call.use == "statistics":
                assert_right_statistics(*statistics, case, tf32)
            for again, _ in repeats:
                assert_same_bits(got, again)
        except AssertionError as error:
            wrong.append(f"{call}: {error}")
    assert not wrong, "\n".join([f"{len(wrong)} of {len(calls)} calls are wrong:", *wrong])


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_the_whole_sweep(cuda, part):
    assert_all_right(cuda, _calls()[part::PARTS])


def test_a_sample_of_the_sweep(backend):
    small = [call for call in _calls() if call.heads <= 8]
    assert_all_right(backend, small[: 24 if backend.is_emulated else 150])
