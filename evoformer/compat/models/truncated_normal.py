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

# How far SciPy's sample may be from the plain formula's, before it is scaled.
MARGIN = 2.0**-44
_CHUNK = 2**13  # its arrays stay in the cache, and malloc reuses their pages
_TRIAL_SIZE = 2**12


class Skipped(Exception):
    """The generator has moved on, and there are no samples."""


class Float32Truncnorm:
    """Stands for `scipy.stats.truncnorm`, in code that rounds the samples to float32 at once."""

    def __init__(self, truncnorm: Any, is_skipping: bool) -> None:
        self._truncnorm, self._is_skipping = truncnorm, is_skipping
        self._special = importlib.import_module("scipy.special")
        self.std = functools.cache(truncnorm.std)
        self._agrees = functools.cache(self._try)

    def rvs(self, a: float, b: float, loc: float, scale: float, size: int) -> Any:
        # At a scale of 0, SciPy draws nothing. Near float32's limits, NumPy's casts would warn.
        if not (loc == 0 and 1e-15 < scale < 1e15 and self._agrees(a, b)):
            return self._truncnorm.rvs(a=a, b=b, loc=loc, scale=scale, size=size)
        if self._is_skipping:
            for start in range(0, size, _CHUNK):
                self._truncnorm.random_state.random(min(_CHUNK, size - start))
            raise Skipped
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
def _stand_in(truncnorm: Any, is_skipping: bool) -> Float32Truncnorm:
    return Float32Truncnorm(truncnorm, is_skipping)


def stand_in_for(truncnorm: Any, is_skipping: bool = False) -> Any:
    """Or `truncnorm` itself, if a program has patched what we would pass over."""
    methods = truncnorm.rvs, truncnorm.std, truncnorm.ppf
    homes = (getattr(method, "__globals__", {}).get("__name__", "") for method in methods)
    is_scipys = all(home.startswith("scipy.") for home in homes)
    return _stand_in(truncnorm, is_skipping) if is_scipys else truncnorm
