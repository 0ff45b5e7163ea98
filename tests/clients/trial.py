"""Holds our forward to a layer's own on hard inputs, which is what makes its code known."""

import copy
import functools
import inspect
import itertools
from unittest import mock

import torch

from evoformer.compat.models import fused, verdict
from evoformer.compat.models.probe import Probe, Setting
from evoformer.compat.models.replacement import Draw

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
# Each is tried where the layer takes all of its names.
OPTIONS = [
    {},
    {"mask": None},
    {"transpose_bias": True},
    {"use_high_precision": True},
    {"use_flash_attn": True},
    {"_mask_trans": False},
    {"chunk_size": 8},
    {"chunk_size_tri_attn": 8},
    {"inplace_safe": True, "_add_with_inplace": True, "_inplace_chunk_size": 8},
    {"inplace_safe": True, "chunk_size": 8},
]
# Of the weights, the streams, the masks and autocast.
PRECISIONS = [
    *((F32, x, mask, low) for low in (BF16, F16) for x in (F32, low) for mask in (F32, low)),
    *((weights, BF16, mask, None) for weights in (F32, BF16) for mask in (F32, BF16)),
]


class Hard(Draw):
    """Off centre, with a large channel, and with rows and columns that are all padding."""

    def __init__(self, length):
        super().__init__()
        self.length = length

    def tokens(self, *shape):
        x = super().tokens(*shape)
        is_large = self.normal(*shape[:-1], 1) > 0
        offsets = 10 * self.normal(shape[-1]) + 300 * (torch.arange(shape[-1]) == 1)
        return torch.where(is_large, 30 * self.normal(*shape) + offsets, x)

    def pair_mask(self):
        mask = super().pair_mask()
        mask[-1, -3:] = mask[-1, :, -3:] = 0
        return mask


def faults(guard, layer):
    """What sets the two apart, in each kind of call."""
    if refusal := verdict.unserved_setting(guard.parts_of(layer), guard.replacement):
        yield refusal.reason
        return
    layer = copy.deepcopy(layer)
    for options, is_training in itertools.product(_options(guard), (False, True)):
        is_for_predicting = any("chunk" in name or "inplace" in name for name in options)
        if not (is_training and is_for_predicting):
            probe = _probe(guard, layer.train(is_training), Setting(tuple(options.items())), 37)
            compare = probe.difference_in_predicting if is_for_predicting else probe.difference
            if fault := compare(guard.run_ours):
                yield f"{fault}, with {options} and training={is_training}"
    if fault := _probe(guard, layer.eval(), Setting(), 131).difference_in_predicting(
        guard.run_ours
    ):
        yield f"{fault}, at 131 tokens"
    yield from precision_faults(guard, layer, torch.device("cpu"))


def precision_faults(guard, layer, device):
    """A call that the guard would pass on is no fault."""
    example = {guard.first: None} | guard.replacement.example(layer, Draw())
    flags = [o for o in _options(guard) if not o or any(name.startswith("use_") for name in o)]
    for options, (weights, x, mask, autocast) in itertools.product(flags, PRECISIONS):
        dtypes = tuple((n, mask if n.endswith(("mask", "visibility")) else x) for n in example)
        setting = Setting(tuple(options.items()), dtypes, device, autocast)
        probe = Probe(
            guard.replacement, copy.deepcopy(layer).eval().to(weights), setting,
            guard.run_theirs, guard.parts_of,
        )  # fmt: skip
        with (
            mock.patch.object(fused, "_SMALLEST_NORM", 0),
            torch.autocast(device.type, autocast, bool(autocast)),
        ):
            fits = guard.fits(*probe.twin(as_called=True))
        if fits and (fault := probe.difference_in_precision(guard.run_ours)):
            yield f"{fault}, with {options}, x {x}, masks {mask}, weights {weights}, {autocast=}"


def _options(guard):
    ours = inspect.signature(guard.replacement.forward).parameters
    needed = {name for name in ours if ours[name].default is inspect.Parameter.empty}
    for options in OPTIONS:
        absent = [name for name in options if options[name] is None]
        is_optional = all(guard.defaults.get(n) is None and n not in needed for n in absent)
        if options.keys() <= guard.defaults.keys() and is_optional:
            yield options


def _probe(guard, layer, setting, length):
    draws = functools.partial(Hard, length)
    return Probe(guard.replacement, layer, setting, guard.run_theirs, guard.parts_of, draws)
