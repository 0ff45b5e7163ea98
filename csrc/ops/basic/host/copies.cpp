// Plans and launches several small copies at once.
#include "launcher/step.h"
#include "ops/basic/host/problem.h"

namespace evo::copies {

using namespace basic;

using Plan = CopiesParams;

static_assert(sizeof(Operands) == 2 * kMaxCopies * sizeof(void*));

int make_plan(const Problem& problem, Planner& planner, Plan* plan) {
  int blocks = 0;
  for (int i = 0; i < kMaxCopies; ++i) {
    blocks += ceil_div(problem.counts[i], kCopiedPerBlock);
    plan->copies[i] = {
        nullptr,           nullptr, Type(problem.source_types[i]), Type(problem.result_types[i]),
        problem.counts[i], blocks};
  }
  planner.use_kernel(0, "basic", "evoformer_copy_several_basic");
  return EVO_OK;
}

int run(const Plan& plan, const Operands& at, const Queue& queue) {
  void* addresses[2][kMaxCopies];
  memcpy(addresses, &at, sizeof at);
  CopiesParams p = plan;
  for (int i = 0; i < kMaxCopies; ++i) {
    p.copies[i].source = addresses[0][i], p.copies[i].result = addresses[1][i];
  }
  return queue.launch(0, p.copies[kMaxCopies - 1].end_block, kThreads, &p);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_STRUCT(Problem), EVO_FIELD(Problem, counts), EVO_FIELD(Problem, source_types),
    EVO_FIELD(Problem, result_types), kOperandsFact, EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::copies

EVO_DEFINE_STEP(copies)
