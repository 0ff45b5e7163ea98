// Launches Hopper's update of x. With no terms, it only takes the norm.
#include "ops/diffusion_transformer/host/sm90.h"

namespace evo::diffusion_update {

using namespace diffusion;
using namespace sm90;
using Plan = Problem;

int make_plan(const Problem& p, Planner& planner, Plan* plan) {
  const bool is_long = p.channels == kLongLine && p.key_norm == kNoKeyNorm;
  if (p.lines < 1 || p.terms < 0 || p.terms % 8 || !(is_long || p.channels == kShortLine)) {
    return fail(planner.error, EVO_BAD_PROBLEM, "an update has no kernel for %d x %d x %d", p.lines,
                p.terms, p.channels);
  }
  *plan = p;
  return use_kernels(planner, "update", kUpdateTilings, p.tiling);
}

i64 blocks_of(const Plan& p, const ProductTiling& tiling) {
  return i64{ceil_div(p.lines, tiling.lines())} * tiling.cluster;
}

int run(const Plan& p, const Operands& at, const Queue& queue) {
  const int steps = ceil_div(p.terms, kStepChannels);
  const int slot = choose(kUpdateTilings, p.tiling, [&](const ProductTiling& tiling) {
    if (tiling.columns * tiling.cluster != p.channels) return double{INFINITY};
    return ceil_div<i64>(blocks_of(p, tiling), queue.multiprocessors()) * step_time(tiling);
  });
  const ProductTiling& tiling = kUpdateTilings[slot];
  UpdateParams params{{},
                      {},
                      floats(at.x),
                      floats(at.line_scales),
                      floats(at.column_scales),
                      floats(at.update_mask),
                      static_cast<f16*>(at.gates),
                      static_cast<f16*>(at.norms),
                      floats(at.norm_units),
                      floats(at.bounds),
                      floats(at.result),
                      static_cast<f16*>(at.normalised),
                      floats(at.squares),
                      p.lines,
                      steps,
                      p.samples,
                      p.tokens,
                      p.conditions,
                      p.gates_pitch,
                      p.norms_pitch,
                      p.key_norm,
                      static_cast<float>(p.eps)};
  if (steps > 0) {
    EVO_TRY(
        describe_operand(&params.operand, at.operand, 1, p.lines, p.terms, tiling, queue.error));
    // Of each 32 lines, line 8a + 2b + c goes to row 8b + 2a + c.
    EVO_TRY(encode_tensor_map(&params.weights, at.weights, 2, Swizzle::by_row,
                              {{p.terms, 1, kStepChannels},
                               {2, p.terms, 2},
                               {4, 8 * p.terms, 4},
                               {4, 2 * p.terms, 4},
                               {p.channels / 32, 32 * p.terms, tiling.columns / 32}},
                              queue.error));
  }
  return queue.launch(slot, blocks_of(p, tiling), tiling.threads, &params, Start::early);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_STRUCT(Problem), EVO_FIELD(Problem, tiling), EVO_FIELD(Problem, lines),
    EVO_FIELD(Problem, channels), EVO_FIELD(Problem, terms), EVO_FIELD(Problem, samples),
    EVO_FIELD(Problem, tokens), EVO_FIELD(Problem, conditions), EVO_FIELD(Problem, gates_pitch),
    EVO_FIELD(Problem, norms_pitch), EVO_FIELD(Problem, key_norm), EVO_FIELD(Problem, eps),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::diffusion_update

EVO_DEFINE_STEP(diffusion_update)
