// The attention layer's fused step. evoformer/_ops/self_attention/abi.py mirrors it.
#pragma once

#include "ops/fused/host/problem.h"

namespace evo::self_attention {

// qkv                -> [qkv], of `lines` channels, and [bias], as planes
// attended           attended, [means], [packed] -> result
// attended_backward  attended, means, dout -> dattended, the first quarter of dprojections,
// [gated],
//                    [standardised_x], [dupdate]
// gradient_of_x      dprojections (the gate, q, v and k), dbias, dout -> result, [dbias_lines]
//
// `means` is a tensor in the matrices' type: what was taken out of attention's values. `dbias` is a
// tensor of heads, and `dbias_lines` its copy as a matrix.
EVO_OPERANDS(x, dout, result, update_mask, means, dbias, qkv, bias, attended, dattended, gated,
             dbias_lines, dprojections, standardised_x, dupdate, packed, sums, norm_weight,
             norm_bias, q_weight, k_weight, v_weight, bias_weight, gate_weight, gate_bias,
             out_weight, out_bias, dnorm_weight, dnorm_bias, dq_weight, dk_weight, dv_weight,
             dbias_weight, dgate_weight, dgate_bias, dout_weight, dout_bias);

using Problem = fused::ProblemOf<Named>;

}  // namespace evo::self_attention
