"""A model's diffusion transformer as one call of ours, for prediction from a float32 stream."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evoformer._ops import passes
from evoformer._ops.diffusion_transformer import OP, WEIGHTS, abi
from evoformer._torch import arguments, dispatch, precision, programs, routing
from evoformer.compat.models import fused, settings
from evoformer.compat.models.replacement import BATCH, Draw, PastLimits, Unserved
from evoformer.compat.replay.recorder import as_one_step

Options = tuple[float, int, bool, bool, bool]
SAMPLES = 3  # in an example
WINDOW = abi.WINDOW

# One call takes so many layers, and so many values of their biases. Without a replay, that bounds
# the memory of what is prepared.
_MOST_LAYERS, _MOST_BIAS = 6, 2**28

_Weights = dict[str, list[Tensor]]  # each layer's, by the op's name
# The axes that follow the batch's and the samples'.
_RANKS = {"pair": 3, "mask": 2, "keys": 2, "update_mask": 1}


class Stack(NamedTuple):
    layers: list[dict[str, Any]]  # each has its norms and linears by the op's names
    heads: int
    is_chained: bool = False
    is_fast: bool = False
    is_parallel: bool = False

    def options(self, x: Tensor) -> Options:
        # OpenFold3 samples under an autocast to float32, which asks for nothing narrower.
        is_fast = self.is_fast or precision.product_dtype(x).itemsize == 2
        eps = self.layers[0]["attention_norm"].eps
        return eps, self.heads, self.is_chained, is_fast, self.is_parallel


def conditioned(name: str, x_norm: Any, norm: Any, scale: Any, shift: Any) -> dict[str, Any]:
    parts = {"x_norm": x_norm, "norm": norm, "scale": scale, "shift": shift}
    return {f"{name}_{part}": layer for part, layer in parts.items()}


def after_norm(norm: Any, linear: Any) -> Any:
    """The pair's projection with the gain of any norm before it. The softmax cancels its offset."""
    return linear if norm is None else fused.Linear(linear.weight * norm.weight, linear.bias)


def standardised(pair: Tensor, norm: Any) -> Tensor:
    """Once, where it has been expanded for the samples."""
    pair = pair[(*(slice(None if step else 1) for step in pair.stride()[:-3]), ...)]
    return torch.nn.functional.layer_norm(pair.float(), pair.shape[-1:], eps=norm.eps)


def check(stack: Stack, has_windows: bool) -> None:
    if not stack.layers:
        raise Unserved("it has no layers")
    norms = [part for layer in stack.layers for name, part in layer.items() if "_norm" in name]
    settings.expect_norms(*norms)
    shapes = [{n: w[0].shape for n, w in _weights_of([layer]).items()} for layer in stack.layers]
    if any(others != shapes[0] for others in shapes):
        raise Unserved("its layers differ")
    if strange := sorted(shapes[0].keys() - WEIGHTS.keys()):
        raise Unserved(f"it has a {strange[0]}, where we take none")

    (channels, condition), depth = shapes[0]["attention_scale_weight"], len(shapes)
    pair = shapes[0]["pair_weight"][1] if "pair_weight" in shapes[0] else depth * stack.heads
    sizes = {name: (depth, *shape) for name, shape in shapes[0].items()}
    sizes |= {"x": (1, 1, 1, channels), "pair": (1, 1, 1, pair)}
    sizes["atom_condition" if has_windows else "condition"] = 1, 1, 1, condition
    given = {name: torch.empty(s, dtype=torch.float32, device="meta") for name, s in sizes.items()}
    if has_windows:
        given["keys"] = torch.empty(1, 1, 1, dtype=torch.int32, device="meta")
    try:
        arguments.check(OP, list(map(given.get, OP.inputs)), stack.options(given["x"]))
    except (TypeError, ValueError) as refusal:
        raise PastLimits(str(refusal).partition(". ")[0].rstrip("."), False) from None


def fits(stack: Any, x: Tensor, *others: object) -> bool:
    """Training keeps the model's own code, around our attention."""
    if stack.training or torch.is_grad_enabled() or x.dim() < 2 or x.dtype != torch.float32:
        return False
    is_float32 = next(stack.parameters()).dtype == torch.float32
    return is_float32 and all(isinstance(t, Tensor) and t.dtype != torch.float64 for t in others)


