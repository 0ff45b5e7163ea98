"""torch.compile, torch.export and the other tracers."""

import io

import pytest
import torch

import evoformer
from tests.ops.attention.cases import (
    INPUTS,
    Case,
    arrange,
    draw,
    run,
    via_attention,
    via_deepspeed,
    via_triangle,
)
from tests.ops.attention.reference import assert_right, check
from tests.ops.common import BF16, F32

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs torch 2.4"),
]


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def _register_the_ops():
    """Naming a function does that, and any of these tests may be a process's first."""
    assert evoformer.attention


class Layer(torch.nn.Module):
    def __init__(self, call=via_attention):
        super().__init__()
        self.call = call

    def forward(self, q, k, v, bias, mask):
        return self.call(q, k, v, bias, mask, None)


def _inputs(case):
    return tuple(getattr(case, name) for name in INPUTS)


def _export(layer, example, strict):
    rows, length = torch.export.Dim("rows", min=2), torch.export.Dim("length", min=2)
    operand = {1: rows, 2: length}
    shapes = (operand, operand, operand, {3: length, 4: length}, {1: rows, 4: length})
    return torch.export.export(layer, _inputs(example), dynamic_shapes=shapes, strict=strict)


def test_the_schemas_are_those_that_saved_programs_hold():
    operands = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask"
    assert str(torch.ops.evoformer.attention.default._schema) == (
        f"evoformer::attention({operands}, float? scale, bool heads_first, bool exact_maximum) "
        "-> (Tensor, Tensor)"
    )
    assert str(torch.ops.evoformer.attention_backward.default._schema) == (
        f"evoformer::attention_backward(Tensor dout, {operands}, Tensor out, Tensor statistics, "
        "float? scale, bool heads_first, bool want_dbias, bool want_dmask) -> Tensor[]"
    )


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("biases", ["both", "bool mask", "none"])
def test_opcheck(one_family, deterministic, heads_first, biases):
    case = draw(2, 9, 2, 16, F32, mask="bool" if biases == "bool mask" else "-1e4")
    case = case.but(bias=arrange(case.bias, "heads last")).to(one_family.device)
    q, k, v, bias, mask = (t.requires_grad_(t.is_floating_point()) for t in _inputs(case))
    if heads_first:
        q, k, v = (t.detach().transpose(2, 3).requires_grad_() for t in (q, k, v))
    if biases == "none":
        bias = mask = None
    arguments = (q, k, v, bias, mask, None, heads_first, False)
    verdicts = torch.library.opcheck(torch.ops.evoformer.attention.default, arguments)
    assert set(verdicts.values()) == {"SUCCESS"}


def test_opcheck_of_the_backward_op(one_family, deterministic):
    case = draw(2, 9, 2, 16, F32, batch=(2,)).to(one_family.device)
    inputs = _inputs(case.but(bias=case.bias[0], q=arrange(case.q, "heads first")))
    results = torch.ops.evoformer.attention(*inputs, 0.3, False, False)
    arguments = (case.dout, *inputs, *results, 0.3, False, True, True)
    verdicts = torch.library.opcheck(torch.ops.evoformer.attention_backward.default, arguments)
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.parametrize("call", [via_attention, via_deepspeed, via_triangle])
def test_one_graph_serves_every_shape(one_family, call):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, backend=counter, fullgraph=True, dynamic=True)
    mask = "bool" if call is via_triangle else "-1e9"
    for rows, length in [(3, 21), (5, 9), (4, 33)]:
        check(one_family, draw(rows, length, mask=mask), compiled, wanted=INPUTS)
    assert counter.frame_count == 1


def _with_a_changing_scale(case):
    return evoformer.attention(case.q, case.k, case.v, case.bias, case.mask, case.scale)


def _with_no_addends(case):
    return evoformer.DS4Sci_EvoformerAttention(case.q, case.k, case.v, [])


def _with_a_mask_over_queries(case):
    return evoformer.DS4Sci_EvoformerAttention(case.q, case.k, case.v, (-case.bias, case.bias))


def _with_an_expanded_mask(case):
    q, k, v = [t.transpose(-2, -3) for t in (case.q, case.k, case.v)]
    mask = (case.mask == 0).expand(-1, -1, q.shape[-3], q.shape[-2], -1)
    return evoformer.triangle_attention(q, k, v, case.bias, mask)


def _with_a_mask_of_ones_and_zeros(case):
    return via_triangle(case.q, case.k, case.v, case.bias, case.mask.exp(), None)


def _with_four_axes_lengths_and_statistics(case):
    q, k, v = [t[0].transpose(-2, -3) for t in (case.q, case.k, case.v)]
    lengths = (case.mask == 0).sum(-1, keepdim=True)
    return evoformer.triangle_attention(q, k, v, case.bias, None, 0.2, True, kv_lengths=lengths)


