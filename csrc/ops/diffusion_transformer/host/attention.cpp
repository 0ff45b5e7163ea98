// Chooses a tiling of attention, and launches it.
#include "ops/diffusion_transformer/host/units.h"

namespace evo::diffusion_attention {

using namespace diffusion;

struct Plan {
  Problem problem;
  AttentionTiling tiling;
};

int make_plan(const Problem& p, Planner& planner, Plan* plan) {
  if (p.batch < 1 || p.samples < 1 || p.tokens < 1 || p.key_count < 1 || p.heads < 1 ||
      (p.width != kNarrowHeads.width && p.width != kWideHeads.width) ||
      i64{p.tokens} * p.keys_pitch >> 31) {
    return fail(planner.error, EVO_BAD_PROBLEM, "attention has no kernel for %d tokens of width %d",
                p.tokens, p.width);
  }
  const bool is_narrow = p.width == kNarrowHeads.width;
  *plan = {p, is_narrow ? kNarrowHeads : kWideHeads};
  use_kernel(planner, p.type, is_narrow ? "attend_narrow" : "attend_wide",
             attention_shape(plan->tiling, p.type == EVO_F32).shared_bytes);
  return EVO_OK;
}

int run(const Plan& plan, const Operands& at, const Queue& queue) {
  const Problem& p = plan.problem;
  if (at.indices && plan.tiling.queries() != kWindow) {
    return fail(queue.error, EVO_BAD_PROBLEM, "the heads are too wide for windows");
  }
  const AttentionParams params{
      {at.sums, floats(at.line_scales), floats(at.columns), p.pitch, p.columns_pitch},
      at.keys,
      floats(at.key_units),
      at.bias,
      static_cast<const int*>(at.indices),
      at.result,
      p.bias_batch,
      p.keys_pitch,
      p.samples,
      p.tokens,
      p.key_count,
      p.heads,
      static_cast<float>(p.scale_log2)};
  const i64 blocks = i64{p.batch} * p.samples * p.heads * ceil_div(p.tokens, plan.tiling.queries());
  return queue.launch(0, blocks, 32 * plan.tiling.warps, &params, Start::early);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_STRUCT(Problem), EVO_FIELD(Problem, bias_batch), EVO_FIELD(Problem, type),
    EVO_FIELD(Problem, batch), EVO_FIELD(Problem, samples), EVO_FIELD(Problem, tokens),
    EVO_FIELD(Problem, key_count), EVO_FIELD(Problem, heads), EVO_FIELD(Problem, width),
    EVO_FIELD(Problem, pitch), EVO_FIELD(Problem, columns_pitch), EVO_FIELD(Problem, keys_pitch),
    EVO_FIELD(Problem, scale_log2),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::diffusion_attention

EVO_DEFINE_STEP(diffusion_attention)
