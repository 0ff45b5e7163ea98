// Plans and launches a copy, a fill or a sum.
#include "launcher/step.h"
#include "ops/basic/host/problem.h"

namespace evo::reduction {

using namespace basic;

// A long sum with few results takes two launches, with each block's share in the workspace.
struct Plan {
  Params launches[2];
  int launch_count;
  bool is_vectorised;
};

namespace {

constexpr i64 kBlocksThatFillAGpu = 1024, kTermsWorthAThread = 16;

bool is_typed(int type) { return type >= EVO_F16 && type <= EVO_I32; }

bool can_vectorise(const Problem& p) {
  const bool reads = p.terms > 0;
  bool can = p.flags & EVO_ALIGNED && p.sizes[0] % kVector == 0 && p.result[0] == 1 &&
             p.result_type <= EVO_F32 && p.term_stride % kVector == 0 &&
             (!reads || (p.source[0] == 1 && p.source_type <= EVO_F32));
  for (int i = 1; i < p.rank; ++i) can = can && (p.source[i] | p.result[i]) % kVector == 0;
  return can;
}

// Neighbouring threads read neighbouring elements, and every thread has a few terms if it can.
int lane_bits(const Params& p) {
  int bits = 0;
  while (p.term_stride != 1 && bits < 4 && i64{1} << bits < p.axes[0].size) ++bits;
  while (bits < kThreadBits && 4 * (kThreads >> bits) > p.terms) ++bits;
  return bits;
}

i64 blocks(const Params& p) { return ceil_div(p.count, i64{1} << p.lane_bits) * p.parts; }

}  // namespace

int make_plan(const Problem& problem, Planner& planner, Plan* plan) {
  if (problem.rank < 1 || problem.rank > kMaxAxes || !is_typed(problem.result_type) ||
      (problem.terms > 0 && !is_typed(problem.source_type))) {
    return fail(planner.error, EVO_BAD_PROBLEM, "no kernel copies or sums these axes and types");
  }
  plan->is_vectorised = can_vectorise(problem);
  const int width = plan->is_vectorised ? kVector : 1;
  Params& first = plan->launches[0];
  first.source_type = Type(problem.source_type), first.result_type = Type(problem.result_type);
  first.rank = problem.rank, first.count = first.parts = 1;
  for (int i = 0; i < problem.rank; ++i) {
    const int step = i == 0 ? width : 1;
    first.axes[i] = {problem.sizes[i] / step, problem.source[i] * step, problem.result[i] * step};
    first.count *= first.axes[i].size;
  }
  first.terms = problem.terms, first.term_stride = problem.term_stride;
  first.initial = problem.initial, first.adds = problem.flags & EVO_ADDS;
  first.lane_bits = lane_bits(first);
  if (first.count < 1 || blocks(first) >> 31) {
    return fail(planner.error, EVO_BAD_PROBLEM, "a copy or a sum is empty or too large");
  }
  planner.use_kernel(
      0, "basic", plan->is_vectorised ? "evoformer_reduce_vectors_basic" : "evoformer_reduce_basic",
      kShape.shared_bytes);

  const i64 worth = first.terms / (kTermsWorthAThread * (kThreads >> first.lane_bits));
  const i64 needed = kBlocksThatFillAGpu / blocks(first), parts = worth < needed ? worth : needed;
  plan->launch_count = parts > 1 ? 2 : 1;
  if (parts <= 1) return EVO_OK;

  Params& second = plan->launches[1] = first;
  i64 stride = width;
  for (int i = 0; i < first.rank; ++i) {
    first.axes[i].result = second.axes[i].source = stride;
    stride *= first.axes[i].size;
  }
  first.result_type = second.source_type = Type::f32;
  first.initial = -0.0f, first.adds = false;
  first.parts = second.terms = parts;
  first.part_stride = second.term_stride = stride;
  second.lane_bits = lane_bits(second);
  planner.reserve(parts * stride * sizeof(float));
  return EVO_OK;
}

int run(const Plan& plan, const Operands& at, const Queue& queue) {
  if (plan.is_vectorised && (uintptr_t(at.source) | uintptr_t(at.result)) % 16) {
    return fail(queue.error, EVO_BAD_PROBLEM, "a tensor is less aligned than planned");
  }
  for (int i = 0; i < plan.launch_count; ++i) {
    Params p = plan.launches[i];
    p.source = i == 0 ? at.source : queue.workspace<void>(0);
    p.result = i + 1 == plan.launch_count ? at.result : queue.workspace<void>(0);
    EVO_TRY(queue.launch(0, blocks(p), kThreads, &p));
  }
  return EVO_OK;
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_CONSTANT(EVO_ADDS),
    EVO_STRUCT(Problem), EVO_FIELD(Problem, sizes), EVO_FIELD(Problem, source),
    EVO_FIELD(Problem, result), EVO_FIELD(Problem, terms), EVO_FIELD(Problem, term_stride),
    EVO_FIELD(Problem, rank), EVO_FIELD(Problem, source_type), EVO_FIELD(Problem, result_type),
    EVO_FIELD(Problem, flags), EVO_FIELD(Problem, initial),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::reduction

EVO_DEFINE_STEP(reduction)
