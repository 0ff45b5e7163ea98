// Launches the kernels that prepare the weights.
#include "ops/diffusion_transformer/host/units.h"

namespace evo::diffusion_weights {

using namespace diffusion;
using Plan = Problem;

int make_plan(const Problem& p, Planner& planner, Plan* plan) {
  EVO_TRY(check_lines(planner, p.layers * p.lines, p.channels, 2 * kLongLine));
  use_kernel(planner, p.type,
             p.kernel == EVO_MEASURE_WEIGHTS ? "measure_weights"
             : p.kernel == EVO_STAGE_WEIGHTS ? "stage_weights"
                                             : "bound_norms");
  *plan = p;
  return EVO_OK;
}

int run(const Plan& p, const Operands& at, const Queue& queue) {
  const WeightParams params{floats(at.weight),
                            floats(at.gain),
                            floats(at.bias),
                            floats(at.bounds),
                            floats(at.result),
                            {at.operand, nullptr, floats(at.balance)},
                            p.layers,
                            p.lines,
                            p.channels,
                            p.gains,
                            p.weight_step,
                            p.gain_step,
                            p.bounds_step,
                            p.balance_step,
                            p.lines_step,
                            p.columns_pitch,
                            static_cast<float>(p.bound)};
  const int lines_in_a_warp = p.kernel == EVO_MEASURE_WEIGHTS ? kLinesToMeasure : 1;
  const int warps = p.layers * ceil_div(p.lines, lines_in_a_warp);
  return queue.launch(0, ceil_div(warps, kLinesInABlock), kLineShape.threads, &params);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_CONSTANT(EVO_MEASURE_WEIGHTS), EVO_CONSTANT(EVO_STAGE_WEIGHTS),
    EVO_CONSTANT(EVO_BOUND_NORMS),
    EVO_STRUCT(Problem), EVO_FIELD(Problem, kernel), EVO_FIELD(Problem, type),
    EVO_FIELD(Problem, layers), EVO_FIELD(Problem, lines), EVO_FIELD(Problem, channels),
    EVO_FIELD(Problem, gains),
    EVO_FIELD(Problem, weight_step), EVO_FIELD(Problem, gain_step), EVO_FIELD(Problem, bounds_step),
    EVO_FIELD(Problem, balance_step), EVO_FIELD(Problem, lines_step),
    EVO_FIELD(Problem, columns_pitch), EVO_FIELD(Problem, bound),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::diffusion_weights

EVO_DEFINE_STEP(diffusion_weights)
