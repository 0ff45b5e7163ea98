"""The pieces of the layers' formulas, in the functions of a namespace such as torch."""

from collections.abc import Mapping
from typing import Any


def norm(xp: Any, weights: Mapping[str, Any], name: str, x: Any, eps: float) -> Any:
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    y = centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + eps)
    return y * weights.get(f"{name}_weight", 1) + weights.get(f"{name}_bias", 0)


def linear(weights: Mapping[str, Any], name: str, x: Any) -> Any:
    return x @ weights[f"{name}_weight"].T + weights.get(f"{name}_bias", 0)


def sigmoid(xp: Any, x: Any) -> Any:
    return (1 + xp.tanh(x / 2)) / 2
