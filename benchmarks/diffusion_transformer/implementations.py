"""Each implementation, with what a replay would give it: its constants, and a CUDA graph."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.diffusion_transformer.cases import WINDOW, Inputs, Layer
from benchmarks.op import Contender
from evoformer.compat.models import diffusion
from evoformer.compat.replay import capture
from evoformer.compat.replay.recorder import Recorder

Conditioning = dict[str, Tensor]
_ALIGNMENT = 16  # of a bias's rows, or SDPA would pad them on each call


def _contender(step: Callable[[], Tensor], inputs: Inputs) -> Contender:
    if not inputs.x.is_cuda:
        return Contender(step, (), inputs.x, lambda out: out)
    with torch.no_grad():
        step()  # may compile
    graph, result = capture.captured(step, inputs.x.device)

    def forward(step: object = step) -> Tensor:  # which keeps alive what the graph reads
        graph.replay()
        return result

    return Contender(forward, (), inputs.x, lambda out: out)


def _evoformer(inputs: Inputs) -> Contender:
    """The recorder keeps what is prepared, and leaves the prepared passes on its tape."""
    case = inputs.case
    stack = diffusion.Stack(inputs.layers, case.heads, is_fast=case.is_fast)
    changing = [inputs.x] if case.has_windows else [inputs.x, inputs.condition]
    run = partial(diffusion.run, stack, inputs.x, inputs.condition, inputs.pair)
    tape = Recorder(changing, room=2**62).record(partial(run, mask=inputs.mask, keys=inputs.keys))
    storages = [tensor.untyped_storage() for tensor in changing]
    return _contender(lambda: tape.result.on(tape.run(storages)[tape.result.buffer]), inputs)


def _conditioning(layer: Layer, s: Tensor) -> Conditioning:
    found = {name: layer[name](s).sigmoid() for name in layer if name.endswith("_output")}
    for name in (name.removesuffix("_norm") for name in layer if name.endswith("_norm")):
        normed = layer[f"{name}_norm"](s)
        found[f"{name}_scale"] = layer[f"{name}_scale"](normed).sigmoid()
        found[f"{name}_shift"] = layer[f"{name}_shift"](normed)
    return found


def _layer(
    layer: Layer, x: Tensor, s: Tensor | Conditioning, bias: Tensor, keys: Tensor | None
) -> Tensor:
    """x is [S, N, C], and `bias` [windows, heads, queries, keys]."""
    given = _conditioning(layer, s) if isinstance(s, Tensor) else s
    windows, heads = bias.shape[:2]

    def conditioned(name: str, x: Tensor) -> Tensor:
        normed = functional.layer_norm(x, x.shape[-1:])
        return torch.addcmul(given[f"{name}_shift"], given[f"{name}_scale"], normed)

    def by_head(x: Tensor) -> Tensor:
        return x.view(len(x), windows, -1, heads, x.shape[2] // heads).transpose(2, 3).flatten(1, 2)

    y = conditioned("attention", x)
    others = conditioned("key", x) if "key_norm" in layer else y
    k, v = layer["k"](others), layer["v"](others)
    if keys is not None:
        k, v = k.index_select(1, keys), v.index_select(1, keys)
    attended = functional.scaled_dot_product_attention(
        by_head(layer["q"](y)), by_head(k), by_head(v), bias.flatten(0, 1)[None]
    )
    attended = attended.unflatten(1, (windows, heads)).transpose(2, 3).reshape(x.shape)
    update = layer["out"](attended * layer["gate"](y).sigmoid())
    x = torch.addcmul(x, given["attention_output"], update)

    y = conditioned("transition", x)
    hidden = functional.silu(layer["swish"](y)) * layer["up"](y)
    hidden = hidden * layer["factor"](y) if "factor" in layer else hidden
    return torch.addcmul(x, given["transition_output"], layer["down"](hidden))


def plain(inputs: Inputs, run_layer: Callable[..., Tensor] = _layer) -> Callable[[], Tensor]:
    """Does what is the same for every step, and gives the rest. Atoms must fill their windows."""
    case, dtype, s = inputs.case, inputs.dtype, inputs.condition[0]
    is_lowered = dtype != torch.float32
    autocast = partial(torch.autocast, s.device.type, dtype if is_lowered else None, is_lowered)
    keys = None if inputs.keys is None else inputs.keys.flatten().clamp(0, case.tokens - 1)

    def lowered(part: nn.Module) -> nn.Module:
        return copy.deepcopy(part).to(dtype) if is_lowered and type(part) is nn.Linear else part

    def staged(pair: Tensor) -> Tensor:
        by_window = pair.unflatten(0, (-1, WINDOW if case.has_windows else case.tokens))
        bias = (by_window.movedim(-1, 1) + inputs.mask[0, 0, :, None, None]).to(dtype)
        padded = functional.pad(bias, (0, -bias.shape[-1] % _ALIGNMENT)).contiguous()
        return padded[..., : bias.shape[-1]]

    layers = [{name: lowered(part) for name, part in layer.items()} for layer in inputs.layers]
    biases = list(map(staged, inputs.pair[0, 0].split(case.heads, -1)))
    with autocast():
        conditions = [_conditioning(layer, s) if case.has_windows else s for layer in layers]

    def step() -> Tensor:
        x = inputs.x[0]
        with autocast():
            for layer, condition, bias in zip(layers, conditions, biases, strict=True):
                x = run_layer(layer, x, condition, bias, keys)
        return x[None]

    return step


def _compiled(inputs: Inputs) -> Contender:
    """One layer is compiled, and serves them all."""
    torch.compiler.reset()  # past its limit of recompilations, torch would run it unfused
    return _contender(plain(inputs, torch.compile(_layer, dynamic=False, fullgraph=True)), inputs)


# The module that each one needs, and how to set it up.
IMPLEMENTATIONS: dict[str, tuple[str, Callable[[Inputs], Contender]]] = {
    "evoformer": ("evoformer", _evoformer),
    "sdpa": ("torch", lambda inputs: _contender(plain(inputs), inputs)),
    "compiled": ("triton", _compiled),
}
