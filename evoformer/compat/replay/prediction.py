"""All that replay keeps, which is for one prediction and no longer. So none of it can go stale."""

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from evoformer import _usage
from evoformer._torch import routing
from evoformer.compat import collector, say_once
from evoformer.compat.replay import Refused, RefusedForNow, ShortOfMemory, capture, is_wanted, state
from evoformer.compat.replay.call import Call
from evoformer.compat.replay.recorder import Keep
from evoformer.compat.replay.recording import Recording
from evoformer.compat.replay.series import HastySeries, Series

_Result = TypeVar("_Result")

DEVICES = {"cuda"}  # a CPU never waits for its host
_MOST_PAIRS = 512**2  # past this, a block keeps a GPU busy without a graph
_MOST_RECORDINGS = 4  # of one class; uneven batches of samples need two
_MOST_KINDS = 16  # of call to a denoiser, before its arguments count as always changing
_MOST_REFUSALS = 3  # predictions in a row, after which a class is no longer recorded
# Of the GPU's free memory. The sampler takes back the first if it runs out. Nothing can take back
# the second, so it is no more than the allocator loses anyway.
_DENOISER_SHARE, _SMALL_SHARE = 1 / 2, 1 / 32
_BLOCK_TENSORS = 8  # what a block's graph holds, in copies of its inputs


class _Thread(threading.local):
    prediction: "Prediction | None" = None


_thread = _Thread()
_refusals: Counter[type] = Counter()
# While a graph is captured, no other thread may draw random numbers on that GPU.
_alone = threading.Lock()
_under_way: list["Prediction"] = []


def current() -> "Prediction | None":
    return _thread.prediction


@contextlib.contextmanager
def predicting() -> Iterator["Prediction"]:
    """Joins the prediction that is under way in this thread, if there is one."""
    if _thread.prediction:
        yield _thread.prediction
        return
    prediction = _thread.prediction = Prediction()
    with _alone:
        _under_way.append(prediction)
    try:
        yield prediction
    finally:
        _thread.prediction = None
        _under_way.remove(prediction)
        prediction.give_back()


