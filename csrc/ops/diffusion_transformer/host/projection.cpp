// Launches Hopper's product of a norm.
#include "ops/diffusion_transformer/host/sm90.h"

namespace evo::diffusion_projection {

using namespace diffusion;
using namespace sm90;
using Plan = Problem;

static_assert(int{EVO_CONDITIONING} == kConditioning && int{EVO_HIDDEN_UNITS} == kHiddenUnits);

int make_plan(const Problem& p, Planner& planner, Plan* plan) {
  const bool has_factors = p.factors >= 2 && p.factors <= kMostFactors;
  if (p.planes < 1 || p.planes > 2 || p.lines < 1 || p.terms < 1 || p.terms % 8 || p.width < 1 ||
      p.width % 8 || !(p.epilogue == EVO_HIDDEN_UNITS ? has_factors : p.factors == 1)) {
    return fail(planner.error, EVO_BAD_PROBLEM, "a projection has no kernel for %d x %d x %d",
                p.lines, p.terms, p.width);
  }
  *plan = p;
  return use_kernels(planner, "project", kProjectionTilings, p.tiling);
}

i64 tiles_of(const Plan& p, const ProductTiling& tiling) {
  const i64 down = round_up(ceil_div(p.lines, tiling.lines()), tiling.cluster);
  return p.planes * down * ceil_div(p.width, tiling.columns / p.factors);
}

int run(const Plan& p, const Operands& at, const Queue& queue) {
  const int steps = ceil_div(p.terms, kStepChannels);
  const int slot = choose(kProjectionTilings, p.tiling, [&](const ProductTiling& tiling) {
    if (tiling.columns % (8 * p.factors)) return double{INFINITY};
    return ceil_div<i64>(tiles_of(p, tiling), queue.multiprocessors()) * step_time(tiling);
  });
  const ProductTiling& tiling = kProjectionTilings[slot];
  ProjectionParams params{{},
                          {},
                          static_cast<f16*>(at.result),
                          floats(at.result_scales),
                          floats(at.columns),
                          floats(at.line_terms),
                          p.epilogue,
                          p.planes,
                          p.lines,
                          steps,
                          p.factors,
                          p.width,
                          p.columns_pitch,
                          p.channels,
                          p.runs,
                          p.shift_runs,
                          p.gate_runs};
  EVO_TRY(describe_operand(&params.operand, at.operand, p.planes, p.lines, p.terms, tiling,
                           queue.error));
  const i64 factor = i64{p.width} * p.terms;
  EVO_TRY(encode_tensor_map(&params.weights, at.weights, 2, Swizzle::by_row,
                            {{p.terms, 1, kStepChannels},
                             {p.width, p.terms, tiling.columns / p.factors},
                             {p.factors, factor, p.factors},
                             {p.planes, p.factors * factor, 1},
                             {1, 0, 1}},
                            queue.error));
  const i64 room = round_up(queue.multiprocessors() * tiling.resident, tiling.cluster);
  const i64 tiles = tiles_of(p, tiling);
  return queue.launch(slot, tiles < room ? tiles : room, tiling.threads, &params, Start::early);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_CONSTANT(EVO_IN_UNITS), EVO_CONSTANT(EVO_CONDITIONING), EVO_CONSTANT(EVO_HIDDEN_UNITS),
    EVO_STRUCT(Problem), EVO_FIELD(Problem, tiling), EVO_FIELD(Problem, epilogue),
    EVO_FIELD(Problem, planes), EVO_FIELD(Problem, lines), EVO_FIELD(Problem, terms),
    EVO_FIELD(Problem, factors), EVO_FIELD(Problem, width), EVO_FIELD(Problem, columns_pitch),
    EVO_FIELD(Problem, channels), EVO_FIELD(Problem, runs), EVO_FIELD(Problem, shift_runs),
    EVO_FIELD(Problem, gate_runs),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::diffusion_projection

EVO_DEFINE_STEP(diffusion_projection)
