// Launches one of the kernels.
#include "launcher/step.h"

#include "ops/diffusion_block/host/problem.h"
#include "ops/diffusion_block/params.h"

namespace evo::diffusion_block {

using Plan = Problem;

namespace {

const char* const kStems[] = {"measure_weight", "stage_weight",  "condition", "add_and_normalise",
                              "unscale",        "gate_attended", "activate"};

const float* floats(const void* address) { return static_cast<const float*>(address); }

}  // namespace

int make_plan(const Problem& p, Planner& planner, Plan* plan) {
  if (p.kernel < EVO_MEASURE_WEIGHT || p.kernel > EVO_ACTIVATE || p.lines < 1 || p.channels < 1 ||
      p.channels % kWidth || p.channels > kLongestLine) {
    return fail(planner.error, EVO_BAD_PROBLEM, "a diffusion block has no kernel for %d x %d",
                p.lines, p.channels);
  }
  char kernel[64];
  snprintf(kernel, sizeof kernel, "evoformer_%s_diffusion_block", kStems[p.kernel]);
  planner.use_kernel(0, "diffusion_block", kernel, kShape.shared_bytes);
  *plan = p;
  return EVO_OK;
}

int run(const Plan& p, const Operands& at, const Queue& queue) {
  const Params params{floats(at.x),
                      floats(at.gain),
                      floats(at.bias),
                      floats(at.update_mask),
                      static_cast<float*>(at.result),
                      {at.operand, static_cast<float*>(at.scales), floats(at.balance), p.parts},
                      {floats(at.sums), floats(at.line_scales), floats(at.columns), p.pitch},
                      {floats(at.conditioning_sums), floats(at.conditioning_line_scales),
                       floats(at.conditioning_columns), p.conditioning_pitch},
                      p.lines,
                      p.channels,
                      p.tokens,
                      p.condition_samples,
                      p.mask_samples,
                      p.scale_column,
                      p.gate_column,
                      static_cast<float>(p.eps)};
  const int lines_in_a_block = p.kernel == EVO_MEASURE_WEIGHT ? kLinesToMeasure : 1;
  return queue.launch(0, ceil_div(p.lines, lines_in_a_block), kThreads, &params);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_CONSTANT(EVO_MEASURE_WEIGHT), EVO_CONSTANT(EVO_STAGE_WEIGHT), EVO_CONSTANT(EVO_CONDITION),
    EVO_CONSTANT(EVO_ADD_AND_NORMALISE), EVO_CONSTANT(EVO_UNSCALE),
    EVO_CONSTANT(EVO_GATE_ATTENDED), EVO_CONSTANT(EVO_ACTIVATE),
    EVO_STRUCT(Problem), EVO_FIELD(Problem, kernel), EVO_FIELD(Problem, parts),
    EVO_FIELD(Problem, lines), EVO_FIELD(Problem, channels), EVO_FIELD(Problem, tokens),
    EVO_FIELD(Problem, condition_samples), EVO_FIELD(Problem, mask_samples),
    EVO_FIELD(Problem, pitch), EVO_FIELD(Problem, conditioning_pitch),
    EVO_FIELD(Problem, scale_column), EVO_FIELD(Problem, gate_column), EVO_FIELD(Problem, eps),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::diffusion_block

EVO_DEFINE_STEP(diffusion_block)
