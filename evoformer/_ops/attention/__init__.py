"""Attention with a mask and a pair bias. abi, units, geometry and plan are free of torch.

api -> dispatch -> eager or traced -> passes -> plan, or else cpu
DTensors go from dispatch through sharded to traced.
"""

from evoformer._ops.attention.abi import Problem
from evoformer._ops.attention.first_release import FIRST_RELEASE
from evoformer._ops.attention.units import units_of
from evoformer._ops.op import Op

OP = Op(Problem, units_of, FIRST_RELEASE)
