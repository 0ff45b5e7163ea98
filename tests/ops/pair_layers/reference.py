"""The right answer, and the rule for how near to it a result must be.

The truth is the plain layer in float64. A result may be twice as far from it as the same code is at
the case's precision. There it rounds where autocast on a GPU does: the operands and the result of
each product, and each elementwise step between them, but not the norms or the softmax.

On a few elements PyTorch's error can be small by luck, so it counts as no less than one rounding.
"""

import contextlib

import torch
from torch.nn import functional

from tests.ops.common import BF16, F16, F32, F64
from tests.ops.pair_layers.cases import ATTENDING, MULTIPLYING, Precision, ours, run

# The largest relative error of one rounding. float32 also sums in its own precision, and its
# exponential and reciprocal are approximate.
ROUNDING = {F16: 2**-11, BF16: 2**-8, F32: 2**-22}
TF32_ROUNDING = 2**-10


class _Plain:
    def __init__(self, case, weights, kink):
        self.kink = kink
        self.case, self.weights, self.dtype = case, weights, case.precision.products
        self.wide = torch.promote_types(self.dtype, F32)

    def norm(self, name, x):
        parameters = (self.weights.get(f"{name}_{kind}") for kind in ("weight", "bias"))
        weight, bias = (None if p is None else p.to(self.wide) for p in parameters)
        return functional.layer_norm(x.to(self.wide), x.shape[-1:], weight, bias, self.case.eps)

    def product(self, function, *operands):
        """Not on 16-bit tensors, which a CPU multiplies slowly or not at all."""
        return function(*(t.to(self.dtype).to(self.wide) for t in operands)).to(self.dtype)

    def linear(self, name, x):
        parameters = [self.weights[f"{name}_weight"], self.weights.get(f"{name}_bias")]
        return self.product(functional.linear, x, *(p for p in parameters if p is not None))

    def einsum(self, equation, a, b):
        return self.product(lambda a, b: torch.einsum(equation, a, b), a, b)

    def gated(self, value, name, y, activation=torch.sigmoid):
        return value * activation(self.linear(name, y).to(self.wide)).to(self.dtype)

    def multiply(self, x, mask):
        y = self.norm("norm_in", x)
        edges = self.gated(self.linear("p_in", y), "g_in", y)
        if mask is not None:
            edges = edges * mask[..., None].to(self.dtype)
        sides = "...ikc,...jkc" if self.case.layer == "outgoing" else "...kic,...kjc"
        product = self.einsum(f"{sides}->...ijc", *edges.chunk(2, -1))
        return self.gated(self.linear("p_out", self.norm("norm_out", product)), "g_out", y)

    def attend(self, x, mask):
        y = self.norm("norm", x)
        bias = self.linear("bias", y)
        q, k, v = (self.linear(name, y).unflatten(-1, (bias.shape[-1], -1)) for name in "qkv")
        logits = self.einsum("...nqhd,...nkhd->...nqkh", q, k).to(self.wide) * q.shape[-1] ** -0.5
        logits = logits + bias.unsqueeze(-4)
        if mask is not None:
            logits = logits.masked_fill(mask[..., :, None, :, None] == 0, -1e9)
        attended = self.einsum("...nqkh,...nkhd->...nqhd", logits.softmax(-2), v).flatten(-2)
        return self.linear("out", self.gated(attended, "gate", y))

    def transition(self, x):
        y = self.norm("norm", x)
        up = self.linear("up", y)
        if self.case.layer == "relu":
            return self.linear("down", up.to(self.wide).masked_fill(up <= self.kink, 0))
        return self.linear("down", self.gated(up, "gate", y, functional.silu))


def plain(case, x, weights, kink=0):
    """`kink` is where a ReLU opens."""
    layer, mask = _Plain(case, weights, kink), case.mask
    unhooked = torch.autocast(x.device.type, enabled=False)
    with unhooked if case.precision.autocast else contextlib.nullcontext():
        if case.layer in MULTIPLYING:
            update = layer.multiply(x, mask)
        elif case.layer == "ending":
            update = layer.attend(x.transpose(-3, -2), None if mask is None else mask.mT)
            update = update.transpose(-3, -2)
        elif case.layer in ATTENDING:
            update = layer.attend(x, mask)
        else:
            update = layer.transition(x)
    if case.update_mask is not None:
        update = (update * case.update_mask).to(update.dtype)
    return x + update if case.residual else update


def in_float64(case):
    weights = {name: weight.double() for name, weight in case.weights.items()}
    precision = Precision(F64, F64)
    return case.but(
        x=case.x.double(), weights=weights, dout=case.dout.double(), precision=precision
    )


def check(backend, case, call=ours, tf32=False):
    """Runs a case forward and backward, asserts the rule, and returns the results."""
    placed = case.to(backend.device)
    got = run(placed, call)
    assert_right(got, placed, tf32)
    return got


def assert_right(got, case, tf32=False):
    for name, (error, theirs, rounding) in errors_of(got, case, tf32).items():
        assert_at_most(name, error.norm(), 2 * torch.maximum(theirs.norm(), rounding.norm()))
        # One wrong token can hide in a norm. The largest errors vary more, so they get more room.
        allowed = 4 * torch.maximum(theirs.max(), rounding.max())
        assert_at_most(f"an element of {name}", error.max(), allowed)


def errors_of(got, case, tf32=False):
    """By name, and for each element: our error, PyTorch's, and one rounding."""
    truth, pytorch = run(in_float64(case), plain), run(case, plain)
    # The residual's own share would hide an error in the update's.
    passed_on = {"out": case.x, "dx": case.dout} if case.residual else {}
    errors = {}
    for name, result in got.items():
        assert (result.shape, result.dtype) == (pytorch[name].shape, pytorch[name].dtype), name
        size = truth[name] - passed_on.get(name, 0)
        parts = result - truth[name], pytorch[name] - truth[name], rounding_of(case, tf32) * size
        errors[name] = torch.stack(parts).abs()
    return errors


def rounding_of(case, tf32):
    return TF32_ROUNDING if tf32 else ROUNDING[case.precision.products]


def assert_at_most(name, error, allowed):
    assert error <= allowed, f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed"


def assert_prediction_matches(predicted, trained, case):
    """Attention centres its values only to train, and so rounds differently."""
    if case.layer in ATTENDING:
        assert_right({"out": predicted}, case)
    else:
        assert torch.equal(predicted, trained)


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []
