"""A model's layer as one call of ours. Weights are read from its children on every call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evoformer._ops.attention.geometry import MAX_WIDTH
from evoformer._ops.layer.op import Layer
from evoformer._ops.layer_norm import OP as LAYER_NORM
from evoformer._ops.multiplication import OP as MULTIPLICATION
from evoformer._ops.self_attention import OP as SELF_ATTENTION
from evoformer._ops.tokenwise.abi import MAX_CHANNELS, VECTOR
from evoformer._ops.transition import OP as TRANSITION
from evoformer._torch.functions import layers
from evoformer._torch.functions.attention import attention
from evoformer._torch.precision import wide
from evoformer.compat.replay.recorder import as_one_step

# Below this, torch's layer norm takes less time than our launch does.
_SMALLEST_NORM = 2**22


class Linear(NamedTuple):
    """Stands for an nn.Linear that a model holds in pieces, or within a larger one."""

    weight: Tensor
    bias: Tensor | None = None


class Fused(NamedTuple):
    layer: Layer
    weights: tuple[Tensor | None, ...]
    eps: float
    is_transposed: bool = False
    masked_logit: float | None = None  # what attention adds for a masked key


def stacked(*linears: Any) -> Linear:
    found: Any = parameters(linears)
    return Linear(torch.cat(found[::2]), None if found[1] is None else torch.cat(found[1::2]))


def halves(linear: Any) -> list[Linear]:
    biases = (None, None) if linear.bias is None else linear.bias.chunk(2)
    return [Linear(weight, biases[i]) for i, weight in enumerate(linear.weight.chunk(2))]


def multiplication(
    norm_in: Any, p_in: Any, g_in: Any, norm_out: Any, p_out: Any, g_out: Any, is_incoming: bool
) -> Fused:
    weights = parameters([norm_in, p_in, g_in, norm_out, p_out, g_out])
    return Fused(MULTIPLICATION, weights, norm_in.eps, is_incoming)


def self_attention(
    norm: Any, projections: Sequence[Any], gate: Any, out: Any, is_ending: bool, inf: float
) -> Fused:
    """`projections` give q, k, v and the pair bias."""
    matrices = parameters(projections)[::2]
    weights = (*parameters([norm]), *matrices, *parameters([gate, out]))
    return Fused(SELF_ATTENTION, weights, norm.eps, is_ending, -inf)


def transition(norm: Any, up: Any, gate: Any, down: Any) -> Fused:
    return Fused(TRANSITION, parameters([norm, up, gate, down]), norm.eps)


@as_one_step
def update(fused: Fused, x: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    """`mask` has 1 for a real pair and 0 for padding. The options are layers.apply's."""
    if mask is not None and fused.masked_logit is not None:
        # Added, as the models do it, so that even padding gets the gradient that it had.
        mask = torch.rsub(mask.float(), fused.masked_logit, alpha=fused.masked_logit)
    options = {"is_transposed": fused.is_transposed, **options}
    return layers.apply(fused.layer, x, mask, fused.weights, fused.eps, **options)


def added(
    fused: Fused, x: Tensor, mask: Tensor | None = None, may_overwrite: bool = False, **options: Any
) -> Tensor:
    """x + update."""
    inplace = bool(may_overwrite) and not (torch.is_grad_enabled() or x.requires_grad)
    return update(fused, x, mask, residual=True, inplace=inplace, must_be_lean=False, **options)


def masked_update(fused: Fused, x: Tensor, mask: Tensor | None) -> Tensor:
    """A transition's update times a mask of its tokens, in the dtype that such a product has."""
    out = update(fused, x, update_mask=None if mask is None else mask.unsqueeze(-1))
    return out.to(torch.promote_types(out.dtype, x.dtype if mask is None else mask.dtype))


def shared_dropout(dropout: Any, x: Tensor) -> Tensor:
    """The mask that a dropout function draws once for all the rows of a pair tensor."""
    ones = x.new_ones((*x.shape[:-3], 1, *x.shape[-2:]), dtype=torch.float32)
    mask: Tensor = dropout(ones)
    return mask


