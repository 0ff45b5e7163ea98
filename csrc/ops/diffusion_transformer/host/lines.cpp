// Launches one of the kernels between the products.
#include "ops/diffusion_transformer/host/sm90.h"

namespace evo::diffusion_lines {

using namespace diffusion;
using Plan = Problem;

int make_plan(const Problem& p, Planner& planner, Plan* plan) {
  const int scale = p.kernel == EVO_ACTIVATE || p.kernel == EVO_KEYS ? 2 : 1;
  const int longest = p.key_norm == kNoKeyNorm ? kLongLine : kShortLine;
  EVO_TRY(check_lines(planner, p.lines, p.channels, scale * longest));
  if (p.kernel == EVO_HOPPER_NORM) {
    sm90::use_hopper_kernel(planner, 0,
                            !p.pitch     ? "normalise"
                            : p.halvings ? "add_halves"
                                         : "add_floats");
    *plan = p;
    return EVO_OK;
  }
  const bool is_short = p.channels <= scale * kShortLine;
  use_kernel(planner, p.type,
             p.kernel == EVO_CONDITION   ? "condition"
             : p.kernel == EVO_NORMALISE ? (is_short ? "normalise_short" : "normalise_long")
             : p.kernel == EVO_ACTIVATE  ? (is_short ? "activate_short" : "activate_long")
             : p.kernel == EVO_KEYS      ? (is_short ? "keys_short" : "keys_long")
             : p.kernel == EVO_HEADS     ? (is_short ? "heads_short" : "heads_long")
                                         : "split");
  *plan = p;
  return EVO_OK;
}

int run(const Plan& p, const Operands& at, const Queue& queue) {
  const auto conditioning = [&](void* sums, void* columns, int pitch) {
    return Product{sums, floats(at.moments), floats(columns), pitch, p.conditioning_columns_pitch};
  };
  const LineParams params{
      floats(at.x),
      floats(at.result),
      {at.operand, floats(at.scales), floats(at.balance)},
      {at.sums, floats(at.line_scales), floats(at.columns), p.pitch, p.columns_pitch},
      conditioning(at.gates, at.gate_columns, p.gates_pitch),
      conditioning(at.norms, at.norm_columns, p.norms_pitch),
      floats(at.update_mask),
      floats(at.bounds),
      p.lines,
      p.channels,
      p.samples,
      p.tokens,
      p.conditions,
      p.key_norm,
      p.halvings,
      p.is_parallel != 0,
      static_cast<float>(p.eps)};
  return queue.launch(0, ceil_div(p.lines, kLinesInABlock), kLineShape.threads, &params,
                      Start::early);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_CONSTANT(EVO_CONDITION), EVO_CONSTANT(EVO_NORMALISE), EVO_CONSTANT(EVO_ACTIVATE),
    EVO_CONSTANT(EVO_KEYS), EVO_CONSTANT(EVO_SPLIT), EVO_CONSTANT(EVO_HEADS),
    EVO_CONSTANT(EVO_HOPPER_NORM),
    EVO_STRUCT(Problem), EVO_FIELD(Problem, kernel), EVO_FIELD(Problem, type),
    EVO_FIELD(Problem, lines), EVO_FIELD(Problem, channels), EVO_FIELD(Problem, samples),
    EVO_FIELD(Problem, tokens), EVO_FIELD(Problem, conditions), EVO_FIELD(Problem, key_norm),
    EVO_FIELD(Problem, is_parallel), EVO_FIELD(Problem, halvings),
    EVO_FIELD(Problem, pitch), EVO_FIELD(Problem, columns_pitch), EVO_FIELD(Problem, gates_pitch),
    EVO_FIELD(Problem, norms_pitch), EVO_FIELD(Problem, conditioning_columns_pitch),
    EVO_FIELD(Problem, eps),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::diffusion_lines

EVO_DEFINE_STEP(diffusion_lines)
