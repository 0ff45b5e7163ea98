"""Copies, casts, fills, sums and matrix products, which the recorder offers to every pass."""

from evoformer._ops.op import KernelSet, unit
from evoformer._program.abi import Copies, Product, Reduction

_UNIT = unit("basic", "basic/kernels.cu", ("reduce", "reduce_vectors", "copy_several"))

KERNELS = KernelSet("basic", (Reduction, Copies, Product), lambda family: [_UNIT])
