"""The least time that a step's transformer could take on this GPU."""

from benchmarks.diffusion_transformer.cases import KEYS, Case
from benchmarks.rates import Rates


def forward_floor_ms(case: Case, rates: Rates, element_bytes: int) -> float | None:
    """The slowest of: its products, its exponentials, and reading the weights and the biases.

    It is for tensor cores, on which an exact product takes three, and its operands two halves.
    """
    if element_bytes != 2:  # the run's rate of products is not theirs
        return None
    n, c, is_exact = case.tokens, case.channels, not (case.tf32 or case.is_fast)
    keys = KEYS if case.has_windows else n
    weights = (11 + 2 * case.has_factor) * c * c
    conditioned = (6 + 2 * case.has_key_norm) * c
    # The atoms' conditioning is the same for every step, so it is only read.
    conditioning = 0 if case.has_windows else conditioned * case.condition
    products = n * (case.samples * (weights + 2 * keys * c) + conditioning)
    read = weights + (conditioning or n * conditioned) + n * keys * case.heads
    seconds = max(
        2 * products * (3 if is_exact else 1) / rates.flops,
        case.samples * n * keys * case.heads / rates.exponentials,
        read * (4 if is_exact else 2) / rates.bytes,
    )
    return 1e3 * case.layers * seconds
