// Chooses a tiling of attention, and launches it.
#include "ops/diffusion_transformer/host/sm90.h"

namespace evo::diffusion_attention {

using namespace diffusion;

struct Plan {
  Problem problem;
  AttentionTiling tiling;
  bool has_wgmma;
};

i64 tasks_of(const Problem& p, const sm90::AttentionShape& shape) {
  return i64{p.batch} * p.samples * p.heads * ceil_div(p.tokens, shape.queries());
}

int run_on_wgmma(const Problem& p, const AttentionParams& common, const Queue& queue) {
  const int slot = sm90::choose(sm90::kAttentionShapes, p.tiling, [&](const auto& shape) {
    return ceil_div<i64>(tasks_of(p, shape), queue.multiprocessors()) * shape.tile_bytes();
  });
  const sm90::AttentionShape& shape = sm90::kAttentionShapes[slot];
  sm90::HopperAttentionParams params{common, int(tasks_of(p, shape))};
  // The queries and the gates, or the keys and the values.
  const auto describe = [&](TensorMap* map, const void* data, i64 pitch, Swizzle swizzle, int width,
                            int tokens, int parts) {
    return encode_tensor_map(map, const_cast<void*>(data), 2, swizzle,
                             {{p.width, 1, width},
                              {p.tokens, pitch, tokens},
                              {2, p.heads * p.width, parts},
                              {p.heads, p.width, 1},
                              {i64{p.batch} * p.samples, p.tokens * pitch, 1}},
                             queue.error);
  };
  EVO_TRY(describe(&params.queries, common.queries.sums, p.pitch, Swizzle::none, sm90::kQueryPitch,
                   shape.queries(), 2));
  EVO_TRY(describe(&params.keys, common.keys, p.keys_pitch, Swizzle::by_row, sm90::kStepChannels,
                   sm90::kStageKeys, 1));
  // In words of two values. A box's rows are the longest that TMA takes.
  constexpr int kRow = 256;
  const i64 window = round_up(p.tokens, kPaddedKeys) * kWindow / 2;
  const i64 windows = ceil_div(p.tokens, kWindow);
  EVO_TRY(encode_tensor_map(&params.bias, const_cast<void*>(common.bias), 4, Swizzle::none,
                            {{kRow, 1, kRow},
                             {window / kRow, kRow, kTileValues / kRow},
                             {windows, window, shape.queries() / kWindow},
                             {p.heads, windows * window, 1},
                             {p.batch, p.bias_batch / 2, 1}},
                            queue.error));
  const i64 blocks = sm90::blocks_for(params.tasks, shape, queue);
  return queue.launch(slot, blocks, shape.threads, &params, Start::early);
}

int make_plan(const Problem& p, Planner& planner, Plan* plan) {
  if (p.batch < 1 || p.samples < 1 || p.tokens < 1 || p.key_count < 1 || p.heads < 1 ||
      (p.width != kNarrowHeads.width && p.width != kWideHeads.width) ||
      i64{p.tokens} * p.keys_pitch >> 31) {
    return fail(planner.error, EVO_BAD_PROBLEM, "attention has no kernel for %d tokens of width %d",
                p.tokens, p.width);
  }
  const bool is_narrow = p.width == kNarrowHeads.width;
  *plan = {p, is_narrow ? kNarrowHeads : kWideHeads,
           !is_narrow && p.type == EVO_F16 && planner.features.has(kWgmma | kTma)};
  if (plan->has_wgmma) {
    return sm90::use_tilings(planner, "attend", sm90::kAttentionShapes, p.tiling);
  }
  use_kernel(planner, p.type, is_narrow ? "attend_narrow" : "attend_wide",
             attention_shape(plan->tiling, p.type == EVO_F32).shared_bytes);
  return EVO_OK;
}

int run(const Plan& plan, const Operands& at, const Queue& queue) {
  const Problem& p = plan.problem;
  if (at.indices && plan.tiling.queries() != kWindow) {
    return fail(queue.error, EVO_BAD_PROBLEM, "the heads are too wide for windows");
  }
  const AttentionParams params{
      {at.sums, floats(at.line_scales), floats(at.columns), p.pitch, p.columns_pitch},
      at.keys,
      floats(at.key_units),
      at.bias,
      static_cast<const int*>(at.indices),
      at.result,
      p.bias_batch,
      p.keys_pitch,
      p.samples,
      p.tokens,
      p.key_count,
      p.heads,
      static_cast<float>(p.scale_log2)};
  if (plan.has_wgmma) return run_on_wgmma(p, params, queue);
  const i64 blocks = i64{p.batch} * p.samples * p.heads * ceil_div(p.tokens, plan.tiling.queries());
  return queue.launch(0, blocks, 32 * plan.tiling.warps, &params, Start::early);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_STRUCT(Problem), EVO_FIELD(Problem, bias_batch), EVO_FIELD(Problem, type),
    EVO_FIELD(Problem, batch), EVO_FIELD(Problem, samples), EVO_FIELD(Problem, tokens),
    EVO_FIELD(Problem, key_count), EVO_FIELD(Problem, heads), EVO_FIELD(Problem, width),
    EVO_FIELD(Problem, pitch), EVO_FIELD(Problem, columns_pitch), EVO_FIELD(Problem, keys_pitch),
    EVO_FIELD(Problem, tiling), EVO_FIELD(Problem, scale_log2),
    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::diffusion_attention

EVO_DEFINE_STEP(diffusion_attention)
