"""The multiplication as tokenwise kernels between matrix products.

Projecting as weight @ y.T gives each channel a plane of its own, which is what the batched product
wants, so nothing is ever transposed.

Peak memory is four matrices of x's size in the forward pass, and six more than the output and the
saved product in the backward. For that, the backward pass projects one side twice.
"""

from evoformer._ops.layer.call import Call, Gradients
from evoformer._ops.multiplication.bands import Bands
from evoformer._ops.multiplication.triangles import Triangles
from evoformer._ops.tokenwise import steps
from evoformer._program.recorder import Views
from evoformer._program.view import View, wide


def forward(call: Call, is_saving: bool) -> Views:
    r, t = call.r, Triangles(call)
    if call.is_lean and not is_saving:
        Bands(t).record()
        return {}
    y = call.normalised("norm_in", t.grid)
    left = steps.gate(r, t.project(t.left, y)[0], t.planes())
    right, spare = t.edges(t.right, y)
    product = t.multiply("abT", left, right, t.planes() if is_saving else spare)
    normalised = steps.plane_norm(r, product, t.norm_out, left)
    call.finish(t.output(r.product(normalised.T, t.out_weight.T), y), t.grid)
    return {"product": product}


def backward(call: Call, dout: View, is_learning: bool) -> Gradients:
    r, t, product = call.r, Triangles(call), call.saved("product")
    gradients: Gradients = {}
    y = call.normalised("norm_in", t.grid)

    # The output's gate and projection.
    normalised = steps.plane_norm(r, product, t.norm_out, t.planes())
    value = r.product(normalised.T, t.out_weight.T)
    output = t.output(value, y)
    dvalue, dgate = steps.finish_backward(r, output, t.grid, dout, value), output.gate
    assert dgate is not None
    if is_learning:
        gradients |= call.linear_gradients("p_out", dvalue, normalised.T)
        gradients |= call.linear_gradients("g_out", dgate, y)
    dy = r.product(dgate, t.gate_weight)
    dproduct = r.product(t.out_weight.T, dvalue.T, normalised)
    sums = steps.plane_norm_backward(r, product, t.norm_out, dproduct)
    gradients["norm_out_weight"], gradients["norm_out_bias"] = sums

    # By side, the value's and then the gate's.
    dweights = r.empty(wide(call.type), *t.side_weights.shape)
    dbiases = r.empty(wide(call.type), *t.side_weights.shape[:2])

    def differentiate_side(side: int, dedges: View, edges: View | None) -> None:
        gated, both = t.project(side, y)
        dvalue, dgate = both.chunk(2)
        steps.gate_backward(r, gated, dedges, dvalue=dvalue, dgate=dgate, y=edges)
        r.product(both.T, t.side_weights[side], dy, adds=True)
        if is_learning:
            r.product(both, y, dweights[side])
        if is_learning and (gated.bias or gated.gate_bias):
            r.sum(both, 1, dbiases[side])

    # product = left @ right.T, so each side's gradient needs the other side.
    right = dright = t.multiply("aTb", dproduct, t.edges(t.left, y)[0], t.planes())
    differentiate_side(t.right, dright, right)
    differentiate_side(t.left, t.multiply("ab", dproduct, right, t.planes()), None)
    for kind, both in ("weight", dweights), ("bias", dbiases):
        for name, sides in zip((f"p_in_{kind}", f"g_in_{kind}"), both.chunk(2, 1), strict=True):
            if is_learning and (given := call.given_weights[name]):
                gradients[name] = r.concatenate([sides[0], sides[1]], given.type)
    return gradients | call.finish_backward("norm_in", t.grid, dy, dout)
