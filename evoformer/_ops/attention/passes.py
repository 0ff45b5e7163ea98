"""Records attention's passes: for the op, and for the layers that are built around it."""

import itertools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from evoformer._ops.attention.abi import AttentionFlag, Problem, Strides
from evoformer._ops.attention.geometry import (
    Geometry,
    Options,
    check_width,
    has_transposed_results,
    measure_shapes,
)
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import VECTOR_BYTES, Shape, View
from evoformer.runtime.abi import Flag, Type

MAX_LENGTH = 2**24 - 1
MAX_TILES = 2**29 - 1

_WITH_CHANNELS = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
_CONTIGUOUS = ("statistics", "dmask")
_BY_TOKEN = Options()


class Inputs(NamedTuple):
    """Or their gradients."""

    q: View
    k: View
    v: View
    bias: View | None
    mask: View | None


def forward(
    r: Recorder, inputs: Inputs, options: Options = _BY_TOKEN, has_statistics: bool = False
) -> tuple[View, View | None]:
    geometry = _measure(r, inputs, options)
    out = _like_q(r, inputs.q, geometry.output(options.heads_first), options)
    statistics = r.empty(Type.F32, *geometry.per_query(2)) if has_statistics else None
    if _is_empty(r, geometry):
        if statistics:
            r.fill(statistics[..., 0], 0), r.fill(statistics[..., 1], math.inf)
        return r.fill(out, 0), statistics
    flags = AttentionFlag.EXACT_MAXIMUM * options.exact_maximum
    flags |= AttentionFlag.BIAS_PER_ROW * _varies_by_row(inputs.bias, has_gradient=False)
    _launch(r, geometry, options, flags, inputs._asdict(), {"out": out, "statistics": statistics})
    return out, statistics


def backward(
    r: Recorder,
    inputs: Inputs,
    out: View,
    statistics: View,
    dout: View,
    wanted: Container[str],
    options: Options = _BY_TOKEN,
    into: Sequence[View] = (),
) -> Inputs:
    """The bias and the mask get gradients if `wanted` names them. `into` can take dq, dk and dv."""
    geometry, q = _measure(r, inputs, options), inputs.q
    dq, dk, dv = into or (_like_q(r, q, view.shape, options) for view in inputs[:3])
    bias, mask = (
        view if name in wanted else None
        for name, view in zip(("bias", "mask"), inputs[3:], strict=True)
    )
    per_row = _varies_by_row(inputs.bias, has_gradient=bool(bias))
    dbias, dmask = (view and r.empty(view.type, *view.shape) for view in (bias, mask))
    if _is_empty(r, geometry):
        for gradient in filter(None, (dq, dk, dv, dbias, dmask)):
            r.fill(gradient, 0)
        return Inputs(dq, dk, dv, dbias, dmask)

    if not r.is_plain:  # the kernels sum over nothing but the rows that share a bias
        batch, rows, heads, queries, keys, _ = geometry
        whole = *batch, rows if per_row else 1, heads, queries, keys
        if bias and bias.size != math.prod(whole):
            dbias = r.empty(Type.F32, *whole)
        dmask = mask and r.empty(Type.F32, *batch, rows, heads, 1, keys)
        # That of a sum, for one, is broadcast. Copying it costs far less than reading it in place.
        if dout.type is not q.type or not _is_read_at_speed(dout, out):
            dout = r.copy(dout, _like_q(r, q, out.shape, options))
        statistics = r.contiguous(statistics)
    flags = Flag.BACKWARD | Flag.DETERMINISTIC * r.is_deterministic
    reads = inputs._asdict() | {"out": out, "statistics": statistics, "dout": dout}
    writes = {"dq": dq, "dk": dk, "dv": dv, "dbias": dbias, "dmask": dmask}
    _launch(r, geometry, options, int(flags) | AttentionFlag.BIAS_PER_ROW * per_row, reads, writes)
    dbias, dmask = (
        total and like and r.sum_to(total, *like.shape)
        for total, like in ((dbias, bias), (dmask, mask))
    )
    return Inputs(dq, dk, dv, dbias, dmask)


