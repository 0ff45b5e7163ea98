"""Squares each element. The smallest op that has all the parts of a real one."""

from evoformer._ops.square.abi import Problem
from evoformer._ops.square.units import units_of

from evoformer._ops.op import Op

OP = Op(Problem, units_of)
