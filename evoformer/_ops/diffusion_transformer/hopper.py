"""Hopper's own product of a norm, with each of its epilogues."""

from evoformer._ops.diffusion_transformer.abi import Epilogue, Projection
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import View
from evoformer.runtime.abi import Type


def tiling(stem: str) -> int:
    """The launcher chooses by the sizes. Tests name each tiling here, to reach it on few tokens."""
    return 0


def project(r: Recorder, operand: View, weights: View) -> View:
    """Sums in their units. Each of the operand's planes has its own part of the weights."""
    return _launch(r, Epilogue.IN_UNITS, operand, weights, 1, {})


def condition(
    r: Recorder, operand: View, moments: View, weights: View, columns: View, channels: int
) -> View:
    """Scales and gates are past their sigmoids. Each half of a layer ends in a shift and a gate."""
    runs = columns.shape[2] // channels
    shifts = sum(1 << run for run in {1, runs - 5, runs - 2})
    return _launch(
        r, Epilogue.CONDITIONING, operand[None], weights, 1,
        {"columns": columns, "line_terms": moments},
        columns_pitch=columns.strides[0], channels=channels, runs=runs, shift_runs=shifts,
        gate_runs=1 << runs - 4 | 1 << runs - 1,
    )[0]  # fmt: skip


def activate(
    r: Recorder, operand: View, squares: View, weights: View, columns: View, factors: int
) -> tuple[View, View]:
    """Hidden units, and their lines' scales."""
    reads, scales = {"columns": columns, "line_terms": squares}, r.empty(Type.F32, len(squares))
    units = _launch(r, Epilogue.HIDDEN_UNITS, operand, weights, factors, reads, scales)
    return units[0], scales


def _launch(
    r: Recorder, epilogue: Epilogue, operand: View, weights: View, factors: int,
    reads: Views, scales: View | None = None, **fields: int,
) -> View:  # fmt: skip
    planes, lines, terms = operand.shape
    width = len(weights) // (planes * factors)
    result = r.empty(Type.F16, planes, lines, width)
    r.launch(
        Projection(tiling("project"), epilogue, planes, lines, terms, factors, width, **fields),
        {"operand": operand, "weights": weights, **reads},
        {"result": result, "result_scales": scales},
    )
    return result
