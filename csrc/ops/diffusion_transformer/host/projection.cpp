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
  return use_tilings(planner, "project", kProjectionTilings, p.tiling);
}

i64 tiles_of(const Plan& p, const ProductTiling& tiling) {
  const i64 down = ceil_div(p.lines, tiling.lines());
  return p.planes * down * ceil_div(p.width, tiling.columns / p.factors);
}

int run(const Plan& p, const Operands& at, const Queue& queue) {
  const int steps = ceil_div(p.terms, kStepChannels);
  // In the time that an SM takes to read a byte from L2. A second block hides the epilogue.
  const int slot = choose(kProjectionTilings, p.tiling, [&](const ProductTiling& tiling) {
    const int epilogue = tiling.resident > 1 ? 0 : 6 * tiling.lines() * tiling.columns;
    return ceil_div<i64>(tiles_of(p, tiling), queue.multiprocessors()) *
           (steps * tiling.stage_bytes() + epilogue);
  });
  const ProductTiling& tiling = kProjectionTilings[slot];
  ProjectionParams params{floats(at.result_scales),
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
  const auto describe = [&](TensorMap* map, void* data, i64 width, int columns, int lines,
                            bool swizzles) {
    return encode_tensor_map(map, data, 2, swizzles ? Swizzle::by_row : Swizzle::none,
                             {{width, 1, columns},
                              {p.lines, width, lines},
                              {p.planes, p.lines * width, 1},
                              {1, 0, 1},
                              {1, 0, 1}},
                             queue.error);
  };
  const int outbox = tiling.columns / (p.factors > 2 ? p.factors : 2);
  EVO_TRY(describe(&params.operand, at.operand, p.terms, kStepChannels, tiling.lines(), true));
  EVO_TRY(describe(&params.result, at.result, p.width, outbox, kStrip, swizzles_outbox(outbox)));
  const i64 factor = i64{p.width} * p.terms;
  EVO_TRY(encode_tensor_map(&params.weights, at.weights, 2, Swizzle::by_row,
                            {{p.terms, 1, kStepChannels},
                             {p.width, p.terms, tiling.columns / p.factors},
                             {p.factors, factor, p.factors},
                             {p.planes, p.factors * factor, 1},
                             {1, 0, 1}},
                            queue.error));
  const i64 blocks = blocks_for(tiles_of(p, tiling), tiling, queue);
  return queue.launch(slot, blocks, tiling.threads, &params, Start::early);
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
