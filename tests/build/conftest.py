import re

import pytest

from evoformer._ops import registry
from evoformer.build import unit_cache
from tests.build.tiny_tree import write_tiny_tree


@pytest.fixture(autouse=True)
def no_shared_cache(monkeypatch):
    """These tests watch what is compiled, so the caller's cache must not answer for them."""
    monkeypatch.delenv(unit_cache.VARIABLE, raising=False)


@pytest.fixture
def compiled(capfd):
    """The steps that ninja ran since the last call."""
    return lambda: set(re.findall(r"^\[\d+/\d+, .*\] (.*)$", capfd.readouterr().out, re.M))


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A tiny source tree, with each family cut down to two units."""
    for family, units in registry.UNITS.items():
        monkeypatch.setitem(registry.UNITS, family, units[:2])
    return write_tiny_tree(tmp_path / "tree")
