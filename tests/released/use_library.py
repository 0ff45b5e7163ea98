"""A program written against 0.1.0, which uses all that Python can reach of it.

Run it with EVOFORMER_REPLACE=deepspeed,cuequivariance, and evoformer/_startup on PYTHONPATH.
"""

import math

import torch
from torch.testing import assert_close

import evoformer
from evoformer import DS4Sci_EvoformerAttention, attention, errors, triangle_attention

torch.manual_seed(0)
ROWS, TOKENS, HEADS, WIDTH = 3, 20, 2, 16
Q, K, V, DOUT = torch.randn(4, 1, ROWS, TOKENS, HEADS, WIDTH)
BIAS = torch.randn(1, 1, HEADS, TOKENS, TOKENS)
LENGTHS = torch.tensor([20, 7, 1], dtype=torch.int32).view(1, ROWS, 1, 1, 1)
KEEP = torch.arange(TOKENS) < LENGTHS
MASK = ~KEEP * -1e9
HEADS_FIRST = [tensor.transpose(2, 3) for tensor in (Q, K, V)]


def logits(q, k, bias, mask, scale=WIDTH**-0.5):
    return torch.einsum("bnqhd,bnkhd->bnhqk", q, k) * scale + mask + bias


def plain(q, k, v, bias, mask, scale=WIDTH**-0.5):
    return torch.einsum("bnhqk,bnkhd->bnqhd", logits(q, k, bias, mask, scale).softmax(-1), v)


def with_gradients(function):
    inputs = [tensor.clone().requires_grad_() for tensor in (Q, K, V, BIAS, MASK)]
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, DOUT)]


def same(found, expected):
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind:
        return True
    return False


OUT, *GRADIENTS = EXPECTED = with_gradients(plain)
SCALED = plain(Q, K, V, BIAS, MASK, 0.5)


def use_attention():
    assert {"attention", "DS4Sci_EvoformerAttention", "triangle_attention"} <= {*evoformer.__all__}
    same(with_gradients(attention), EXPECTED)
    same(attention(Q, K, V), plain(Q, K, V, 0, 0))
    same(attention(Q, K, V, BIAS, KEEP, 0.5), SCALED)
    same(attention(q=Q, k=K, v=V, bias=BIAS, mask=MASK, scale=0.5), SCALED)
    for dtype in torch.float16, torch.bfloat16, torch.float64:
        out = attention(Q.to(dtype), K.to(dtype), V.to(dtype), BIAS, KEEP)
        assert_close(out, OUT.to(dtype), atol=0.1, rtol=0)


def use_deepspeeds_call():
    def call(q, k, v, bias, mask):
        return DS4Sci_EvoformerAttention(q, k, v, [mask, bias])

    same(with_gradients(call), EXPECTED)
    same(DS4Sci_EvoformerAttention(Q=Q, K=K, V=V, biases=[None, BIAS]), plain(Q, K, V, BIAS, 0))
    same(DS4Sci_EvoformerAttention(Q, K, V, []), plain(Q, K, V, 0, 0))


def use_cuequivariances_call():
    q, k, v = HEADS_FIRST
    scores = logits(Q, K, BIAS, MASK, 0.5)
    expected = SCALED.transpose(2, 3), scores.logsumexp(-1), scores.amax(-1)
    same(triangle_attention(q, k, v, BIAS, KEEP, 0.5, True), expected)
    named = {"q": q, "k": k, "v": v, "bias": BIAS, "scale": 0.5}
    same(triangle_attention(**named, mask=KEEP.float(), return_aux=True), expected)
    same(triangle_attention(**named, kv_lengths=LENGTHS), expected[0])
    same(triangle_attention(q[0], k[0], v[0], BIAS[0], KEEP[0]), OUT.transpose(2, 3))


def use_exceptions():
    assert raises(TypeError, attention, Q, K, None)
    assert raises(ValueError, attention, Q, K[..., :8], V)
    assert raises(ValueError, DS4Sci_EvoformerAttention, Q, K, V, [MASK, BIAS, BIAS])
    q = Q.clone().requires_grad_()

    def differentiate_twice():
        (dq,) = torch.autograd.grad(attention(q, K, V).square().sum(), q, create_graph=True)
        dq.sum().backward()

    assert raises(NotImplementedError, differentiate_twice)
    assert issubclass(errors.EvoformerError, RuntimeError)
    assert issubclass(errors.ArchListError, ValueError)
    for name in "ArchList", "Build", "Installation", "UnsupportedDevice", "Driver":
        assert issubclass(getattr(errors, f"{name}Error"), errors.EvoformerError)


