"""The transition as one kernel. Its backward pass stores the hidden units, so it goes by chunks."""

from collections.abc import Sequence

from torch import Tensor

from evoformer._ops.pair_layers.fused.abi import MAX_FACTOR, SLAB_LINES, Stage, forward_operands
from evoformer._ops.pair_layers.fused.stages import FusedStages, address, addresses
from evoformer._ops.pair_layers.layer import Call, FusedPasses, Gradients, Inputs, Results, Run
from evoformer._ops.pair_layers.plan import Grid
from evoformer._torch.placement import Place

# Of a chunk's projections. Smaller chunks would leave many SMs idle at each one's end.
CHUNK_ELEMENTS = 3 * 2**27


def _fits(sizes: dict[str, int]) -> bool:
    return sizes["width"] % SLAB_LINES == 0 and sizes["width"] <= MAX_FACTOR * sizes["C"]


def _forward(call: Call, is_saving: bool) -> Sequence[Tensor]:
    return FusedStages(call).repeat(_plan_forward, is_saving)


def _plan_forward(stages: FusedStages) -> Run:
    grid, width = Grid(*stages.call.x.shape[:3]), len(stages.call.weight("up_weight"))
    whole, for_result = stages.plan_last(Stage.TRANSITION, grid, width)

    def run(place: Place, inputs: Inputs, result: Tensor | None, is_saving: bool) -> Results:
        (_, stream, allocate), (x, _, update_mask, weights) = place, inputs
        result = allocate(*for_result) if result is None else result
        operands = forward_operands(
            addresses(weights), x.data_ptr(),
            result=result.data_ptr(), update_mask=address(update_mask),
        )  # fmt: skip
        whole.launch(stream, allocate, operands)
        return result, ()

    return run


def _backward(call: Call, dout: Tensor, saved: Sequence[Tensor], is_learning: bool) -> Gradients:
    stages, width = FusedStages(call, is_backward=True), len(call.weight("up_weight"))
    tokens = call.x.shape[2]
    lines = width if call.given_weights["gate_weight"] is None else 2 * width
    # Even chunks of whole tiles, since cuBLAS is slower on ragged ones.
    step = -(-tokens // (-(-tokens * lines // CHUNK_ELEMENTS) * 128)) * 128
    totals: Gradients = {}

    def differentiate(chunk: slice, count: int) -> Gradients:
        x, own_dout, dx = (stream[:, :, chunk] for stream in (call.x, dout, call.result_stream()))
        update_mask = None if call.update_mask is None else call.update_mask[:, :, chunk]
        dprojections = stages.empty(count, lines)
        standardised = hidden = unwritten = None
        if is_learning:
            standardised, hidden = stages.standardised(count), stages.empty(count, width)
            dupdate, unwritten = stages.dupdate(own_dout, update_mask)
        stages.launch(
            Stage.TRANSITION, Grid(1, 1, count), 0, width,
            x=x, dout=own_dout, update_mask=update_mask, result=dx, dprojections=dprojections,
            hidden=hidden, standardised=standardised, dupdate=unwritten,
        )  # fmt: skip
        if standardised is None or hidden is None:
            return {}
        sums = call.stages.sum_over_tokens(dprojections, standardised)
        return call.linear_gradients("down", dupdate, hidden) | {"sums": sums}

    for first in range(0, tokens, step):
        parts = differentiate(slice(first, first + step), min(step, tokens - first))
        totals = {n: totals[n].add_(part) if totals else part for n, part in parts.items()}
    if not is_learning:
        return {}
    sums = totals.pop("sums")
    return totals | stages.weight_gradients(Stage.TRANSITION, sums, width, but="down")


PASSES = FusedPasses(_fits, _forward, _backward)
