// The multiplication's steps. evoformer/_ops/multiplication/abi.py mirrors them.
#pragma once

#include "ops/fused/host/problem.h"

namespace evo::multiplication {

// edges             [mask], [shrinkage] -> edges, from first_line on
// product           product, [shrinkage], [packed] -> result
// product_backward  product, [shrinkage], dout -> dproduct, dvalue, the last fifth of dprojections,
//                   [standardised_product]
// edges_backward    [mask], dedges, dout, the last fifth of dprojections -> the rest of it, result,
//                   [standardised_x], which may lie on dedges
//
// The edges, the product, their gradients and the standardised x are planes.
EVO_OPERANDS(x, dout, result, update_mask, mask, edges, dedges, product, dproduct, dvalue,
             dprojections, standardised_x, standardised_product, shrinkage, packed, sums,
             norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias,
             norm_out_weight, norm_out_bias, p_out_weight, p_out_bias, g_out_weight, g_out_bias,
             dnorm_in_weight, dnorm_in_bias, dp_in_weight, dp_in_bias, dg_in_weight, dg_in_bias,
             dnorm_out_weight, dnorm_out_bias, dp_out_weight, dp_out_bias, dg_out_weight,
             dg_out_bias);

using Problem = fused::ProblemOf<Named>;

}  // namespace evo::multiplication

namespace evo::shrinkage {

// Contiguous weights -> one float32.
EVO_OPERANDS(norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias, result);

struct Problem {
  int32_t side, channels, hidden;
  Named<int32_t> types;
};

}  // namespace evo::shrinkage
