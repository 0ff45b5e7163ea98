"""torch.compile, torch.export and the other tracers."""

import io

import pytest
import torch

import evoformer
from evoformer._ops.multiplication import OP as MULTIPLICATION
from evoformer._ops.self_attention import OP as SELF_ATTENTION
from evoformer._ops.transition import OP as TRANSITION
from tests.ops.common import BF16
from tests.ops.pair_layers.cases import MIXED, ONE_OF_EACH, draw, predict, run
from tests.ops.pair_layers.reference import assert_right, check

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs torch 2.4"),
]

each_layer = pytest.mark.parametrize("layer", ONE_OF_EACH)
DECLARED = dict(zip(ONE_OF_EACH, (MULTIPLICATION, SELF_ATTENTION, TRANSITION), strict=True))


@pytest.fixture(autouse=True)
def _register_the_ops_and_forget_compiled_code():
    assert evoformer.transition
    yield
    torch.compiler.reset()


class Module(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.layer, self.names = case.layer, tuple(case.weights)
        for name, weight in case.weights.items():
            setattr(self, name, torch.nn.Parameter(weight))

    def forward(self, x, mask):
        weights = {name: getattr(self, name) for name in self.names}
        return call(self.layer, x, mask, weights)


def call(layer, x, mask, weights, **options):
    if layer == "incoming":
        return evoformer.triangle_multiplicative_update(x, layer, mask, **weights, **options)
    if layer == "ending":
        return evoformer.triangle_self_attention(x, layer, mask, **weights, **options)
    return evoformer.transition(x, **weights, **options)


def through(compiled):
    return lambda case, x, weights: compiled(
        case.layer, x, case.mask, weights, residual=case.residual
    )


@pytest.mark.parametrize(
    ("name", "weights", "saved"),
    [
        (
            "triangle_multiplicative_update",
            "norm_in_weight norm_in_bias p_in_weight p_in_bias g_in_weight g_in_bias "
            "norm_out_weight norm_out_bias p_out_weight p_out_bias g_out_weight g_out_bias",
            1,
        ),
        (
            "triangle_self_attention",
            "norm_weight norm_bias q_weight k_weight v_weight bias_weight gate_weight gate_bias "
            "out_weight out_bias",
            2,
        ),
        (
            "transition",
            "norm_weight norm_bias up_weight up_bias gate_weight gate_bias down_weight down_bias",
            0,
        ),
    ],
)
def test_the_schemas_are_those_that_saved_programs_hold(name, weights, saved):
    schema = getattr(torch.ops.evoformer, name).default._schema
    expected = f"x mask update_mask {weights} dtype eps transposed residual bias_transposed".split()
    assert [a.name for a in schema.arguments if not a.has_default_value()] == expected
    assert len(schema.returns) == 1 + saved


@each_layer
def test_opcheck(one_family, deterministic, layer):
    case, declared = draw(layer, 3, 8, 8, biases=False).to(one_family.device), DECLARED[layer]
    leaves = {name: weight.requires_grad_() for name, weight in case.weights.items()}
    x = case.x.transpose(0, 1).requires_grad_()
    is_transposed = declared.takes_pairs
    options = BF16, 1e-5, is_transposed, True, False
    arguments = x, case.mask, case.dout[:1], *map(leaves.get, declared.axes), *options
    verdicts = torch.library.opcheck(
        getattr(torch.ops.evoformer, declared.function).default, arguments
    )
    assert set(verdicts.values()) == {"SUCCESS"}


@each_layer
def test_one_graph_serves_every_shape(one_family, layer):
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for side, batch in (5, 3), (17, 4):
            check(one_family, draw(layer, side, batch=(batch,), precision=MIXED), through(compiled))


def test_inductor_on_a_block(fast_backend, deterministic):
    cases = [draw(layer, precision=MIXED).to(fast_backend.device) for layer in ONE_OF_EACH]
    layers = [(case.layer, case.mask, case.weights) for case in cases]

    def block(x):
        for layer, mask, weights in layers:
            x = call(layer, -x.transpose(0, 1), mask, weights, residual=True)
        return x

    case = cases[0].but(weights={}, dout=cases[0].dout.float())
    compiled = torch.compile(block, fullgraph=True)
    got, expected = (run(case, lambda _, x, __, f=f: f(x)) for f in (compiled, block))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@each_layer
def test_a_compiled_call_in_place(layer):
    case = draw(layer)
    expected = predict(case, residual=True)
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    compiled(layer, case.x, case.mask, case.weights, inplace=True)
    assert torch.equal(case.x, expected)


@pytest.mark.parametrize("strict", [False, True])
@each_layer
def test_export_with_dynamic_shapes(layer, strict):
    example, other = (draw(layer, side, batch=(2,)) for side in (7, 19))
    side = torch.export.Dim("side", min=2, max=10_000)
    shapes = {1: side, 2: side}, None if example.mask is None else {1: side, 2: side}
    inputs = example.x, example.mask
    program = torch.export.export(Module(example), inputs, dynamic_shapes=shapes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    got = torch.export.load(file).module()(other.x, other.mask)
    assert torch.equal(got, Module(example)(other.x, other.mask))


@each_layer
@pytest.mark.parametrize("saving", [(), (False,)], ids=["as 0.1.0 stored it", "as a prediction"])
def test_a_stored_call_has_gradients(one_family, layer, saving):
    case, declared = draw(layer, 5, 64, 64, MIXED).to(one_family.device), DECLARED[layer]

    def stored(case, x, weights):
        options = BF16, case.eps, declared.takes_pairs, False, False, *saving
        op = getattr(torch.ops.evoformer, declared.function)
        results = op(x, case.mask, None, *map(weights.get, declared.axes), *options)
        return results[0] if declared.saved else results

    assert_right(run(case, stored), case)


def test_a_compiled_prediction_is_the_eager_one(one_family):
    case = draw("ending", 5, 64, 64).to(one_family.device)
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled("ending", case.x, case.mask, case.weights), predict(case))


def test_a_bad_shape_is_named_when_compiling():
    case = draw("swiglu").with_weights(up_bias=torch.zeros(3))
    with pytest.raises(Exception, match="up_bias has shape"):
        run(case, through(torch.compile(call, backend="eager")))
