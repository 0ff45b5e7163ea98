"""A sampler's loop in which each step is one call, and nothing else runs between two."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from evoformer.compat.replay import prediction
from evoformer.compat.replay.call import Call

Tensors = tuple[Tensor, ...]

# These keep a GPU busy for as long as the host takes to check one. They are lost if that fails.
_MOST_UNCHECKED = 24


class Steps:
    """`step` takes the coordinates and its own inputs, and gives the next coordinates first."""

    def __init__(self, denoiser: nn.Module, step: Callable[..., Tensors]) -> None:
        self._denoiser, self._step = denoiser, step

    def take(self, x: Tensor, inputs: Iterable[Tensors]) -> Tensors:
        """The last step's results. Every step's inputs have the same shapes."""
        current = prediction.current()
        assert current
        results: Tensors = (x,)
        unchecked: list[Call] = []
        for tensors in inputs:
            call = self._call(results[0], tensors)
            results = current.step(call, is_whole=True)
            if current.unchecked():
                unchecked.append(call)
            if len(unchecked) == _MOST_UNCHECKED:
                results, unchecked = self._checked(current, results, unchecked), []
        return self._checked(current, results, unchecked)

    def _checked(
        self, current: prediction.Prediction, results: Tensors, calls: list[Call]
    ) -> Tensors:
        series = current.unchecked()
        if not series or (first := current.settle(series, calls[0])) is None:
            return results
        results = tuple(first)
        for call in calls[1:]:
            results = current.step(self._call(results[0], call.inputs[1:]), is_whole=True)
        return results

    def _call(self, x: Tensor, others: Iterable[Tensor]) -> Call:
        # As an argument, this object's identity stands for all else that the step reads.
        return Call(self._denoiser, Steps._one, (self, x.contiguous(), *others), {})

    def _one(self, *tensors: Tensor) -> Tensors:
        return self._step(*tensors)
