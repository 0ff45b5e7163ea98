"""Fixtures that import the small OpenFold afresh, as it is or edited."""

import importlib
import sys

import pytest

from evoformer import _usage, compat
from evoformer.compat.models import guard
from tests.compat.conftest import write
from tests.compat.small_openfold import FILES
from tests.ops.common import normal

ONE_OF_EACH = {"triangle_multiplicative_update": 1, "triangle_self_attention": 1, "transition": 1}
Z, MASK = normal((2, 6, 6, 16)), (normal((2, 6, 6), seed=1) > -0.5).float()


@pytest.fixture
def fork(tmp_path, monkeypatch):
    """Takes pieces of the source, each followed by its replacement, and gives the class Block."""
    for name, fresh in ("models", {}), ("left_alone", {}), ("calls", type(_usage.calls)(int)):
        monkeypatch.setattr(_usage, name, fresh)
    monkeypatch.setattr(compat, "_said", set())
    monkeypatch.setattr(guard, "_topics", set())
    monkeypatch.delenv("EVOFORMER_FORKS", raising=False)

    def load(*edits):
        files = FILES
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert any(old in text for text in files.values()), old
            files = {name: text.replace(old, new) for name, text in files.items()}
        monkeypatch.syspath_prepend(write(tmp_path, files))
        return importlib.import_module("openfold.model.block").Block

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "openfold"]:
        del sys.modules[name]


@pytest.fixture
def block(fork):
    return fork()()
