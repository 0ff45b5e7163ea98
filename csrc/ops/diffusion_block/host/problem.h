// The step's arguments. abi.py mirrors them, and params.h and kernels.cu say what each means.
#pragma once

#include "launcher/facts.h"

namespace evo::diffusion_block {

enum {
  EVO_MEASURE_WEIGHT,
  EVO_STAGE_WEIGHT,
  EVO_CONDITION,
  EVO_ADD_AND_NORMALISE,
  EVO_UNSCALE,
  EVO_GATE_ATTENDED,
  EVO_ACTIVATE,
};

struct Problem {
  int32_t kernel, parts, lines, channels, tokens, condition_samples, mask_samples;
  int32_t pitch, conditioning_pitch, scale_column, gate_column;
  double eps;
};

// All are contiguous, and all but `operand` are float32.
EVO_OPERANDS(x, gain, bias, update_mask, result, operand, scales, balance, sums, line_scales,
             columns, conditioning_sums, conditioning_line_scales, conditioning_columns);

}  // namespace evo::diffusion_block
