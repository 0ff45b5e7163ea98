"""What all the whole models have in common: random weights, and their commands' global settings."""

import abc
import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.predictions.chains import Features

MSA_ROWS = 1024
# The depths of a small model.
FEW_TRUNK_BLOCKS, FEW_BLOCKS = 6, 2

Method = tuple[Any, str]


class Predictor(abc.ABC):
    """A model, run as its own command runs it. A small one has the real widths, but few blocks."""

    # The command's defaults.
    passes: int
    samples: int
    matmul_precision: str
    uses_autocast: bool
    grad_mode: Any = torch.inference_mode

    def __init__(self, device: torch.device | str, is_small: bool) -> None:
        self.device, self.is_small = torch.device(device), is_small
        self.is_on_gpu = self.device.type == "cuda"
        self.model = self.make_model().eval()

    def features(
        self, tokens: int, seed: int, templates: int = 0, msa_rows: int = MSA_ROWS, **options: Any
    ) -> Features:
        """On the device. Seeds differ in every value that they can, and in no shape."""
        features = self.make_features(tokens, seed, templates, msa_rows, **options)
        return {name: t.contiguous().to(self.device, copy=True) for name, t in features.items()}

    def predict(
        self, features: Features, passes: int, steps: int, samples: int, **options: Any
    ) -> dict[str, Tensor]:
        """Gives `coordinates` as [samples, atoms, 3], `plddt`, `pae`, and `affinity` if any.

        The noise comes from the global generators: see `seed_everything`. On a CPU all is float32.
        """
        autocast = torch.autocast("cuda", torch.bfloat16, self.uses_autocast and self.is_on_gpu)
        with matmul_precision(self.matmul_precision), self.grad_mode(), autocast:
            # A copy, since models add features and delete them.
            return self.call_model(dict(features), passes, steps, samples, **options)

    def depth(self, full: int, small: int = FEW_BLOCKS) -> int:
        return min(small, full) if self.is_small else full

    def with_random_weights(self, model_class: Any, *positional: Any, **named: Any) -> nn.Module:
        """Made on the CPU and then moved, so a tensor that is no buffer stays where it would."""
        package = model_class.__module__.partition(".")[0]
        with (
            torch.random.fork_rng([]),
            matmul_precision(self.matmul_precision),  # Protenix sets it
            _without_slow_draws(package),
        ):
            torch.default_generator.manual_seed(0)
            model = model_class(*positional, **named).to(self.device)
        generator = torch.Generator(self.device).manual_seed(0)
        for parameter in model.parameters():
            values = parameter.detach()
            if values.dim() > 1:  # small enough for a deep stack to stay in range
                values.normal_(std=0.5 / values.shape[-1] ** 0.5, generator=generator)
            elif parameter.requires_grad:  # the others are constants, such as the edges of bins
                values += torch.empty_like(values).normal_(std=0.05, generator=generator)
        return model

    def parts(self) -> dict[str, list[Method]]:
        """The methods whose time is the `trunk`'s, and `diffusion`'s."""
        return {}

    @abc.abstractmethod
    def make_model(self) -> nn.Module: ...

    @abc.abstractmethod
    def make_features(self, tokens: int, seed: int, templates: int, msa_rows: int) -> Features: ...

    @abc.abstractmethod
    def call_model(
        self, features: Features, passes: int, steps: int, samples: int
    ) -> dict[str, Tensor]: ...


def seed_everything(seed: int) -> None:
    """Protenix draws from all three."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextlib.contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextlib.contextmanager
def _without_slow_draws(package: str) -> Iterator[None]:
    """These fill only matrices, each of which is drawn again on the device."""
    draws = [(nn.init, name) for name in ("kaiming_uniform_", "xavier_uniform_", "trunc_normal_")]
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package}.") and "trunc_normal_init_" in vars(module):
            draws.append((module, "trunc_normal_init_"))
    with contextlib.ExitStack() as stack:
        for owner, name in draws:
            stack.enter_context(mock.patch.object(owner, name, lambda weights, *_, **__: weights))
        yield
