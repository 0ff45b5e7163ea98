"""Cuts a matrix product's sum into parts that cuBLAS adds up whole.

On Hopper and Blackwell, cuBLAS 12 and 13 can share a long sum among several blocks, where the
result has too few tiles to fill the GPU. Each block gets length // blocks terms, rounded up to a
multiple of 64. Where that needs no rounding, the last length % blocks terms go to no block.
"""

_STEP = 64
_MOST_MULTIPROCESSORS = 160
_LARGEST_TILE = 256 * 192


def safe_parts(length: int, results: int) -> tuple[slice, ...]:
    """Seldom more than two. All but the first are short, and start at multiples of 64."""
    most_blocks = _MOST_MULTIPROCESSORS // -(-results // _LARGEST_TILE)
    parts, start = [], 0
    while start < length:
        count = length - start
        while _can_lose_terms(count, most_blocks):
            count = (count - 1) // _STEP * _STEP
        parts.append(slice(start, start + count))
        start += count
    return tuple(parts)


def _can_lose_terms(length: int, most_blocks: int) -> bool:
    counts = range(2, min(length // _STEP, most_blocks) + 1)
    return any(0 < length % (_STEP * blocks) < blocks for blocks in counts)