class Prediction:
    def __init__(self) -> None:
        self.is_replaying = is_wanted()
        self.is_sampling = False  # for enough steps to repay a recording
        self._is_busy = self._has_graphs = False
        self._snapshots: dict[nn.Module, state.Snapshot] = {}
        self._structures: dict[Hashable, int] = {}
        self._steps: dict[Hashable, Series] = {}
        self._blocks: dict[Hashable, Series] = {}
        self._recorded: Counter[type] = Counter()
        self._small_bytes = 0

    def step(self, call: Call, is_whole: bool = False) -> Any:
        """A call that a sampler repeats. Its weights and its other arguments are constants.

        A whole step draws its own noise, and no other code runs between two of its calls. Its
        replays may be unchecked, so only `loop` takes one.
        """
        work = call.run
        if self.is_sampling and self.is_plain(call):
            key = call.module, call.key()
            is_unchanged = is_whole and key in self._steps
            snapshot = self._snapshots[call.module] if is_unchanged else self.snapshot(call.module)
            if key in self._steps or len(self._steps) < _MOST_KINDS:
                kind = HastySeries if is_whole else Series
                work = partial(self._run, self._steps, key, call, snapshot, "steps", kind)
            else:
                self._say(call.module, Refused("its arguments change on each step"))
        return self.with_memory(work, call.inputs[0].device if is_whole else None)

    def unchecked(self) -> HastySeries | None:
        """The series whose last replays have not been checked yet."""
        hasty = (series for series in self._steps.values() if isinstance(series, HastySeries))
        return next((series for series in hasty if series.unchecked), None)

    def settle(self, series: HastySeries, call: Call) -> Any:
        """As the series does. `call` is any of its own."""
        count = series.unchecked
        with self._busy():
            result = self.with_memory(series.settle, call.inputs[0].device)
        if result is None:
            self._count(call.module, "steps", count)
        return result

    def block(self, call: Call) -> Any:
        """Blocks of one structure share a recording, of which their weights are inputs."""
        if (
            not self.is_plain(call)
            or max(math.prod(t.shape[:-1]) for t in call.inputs) > _MOST_PAIRS
        ):
            return call.run()
        snapshot = self.snapshot(call.module)
        if snapshot.number is None:
            structure = snapshot.read_structure(), snapshot.obstacle
            snapshot.number = self._structures.setdefault(structure, len(self._structures))
        key = snapshot.number, call.key()
        return self._run(self._blocks, key, call, snapshot, "blocks", Series)

    def is_plain(self, call: Call) -> bool:
        """Whether it is a prediction's call on a GPU, which nothing else is watching."""
        if self._is_busy or not (self.is_replaying and call.inputs):
            return False
        device = call.inputs[0].device
        if device.type not in DEVICES or torch.is_grad_enabled() or call.module.training:
            return False
        return (
            all(type(t) is Tensor and t.device == device and t.numel() for t in call.inputs)
            and not (torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())
            and not (torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)
            and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        )

    def snapshot(self, module: nn.Module) -> state.Snapshot:
        found = self._snapshots.get(module)
        if not (found and found.holds()):
            found = self._snapshots[module] = state.Snapshot(module)
            # What was recorded of it holds the weights that it had.
            self._forget_steps(lambda key, series: key[0] is module and bool(series.recording))
        return found

    def with_memory(
        self, work: Callable[[], _Result], draws_on: torch.device | None = None
    ) -> _Result:
        """For work that can be done twice. If it runs out of memory, it gets what we hold."""
        drawn = draws_on and state.generators(draws_on)
        try:
            return work()
        except torch.cuda.OutOfMemoryError:
            if not self.free_memory():
                raise
        if drawn and draws_on:
            state.set_generators(drawn, draws_on)
        return work()

    def free_memory(self) -> bool:
        """Whether there was any."""
        holders = [s for s in (*self._steps.values(), *self._blocks.values()) if s.recording]
        for series in holders:
            series.refuse(ShortOfMemory())
        return bool(holders)

    def take_a_little(self, size: int, device: torch.device) -> bool:
        """Whether so many more bytes can be kept with no risk to the prediction."""
        if device.type == "cuda":
            if self._small_bytes + size > _SMALL_SHARE * capture.available_memory(device):
                return False
            self._small_bytes += size
        return True

    def give_a_little(self, size: int) -> None:
        self._small_bytes = max(self._small_bytes - size, 0)

    def note_write(self, address: int) -> None:
        self._forget_steps(lambda _, s: s.recording is not None and address in s.recording.reads)

    def end_sampling(self) -> None:
        self.is_sampling = False
        self._steps.clear()
        self._recorded.clear()

    def give_back(self) -> None:
        """torch would keep a graph's memory, where no other tensor can use it."""
        for kept in self._steps, self._blocks, self._snapshots:
            kept.clear()
        if self._has_graphs and not _under_way:
            torch.cuda.empty_cache()

    def _forget_steps(self, is_stale: Callable[[Any, Series], bool]) -> None:
        for key in [key for key, series in self._steps.items() if is_stale(key, series)]:
            del self._steps[key]

    def _run(
        self,
        known: dict[Hashable, Series],
        key: Hashable,
        call: Call,
        snapshot: state.Snapshot,
        counted: str,
        kind: type[Series],
    ) -> Any:
        is_block = known is self._blocks
        weights = snapshot.weights if is_block else ()
        if snapshot.obstacle:
            self._say(call.module, Refused(snapshot.obstacle))
            return call.run()
        if _refusals[type(call.module)] >= _MOST_REFUSALS:
            return call.run()
        if key not in known:
            known[key] = kind(partial(self._record, is_block), partial(self._refuse, call.module))
        with self._busy():
            result, is_replayed = known[key].run(call, snapshot, weights)
        if is_replayed:
            self._count(call.module, counted)
        return result

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """So that a block inside a call is part of its recording."""
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def _count(self, module: nn.Module, counted: str, replays: int = 1) -> None:
        _refusals[type(module)] = 0
        _usage.replayed[counted] += replays

    def _record(
        self, is_block: bool, call: Call, weights: Sequence[Tensor], keep: Keep | None
    ) -> Recording:
        kind, device = type(call.module), call.inputs[0].device
        if not routing.HAS_CUSTOM_OPS:
            raise Refused("that needs torch 2.4 or later")
        if device.type == "cuda" and not capture.has_native_allocator():
            raise Refused("that needs torch's own allocator of GPU memory")
        self._recorded[kind] += 1
        if self._recorded[kind] > _MOST_RECORDINGS:
            raise Refused("its weights or its arguments keep changing")
        size = _BLOCK_TENSORS * sum(t.nbytes for t in call.inputs) + sum(w.nbytes for w in weights)
        if is_block and not self.take_a_little(size, device):
            raise ShortOfMemory
        with _alone, collector.paused():
            if len(_under_way) > 1:
                raise RefusedForNow("another thread is predicting")
            if device.type != "cuda":
                return Recording(call, weights, 2**62, keep)
            self._has_graphs = True
            with torch.cuda.device(device):
                room = int(_DENOISER_SHARE * capture.available_memory(device))
                recording = Recording(call, weights, room, keep)
                recording.capture()
            return recording

    def _refuse(self, module: nn.Module, refusal: Refused) -> None:
        _refusals[type(module)] += not isinstance(refusal, RefusedForNow)
        self._say(module, refusal)

    def _say(self, module: nn.Module, refusal: Refused) -> None:
        kind = type(module)
        name = f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"
        say_once(f"ran {name} as it is, with no replay: {refusal}")
