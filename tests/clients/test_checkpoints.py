"""A model that Lightning loads has the weights and the generators that it would have had."""

import importlib
import io
from unittest import mock

import pytest
import torch
from torch import nn

from evoformer.compat.models import checkpoints, twister
from tests.clients.test_initialiser import BOLTZ, outcome, replace  # noqa: F401


@pytest.mark.parametrize("before", [0, 1, 623, 624, 700])
@pytest.mark.parametrize("draws", [0, 1, 623, 624, 625, 1248, 19_937, 3_000_001])
def test_a_jump_lands_where_the_draws_would(before, draws):
    drawing, jumping = (torch.Generator().manual_seed(before + draws) for _ in range(2))
    for generator, count in (drawing, before + draws), (jumping, before):
        torch.empty(count).uniform_(generator=generator)
    twister.advance(jumping, draws)
    assert torch.equal(jumping.get_state(), drawing.get_state())
    assert twister.is_torchs()


@pytest.fixture
def compare(replace, tmp_path):  # noqa: F811
    """Takes what a model's constructor does last. Gives how often our load built the model."""
    lightning, initialisers = map(importlib.import_module, ("pytorch_lightning", BOLTZ))
    replace(initialisers)

    def compare(finish=lambda model: None, alter=lambda saved: None, strict=True, path=None):
        built = []

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                built.append(None)
                self.first, self.table = nn.Linear(64, 300), nn.Embedding(7, 33)
                self.second, self.third = nn.Linear(64, 300), nn.Linear(3, 5)
                initialisers.lecun_normal_init_(self.second.weight)
                finish(self)

        saved = Model().state_dict()
        alter(saved)
        torch.save({"state_dict": saved, "pytorch-lightning_version": "2.5.0"}, tmp_path / "saved")

        def load():
            source = path(tmp_path / "saved") if path else tmp_path / "saved"
            model = Model.load_from_checkpoint(source, strict=strict)
            with torch.no_grad():
                model.first.weight.add_(1)  # which must change no other
            others = [v for v in vars(model).values() if isinstance(v, torch.Tensor)]
            return [*model.parameters(), *model.buffers(), *others, *getattr(model, "kept", ())]

        expected = outcome(load)
        checkpoints.replace_in(Model)
        built.clear()
        assert outcome(load) == expected
        assert "uniform_" not in vars(nn.Parameter) and "load_state_dict" not in vars(Model)
        return len(built)

    return compare


def test_nothing_is_drawn_or_copied(compare):
    with mock.patch.object(twister, "advance", side_effect=twister.advance) as advance:
        assert compare() == 1
    assert advance.call_args.args[1] == 2 * 65 * 300 + 4 * 5


@pytest.mark.parametrize(
    "finish",
    [
        lambda model: nn.init.normal_(model.third.bias),
        lambda model: setattr(model, "wide", nn.Linear(4, 4, dtype=torch.float64)),
        lambda model: setattr(model.second, "weight", model.first.weight),
        lambda model: model.first.weight.requires_grad_(False).uniform_(
            generator=torch.Generator()
        ),
    ],
    ids=["few normals", "float64", "tied", "another generator"],
)
def test_other_weights_need_no_second_load(compare, finish):
    assert compare(finish) == 1


@pytest.mark.parametrize(
    "alter",
    [
        lambda saved: saved.update({"second.weight": saved["first.weight"]}),
        lambda saved: saved.update({name: value.bfloat16() for name, value in saved.items()}),
        lambda saved: saved.update({"first.weight": saved["first.weight"].T.contiguous().T}),
        lambda saved: saved.update({"second.bias": saved["first.weight"].flatten()[:300]}),
    ],
    ids=["shared", "narrow", "transposed", "a slice"],
)
def test_a_checkpoints_layout_does_not_reach_the_model(compare, alter):
    assert compare(alter=alter) == 1


@pytest.mark.parametrize(
    "finish",
    [
        lambda model: model.register_buffer("noise", torch.randn(40), persistent=False),
        lambda model: setattr(model, "copied", model.first.weight.detach().clone()),
        lambda model: setattr(model, "size", model.second.weight.detach().norm()),
        lambda model: setattr(model, "kept", [model.table.weight.detach() * 2]),
        lambda model: setattr(model, "count", torch.tensor(int(model.first.bias.sum()))),
    ],
    ids=["a draw", "a copy", "a norm", "a list", "an error"],
)
def test_a_model_that_needs_its_draws_gets_them(compare, finish):
    assert compare(finish) == 2


def test_a_partial_checkpoint_leaves_drawn_weights(compare):
    assert compare(alter=lambda saved: saved.pop("second.weight"), strict=False) == 1
    with pytest.raises(RuntimeError, match="Missing key"):
        compare(alter=lambda saved: saved.pop("second.weight"))


def test_a_stream_is_read_once(compare):
    assert compare(path=lambda path: io.BytesIO(path.read_bytes())) == 1


@pytest.mark.parametrize("value", [0, 0.0, -0.0, 1.0])
@pytest.mark.parametrize("has_view", [False, True])
def test_a_filled_weight_and_its_views_hold_the_value(compare, value, has_view):
    def finish(model):
        model.last = nn.Linear(256, 256)
        view = model.last.weight.detach()[1:] if has_view else None
        with torch.no_grad():
            model.last.weight.fill_(value)
        model.signs = (model.last.weight.detach() if view is None else view).reciprocal()

    assert compare(finish) == 1
