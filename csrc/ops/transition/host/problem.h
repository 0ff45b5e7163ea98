// The transition's fused step. evoformer/_ops/transition/abi.py mirrors it.
#pragma once

#include "ops/fused/host/problem.h"

namespace evo::transition {

// transition           -> result
// transition_backward  dout -> result, dprojections, [hidden], [standardised_x], [dupdate]
//
// `lines` is the width.
EVO_OPERANDS(x, dout, result, update_mask, hidden, dprojections, standardised_x, dupdate, sums,
             norm_weight, norm_bias, up_weight, up_bias, gate_weight, gate_bias, down_weight,
             down_bias, dnorm_weight, dnorm_bias, dup_weight, dup_bias, dgate_weight, dgate_bias,
             ddown_weight, ddown_bias);

using Problem = fused::ProblemOf<Named>;

}  // namespace evo::transition
