"""Records any op's forward or backward pass, from and to views in a row."""

from collections.abc import Sequence
from typing import Any

from evoformer._ops.op import Op
from evoformer._program.recorder import Recorder
from evoformer._program.view import View

# What a forward pass gives: its outputs; those and its saved tensors; or its kept ones too.
PREDICTING, SAVING, KEEPING = range(3)
# A prediction in two passes: from the constants to what is prepared, and from that to the outputs.
PREPARING, PREPARED = -2, -1
# One of those or, for a backward pass, whether each input needs a gradient.
Pass = int | tuple[bool, ...]


def given_names(op: Op, which: Pass) -> tuple[str, ...]:
    if which in (PREPARING, PREPARED):
        others = (name for name in op.inputs if name not in op.constants)
        return op.constants if which == PREPARING else (*others, *op.prepared)
    return op.inputs if isinstance(which, int) else ("dout", *op.inputs, *op.saved, *op.kept)


def result_names(op: Op, which: int) -> tuple[str, ...]:
    saved = op.saved * (which >= SAVING) + op.kept * (which == KEEPING)
    return tuple(dict.fromkeys(op.outputs + saved))


def record(
    r: Recorder, op: Op, which: Pass, given: Sequence[View | None], options: Any
) -> list[View | None]:
    """A forward pass's results, or a backward pass's gradient for each input."""
    views = dict(zip(given_names(op, which), given, strict=False))
    if isinstance(which, int):
        if which != PREPARED:
            views |= op.prepare(r, views, options)
        if which == PREPARING:
            return [views[name] for name in op.prepared]
        results = op.forward(r, views, options, which >= SAVING)
        return [results.get(name) for name in result_names(op, which)]

    needed = {name for name, is_needed in zip(op.inputs, which, strict=True) if is_needed}
    wanted = {
        name
        for asker, group in op.gradients.items()
        for name in group
        if views[name] and (not asker or needed.intersection(group))
    }
    found = op.backward(r, dict.fromkeys(op.kept) | views, options, wanted)
    gradients: list[View | None] = []
    for name in op.inputs:
        like, gradient = views[name], found[name] if name in wanted else None
        assert not (like and gradient) or like.shape == gradient.shape, name
        gradients.append(gradient and like and r.cast(gradient, like.type))
    return gradients
