// Plans and launches the step.
#include "launcher/step.h"

#include "ops/squares/host/problem.h"
#include "ops/squares/params.h"

namespace evo::squares {

constexpr int kSlot = 0;

struct Plan {
  i64 count;
};

int make_plan(const Problem& problem, Planner& planner, Plan* plan) {
  const char* type = problem.type == EVO_F16 ? "f16" : problem.type == EVO_BF16 ? "bf16" : "f32";
  const char* pass = problem.flags & EVO_BACKWARD ? "backward" : "forward";
  char unit[32], kernel[64];
  snprintf(unit, sizeof unit, "squares_%s", type);
  snprintf(kernel, sizeof kernel, "evoformer_%s_%s", pass, unit);
  planner.use_kernel(kSlot, unit, kernel, kShape.shared_bytes);
  plan->count = problem.count;
  return EVO_OK;
}

int run(const Plan& plan, const Operands& at, const Queue& queue) {
  const Params params{at.x, at.dout, at.result, plan.count};
  return queue.launch(kSlot, ceil_div<i64>(plan.count, kShape.threads), kShape.threads, &params);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_STRUCT(Problem), EVO_FIELD(Problem, count), EVO_FIELD(Problem, type),
    EVO_FIELD(Problem, flags),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::squares

EVO_DEFINE_STEP(squares)
