"""The right answer, and the rule for how near to it a result must be.

The truth is plain attention in float64, differentiated by autograd. A result may be twice as far
from it as plain PyTorch is in the same dtype. On a few elements PyTorch's error can be zero by
luck, so the rule adds a floor: the first-order effect of rounding, once each, the values that any
fused kernel must round. Nothing in the floor comes from the result under test. Each row and head is
judged by itself, since one that is wrong can hide among larger ones.
"""

import math

import torch

from tests.ops.attention.cases import USUAL_GRADIENTS, run, via_attention
from tests.ops.common import BF16, F16, F32, F64

# From here down, float32 cannot tell x + logit from x, and "what float32 gives" is the contract.
ABSORBING = -5e8

# The relative error of one rounding. float32 also accumulates in its own precision, and its
# exponential is approximate, so it gets eight. A float64 bias is added in float32.
ROUNDING = {F16: 2**-11, BF16: 2**-8, F32: 2**-21, F64: 2**-21}
# Tensor cores truncate to TF32.
TF32_ROUNDING = 2**-10
UNDERFLOW = {F16: 2**-24, BF16: 2**-126, F32: 2**-126, F64: 2**-126}

# Errors that are each under one rounding sum to more than this many times their root sum of
# squares with a probability below 1e-10.
OUTLIER = 4

_ADDENDS = {"dbias", "dmask"}


def check(backend, case, call=via_attention, layouts=None, wanted=USUAL_GRADIENTS, tf32=False):
    """Runs a case forward and backward, asserts the rule, and returns the results on the CPU."""
    got = run(case.to(backend.device), call, layouts, wanted)
    assert_right(got, case, tf32)
    return {name: result.cpu() for name, result in got.items()}


def assert_right(got, case, tf32=False):
    # Processes that share a GPU wait for each other at every synchronisation.
    is_small = case.q.numel() // case.q.shape[-1] * case.k.shape[-3] < 2**18
    case = case.to("cpu" if is_small else got["out"].device)
    wanted = [name[1:] for name in got if name != "out"]
    truth = exact(case, wanted)
    pytorch = run(case, plain, wanted=wanted)
    floors = rounding_floors(case, truth, tf32)
    for name, result in got.items():
        like = case.q if name == "out" else getattr(case, name[1:])
        assert (result.shape, result.dtype) == (like.shape, like.dtype), name
        error = (result.to(like.device) - truth[name]).abs()
        theirs, floor = (pytorch[name] - truth[name]).abs(), floors[name]
        within = (-2, -1)[max(2 - result.dim(), 0) :] if name in _ADDENDS else (-3, -1)
        allowed = 2 * theirs.amax(within, keepdim=True) + OUTLIER * floor
        assert allowed.isfinite().all(), f"the reference for {name} is not finite"
        _assert_within(name, error, allowed)
        for axes in (within, tuple(range(result.dim()))):
            error_norm, their_norm, floor_norm = (
                t.square().sum(axes).sqrt() for t in (error, theirs, floor)
            )
            allowed = 2 * their_norm + floor_norm + OUTLIER * floor.amax(axes)
            _assert_within(f"the L2 norm of {name} over axes {axes}", error_norm, allowed)


def assert_right_statistics(log_sum_exp, maximum, case, tf32=False):
    """For what `return_aux` adds."""
    wide = _widened(case.to("cpu"))
    logits = logits_of(wide.q, wide.k, wide.bias, wide.mask, case.scale)
    of_logits = OUTLIER * (_logit_floors(wide, tf32) + ROUNDING[F32] * logits.abs())
    allowed = of_logits.where(logits >= logits.amax(-1, keepdim=True) - 30, 0).amax(-1)
    # The sum may be of weights that were rounded as the second product takes them.
    of_sum = OUTLIER * (TF32_ROUNDING if tf32 else ROUNDING[case.q.dtype])
    for name, result, truth, room in [
        ("the maximum", maximum, logits.amax(-1), allowed),
        ("the log-sum-exp", log_sum_exp, logits.logsumexp(-1), allowed + of_sum),
    ]:
        if wide.mask is not None and wide.mask.dtype == torch.int32:
            has_no_keys = wide.mask[..., 0] <= 0
            truth, room = truth.masked_fill(has_no_keys, 0), room.masked_fill(has_no_keys, 0)
        assert (result.shape, result.dtype) == (truth.shape, F32), name
        _assert_within(name, (result.cpu() - truth).abs(), room)


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def exact(case, wanted=USUAL_GRADIENTS):
    return run(_widened(case), plain, wanted=wanted)


def plain(q, k, v, bias, mask, scale, softmax_dtype=F32):
    """Unfused attention in q's dtype. As under autocast, the softmax has at least float32."""
    weights = _softmax(logits_of(q, k, bias, mask, scale, softmax_dtype))
    return _product(weights.to(q.dtype), v.transpose(-2, -3)).transpose(-2, -3)


