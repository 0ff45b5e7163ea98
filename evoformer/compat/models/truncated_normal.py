"""SciPy's truncated normal, rounded to float32: the same bits, several times as fast.

SciPy draws a uniform number for each sample, and inverts the distribution by way of logarithms,
which far tails need. The plain formula agrees with that to about 2e-15, so both round to one
float32 unless a sample is all but halfway between two. SciPy itself computes those few.
"""

import functools
import importlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from evoformer.compat.models import checkpoints

# How far SciPy's sample may be from the plain formula's, before it is scaled.
MARGIN = 2.0**-44
_CHUNK = 2**13  # its arrays stay in the cache, and malloc reuses their pages
_TRIAL_SIZE = 2**12


class Float32Truncnorm:
    """Stands for `scipy.stats.truncnorm`, in code that rounds the samples to float32 at once."""

    def __init__(self, truncnorm: Any) -> None:
        self._truncnorm = truncnorm
        self._special = importlib.import_module("scipy.special")
        self.std = functools.cache(truncnorm.std)
        self._agrees = functools.cache(self._try)

    def rvs(self, a: float, b: float, loc: float, scale: float, size: int) -> Any:
        # At a scale of 0, SciPy draws nothing. Near float32's limits, NumPy's casts would warn.
        if not (loc == 0 and 1e-15 < scale < 1e15 and self._agrees(a, b)):
            return self._truncnorm.rvs(a=a, b=b, loc=loc, scale=scale, size=size)
        if checkpoints.is_loading():
            return self._skip(size)
        samples = np.empty(size, np.float32)
        places, quantiles = [], []
        for start in range(0, size, _CHUNK):
            low = samples[start : start + _CHUNK]
            uniform = self._truncnorm.random_state.uniform(size=len(low))
            estimate = self._invert(uniform, a, b)
            low[:] = (estimate - MARGIN) * scale
            (doubtful,) = (low != ((estimate + MARGIN) * scale).astype(np.float32)).nonzero()
            places += list(start + doubtful)
            quantiles += list(uniform[doubtful])
        if places:
            samples[places] = self._truncnorm.ppf(quantiles, a, b) * scale
        return samples

    def _skip(self, size: int) -> NDArray[np.float32]:
        for start in range(0, size, _CHUNK):
            self._truncnorm.random_state.random(min(_CHUNK, size - start))
        return np.broadcast_to(np.float32("nan"), size)

    def _invert(self, uniform: NDArray[np.float64], a: float, b: float) -> Any:
        below, within = self._special.ndtr(a), self._special.ndtr(b) - self._special.ndtr(a)
        # torch's erfinv is twice as fast as SciPy's ndtri.
        return torch.from_numpy(uniform * (2 * within) + (2 * below - 1)).erfinv_().numpy() * 2**0.5

    def _try(self, a: float, b: float) -> bool:
        """Whether this version of SciPy draws as we expect, and well within the margin."""
        theirs, ours = np.random.RandomState(0), np.random.RandomState(0)
        expected = self._truncnorm.rvs(a, b, size=_TRIAL_SIZE, random_state=theirs)
        found = self._invert(ours.uniform(size=_TRIAL_SIZE), a, b)
        return bool(abs(found - expected).max() < MARGIN / 8 and ours.uniform() == theirs.uniform())


@functools.cache
def _stand_in(truncnorm: Any) -> Float32Truncnorm:
    return Float32Truncnorm(truncnorm)


def stand_in_for(truncnorm: Any) -> Any:
    """Or `truncnorm` itself, if a program has patched what we would pass over."""
    methods = truncnorm.rvs, truncnorm.std, truncnorm.ppf
    homes = (getattr(method, "__globals__", {}).get("__name__", "") for method in methods)
    return _stand_in(truncnorm) if all(h.startswith("scipy.") for h in homes) else truncnorm