def _under_autocast(case):
    """Not for export, where torch 2.4 refuses any autocast block."""
    with torch.autocast("cpu", BF16):
        return evoformer.attention(case.q, case.k, case.v, case.bias, case.mask == 0)


# Between them, these take every branch that a tracer can see in the three functions.
BRANCHES = [
    _with_a_changing_scale,
    _with_no_addends,
    _with_a_mask_over_queries,
    _with_an_expanded_mask,
    _with_a_mask_of_ones_and_zeros,
    _with_four_axes_lengths_and_statistics,
]


@pytest.mark.parametrize("call", [*BRANCHES, _under_autocast])
def test_a_second_shape_compiles_with_no_graph_break(call):
    """By default the first shape is static, and the sizes that then change become symbols."""
    compiled = torch.compile(call, backend="eager", fullgraph=True)
    for case in (draw(dtype=F32).but(scale=0.5), draw(5, 9, 3, 16, F32).but(scale=0.25)):
        torch.testing.assert_close(compiled(case), call(case), rtol=0, atol=0)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("call", BRANCHES)
def test_every_branch_exports(call, strict):
    layer = Layer(lambda *arguments: call(Case(*arguments[:5], None, 0.5)))
    module = _export(layer, draw(dtype=F32), strict).module()
    inputs = _inputs(draw(4, 37, dtype=F32))
    torch.testing.assert_close(module(*inputs), layer(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["contiguous", "heads first"])
@pytest.mark.parametrize("batch", [(), (2,)], ids=["4-D", "5-D"])
def test_compiled_triangle_attention_has_the_strides_of_eager(one_family, layout, batch):
    case = draw(batch=batch).to(one_family.device)
    q, k, v = (arrange(t, layout).transpose(-2, -3) for t in (case.q, case.k, case.v))
    lengths = torch.tensor([21, 0, 5], device=q.device).view(3, 1, 1, 1)

    def call():
        return evoformer.triangle_attention(q, k, v, case.bias, None, 0.2, True, kv_lengths=lengths)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    for got, expected in zip(compiled(), call(), strict=True):
        assert torch.equal(got, expected) and got.stride()[1:] == expected.stride()[1:]


def test_inductor_with_transposed_inputs_under_autocast(fast_backend):
    def layer(q, k, v, bias, mask, scale):
        q, k, v = [t.float() for t in (q, k, v)]
        with torch.autocast(q.device.type, BF16):
            return -via_triangle(q, k, -v, bias, mask, scale)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for length in (21, 70):
        case = draw(3, length, mask="bool").but(scale=0.25)
        check(fast_backend, case, compiled, {"bias": "heads last", "k": "heads first"})


def test_a_compiled_mask_over_queries(one_family):
    case = draw()
    compiled = torch.compile(via_attention, backend="aot_eager", fullgraph=True)
    check(one_family, case.but(mask=case.bias.flip(-1)), compiled, wanted=INPUTS)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("call", [via_attention, via_deepspeed, via_triangle])
def test_export_with_dynamic_shapes(one_family, call, strict):
    mask = "bool" if call is via_triangle else "-1e9"
    program = _export(Layer(call), draw(mask=mask).to(one_family.device), strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    module = torch.export.load(file).module()
    check(one_family, draw(4, 37, mask=mask), lambda *arguments: module(*arguments[:5]))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
def test_tracers_that_run_real_tensors_record_the_op(one_family, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch no longer has torch.jit.trace")
    example = _inputs(draw().to(one_family.device))
    traced = torch.jit.trace(Layer(), example) if tracer == "jit" else make_fx(Layer())(*example)
    case = draw(seed=1).to(one_family.device)
    assert_right({"out": traced(*_inputs(case))}, case)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="needs torch 2.5")
def test_selective_checkpointing(one_family):
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    def keeping_attention():
        return create_selective_checkpoint_contexts([torch.ops.evoformer.attention.default])

    def call(*arguments):
        return checkpoint(
            via_attention, *arguments, use_reentrant=False, context_fn=keeping_attention
        )

    check(one_family, draw(), call)


def test_a_second_derivative_of_the_custom_op_is_refused():
    case = draw()
    q = case.q.requires_grad_()
    out, _ = torch.ops.evoformer.attention(*_inputs(case), None, False, False)
    (dq,) = torch.autograd.grad(out, q, case.dout, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.sum().backward()


def test_a_bad_shape_is_named_when_compiling():
    case = draw()
    with pytest.raises(Exception, match="does not broadcast"):
        run(case.but(bias=case.bias[..., :5]), torch.compile(via_attention, backend="eager"))
