"""The hidden units are several times as large as x, so the tokens go through in chunks."""

from collections.abc import Iterable, Iterator

from evoformer._ops.layer.call import Call, Gradients
from evoformer._ops.tokenwise.steps import Grid

Chunk = tuple[slice, slice, slice]


def chunks(call: Call, count: int) -> Iterator[tuple[Chunk, Grid]]:
    """Even ones of whole tiles, since cuBLAS is slower on ragged ones."""
    tokens = call.grid.tokens
    step = -(-tokens // (count * 128)) * 128
    for first in range(0, tokens, step):
        chunk = slice(None), slice(None), slice(first, first + step)
        yield chunk, Grid(1, 1, min(step, tokens - first))


def add_up(call: Call, by_chunk: Iterable[Gradients]) -> Gradients:
    totals: Gradients = {}
    for gradients in by_chunk:
        for name, part in gradients.items():
            totals[name] = call.r.copy(part, totals[name], adds=True) if name in totals else part
    return totals
