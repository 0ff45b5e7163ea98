"""The least time that a forward pass could take on this GPU."""

from benchmarks.pair_layers.cases import ATTENDING, MULTIPLYING, Case
from benchmarks.rates import Rates


def forward_floor_ms(case: Case, rates: Rates, element_bytes: int) -> float:
    """For each layer, the slowest of: its products, its exponentials, and moving x in and out."""
    n, c = case.tokens, case.channels
    moved = 2 * c * (4 if case.float32_x else element_bytes)
    seconds = 0.0
    for layer in case.layers:
        products, exponentials = 3 * case.factor * c * c, case.factor * c
        if layer in MULTIPLYING:
            products, exponentials = 6 * c * c + n * c, 3 * c
        elif layer in ATTENDING:
            products, exponentials = 5 * c * c + 2 * n * c, n * case.heads + c
        seconds += max(
            2 * products / rates.flops, exponentials / rates.exponentials, moved / rates.bytes
        )
    return 1e3 * n * n * seconds
