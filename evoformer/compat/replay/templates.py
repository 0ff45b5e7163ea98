"""Computes equal templates once. A pipeline pads its templates with empty ones, which are equal."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evoformer.compat.replay import state
from evoformer.compat.replay.call import Call, copy_of
from evoformer.compat.replay.prediction import Prediction
from evoformer.compat.replay.tape import leaves, replaced


class _Last(NamedTuple):
    key: Hashable
    inputs: list[Tensor]
    result: Any
    size: int


class Templates:
    """For one pass over the templates. It remembers only the last, since padding comes in a row."""

    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction
        self._last: _Last | None = None

    def run(self, call: Call) -> Any:
        if not self._prediction.is_plain(call) or self._prediction.snapshot(call.module).obstacle:
            return call.run()
        key, device = (call.module, call.key()), call.inputs[0].device
        last = self._last
        if last and last.key == key and all(map(torch.equal, last.inputs, call.inputs)):
            return replaced(last.result, Tensor, copy_of)
        del last
        self.forget()
        size = 2 * sum(tensor.nbytes for tensor in call.inputs)
        if not self._prediction.take_a_little(size, device):
            return call.run()
        inputs, drawn = list(map(copy_of, call.inputs)), state.generators(device)
        result = call.run()
        self._last = _Last(key, inputs, replaced(result, Tensor, copy_of), size)
        if not (
            any(t.numel() for t in leaves(result, Tensor))
            and state.generators_are_at(drawn, device)
        ):
            self.forget()
        return result

    def forget(self) -> None:
        if self._last:
            self._prediction.give_a_little(self._last.size)
        self._last = None
