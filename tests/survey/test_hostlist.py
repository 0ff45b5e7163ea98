import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoformer.errors import EvoformerError
from evoformer.survey.hostlist import expand, fold


@pytest.mark.parametrize(
    ("folded", "names"),
    [
        ("a[08-10,12],b", "a08 a09 a10 a12 b"),
        ("n[9-11]", "n9 n10 n11"),
        ("n[1,02]", "n1 n02"),
        ("n[1-3]-ib0", "n1-ib0 n2-ib0 n3-ib0"),
        ("r1n[1-2],r2n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
    ],
)
def test_both_ways(folded, names):
    assert (expand(folded), fold(reversed(names.split()))) == (names.split(), folded)


def test_several_brackets():
    assert expand("r[1-2]n[5,7]") == ["r1n5", "r1n7", "r2n5", "r2n7"]


@given(st.sets(st.text("ab-019", min_size=1, max_size=5), max_size=30))
def test_folding_loses_no_name(names):
    assert sorted(expand(fold(names))) == sorted(names)


@pytest.mark.parametrize("text", ["n[01-", "n]", "n[3-1]", "n[1-2-3]", "n[a]"])
def test_a_bad_range(text):
    with pytest.raises(EvoformerError, match="not a range"):
        expand(text)


@pytest.mark.parametrize("text", ["n[1-999999999999]", "a[1-999]b[1-999]c[1-999]"])
def test_too_many_are_refused_before_they_are_listed(text):
    with pytest.raises(EvoformerError, match="limit"):
        expand(text)
