"""Decides whether our forward may stand in for a layer's own, from what the layer is made of."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from evoformer.compat.models import known, structure
from evoformer.compat.models.replacement import PastLimits, Replacement, Unserved
from evoformer.compat.models.structure import Part
from evoformer.errors import EvoformerError

VARIABLE = "EVOFORMER_FORKS"

_TRY_THE_PROBE = f"Set {VARIABLE}=probe to replace it anyway if it passes a small trial"
_UNWRAP = (
    "Until hooks and wrappers are merged or removed, only the attention between them is served"
)
_PLAIN_TENSORS = (Tensor, nn.Parameter)


class Refusal(NamedTuple):
    reason: str
    # With None, nothing is said, since a user could do nothing. With "", the reason is enough.
    cure: str | None = None
    topic: str | None = None  # one line is said for each. By default it is the reason


class Verdict(NamedTuple):
    forward: Callable[..., Any] | None = None  # ours, if it is to run
    refusal: Refusal | None = None
    needs_probe: bool = False  # for each kind of call


def _probes_forks() -> bool:
    value = os.environ.get(VARIABLE, "")
    if value.strip().lower() not in ("", "probe"):
        raise EvoformerError(f"{VARIABLE} is {value!r}. Set it to probe, or leave it unset.")
    return bool(value.strip())


def judge(parts: list[Part], replacement: Replacement, sources: tuple[str, ...]) -> Verdict:
    layer, may_probe = parts[0], _probes_forks()
    kind, subclass = type(layer.module), None
    if kind.__module__ != replacement.module or kind.__name__ not in replacement.classes:
        subclass = f"{kind.__name__} is a subclass of {replacement.classes[0]} that we do not know"
    if subclass and replacement.is_block:
        return Verdict(refusal=Refusal(subclass))
    if any(row.code == p.code.digest and not row.is_served for p in parts for row in _rows(p)):
        return Verdict(refusal=Refusal("this version of it computes something else than ours"))

    forward, wrapped = replacement.forward, _wrapped_part(parts, sources)
    if wrapped:
        if replacement.around is None:
            cure = None if replacement.is_block else _UNWRAP
            return Verdict(refusal=Refusal(wrapped, cure, _UNWRAP))
        forward, parts = replacement.around, parts[:1]
    doubts = (_unknown(part, calls_every_child=bool(wrapped)) for part in parts)
    unknown = subclass or next(filter(None, doubts), None)
    if unknown and (wrapped or not may_probe):
        return Verdict(refusal=Refusal(unknown, "" if may_probe else _TRY_THE_PROBE))
    if not wrapped and (refusal := unserved_setting(parts, replacement)):
        return Verdict(refusal=refusal)
    return Verdict(forward, needs_probe=bool(unknown))


def unserved_setting(parts: list[Part], replacement: Replacement) -> Refusal | None:
    try:
        for part in parts[1:]:
            if getattr(part.module, "precision", None) is not None:
                raise Unserved(f"its {part.path} has a precision of its own")
        with torch.no_grad(), _disable_current_modes():
            replacement.check(parts[0].module)
    except PastLimits as error:
        is_said = error.is_pair_layer and not replacement.is_block
        cure = "Widths within the limits in docs/layers.md are served"
        return Refusal(str(error), cure if is_said else None)
    except Unserved as error:
        cure = "Give it the value that the model ships with to have the layer served"
        return Refusal(str(error), None if replacement.is_block else cure)
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        return Refusal("it lacks an attribute that we know it by", "")
    return None


def _rows(part: Part) -> list[known.Row]:
    return known.table().get(known.name_of(type(part.module)), [])


def _wrapped_part(parts: list[Part], sources: tuple[str, ...]) -> str | None:
    """Why the parts must be called, whatever their code says."""
    if len(parts) > 1 and structure.has_global_hooks():
        return "every module has a hook"
    for part in parts:
        kind = type(part.module)
        if part.path and not (_rows(part) or kind.__module__.startswith(sources)):
            return f"its {part.path} is a {known.name_of(kind)}, which we do not know"
        if part.path and part.is_intercepted:
            return f"its {part.path} has a hook, or a forward of its own"
        for weight in structure.weights_of(part.module):
            if not (type(weight) in _PLAIN_TENSORS and weight.is_floating_point()):
                holder = f"its {part.path}" if part.path else "it"
                return f"{holder} has a {type(weight).__name__} of {weight.dtype}"
    return None


def _unknown(part: Part, calls_every_child: bool) -> str | None:
    kind, state = type(part.module), vars(part.module)
    name = f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"
    rows = [row for row in _rows(part) if row.code == part.code.digest and row.is_served]
    if not rows:
        return f"the code of {name} is no version that we know"

    def differences(row: known.Row) -> list[str]:
        names = {n for n in {*row.holds, *part.holds} if row.holds.get(n) != part.holds.get(n)}
        if calls_every_child:
            names -= part.module._modules.keys() & row.holds.keys()
        # Hooks keep their own state on a layer, and frameworks put flags on every module.
        unread = names - row.holds.keys() - (part.code.names - {"forward"})
        names -= {n for n in unread if part.is_intercepted or type(state.get(n)) is bool}
        names -= unread & {"_compile_kwargs"}  # Lightning's note on all that torch.compile is given
        return sorted(names)

    nearest = min(map(differences, rows), key=len)
    if not nearest:
        return None
    if nearest[0] not in part.holds:
        return f"{name} lacks its {nearest[0]}"
    return f"{name} holds {nearest[0]}, a {part.holds[nearest[0]]} that we do not know"
