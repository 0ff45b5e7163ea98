"""What the attention layer's general and fused passes share."""

import itertools
import math
from collections.abc import Iterator

from evoformer._ops.layer.call import LEAN_SHARE, Call
from evoformer._program.view import View
from evoformer.runtime.abi import Type


def key_mask(call: Call) -> View | None:
    """[batch, rows, keys], as centring takes it."""
    mask = call.mask
    return mask if mask is None or mask.type is Type.BOOL else call.r.cast(mask, Type.F32)


def over_heads(mask: View | None, part: tuple[slice, ...] = ()) -> View | None:
    """A key mask as attention takes it."""
    return mask and mask[part][:, :, None, None]


def blocks(call: Call, heads: int, per_token: float) -> Iterator[tuple[slice, slice]]:
    """The entry and the rows of each block of a lean pass, which holds so many elements a token.

    Once the pair bias is known, each row needs only itself.
    """
    batch, side, _ = call.grid
    # The bias is held whole, and attention stages a float32 copy.
    room = LEAN_SHARE * call.x.size - (batch + 2.5) * heads * side**2
    most = min(max(int(room // (per_token * side)), 1), side)
    count = math.ceil(side / math.ceil(side / most))
    for entry, start in itertools.product(range(batch), range(0, side, count)):
        yield slice(entry, entry + 1), slice(start, start + count)
