"""The pair stack's three layers, as small fused stages around torch's matrix products.

api -> dispatch -> eager or traced -> passes -> multiplication, self_attention or transition
DTensors go from dispatch through sharded to eager, with shards for what the ranks exchange.

Each of those three is written once, over the interface in stages. gpu implements that with the
kernels, and cpu in plain PyTorch. abi, units and plan are free of torch.
"""

from evoformer._ops.op import Op
from evoformer._ops.pair_layers.abi import Problem
from evoformer._ops.pair_layers.fused.abi import Problem as FusedProblem
from evoformer._ops.pair_layers.units import units_of

OP = Op(Problem, units_of, other_problems=(FusedProblem,))