def run(
    stack: Stack, x: Tensor, condition: Tensor, pair: Tensor, **others: Tensor | None
) -> Tensor:
    """Each broadcasts to x's leading axes, of which the last may be the samples'.

    The others are the op's `mask`, `keys` and `update_mask`.
    """
    *leading, _, _ = x.shape
    given = {name: t for name, t in {"pair": pair, **others}.items() if t is not None}
    is_shared = all(t.dim() == _RANKS[n] or t.shape[-1 - _RANKS[n]] == 1 for n, t in given.items())
    samples = leading[-1] if leading and is_shared else 1

    def by_sample(tensor: Tensor, rank: int) -> Tensor:
        last = tensor.shape[tensor.dim() - rank :]
        return tensor.expand(*leading, *last).reshape(-1, samples, *last)

    inputs = {name: by_sample(tensor, _RANKS[name])[:, 0] for name, tensor in given.items()}
    inputs |= {name: inputs[name].float() for name in ("mask", "update_mask") if name in inputs}
    inputs["x"] = by_sample(x, 2)
    inputs["atom_condition" if "keys" in inputs else "condition"] = by_sample(condition.float(), 2)
    options, pair = stack.options(x), inputs["pair"]
    values = pair.shape[:-1].numel() * stack.heads  # of one layer's bias
    step = max(min(_MOST_LAYERS, _MOST_BIAS // max(values, 1)), 1)
    for first in range(0, len(stack.layers), step):
        layers = stack.layers[first : first + step]
        if "pair" not in layers[0]:
            inputs["pair"] = pair[..., first * stack.heads : (first + len(layers)) * stack.heads]
        inputs["x"] = _run_layers(_weights_of(layers), inputs, options)
    return inputs["x"].view(x.shape)


def _run_layers(weights: _Weights, inputs: dict[str, Tensor], options: Options) -> Any:
    constants = {name: inputs[name] for name in OP.constants if name in inputs}
    changing = [inputs.get(name) for name in OP.inputs if name not in OP.constants]
    forms = {n: (t.shape, t.dtype, t.device) for n, t in inputs.items() if n not in constants}
    if (prepared := _prepare(constants, weights, forms, options)) is not None:
        return _predict(changing, prepared, options)
    tensors = inputs | _stacked(weights)
    return dispatch.call(OP, [tensors.get(name) for name in OP.inputs], options)


def example(draw: Draw, channels: int, condition: int) -> tuple[Tensor, Tensor]:
    shape = BATCH, SAMPLES, draw.length
    return draw.tokens(*shape, channels), draw.tokens(*shape, condition)


def _weights_of(layers: Sequence[dict[str, Any]]) -> _Weights:
    found: _Weights = {}
    for layer in layers:
        tensors = fused.parameters(list(layer.values()))
        for index, name in enumerate(layer):
            for kind, tensor in ("weight", tensors[2 * index]), ("bias", tensors[2 * index + 1]):
                if tensor is not None:
                    found.setdefault(f"{name}_{kind}", []).append(tensor)
    return found


def _stacked(weights: _Weights) -> dict[str, Tensor]:
    return {name: torch.stack(layers) for name, layers in weights.items()}


@as_one_step
def _prepare(
    constants: dict[str, Tensor], weights: _Weights, forms: dict[str, Any], options: Options
) -> Any:
    """Apart, so that a replay does it once. None under a tracer, which records the op whole.

    Neither pass has all the inputs, so it checks the call, from the `forms` of the changing ones.
    """
    if routing.choose(OP.function, *constants.values()) != routing.BARE:
        return None
    given = constants | _stacked(weights)
    for name, (shape, dtype, device) in forms.items():
        given[name] = torch.empty((), dtype=dtype, device=device).expand(shape)
    arguments.check(OP, list(map(given.get, OP.inputs)), options)
    tensors = list(map(given.get, OP.constants))
    return programs.run(OP, passes.PREPARING, tensors, options, precision.allows_tf32())


@as_one_step
def _predict(changing: Sequence[Tensor | None], prepared: list[Tensor], options: Options) -> Any:
    tensors, allows_tf32 = [*changing, *prepared], precision.allows_tf32()
    return programs.run(OP, passes.PREPARED, tensors, options, allows_tf32, OP.function)[0]