def _measure(r: Recorder, inputs: Inputs, options: Options) -> Geometry:
    geometry = measure_shapes(inputs.q.shape, inputs.k.shape, inputs.v.shape, options.heads_first)
    check_width(geometry.width)
    if r.is_plain:
        return geometry
    if inputs.q.type is Type.F64:
        raise TypeError(
            "q, k and v are float64, which only the CPU path takes. "
            "Cast them to float32, or move them to the CPU."
        )
    length = max(geometry.queries, geometry.keys)
    if length > MAX_LENGTH:
        raise ValueError(
            f"a row has {length} tokens, and the limit is {MAX_LENGTH}. "
            "Check that the axes of q, k and v are in the right order."
        )
    tiles = math.prod(geometry.per_query(1)[:-2]) * -(-length // 64)
    if tiles > MAX_TILES:
        raise ValueError(
            f"batch x rows x heads x ceil(length / 64) is {tiles}, and the limit is {MAX_TILES}. "
            "Split the call over its rows."
        )
    return geometry


def _is_empty(r: Recorder, geometry: Geometry) -> bool:
    return 0 in geometry.per_query(geometry.keys) or (geometry.width == 0 and not r.is_plain)


def _like_q(r: Recorder, q: View, shape: Shape, options: Options) -> View:
    order = list(range(len(shape)))
    if options.follows_q and has_transposed_results(q.strides):
        order[-3], order[-2] = order[-2], order[-3]
    return r.empty(q.type, *shape, order=order)


def _varies_by_row(bias: View | None, has_gradient: bool) -> bool:
    """An expanded bias is shared, unless each row's gradient is needed apart."""
    if bias is None or bias.rank < 4 or bias.shape[-4] == 1:
        return False
    return has_gradient or bias.strides[-4] != 0


def _is_read_at_speed(dout: View, out: View) -> bool:
    """Whether it lies as `out` does, or else allows both vector loads and TMA."""
    *steps, last = _strides(dout)
    allows_both = last == 1 and all(
        size == 1 or (step > 0 and step * dout.type.bytes % VECTOR_BYTES == 0)
        for size, step in zip(dout.shape, steps, strict=False)
    )
    return dout.starts_at_multiple() and (allows_both or _strides(dout) == _strides(out))


def _strides(view: View) -> list[int]:
    """With 0 for an axis of size 1, which then broadcasts."""
    return [0 if size == 1 else step for size, step in zip(view.shape, view.strides, strict=True)]


def _launch(
    r: Recorder, geometry: Geometry, options: Options, flags: int, reads: Views, writes: Views
) -> None:
    """The step sees each view as [*, N, H, L, ...]."""
    batch, views = geometry.batch, {}
    for name, view in {**reads, **writes}.items():
        if view:
            is_by_token = name in _WITH_CHANNELS and not options.heads_first
            view = view.transpose(-3, -2) if is_by_token else view
            views[name] = view[(None,) * (len(batch) + 4 - view.rank)]
    strides = {name: _strides(view) for name, view in views.items()}

    looped = 0 if r.is_plain else _count_looped_axes(batch, list(strides.values()))
    launches = [
        {
            name: view[tuple(min(i, size - 1) for i, size in zip(index, view.shape, strict=False))]
            for name, view in views.items()
        }
        for index in itertools.product(*map(range, batch[:looped]))
    ]
    moved = (own[name] for own in launches for name in _WITH_CHANNELS if name in own)
    flags |= int(Flag.ALIGNED) * all(view.starts_at_multiple() for view in moved)

    problem = Problem(math.prod(batch[looped:]), *geometry[1:], type=views["q"].type)
    problem.flags = int(flags) | r.precision_flags(views["q"].type)
    problem.scale = max(geometry.width, 1) ** -0.5 if options.scale is None else options.scale
    for name in views.keys() & {"mask", "bias", "dbias"}:
        setattr(problem, f"{name}_type", views[name].type)
    merged = [axis for axis in range(looped, len(batch)) if batch[axis] > 1]
    for name in strides.keys() - _CONTIGUOUS:
        batch_stride = strides[name][merged[-1]] if merged else 0
        setattr(problem, name, Strides(batch_stride, *strides[name][-4:]))

    workspace = None
    for own in launches:
        read, written = ({name: own.get(name) for name in names} for names in (reads, writes))
        workspace = r.launch(problem, read, written, workspace)


def _count_looped_axes(batch: Sequence[int], strides: list[list[int]]) -> int:
    """The kernels have one batch axis. Leading axes that cannot merge into it take a loop."""
    axes = [axis for axis, size in enumerate(batch) if size > 1]
    for outer, inner in reversed(list(itertools.pairwise(axes))):
        if any(steps[outer] != steps[inner] * batch[inner] for steps in strides):
            return outer + 1
    return 0
