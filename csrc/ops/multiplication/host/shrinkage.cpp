// Launches the one block that finds the shrinkage.
#include "ops/multiplication/shrinkage.h"

#include "launcher/step.h"
#include "ops/multiplication/host/problem.h"

namespace evo::shrinkage {

using Plan = Problem;

int make_plan(const Problem& problem, Planner& planner, Plan* plan) {
  planner.use_kernel(0, "multiplication_shrinkage", "evoformer_find_multiplication_shrinkage",
                     kShape.shared_bytes);
  *plan = problem;
  return EVO_OK;
}

int run(const Plan& plan, const Operands& at, const Queue& queue) {
  const Named<int32_t>& of = plan.types;
  const Params p{
      {{at.norm_in_weight, Type(of.norm_in_weight)}, {at.norm_in_bias, Type(of.norm_in_bias)}},
      {{at.p_in_weight, Type(of.p_in_weight)}, {at.p_in_bias, Type(of.p_in_bias)}},
      {{at.g_in_weight, Type(of.g_in_weight)}, {at.g_in_bias, Type(of.g_in_bias)}},
      static_cast<float*>(at.result),
      plan.side,
      plan.channels,
      plan.hidden};
  return queue.launch(0, 1, kShape.threads, &p);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_STRUCT(Problem), EVO_FIELD(Problem, side), EVO_FIELD(Problem, channels),
    EVO_FIELD(Problem, hidden), EVO_FIELD(Problem, types), kOperandsFact, EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::shrinkage

EVO_DEFINE_STEP(shrinkage)
