// Launches a block for each sample.
#include "launcher/step.h"

#include "ops/rigid_alignment/host/problem.h"
#include "ops/rigid_alignment/params.h"

namespace evo::rigid_alignment {

using Plan = Problem;

int make_plan(const Problem& problem, Planner& planner, Plan* plan) {
  planner.use_kernel(0, "rigid_alignment", "evoformer_align_rigid_alignment", kShape.shared_bytes);
  *plan = problem;
  return EVO_OK;
}

int run(const Plan& plan, const Operands& at, const Queue& queue) {
  const auto floats = [](void* address) { return static_cast<float*>(address); };
  const Params p{floats(at.moving), floats(at.fixed), floats(at.weights), floats(at.result),
                 plan.atoms};
  return queue.launch(0, plan.samples, kShape.threads, &p);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_STRUCT(Problem), EVO_FIELD(Problem, samples), EVO_FIELD(Problem, atoms),
    kOperandsFact, EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::rigid_alignment

EVO_DEFINE_STEP(rigid_alignment)