def use_torch_ops():
    """Exported programs hold these calls. A later version may add arguments that have defaults."""
    operands = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask"
    schemas = {
        "attention": (
            f"{operands}, float? scale, bool heads_first, bool exact_maximum",
            "(Tensor, Tensor)",
        ),
        "attention_backward": (
            f"Tensor dout, {operands}, Tensor out, Tensor statistics, float? scale, "
            "bool heads_first, bool want_dbias, bool want_dmask",
            "Tensor[]",
        ),
    }
    ops = torch.ops.evoformer
    for name, (arguments, results) in schemas.items():
        schema = str(getattr(ops, name).default._schema)
        assert schema.startswith(f"evoformer::{name}({arguments}"), schema
        assert schema.endswith(f") -> {results}"), schema
    inputs = Q, K, V, BIAS, MASK
    out, statistics = ops.attention(*inputs, None, False, True)
    same(out, OUT)
    same(statistics.sum(-1) * math.log(2), logits(Q, K, BIAS, MASK).logsumexp(-1))
    same(ops.attention_backward(DOUT, *inputs, out, statistics, None, False, True, True), GRADIENTS)
    same(ops.attention(*HEADS_FIRST, BIAS, KEEP, 0.5, True, False)[0], SCALED.transpose(2, 3))


def use_replaced_deepspeed():
    from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention as replaced
    from deepspeed.ops.deepspeed4science.evoformer_attn import EvoformerFusedAttention
    from deepspeed.ops.op_builder import EvoformerAttnBuilder

    same(replaced(Q, K, V, [MASK, BIAS]), OUT)
    same(EvoformerFusedAttention.apply(Q, K, V, MASK, BIAS), OUT)
    assert EvoformerAttnBuilder().is_compatible()
    raw = EvoformerAttnBuilder().load()
    out, lse = torch.empty_like(Q), torch.empty(ROWS, HEADS, 32)
    raw.attention(Q, K, V, MASK, BIAS, out, lse)
    dq, dk, dv, dbias, dmask = map(torch.zeros_like, GRADIENTS)
    raw.attention_bwd(DOUT, Q, K, V, out, lse, lse.clone(), MASK, BIAS, dq, dk, dv, dmask, dbias)
    same([out, dq, dk, dv, dbias, dmask], EXPECTED)


def use_replaced_cuequivariance():
    import cuequivariance_torch as replaced
    from cuequivariance_torch.primitives.triangle import triangle_attention as primitive

    for function in replaced.triangle_attention, primitive:
        same(function(*HEADS_FIRST, BIAS, KEEP), OUT.transpose(2, 3))
    same(replaced.mask_to_kv_lengths(KEEP), LENGTHS)

    x, mask = torch.randn(1, 5, 5, 32), torch.rand(1, 5, 5).round()
    shapes = {"norm_in": [32], "p_in": [64, 32], "g_in": [64, 32], "norm_out": [32]}
    shapes |= {"p_out": [32, 32], "g_out": [32, 32]}
    weights = {f"{name}_weight": torch.randn(shape) / 4 for name, shape in shapes.items()}
    weights |= {f"{name}_bias": torch.randn(shape[0]) for name, shape in shapes.items()}

    def layer(name, x):
        weight, bias = weights[f"{name}_weight"], weights[f"{name}_bias"]
        if name.startswith("norm"):
            return torch.layer_norm(x, [32], weight, bias, 1e-3)
        return x @ weight.T + bias

    normal = layer("norm_in", x)
    edges = layer("p_in", normal) * layer("g_in", normal).sigmoid() * mask[..., None]
    for direction, product in ("outgoing", "bikc,bjkc->bijc"), ("incoming", "bkic,bkjc->bijc"):
        update = layer("norm_out", torch.einsum(product, *edges.chunk(2, -1)))
        found = replaced.triangle_multiplicative_update(
            x=x, direction=direction, mask=mask, eps=1e-3, precision=None, **weights
        )
        same(found, layer("p_out", update) * layer("g_out", normal).sigmoid())


use_attention()
use_deepspeeds_call()
use_cuequivariances_call()
use_exceptions()
if torch.__version__ >= "2.4":
    use_torch_ops()
use_replaced_deepspeed()
use_replaced_cuequivariance()
print("The library is as released.")