def logits_of(q, k, bias, mask, scale, softmax_dtype=F32):
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    logits = _product(q.transpose(-2, -3), k.movedim(-3, -1))
    logits = logits.to(torch.promote_types(q.dtype, softmax_dtype)) * scale
    addends = [t.to(logits.dtype) for t in (mask, bias) if t is not None and t.is_floating_point()]
    logits = sum(addends, logits)
    if addends and logits.dtype == F64:
        level = sum(t.detach().where(t <= ABSORBING, 0) for t in addends)
        is_absorbed = (level < 0) & logits.isfinite()
        logits = logits + (level - logits.detach()).where(is_absorbed, 0)
    if mask is not None and mask.dtype == torch.bool:
        logits = logits.masked_fill(~mask, -1e9)
    if mask is not None and mask.dtype == torch.int32:  # each row's length
        logits = logits.masked_fill(torch.arange(k.shape[-3], device=k.device) >= mask, -1e9)
        logits = logits.masked_fill(mask <= 0, -math.inf)
    return logits


def rounding_floors(case, truth, tf32):
    """For each element of each result, the root sum of squares of its rounding errors."""
    dtype, wide = case.q.dtype, _widened(case)
    rounding = TF32_ROUNDING if tf32 else ROUNDING[dtype]
    scale = _scale_size(case)
    q, k, v, dout, out = (
        t.transpose(-2, -3) for t in (wide.q, wide.k, wide.v, wide.dout, truth["out"])
    )
    weights = _softmax(logits_of(wide.q, wide.k, wide.bias, wide.mask, case.scale))
    of_weights = weights * (rounding + _logit_floors(wide, tf32))
    of_total = of_weights.norm(dim=-1, keepdim=True)
    of_weights += weights * of_total + UNDERFLOW[dtype]
    of_out = _through(of_weights, v) + (rounding + of_total) * out.abs()

    # Delta comes from the rounded output, so all of a query's keys share its error.
    delta = (dout * out).sum(-1, keepdim=True)
    of_delta = (dout * of_out).norm(dim=-1, keepdim=True)
    of_dlogits = of_weights * (dout @ v.mT - delta).abs() + UNDERFLOW[dtype]
    of_dlogits += weights * (_product_floors(dout, v, tf32) + of_delta)
    floors = {
        "out": of_out,
        "dq": scale * (_through(of_dlogits, k) + of_delta * (weights @ k).abs()),
        "dk": scale * _through(of_dlogits.mT, q),
        "dv": _through(of_weights.mT, dout),
    }
    floors = {name: floor.transpose(-2, -3) for name, floor in floors.items()}
    for name in truth.keys() & _ADDENDS:
        shape = truth[name].shape
        terms = of_dlogits if shape and shape[-1] > 1 else of_dlogits.sum(-1, keepdim=True)
        floors[name] = terms.square().sum_to_size(shape).sqrt()
    for name, result in truth.items():
        stored = dtype if name == "out" else getattr(case, name[1:]).dtype
        last = max(rounding, ROUNDING[stored]) * result.abs() + UNDERFLOW[stored]
        floors[name] = floors[name] + last
    return floors


def _through(errors, factors):
    return (errors.square() @ factors.square()).sqrt()


def _product_floors(left, right, tf32):
    rounding = TF32_ROUNDING if tf32 else ROUNDING[F32]
    return rounding * (_through(left, right.mT) + (left @ right.mT).abs())


def _logit_floors(wide, tf32):
    q, k = wide.q.transpose(-2, -3), wide.k.transpose(-2, -3)
    floors = _scale_size(wide) * _product_floors(q, k, tf32)
    for addend in (wide.mask, wide.bias):
        if addend is not None and addend.is_floating_point():
            floors += ROUNDING[F32] * addend.abs().where(addend > ABSORBING, 0)
    return floors


def _scale_size(case):
    return abs(case.q.shape[-1] ** -0.5 if case.scale is None else case.scale)


def _widened(case):
    return case.but(**{n: t.double() for n, t in case.tensors().items() if t.is_floating_point()})


def _softmax(logits):
    if logits.dtype == F16 and not logits.is_cuda:  # torch 2.1 has none
        return _softmax(logits.float()).half()
    is_empty = (logits == -math.inf).all(-1, keepdim=True)
    return logits.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)


def _product(left, right):
    if left.is_cuda or left.dtype in (F32, F64):
        return left @ right
    # What a GPU does. Many CPUs have no fast 16-bit product, and old torch has none.
    return (left.float() @ right.float()).to(left.dtype)


def _assert_within(name, error, allowed):
    where = (~(error <= allowed)).nonzero()
    if len(where):
        first = tuple(where[0].tolist())
        raise AssertionError(
            f"{name}: {len(where)} of {list(error.shape)} are wrong, within "
            f"{where.amin(0).tolist()} to {where.amax(0).tolist()}. At {list(first)} the error is "
            f"{error[first]:.3g}, and {allowed[first]:.3g} is allowed"
        )
