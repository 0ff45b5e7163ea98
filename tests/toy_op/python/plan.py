import math

from evoformer._ops.square.abi import Problem

from evoformer.runtime.devices import Device
from evoformer.runtime.plan import Buffer, Plan


def plan_pass(gpu: Device, x: Buffer, flags: int) -> Plan:
    """Its one result is like x."""
    if not (count := math.prod(x.shape)):
        return Plan(None, 0, (x,))
    prepared = gpu.prepare(Problem(count, x.type, flags))
    return Plan(prepared.run, prepared.workspace_bytes, (x,))
