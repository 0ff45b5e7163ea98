// A diffusion transformer's kernels. The builder compiles this in float32 and, where there are
// tensor cores, in float16.
#include "ops/diffusion_transformer/attention.cuh"
#include "ops/diffusion_transformer/between.cuh"
#include "ops/diffusion_transformer/bias.cuh"
#include "ops/diffusion_transformer/weights.cuh"

using namespace evo;
using namespace evo::diffusion;

#define EVO_LINE_KERNEL(NAME, FUNCTION, LONGEST)                                              \
  EVO_KERNEL(NAME, kLineShape, const LineParams p) {                                          \
    with_known_length<LONGEST>(p, [](const LineParams& known) { FUNCTION<LONGEST>(known); }); \
  }

EVO_KERNEL(stage_weights, kLineShape, const WeightParams p) { stage_weights(p); }
EVO_KERNEL(bound_norms, kLineShape, const WeightParams p) { bound_norms(p); }

EVO_KERNEL(stage_bias, kBiasShape, const BiasParams p) {
  p.is_bf16 ? stage_bias<bf16>(p) : stage_bias<float>(p);
}

EVO_KERNEL(condition, kLineShape, const LineParams p) { normalise_condition(p); }
EVO_LINE_KERNEL(normalise_short, add_and_normalise, kShortLine)
EVO_LINE_KERNEL(normalise_long, add_and_normalise, kLongLine)
EVO_LINE_KERNEL(activate_short, activate, 2 * kShortLine)
EVO_LINE_KERNEL(activate_long, activate, 2 * kLongLine)
EVO_LINE_KERNEL(heads_short, normalise_heads, kShortLine)
EVO_LINE_KERNEL(heads_long, normalise_heads, kLongLine)

EVO_KERNEL(attend_narrow, attention_shape(kNarrowHeads, kIsExact), const AttentionParams p) {
  Attention<kNarrowHeads.width, kNarrowHeads.warps>(p).run();
}

#ifdef EVO_WIDE
EVO_KERNEL(attend_wide, attention_shape(kWideHeads, kIsExact), const AttentionParams p) {
  Attention<kWideHeads.width, kWideHeads.warps>(p).run();
}
#endif

#ifdef EVO_EXACT
EVO_LINE_KERNEL(keys_short, scale_keys, 2 * kShortLine)
EVO_LINE_KERNEL(keys_long, scale_keys, 2 * kLongLine)
#endif

#ifdef EVO_SPLITS
EVO_KERNEL(measure_weights, kLineShape, const WeightParams p) { measure_weights(p); }
EVO_KERNEL(split, kLineShape, const LineParams p) { split_lines(p); }
#endif
