// Launches Hopper's update of short lines. With no terms, it only takes the norm.
#include "ops/diffusion_transformer/host/sm90.h"

namespace evo::diffusion_update {

using namespace diffusion;
using namespace sm90;

struct Plan {
  Problem problem;
  Patch patch;
};

bool shares_conditioning(const Problem& p) { return p.conditions != p.lines; }
i64 batch_of(const Problem& p) { return p.lines / (p.samples * p.tokens); }

i64 tiles_of(const Problem& p, Patch patch) {
  return batch_of(p) * ceil_div(p.tokens, patch.tokens) * ceil_div(p.samples, patch.samples);
}

// It weighs the number of tiles against the conditioning that each reads.
Patch patch_for(const Problem& p) {
  constexpr int kLines = kUpdateTiling.lines();
  const int room =
      (kUpdateTiling.stages_bytes() - kNormsOffset) / (norm_runs(p.key_norm) * kLineBytes);
  const auto time = [&](Patch patch) { return tiles_of(p, patch) * (4 * kLines + patch.tokens); };
  Patch best{kLines < room ? kLines : room, 1};
  for (int samples = 2; shares_conditioning(p) && samples <= p.samples && samples <= kLines;
       ++samples) {
    const Patch patch{kLines / samples, samples};
    if (patch.tokens <= room && time(patch) <= time(best)) best = patch;
  }
  return best;
}

int make_plan(const Problem& p, Planner& planner, Plan* plan) {
  if (p.lines < 1 || p.samples < 1 || p.tokens < 1 || p.terms < 0 || p.terms % 8) {
    return fail(planner.error, EVO_BAD_PROBLEM, "an update has no kernel for %d x %d", p.lines,
                p.terms);
  }
  *plan = {p, patch_for(p)};
  use_hopper_kernel(planner, 0, "update", kUpdateTiling.shared_bytes);
  return EVO_OK;
}

int describe(const Problem& p, const Operands& at, UpdateParams* params, evo_error* error) {
  constexpr int kChannels = kShortLine;
  const Patch patch = params->patch;
  const i64 batch = batch_of(p), sample = p.tokens, complex = p.samples * sample;
  const auto of_halves = [&](TensorMap* map, void* data, int width, int box, int planes,
                             Swizzle swizzle) {
    return encode_tensor_map(map, data, 2, swizzle,
                             {{width, 1, box},
                              {p.tokens, width, patch.tokens},
                              {p.samples, sample * width, patch.samples},
                              {batch, complex * width, 1},
                              {planes, batch * complex * width, 1}},
                             error);
  };
  const auto of_floats = [&](TensorMap* map, void* data) {
    return encode_tensor_map(map, data, 4, Swizzle::by_row,
                             {{32, 1, 32},
                              {p.tokens, kChannels, patch.tokens},
                              {p.samples, sample * kChannels, patch.samples},
                              {kChannels / 32, 32, kChannels / 32},
                              {batch, complex * kChannels, 1}},
                             error);
  };
  const auto of_conditioning = [&](TensorMap* map, void* data, i64 pitch, int runs) {
    const i64 samples = shares_conditioning(p) ? 1 : p.samples;
    return encode_tensor_map(map, data, 2, Swizzle::none,
                             {{kChannels, 1, kChannels},
                              {p.tokens, pitch, patch.tokens},
                              {runs, kChannels, runs},
                              {samples, sample * pitch, 1},
                              {batch, samples * sample * pitch, 1}},
                             error);
  };
  EVO_TRY(of_floats(&params->x, at.x));
  if (at.bounds) {
    const int runs = norm_runs(p.key_norm);
    EVO_TRY(of_conditioning(&params->norms, at.norms, p.norms_pitch, runs));
    EVO_TRY(of_halves(&params->normalised, at.normalised, kChannels, kChannels, runs / 2,
                      Swizzle::none));
  }
  if (p.terms == 0) return EVO_OK;
  EVO_TRY(of_floats(&params->result, at.result));
  EVO_TRY(of_conditioning(&params->gates, at.gates, p.gates_pitch, 1));
  EVO_TRY(of_halves(&params->operand, at.operand, p.terms, kStepChannels, 1, Swizzle::by_row));
  // Of each 32 lines, line 8a + 2b + c goes to row 8b + 2a + c.
  return encode_tensor_map(&params->weights, at.weights, 2, Swizzle::by_row,
                           {{p.terms, 1, kStepChannels},
                            {2, p.terms, 2},
                            {4, 8 * p.terms, 4},
                            {4, 2 * p.terms, 4},
                            {kChannels / 32, 32 * p.terms, kChannels / 32}},
                           error);
}

int run(const Plan& plan, const Operands& at, const Queue& queue) {
  const Problem& p = plan.problem;
  UpdateParams params{floats(at.line_scales),
                      floats(at.columns),
                      floats(at.update_mask),
                      floats(at.norm_columns),
                      floats(at.bounds),
                      floats(at.squares),
                      plan.patch,
                      ceil_div(p.terms, kStepChannels),
                      p.samples,
                      p.tokens,
                      p.key_norm,
                      shares_conditioning(p),
                      static_cast<float>(p.eps)};
  EVO_TRY(describe(p, at, &params, queue.error));
  return queue.launch(0, tiles_of(p, plan.patch), kUpdateTiling.threads, &params, Start::early);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_STRUCT(Problem), EVO_FIELD(Problem, lines), EVO_FIELD(Problem, terms),
    EVO_FIELD(Problem, samples), EVO_FIELD(Problem, tokens), EVO_FIELD(Problem, conditions),
    EVO_FIELD(Problem, gates_pitch), EVO_FIELD(Problem, norms_pitch), EVO_FIELD(Problem, key_norm),
    EVO_FIELD(Problem, eps),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::diffusion_update

EVO_DEFINE_STEP(diffusion_update)
