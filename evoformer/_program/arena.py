"""Gives buffers their places in few allocations, so that those which are never live together share.

One arena would hold its memory until the last step, beside results that only that step writes. So
the steps are cut into parts where that spares memory, and an arena lasts from one part to another.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from evoformer._program.view import Buffer

_ALIGNMENT = 256
# A cut costs a call and an allocation on the host, so it must spare more than this much.
_SLACK_BYTES = 1 << 20
_MOST_TRIED_CUTS = 24


class Life(NamedTuple):
    buffer: Buffer
    first: int  # step
    last: int
    is_result: bool  # so it has an allocation to itself, which outlasts the steps


class Arena(NamedTuple):
    first: int  # part
    last: int
    bytes: int
    offsets: dict[Buffer, int]


def choose_cuts(lives: Sequence[Life], needed: set[int], latest: int) -> list[int]:
    """The steps that start a part: those needed, and few others, of which none is past `latest`."""
    large = [life for life in lives if life.buffer.bytes > _SLACK_BYTES // 4]
    if len(large) > _MOST_TRIED_CUTS:
        large = [life for life in large if life.is_result]
    optional = {life.first for life in large if life.first <= latest} - needed
    cuts = needed | optional
    if optional:
        limit = _peak(lives, cuts) + _SLACK_BYTES
        for spared in optional, *({cut} for cut in sorted(optional)):
            if spared <= cuts and _peak(lives, cuts - spared) <= limit:
                cuts -= spared
    return sorted(cuts)


def lay_out(lives: Iterable[Life], cuts: Sequence[int], is_apart: bool = False) -> list[Arena]:
    """One for each result, and one for all other buffers that last through the same parts."""
    groups = defaultdict(list)
    for life in lives:
        first, last = (bisect.bisect(cuts, step) - 1 for step in (life.first, life.last))
        groups[first, last, life.buffer if life.is_result or is_apart else None].append(life)
    return [Arena(first, last, *_pack(group)) for (first, last, _), group in groups.items()]


def _peak(lives: Sequence[Life], cuts: set[int]) -> int:
    changes = [0] * (len(cuts) + 1)
    for arena in lay_out(lives, sorted(cuts)):
        changes[arena.first] += arena.bytes
        changes[arena.last + 1] -= arena.bytes
    return max(itertools.accumulate(changes))


def _pack(lives: list[Life]) -> tuple[int, dict[Buffer, int]]:
    """Largest first, each takes the lowest gap that is free for all of its life."""
    if len(lives) == 1:
        return lives[0].buffer.bytes, {lives[0].buffer: 0}
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by step
    offsets, total = {}, 0
    for life in sorted(lives, key=lambda life: (-life.buffer.bytes, life.first - life.last)):
        steps, offset = range(life.first, life.last + 1), 0
        size = -(-life.buffer.bytes // _ALIGNMENT) * _ALIGNMENT
        for start, end in sorted({span for step in steps for span in taken[step]}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        for step in steps:
            taken[step].append((offset, offset + size))
        offsets[life.buffer], total = offset, max(total, offset + size)
    return total, offsets
