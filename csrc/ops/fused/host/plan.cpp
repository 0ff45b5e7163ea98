#include "ops/fused/host/plan.h"

namespace evo::fused {
namespace {

enum Slot { kWeightsSlot, kFirstSlot };

constexpr i64 kMaxTokens = i64{1} << 30;

// By Kernel.
constexpr const char* kNames[] = {"edges",
                                  "product",
                                  "qkv",
                                  "attended",
                                  "transition",
                                  "edges_backward",
                                  "product_backward",
                                  "attended_backward",
                                  "transition_backward",
                                  "gradient_of_x"};
static_assert(int(Type::boolean) == EVO_BOOL);

int value_bytes(const Settings& s) { return s.type == EVO_F32 ? 4 : 2; }

// The kernels tell types apart by elimination, so any other would be misread.
bool reads_every_type(const Settings& s, const Slots<Layout>& of) {
  for (const Layout& weight : of.weights) {
    if (weight.type < EVO_ABSENT || weight.type > EVO_F32) return false;
  }
  const auto is_read = [&](const Layout& layout) {
    return layout.type == EVO_ABSENT || layout.type == EVO_F32 || layout.type == s.type;
  };
  return is_read(of.x) && is_read(of.dout) && is_read(of.result) &&
         (is_read(of.mask) || of.mask.type == EVO_BOOL) &&
         (of.means.type == EVO_ABSENT || of.means.type == s.type) &&
         (of.update_mask.type == EVO_ABSENT || of.update_mask.type == EVO_F32);
}

int check(const Layer& layer, const Settings& s, const Slots<Layout>& layouts,
          const Planner& planner) {
  const i64 tokens = s.batch * s.rows * s.columns;
  if (tokens > kMaxTokens) {
    return fail(planner.error, EVO_BAD_PROBLEM,
                "%lld pairs, with their padding, are past the limit of 2^30; split the batch",
                tokens);
  }
  const bool is_typed =
      s.type == EVO_F16 || s.type == EVO_BF16 || (s.type == EVO_F32 && s.flags & EVO_ALLOW_TF32);
  const char* fault = nullptr;
  if (!planner.features.has(kMmaM16N8K16) || !is_typed ||
      (s.channels != 64 && s.channels != 128 && s.channels != 256) ||
      !has_kernel(Kernel(s.kernel), s.channels, value_bytes(s))) {
    fault = "has no kernel";
  } else if (!reads_every_type(s, layouts)) {
    fault = "has no kernel for these types";
  } else if (tokens < 1 || s.first_line < 0 || s.lines < 0 || !layer.takes(s, Kernel(s.kernel))) {
    fault = "is unknown, empty or too large, or ends in part of a slab or strip";
  }
  return fault ? fail(planner.error, EVO_BAD_PROBLEM, "the layer's fused step %s", fault) : EVO_OK;
}

Params params_of(const Settings& s, const Slots<Layout>& of) {
  const auto tensor = [](const Layout& l) {
    return Tensor{nullptr, l.batch, l.row, l.column, l.channel, Type(l.type)};
  };
  Params p{};
  p.x = tensor(of.x), p.dout = tensor(of.dout), p.result = tensor(of.result);
  p.update_mask = tensor(of.update_mask);
  p.mask = tensor(of.mask), p.dbias = tensor(of.dbias), p.means = tensor(of.means);
  p.planes.pitch = of.planes.pitch, p.dplanes.pitch = of.dplanes.pitch;
  p.projections.pitch = of.projections.pitch, p.dprojections.pitch = of.dprojections.pitch;
  p.hidden.pitch = of.hidden.pitch, p.dvalue.pitch = of.dvalue.pitch;
  p.attended.pitch = of.attended.pitch, p.standardised.pitch = of.standardised.pitch;
  p.dupdate.pitch = of.dupdate.pitch;

  p.tokens = s.batch * s.rows * s.columns;
  p.rows = tokenwise::divisor(s.rows), p.columns = tokenwise::divisor(s.columns);
  p.real_rows = s.real_rows, p.real_columns = s.real_columns;
  p.first_line = s.first_line, p.lines = s.lines, p.heads = s.heads;
  p.is_gated = s.flags & EVO_GATED, p.is_residual = s.flags & EVO_RESIDUAL;
  p.eps = s.eps;
  return p;
}

// With no layer, the kernel is in the weights' unit.
void use(Planner& planner, int slot, const Layer* layer, const Settings& s, const char* stem,
         int shared_bytes) {
  const char* type = s.type == EVO_F16 ? "f16" : s.type == EVO_BF16 ? "bf16" : "tf32";
  char unit[40], kernel[88];
  if (layer) {
    snprintf(unit, sizeof unit, "%s_%s_c%d", layer->name, type, s.channels);
  } else {
    snprintf(unit, sizeof unit, "fused_%s_weights", type);
  }
  snprintf(kernel, sizeof kernel, "evoformer_%s_%s", stem, unit);
  planner.use_kernel(slot, unit, kernel, shared_bytes);
}

void plan_weight_gradients(const Layer& layer, const Settings& s, const Slots<Layout>& layouts,
                           Planner& planner, GradientParams& p) {
  p.channels = s.channels;
  for (int i = 0; i < kMaxWeights; ++i) {
    p.weights[i].type = p.gradients[i].type = Type(layouts.weights[i].type);
  }
  layer.add_linears(s, {p});
  planner.reserve(p.blocks * 2 * p.channels * sizeof(float));
  use(planner, kWeightsSlot, nullptr, s, "linear_gradients", kLinearGradientShape.shared_bytes);
  use(planner, kFirstSlot, nullptr, s, "norm_gradients", 0);
}

int run_weight_gradients(GradientParams p, const Slots<void*>& at, const Queue& queue) {
  for (int i = 0; i < kMaxWeights; ++i) {
    p.weights[i].data = at.weights[i], p.gradients[i].data = at.gradients[i];
  }
  p.sums = static_cast<float*>(at.sums), p.partials = queue.workspace<float>(0);
  const int norms = p.first_out_block < p.blocks ? 2 : 1, threads = 32 * kGradientWarps;
  EVO_TRY(queue.launch(kWeightsSlot, p.blocks, threads, &p));
  return queue.launch(kFirstSlot, norms * 2 * p.channels / kGradientWarps, threads, &p,
                      Start::early);
}

}  // namespace

int plan_layer(const Layer& layer, const Settings& s, const Slots<Layout>& layouts,
               Planner& planner, Plan* plan) {
  EVO_TRY(check(layer, s, layouts, planner));
  const Kernel kernel = plan->kernel = Kernel(s.kernel);
  plan->gives_weight_gradients = s.flags & EVO_WEIGHT_GRADIENTS;
  if (plan->gives_weight_gradients) {
    plan_weight_gradients(layer, s, layouts, planner, plan->gradients = {});
    return EVO_OK;
  }
  plan->params = params_of(s, layouts);
  plan->slab_bytes = slab_bytes(s.channels, value_bytes(s));
  plan->vector_bytes = vector_bytes(s.channels, value_bytes(s));
  PackParams& pack = plan->pack = {};
  pack.channels = pack.columns = s.channels, pack.is_backward = kernel > Kernel::transition;
  for (int i = 0; i < kMaxWeights; ++i) pack.weights[i].type = Type(layouts.weights[i].type);
  const Packing packing{pack};
  packing.add_norm(kNorm, kNormWeight);
  layer.add_vectors(s, packing);

  const auto add_kernel = [&](Kernel added) {
    const Shape shape = shape_of(planner.features, added, s.channels, value_bytes(s));
    const int first = pack.slab_count, slot = kFirstSlot + plan->launch_count;
    layer.add_slabs(s, added, packing);
    plan->launches[plan->launch_count++] = {shape.threads, first, pack.slab_count - first};
    use(planner, slot, &layer, s, kNames[int(added)], shape.shared_bytes);
  };
  if (s.flags & EVO_PACKS_AHEAD) layer.add_slabs(s, layer.last, packing);
  add_kernel(kernel);
  if (!reaches_x(s.channels) &&
      (kernel == Kernel::edges_backward || kernel == Kernel::transition_backward)) {
    add_kernel(Kernel::gradient_of_x);
  }
  plan->is_packed = layouts.packed.type != EVO_ABSENT;
  if (plan->is_packed) return EVO_OK;
  use(planner, kWeightsSlot, nullptr, s, "pack", 0);
  planner.reserve(plan->vector_bytes + pack.slab_count * plan->slab_bytes);
  return EVO_OK;
}

int run_layer(const Plan& plan, const Slots<void*>& at, const Queue& queue) {
  if (plan.gives_weight_gradients) return run_weight_gradients(plan.gradients, at, queue);
  Params p = plan.params;
  uintptr_t all = 0;
  const auto aligned = [&](void* address) { return all |= uintptr_t(address), address; };
  p.x.data = aligned(at.x), p.dout.data = aligned(at.dout), p.result.data = aligned(at.result);
  p.update_mask.data = p.update_mask.channel ? aligned(at.update_mask) : at.update_mask;
  p.planes.data = aligned(at.planes), p.dplanes.data = aligned(at.dplanes);
  p.projections.data = aligned(at.projections), p.dprojections.data = aligned(at.dprojections);
  p.hidden.data = aligned(at.hidden), p.dvalue.data = aligned(at.dvalue);
  p.attended.data = aligned(at.attended), p.standardised.data = aligned(at.standardised);
  p.dupdate.data = aligned(at.dupdate), p.means.data = aligned(at.means);
  p.mask.data = at.mask, p.dbias.data = at.dbias, p.shrinkage = static_cast<float*>(at.shrinkage);
  p.shares = static_cast<float*>(aligned(at.sums));
  if (all % 16) return fail(queue.error, EVO_BAD_PROBLEM, "a layer's operand is not aligned");

  PackParams pack = plan.pack;
  for (int i = 0; i < kMaxWeights; ++i) pack.weights[i].data = at.weights[i];
  char* const packed = plan.is_packed ? static_cast<char*>(at.packed) : queue.workspace<char>(0);
  p.vectors = pack.packed_vectors = reinterpret_cast<float*>(packed);
  pack.packed_slabs = packed + plan.vector_bytes;
  for (int i = 0; i < pack.segment_count; ++i) {
    const Segment& segment = pack.segments[i];
    p.has_biases |= segment.start >= kOutBias * pack.channels && pack.weights[segment.weight].data;
  }
  const int pack_blocks = pack.slab_count * plan.slab_bytes / kPanelBytes +
                          ceil_div(plan.vector_bytes / 4, kPackThreads);
  if (!plan.is_packed) EVO_TRY(queue.launch(kWeightsSlot, pack_blocks, kPackThreads, &pack));

  const int tiles = ceil_div(p.tokens, kTileTokens);
  int blocks = tiles < queue.multiprocessors() ? tiles : queue.multiprocessors();
  if (p.shares && blocks > kShares) blocks = kShares;
  for (int i = 0; i < plan.launch_count; ++i) {
    const Launch& launch = plan.launches[i];
    p.slabs = pack.packed_slabs + launch.first_slab * plan.slab_bytes;
    p.slab_count = launch.slab_count;
    p.follows_packing = i == 0 && !plan.is_packed;
    EVO_TRY(queue.launch(kFirstSlot + i, blocks, launch.threads, &p, Start::early));
  }
  return EVO_OK;
}

}  // namespace evo::fused
