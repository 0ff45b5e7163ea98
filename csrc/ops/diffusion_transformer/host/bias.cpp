// Launches the kernel that stages the pair bias.
#include "ops/diffusion_transformer/host/units.h"

namespace evo::diffusion_bias {

using namespace diffusion;
using Plan = Problem;

int make_plan(const Problem& p, Planner& planner, Plan* plan) {
  if (p.rows < 1 || p.keys < 1 || p.planes < 1 || p.window < 1 ||
      (p.pair_type != EVO_F32 && p.pair_type != EVO_BF16)) {
    return fail(planner.error, EVO_BAD_PROBLEM, "the pair bias is empty, or of another type");
  }
  use_kernel(planner, p.type, "stage_bias");
  *plan = p;
  return EVO_OK;
}

int run(const Plan& p, const Operands& at, const Queue& queue) {
  const BiasParams params{
      at.pair, floats(at.mask), at.result, p.plane_pitch, p.rows,
      p.keys,  p.planes,        p.window,  p.key_pitch,   p.pair_type == EVO_BF16};
  const i64 threads = i64{round_up(p.rows, kWindow)} * p.planes;
  return queue.launch(0, ceil_div<i64>(threads, kBiasShape.threads), kBiasShape.threads, &params);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_STRUCT(Problem), EVO_FIELD(Problem, plane_pitch), EVO_FIELD(Problem, type),
    EVO_FIELD(Problem, pair_type), EVO_FIELD(Problem, rows), EVO_FIELD(Problem, keys),
    EVO_FIELD(Problem, planes), EVO_FIELD(Problem, window), EVO_FIELD(Problem, key_pitch),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::diffusion_bias

EVO_DEFINE_STEP(diffusion_bias)
