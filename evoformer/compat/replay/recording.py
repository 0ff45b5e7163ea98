"""A recorded call, which runs again on other inputs. On a GPU it is a CUDA graph."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from evoformer.compat.replay import Refused, capture, state
from evoformer.compat.replay.call import Call, copy_of, span_of
from evoformer.compat.replay.recorder import Keep, Recorder
from evoformer.compat.replay.tape import View, leaves, replaced

_PLAIN_RESULTS = (View, tuple, list, dict, bool, int, float, str, type(None))
# A model that sums with atomics differs from itself. A replay may differ by so many times that,
# or by float32's rounding, since two of the model's runs can agree by chance.
_NOISE_FACTOR, _ROUNDING = 4, 1e-6


class Outcome(NamedTuple):
    tensors: list[Tensor]
    generators: list[Tensor]  # their states, after the call

    @classmethod
    def of(cls, result: Any, device: torch.device) -> "Outcome":
        return cls(list(leaves(result, Tensor)), state.generators(device))


class Recording:
    def __init__(
        self, call: Call, weights: Sequence[Tensor], room: int, keep: Keep | None = None
    ) -> None:
        """`weights` are those of the module's that are to change too. The rest are Recorder's."""
        self._device = call.inputs[0].device
        if any(w.untyped_storage().nbytes() != w.nbytes or not w.is_contiguous() for w in weights):
            raise Refused("its weights share their memory")
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = list(map(copy_of, call.inputs))
            self._weights = [weight.detach().clone() for weight in weights]
        recorder = Recorder([*self._inputs, *weights], room, keep)
        with contextlib.nullcontext() if keep else state.generators_kept(self._device):
            self._tape = recorder.record(lambda: call.run(self._inputs))
        self.reads = recorder.reads
        if weights and self.reads:  # only a sampler is watched for writes to those
            raise Refused("it reads a tensor that is neither an input nor a weight")
        # A key names these by their addresses, which nothing else may then take.
        self._others = call.others, list(leaves(call.others, Tensor))
        if max(self._tape.written, default=0) >= len(self._inputs):
            raise Refused("it changes its own weights")
        self.writes_to_inputs = bool(self._tape.written)
        if not _is_plain(self._tape.result):
            raise Refused("it returns an object that we cannot copy")
        self._storages = [tensor.untyped_storage() for tensor in (*self._inputs, *self._weights)]
        self._spans = list(map(span_of, self._inputs))
        self._graph: torch.cuda.CUDAGraph | None = None
        self._results: dict[int, UntypedStorage] = {}

    def capture(self) -> None:
        self._graph, self._results = capture.captured(
            lambda: self._tape.run(self._storages), self._device
        )

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
        for span, tensor in zip(self._spans, inputs, strict=True):
            span.copy_(span_of(tensor))
        if weights:
            torch._foreach_copy_(self._weights, list(weights))
        if self._graph:
            self._graph.replay()
        else:
            self._results = self._tape.run(self._storages)
        for index in self._tape.written:
            inputs[index].copy_(self._inputs[index])
        copies: dict[int, UntypedStorage] = {}

        def tensor_of(view: View) -> Tensor:
            if view.buffer < len(inputs):
                given = inputs[view.buffer]
                if view == View.of(self._inputs[view.buffer], view.buffer):
                    return given
                offset = given.storage_offset() + view.offset
                return given.as_strided(view.shape, view.strides, offset)
            if view.buffer not in copies:  # the next replay overwrites ours
                copies[view.buffer] = self._results[view.buffer].clone()
            return view.on(copies[view.buffer])

        return replaced(self._tape.result, View, tensor_of)

    def check(self, call: Call, weights: Sequence[Tensor]) -> None:
        """Raises Refused unless a replay gives what the model's code does. It changes nothing."""

        def outcome(is_replayed: bool) -> Outcome:
            inputs = list(map(copy_of, call.inputs))
            with state.generators_kept(self._device):
                result = self.replay(inputs, weights) if is_replayed else call.run(inputs)
                return Outcome.of((result, inputs), self._device)

        expect_alike(outcome(True), outcome(False), lambda: outcome(False).tensors)


def expect_alike(replayed: Outcome, own: Outcome, again: Callable[[], list[Tensor]]) -> None:
    """Raises Refused if they differ. `again` runs the model's code once more, to find its noise."""
    if not all(map(torch.equal, replayed.generators, own.generators)):
        raise Refused("a replay drew other random numbers than its code")
    if list(map(state.form_of, replayed.tensors)) != list(map(state.form_of, own.tensors)):
        raise Refused("a replay gave other shapes than its code")
    distances = list(map(_distance, replayed.tensors, own.tensors))
    if not all(distance <= _ROUNDING for distance in distances):
        for distance, noise in zip(distances, map(_distance, again(), own.tensors), strict=True):
            if not distance <= max(_NOISE_FACTOR * noise, _ROUNDING):
                raise Refused(f"a replay differed from its code by {distance:.0e}")


def _distance(found: Tensor, expected: Tensor) -> float:
    """Relative. NaN if they differ in what is not finite."""
    if torch.equal(found, expected):
        return 0.0
    found, expected = found.double(), expected.double()
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    difference = torch.where(is_same, 0, found - expected).norm()
    return float(difference and difference / expected.nan_to_num(0, 0, 0).norm())


def _is_plain(result: Any) -> bool:
    if isinstance(result, tuple | list | dict):
        return all(map(_is_plain, result.values() if isinstance(result, dict) else result))
    return isinstance(result, _PLAIN_RESULTS)
