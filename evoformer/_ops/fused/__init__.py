"""What the layers' fused tensor-core kernels share."""

from evoformer._ops.fused.units import units_of_weights
from evoformer._ops.op import KernelSet

KERNELS = KernelSet("fused", (), units_of_weights)
