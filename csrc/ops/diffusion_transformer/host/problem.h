// The steps' arguments. abi.py mirrors them, and params.h says what each means.
//
// `type` is that of the unit: EVO_F16 for TF32's precision, or EVO_F32 for float32's. A `tiling`
// counts Hopper's from 1, and 0 leaves the choice to the launcher.
#pragma once

#include "launcher/facts.h"

namespace evo::diffusion_weights {

enum { EVO_MEASURE_WEIGHTS, EVO_STAGE_WEIGHTS, EVO_BOUND_NORMS };

struct Problem {
  int32_t kernel, type, layers, lines, channels, gains;
  int32_t weight_step, gain_step, bounds_step, balance_step, lines_step, columns_pitch;
  double bound;
};

EVO_OPERANDS(weight, gain, bias, bounds, result, operand, balance);

}  // namespace evo::diffusion_weights

namespace evo::diffusion_bias {

struct Problem {
  int64_t plane_pitch;
  int32_t type, pair_type, rows, keys, planes, window, key_pitch;
};

EVO_OPERANDS(pair, mask, result);

}  // namespace evo::diffusion_bias

namespace evo::diffusion_lines {

enum {
  EVO_CONDITION,
  EVO_NORMALISE,
  EVO_ACTIVATE,
  EVO_KEYS,
  EVO_SPLIT,
  EVO_HEADS,
  EVO_HOPPER_NORM
};

struct Problem {
  int32_t kernel, type, lines, channels, samples, tokens, conditions, key_norm, is_parallel;
  int32_t halvings;
  int32_t pitch, columns_pitch, gates_pitch, norms_pitch, conditioning_columns_pitch;
  double eps;
};

EVO_OPERANDS(x, result, operand, scales, balance, bounds, update_mask, sums, line_scales, columns,
             gates, gate_columns, norms, norm_columns, moments);

}  // namespace evo::diffusion_lines

namespace evo::diffusion_attention {

struct Problem {
  int64_t bias_batch;
  int32_t type, batch, samples, tokens, key_count, heads, width, pitch, columns_pitch, keys_pitch;
  int32_t tiling;
  double scale_log2;
};

EVO_OPERANDS(sums, line_scales, columns, keys, key_units, bias, indices, result);

}  // namespace evo::diffusion_attention

namespace evo::diffusion_projection {

enum { EVO_IN_UNITS, EVO_CONDITIONING, EVO_HIDDEN_UNITS };

struct Problem {
  int32_t tiling, epilogue, planes, lines, terms, factors, width, columns_pitch;
  int32_t channels, runs, shift_runs, gate_runs;
};

EVO_OPERANDS(operand, weights, columns, line_terms, result, result_scales);

}  // namespace evo::diffusion_projection

namespace evo::diffusion_update {

struct Problem {
  int32_t lines, terms, samples, tokens, conditions, gates_pitch, norms_pitch, key_norm;
  double eps;
};

EVO_OPERANDS(operand, weights, x, line_scales, columns, update_mask, gates, norms, norm_columns,
             bounds, result, normalised, squares);

}  // namespace evo::diffusion_update
