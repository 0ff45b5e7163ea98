"""The time and memory of one call."""

import statistics
import time
from collections.abc import Callable

import torch

FLUSH_BYTES = 256 * 2**20  # more than any GPU's L2
SHORTEST_SPIN, LONGEST_SPIN = 2**21, 2**26  # clock cycles
WARM_UP = 2


def gpu_milliseconds(call: Callable[[], object], budget_ms: float) -> float:
    """The median time that `call` takes on the GPU, with a cold L2, and with no wait for the host.

    The GPU spins until the host has queued the whole call. A sample in which it caught up is
    taken again behind a longer spin, up to a limit that only a call that synchronises reaches.
    """
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
    spin = SHORTEST_SPIN
    times: list[float] = []
    while len(times) < WARM_UP + 5 or (sum(times) < budget_ms and len(times) < 100):
        torch.cuda._sleep(spin)
        flush.zero_()
        start.record()
        call()
        end.record()
        caught_up = start.query()
        end.synchronize()
        if caught_up and spin < LONGEST_SPIN:
            spin *= 2
        else:
            times.append(start.elapsed_time(end))
    return statistics.median(times[WARM_UP:])


def host_milliseconds(call: Callable[[], object], budget_ms: float) -> float:
    """The median time for which `call` holds the host, without waiting for the GPU."""
    burst = 50  # too few launches to fill the driver's queue
    times: list[float] = []
    deadline = time.perf_counter() + budget_ms / 1e3
    while len(times) < 9 or time.perf_counter() < deadline:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        times.append((time.perf_counter() - start) / burst * 1e3)
    return statistics.median(times)


def peak_mebibytes(call: Callable[[], object]) -> float:
    """Beyond the inputs, and with the results."""
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - resting) / 2**20