def layer_norm(norm: Any, x: Tensor) -> Tensor:
    """In x's dtype, whatever autocast says."""
    return _normalise(x, parameters([norm]), norm.eps)


@as_one_step
def _normalise(x: Tensor, weights: Sequence[Tensor | None], eps: float) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return layers.apply(LAYER_NORM, x, None, weights, eps)


@as_one_step
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: Sequence[Tensor | None],
    width: int,
    in_float32: bool = False,
) -> Tensor:
    """For [*, L, H, D] and up to two biases, the mask first, which broadcast to [*, H, Lq, Lk].

    The logits are divided by the root of `width`.
    """
    mask, bias = [*biases, None, None][:2]
    scale = None if width == q.shape[-1] else width**-0.5
    if not in_float32:
        return _attend_centred(q, k, v, bias, mask, scale)
    with torch.autocast(q.device.type, enabled=False):
        return _attend_centred(q.float(), k.float(), v.float(), bias, mask, scale).to(v.dtype)


def _attend_centred(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, scale: float | None
) -> Tensor:
    """To train, the values' mean goes round attention, as in the layers' own kernels."""
    if not (
        torch.is_grad_enabled()
        and any(t is not None and t.requires_grad for t in (q, k, bias, mask))
    ):
        return attention(q[None], k[None], v[None], bias, mask, scale)[0]
    values = v.detach().to(wide(v.dtype))
    if mask is not None and mask.shape[-3:] == (1, 1, v.shape[-3]) and mask.dim() <= v.dim():
        shares = mask.detach().to(values.dtype).clamp(min=-1e4).softmax(-1).transpose(-3, -1)
        mean = (values * shares).sum(-3, keepdim=True)
    else:
        mean = values.mean(-3, keepdim=True)
    out = attention(q[None], k[None], (v - mean).to(v.dtype)[None], bias, mask, scale)[0]
    return out + mean.to(out.dtype)


def by_head(linear: Any, x: Tensor, heads: int) -> Tensor:
    projected: Tensor = linear(x).unflatten(-1, (heads, -1))
    return projected


def is_pair(x: Tensor, mask: object = None) -> bool:
    shape = x.shape
    return len(shape) >= 3 and shape[-3] == shape[-2] and is_mask_of(x, mask, 2)


def is_mask_of(x: Tensor, mask: object, least_rank: int = 0) -> bool:
    """Whether it has a value for each token of x, or broadcasts to that, and needs no gradient."""
    if not isinstance(mask, Tensor):
        return mask is None
    sizes, shape = mask.shape, x.shape
    if mask.requires_grad or not least_rank <= len(sizes) < len(shape):
        return False
    for axis in range(-len(sizes), 0):
        if sizes[axis] != 1 and sizes[axis] != shape[axis - 1]:
            return False
    return True


def is_worth_a_norm(x: Tensor) -> bool:
    channels = x.shape[-1]
    return x.numel() >= _SMALLEST_NORM and channels % VECTOR == 0 and channels <= MAX_CHANNELS


def is_worth_attending(q: Tensor, kv: Tensor, width: int) -> bool:
    """Not the atoms' short windows, each of which has a bias of its own."""
    return q.shape[:-1] == kv.shape[:-1] and width <= MAX_WIDTH


def parameters(modules: Sequence[Any]) -> tuple[Tensor | None, ...]:
    """The weight and the bias of each. nn.Module.__getattr__ would take most of a call's time."""
    found: list[Tensor | None] = []
    for module in modules:
        if module is None:
            found += None, None
        elif type(module) is Linear:
            found += module.weight, module.bias
        else:
            state = module.__dict__  # FSDP keeps them here
            held = state["_parameters"]
            found += (
                held["weight"] if "weight" in held and "weight" not in state else module.weight,
                held["bias"] if "bias" in held and "bias" not in state else module.bias,
            )
    return tuple(found)
