"""The developers' command takes a version that computes what we do, and no other."""

import pytest

import evoformer
from evoformer.compat.models import known
from tests.clients import add_version
from tests.compat.small_models import Z, fork  # noqa: F401
from tests.compat.test_forks import FORKS

# ruff: noqa: F811


@pytest.fixture
def rows(fork, monkeypatch):
    """Its own table, which the small OpenFold adds itself to."""
    table = {}
    monkeypatch.setattr(known, "table", lambda: table)
    return lambda: [row for found in table.values() for row in found]


def test_a_version_that_passes_is_served_from_the_saved_table(fork, rows, tmp_path, monkeypatch):
    block = fork("(1 + doubled)", "(doubled + 1)")()
    assert list(evoformer.accelerate(block).left) == ["multiply"]
    more = rows()
    assert add_version.add([block], "openfold 9", more) == []
    assert len(more) == len(rows()) + 1
    add_version.save(more, tmp_path / "table")
    monkeypatch.setattr(known, "table", lambda: known.indexed(known.load(tmp_path / "table")))
    assert not evoformer.accelerate(type(block)()).left


HARD = "past 32 tokens", "when chunking", "on large values", "on empty rows", "by a local window"


@pytest.mark.parametrize("name", HARD)
def test_a_fork_that_differs_only_on_hard_inputs_is_refused(fork, rows, name):
    block = fork(*FORKS[name])()
    fault = next(iter(add_version.add([block], "openfold 9", rows())))
    assert "gives another result" in fault


def test_a_declined_version_is_left_without_a_word(fork, rows, monkeypatch, capsys):
    block, more = fork(*FORKS["on large values"])(), rows()
    assert add_version.add([block], "openfold 9", more, ["TriangleMultiplicativeUpdate"]) == []
    monkeypatch.setattr(known, "table", lambda: known.indexed(more))
    assert "computes something else" in evoformer.accelerate(block).left["multiply"]
    block.multiply(Z)
    assert not capsys.readouterr().err
