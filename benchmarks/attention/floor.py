"""The least time that a forward pass could take on this GPU."""

from benchmarks.attention.cases import Case
from benchmarks.rates import Rates


def forward_floor_ms(case: Case, rates: Rates, element_bytes: int) -> float | None:
    """The slowest of: an exponential per logit, the two products, and moving q, k, v and out."""
    if case.padding == "half":  # the kernels skip what is padded
        return None
    tokens = case.rows * case.heads * case.length
    logits = tokens * case.length
    return 1e3 * max(
        logits / rates.exponentials,
        4 * logits * case.width / rates.flops,
        4 * tokens * case.width * element_bytes / rates.bytes,
    )
