"""What a layer is made of: whether we know its parts, and a small copy to try it on."""

import copy
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from evoformer.compat.models.replacement import Draw

_TORCH_PARTS = frozenset(
    {
        *(nn.Linear, nn.LayerNorm, nn.Sigmoid, nn.SiLU, nn.ReLU),
        *(nn.Dropout, nn.Identity, nn.Sequential, nn.ModuleList),
    }
)
_PLAIN_TENSORS = (Tensor, nn.Parameter)
_SETTINGS = frozenset({bool, int, float, str, torch.dtype, FunctionType, BuiltinFunctionType})
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PARAMETERS = ("weight", "bias")


def fingerprint(layer: nn.Module, parts: Collection[str] | None) -> Hashable:
    """Layers with the same one compute the same function of their weights, and are judged once."""
    found: list[object] = [_has_global_hooks()]
    for path, module in ("", layer), *_parts_of(layer, parts):
        state, kind = vars(module), type(module)
        found += kind, kind.forward, bool(path) and _is_intercepted(state)
        found += [item for item in state.items() if type(item[1]) in _SETTINGS]
        for name, p in module._parameters.items():
            found.append(p is not None and (name, type(p), p.shape, p.dtype))
    return tuple(found)


def unknown_part(
    layer: nn.Module, parts: Collection[str] | None, known: Collection[str]
) -> str | None:
    """Why the parts' own code cannot be passed over. `known` names classes of the model's."""
    if _has_global_hooks():
        return "every module has a hook"
    package = _package(type(layer))
    for path, part in _parts_of(layer, parts):
        kind = type(part)
        is_own = _package(kind) in (package, "einops") and kind.__name__ in known
        if not (is_own or kind in _TORCH_PARTS):
            return f"its {path} is a {kind.__module__}.{kind.__name__}, which we do not know"
        if _is_intercepted(vars(part)):
            return f"its {path} has a hook, or a forward of its own"
        if getattr(part, "precision", None) is not None:
            return f"its {path} has a precision of its own"
        for weight in part._parameters.values():
            if weight is not None and not (
                type(weight) in _PLAIN_TENSORS and weight.is_floating_point()
            ):
                return f"its {path} has a {type(weight).__name__} of {weight.dtype}"
    return None


def twin(module: nn.Module, draw: Draw, device: torch.device, is_float32: bool) -> nn.Module:
    """A copy with no hooks, and with random weights, since zeros would hide any difference."""
    if type(module).__name__ == "FusedLayerNorm":  # Protenix's, which needs a GPU
        module = _as_torch_norm(module)
    made = copy.copy(module)
    state = vars(made)

    def placed(tensor: Tensor, like: Tensor) -> Tensor:
        is_widened = is_float32 and like.is_floating_point()
        return tensor.detach().to(device, torch.float32 if is_widened else like.dtype, copy=True)

    def drawn(name: str, like: Tensor) -> Tensor:
        values = draw.normal(*like.shape) * (like.shape[-1] ** -0.5 if like.dim() > 1 else 0.3)
        values += name == "weight" and like.dim() == 1
        # Rounded, so that twins of every precision have the same weights.
        return placed(values.bfloat16(), like).requires_grad_(is_float32)

    state.pop("forward", None)
    state.pop("_compiled_call_impl", None)
    state.update({name: OrderedDict() for name in _HOOKS})
    for name, value in state.items():
        if isinstance(value, Tensor):  # FSDP keeps weights so
            state[name] = drawn(name, value) if name in _PARAMETERS else placed(value, value)
    parameters, buffers = module._parameters.items(), module._buffers.items()
    state["_parameters"] = {n: None if p is None else drawn(n, p) for n, p in parameters}
    state["_buffers"] = {n: None if b is None else placed(b, b) for n, b in buffers}
    state["_modules"] = {
        name: None if child is None else twin(child, draw, device, is_float32)
        for name, child in module._modules.items()
    }
    return made


def _as_torch_norm(norm: Any) -> nn.Module:
    made = nn.LayerNorm(norm.normalized_shape, norm.eps, elementwise_affine=False)
    made._parameters.update(weight=norm.weight, bias=norm.bias)
    return made


def _parts_of(
    module: nn.Module, names: Collection[str] | None, prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module._modules.items():
        if child is not None and (names is None or name in names):
            yield prefix + name, child
            if child._modules:
                yield from _parts_of(child, None, f"{prefix}{name}.")


def _is_intercepted(state: dict[str, Any]) -> bool:
    return "forward" in state or any(map(state.get, _HOOKS))


def _has_global_hooks() -> bool:
    return any(getattr(torch_module, f"_global{name}", None) for name in _HOOKS)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
