// Plans and launches the step.
#include "launcher/step.h"

#include "ops/atom_sums/host/problem.h"
#include "ops/atom_sums/params.h"

namespace evo::atom_sums {

using Plan = Problem;

int make_plan(const Problem& p, Planner& planner, Plan* plan) {
  if (p.sums < 1 || p.channels < 1 || p.channels % kWidth ||
      (p.type != EVO_F32 && p.type != EVO_BF16)) {
    return fail(planner.error, EVO_BAD_PROBLEM, "there is no kernel for %d sums of %d channels",
                p.sums, p.channels);
  }
  planner.use_kernel(0, "atom_sums", "evoformer_add_atom_sums", kShape.shared_bytes);
  *plan = p;
  return EVO_OK;
}

int run(const Plan& p, const Operands& at, const Queue& queue) {
  const Params params{at.x,
                      static_cast<const int*>(at.rows),
                      static_cast<const int*>(at.starts),
                      static_cast<const float*>(at.weights),
                      static_cast<const float*>(at.addend),
                      static_cast<float*>(at.result),
                      p.lines,
                      p.terms,
                      p.sums,
                      p.channels,
                      p.type == EVO_BF16,
                      p.is_rectified != 0};
  const i64 threads = i64{p.sums} * (p.channels / kWidth);
  return queue.launch(0, ceil_div<i64>(threads, kShape.threads), kShape.threads, &params);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_STRUCT(Problem), EVO_FIELD(Problem, type), EVO_FIELD(Problem, lines),
    EVO_FIELD(Problem, terms), EVO_FIELD(Problem, sums), EVO_FIELD(Problem, channels),
    EVO_FIELD(Problem, is_rectified),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::atom_sums

EVO_DEFINE_STEP(atom_sums)
