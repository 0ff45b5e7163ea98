"""Keeps each op's plans, so that a repeated call only looks one up, allocates and launches."""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from evoformer._torch.placement import Allocator
from evoformer.runtime.abi import WORKSPACE_ALIGNMENT, Type
from evoformer.runtime.plan import Buffer, Plan

MAX_PLANS = 1024

_TYPES = {
    torch.float16: Type.F16,
    torch.bfloat16: Type.BF16,
    torch.float32: Type.F32,
    torch.float64: Type.F64,
    torch.bool: Type.BOOL,
    torch.int32: Type.I32,
}
_DTYPES = {element: dtype for dtype, element in _TYPES.items()}
_ROUND_UP = WORKSPACE_ALIGNMENT - 1
_Kept = TypeVar("_Kept")


class CachedPlan:
    """A plan in torch's terms."""

    __slots__ = ("_run", "_workspace", "is_empty", "needs_sums", "results")

    def __init__(self, plan: Plan) -> None:
        # An Allocator's arguments, as plain tuples, which Python passes on without copying.
        self.results = tuple((shape, steps, _DTYPES[kind]) for shape, steps, kind in plan.results)
        self.is_empty = plan.run is None
        self.needs_sums = plan.needs_sums
        self._run = plan.run
        padded = plan.workspace_bytes + WORKSPACE_ALIGNMENT
        self._workspace = ((padded,), (1,), torch.uint8) if plan.workspace_bytes else None

    def launch(self, stream: int, allocate: Allocator, operands: tuple[int, ...]) -> None:
        """`operands` has an address for each of the op's, with 0 for an absent one."""
        assert self._run is not None
        if self._workspace is None:
            return self._run(stream, 0, operands)
        # Freed on return, which is safe: torch reuses memory only in the stream's order.
        workspace = allocate(*self._workspace)
        self._run(stream, (workspace.data_ptr() + _ROUND_UP) & ~_ROUND_UP, operands)

    def launch_and_keep(
        self, stream: int, allocate: Allocator, operands: tuple[int, ...]
    ) -> tuple[Tensor, int]:
        """Returns the workspace and its address, for a later pass to read."""
        assert self._run is not None and self._workspace is not None
        workspace = allocate(*self._workspace)
        address = (workspace.data_ptr() + _ROUND_UP) & ~_ROUND_UP
        self._run(stream, address, operands)
        return workspace, address


# A key starts with the function that plans, and holds all that the plan depends on. That includes
# the GPU and the operands' alignment, but no address.
cache: dict[Hashable, Any] = {}


def remember(key: Hashable, plan: Plan) -> CachedPlan:
    return keep(key, CachedPlan(plan))


def keep(key: Hashable, value: _Kept) -> _Kept:
    """For an op's own account of several plans."""
    # Starting afresh needs no lock and no bookkeeping on a hit, and a plan is cheap to remake.
    if len(cache) >= MAX_PLANS:
        cache.clear()
    cache[key] = value
    return value


def describe(**tensors: Tensor | None) -> dict[str, Buffer]:
    """Those that are present, as a planner takes them."""
    return {
        name: Buffer(tuple(tensor.shape), tensor.stride(), _TYPES[tensor.dtype])
        for name, tensor in tensors.items()
        if tensor is not None
    }
