// Plans and launches one fused stage of a layer: the packing of its weights, then its kernels.
#include "launcher/op.h"
#include "ops/pair_layers/host/fused_weights.h"

namespace evo::fused_layers {

struct Launch {
  int threads, first_slab, slab_count;
};

// All but the addresses.
struct Plan {
  bool gives_weight_gradients, is_packed;
  Params params;
  union {
    PackParams pack;
    GradientParams gradients;
  };
  Launch launches[2];
  int launch_count, slab_bytes, vector_bytes;
};

namespace {

enum Slot { kWeightsSlot, kFirstSlot };

constexpr i64 kMaxTokens = i64{1} << 30;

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
// By stage.
constexpr Kernel kBackwardKernels[] = {Kernel::edges_backward, Kernel::product_backward,
                                       Kernel::gradient_of_x, Kernel::attended_backward,
                                       Kernel::transition_backward};
static_assert(int(Kernel::transition) == EVO_TRANSITION && int(Type::boolean) == EVO_BOOL);

int value_bytes(const Problem& p) { return p.type == EVO_F32 ? 4 : 2; }

Kernel kernel_of(const Problem& p) {
  return p.flags & (EVO_BACKWARD | EVO_WEIGHT_GRADIENTS) ? kBackwardKernels[p.stage]
                                                         : Kernel(p.stage);
}

// The kernels tell types apart by elimination, so any other would be misread.
bool reads_every_type(const Problem& p) {
  for (const int type : p.weight_types) {
    if (type < EVO_ABSENT || type > EVO_F32) return false;
  }
  const auto is_read = [&](const Strides& s) {
    return s.type == EVO_ABSENT || s.type == EVO_F32 || s.type == p.type;
  };
  return is_read(p.x) && is_read(p.dout) && is_read(p.result) &&
         (is_read(p.mask) || p.mask.type == EVO_BOOL) &&
         (p.means.type == EVO_ABSENT || p.means.type == p.type) &&
         (p.update_mask.type == EVO_ABSENT || p.update_mask.type == EVO_F32);
}

int check(const Problem& p, const Planner& planner) {
  const i64 tokens = p.batch * p.rows * p.columns;
  if (tokens > kMaxTokens) {
    return fail(planner.error, EVO_BAD_PROBLEM,
                "%lld pairs, with their padding, are past the limit of 2^30; split the batch",
                tokens);
  }
  constexpr int kLinesOverChannels[] = {2, 0, 3, 0, kMaxFactor};
  // The edges may end in part of a slab, whose other lines are still projected.
  const bool gives_edges = p.stage == EVO_EDGES;
  const int end = p.first_line + (gives_edges ? ceil_div(p.lines, 32) * 32 : p.lines);
  const bool is_typed =
      p.type == EVO_F16 || p.type == EVO_BF16 || (p.type == EVO_F32 && p.flags & EVO_ALLOW_TF32);
  const char* fault = nullptr;
  if (p.stage < EVO_EDGES || p.stage > EVO_TRANSITION) {
    fault = "is unknown";
  } else if (!planner.features.has(kMmaM16N8K16) || !is_typed ||
             (p.channels != 64 && p.channels != 128 && p.channels != 256) ||
             !has_kernel(kernel_of(p), p.channels, value_bytes(p))) {
    fault = "has no kernel";
  } else if (!reads_every_type(p)) {
    fault = "has no kernel for these types";
  } else if (tokens < 1 || p.heads < 0 || p.heads > kMaxHeads || p.first_line < 0 || p.lines < 0 ||
             end > kLinesOverChannels[p.stage] * p.channels) {
    fault = "is empty or too large";
  } else if ((p.first_line | p.lines) % (gives_edges ? 8 : kSlabLines) ||
             (p.stage <= EVO_PRODUCT && tokens % kStrip)) {
    fault = "ends in part of a slab or strip";
  }
  return fault ? fail(planner.error, EVO_BAD_PROBLEM, "the layer's fused stage %s", fault) : EVO_OK;
}

Params params_of(const Problem& problem) {
  const auto stream = [](const Strides& s) {
    return Stream{nullptr, s.batch, s.row, s.column, s.channel, Type(s.type)};
  };
  Params p{};
  p.x = stream(problem.x), p.dout = stream(problem.dout), p.result = stream(problem.result);
  p.update_mask = stream(problem.update_mask);
  p.mask = stream(problem.mask), p.dbias = stream(problem.dbias), p.means = stream(problem.means);
  p.planes.pitch = problem.planes, p.dplanes.pitch = problem.dplanes;
  p.projections.pitch = problem.projections, p.dprojections.pitch = problem.dprojections;
  p.hidden.pitch = problem.hidden, p.dhidden.pitch = problem.dhidden;
  p.attended.pitch = problem.attended, p.standardised.pitch = problem.standardised;
  p.dupdate.pitch = problem.dupdate;

  p.tokens = problem.batch * problem.rows * problem.columns;
  p.rows = pair_layers::divisor(problem.rows), p.columns = pair_layers::divisor(problem.columns);
  p.stream_rows = problem.stream_rows, p.stream_columns = problem.stream_columns;
  p.first_line = problem.first_line, p.lines = problem.lines, p.heads = problem.heads;
  p.is_gated = problem.flags & EVO_GATED, p.is_residual = problem.flags & EVO_RESIDUAL;
  p.eps = problem.eps;
  return p;
}

// `channels` is 0 for the weights' unit.
void use(Planner& planner, int slot, const Problem& problem, int channels, const char* stem,
         int shared_bytes) {
  const char* type = problem.type == EVO_F16 ? "f16" : problem.type == EVO_BF16 ? "bf16" : "tf32";
  char unit[40], kernel[88];
  if (channels) {
    snprintf(unit, sizeof unit, "pair_layers_%s_c%d", type, channels);
  } else {
    snprintf(unit, sizeof unit, "pair_layers_%s_weights", type);
  }
  snprintf(kernel, sizeof kernel, "evoformer_%s_%s", stem, unit);
  planner.use_kernel(slot, unit, kernel, shared_bytes);
}

void plan_weight_gradients(const Problem& problem, Planner& planner, GradientParams* p) {
  *p = {};
  p->channels = problem.channels;
  for (int i = 0; i < kMaxWeights; ++i) {
    p->weights[i].type = p->gradients[i].type = Type(problem.weight_types[i]);
  }
  add_linears(problem, p);
  planner.reserve(p->blocks * 2 * p->channels * sizeof(float));
  use(planner, kWeightsSlot, problem, 0, "linear_gradients", kLinearGradientShape.shared_bytes);
  use(planner, kFirstSlot, problem, 0, "norm_gradients", 0);
}

void set_addresses(Weight (&weights)[kMaxWeights], const Operands& at, size_t offset) {
  const char* first = reinterpret_cast<const char*>(&at) + offset;
  for (int i = 0; i < kMaxWeights; ++i) {
    memcpy(&weights[i].data, first + i * sizeof(void*), sizeof(void*));
  }
}

int run_weight_gradients(GradientParams p, const Operands& at, const Queue& queue) {
  set_addresses(p.weights, at, offsetof(Operands, w0));
  set_addresses(p.gradients, at, offsetof(Operands, dw0));
  p.sums = static_cast<float*>(at.sums), p.partials = queue.workspace<float>(0);
  const int norms = p.first_out_block < p.blocks ? 2 : 1, threads = 32 * kGradientWarps;
  EVO_TRY(queue.launch(kWeightsSlot, p.blocks, threads, &p));
  return queue.launch(kFirstSlot, norms * 2 * p.channels / kGradientWarps, threads, &p,
                      Start::early);
}

}  // namespace

int make_plan(const Problem& problem, Planner& planner, Plan* plan) {
  EVO_TRY(check(problem, planner));
  plan->gives_weight_gradients = problem.flags & EVO_WEIGHT_GRADIENTS;
  if (plan->gives_weight_gradients) {
    plan_weight_gradients(problem, planner, &plan->gradients);
    return EVO_OK;
  }
  plan->params = params_of(problem);
  PackParams& pack = plan->pack = {};
  plan->slab_bytes = slab_bytes(problem.channels, value_bytes(problem));
  plan->vector_bytes = vector_bytes(problem.channels, value_bytes(problem));
  pack.channels = problem.channels, pack.is_backward = problem.flags & EVO_BACKWARD;
  for (int i = 0; i < kMaxWeights; ++i) pack.weights[i].type = Type(problem.weight_types[i]);
  add_vectors(problem, &pack);

  const auto add_kernel = [&](Kernel kernel) {
    const Shape shape = shape_of(planner.features, kernel, problem.channels, value_bytes(problem));
    const int first = pack.slab_count, slot = kFirstSlot + plan->launch_count;
    add_slabs(problem, kernel, &pack);
    plan->launches[plan->launch_count++] = {shape.threads, first, pack.slab_count - first};
    use(planner, slot, problem, problem.channels, kNames[int(kernel)], shape.shared_bytes);
  };
  const Kernel kernel = kernel_of(problem);
  const bool is_packed_once = problem.flags & EVO_PACKED_ONCE;
  plan->is_packed = is_packed_once && (kernel == Kernel::product || kernel == Kernel::attended);
  if (is_packed_once && kernel == Kernel::edges) add_slabs(problem, Kernel::product, &pack);
  if (is_packed_once && kernel == Kernel::qkv) add_slabs(problem, Kernel::attended, &pack);
  add_kernel(kernel);
  if (!reaches_x(problem.channels) &&
      (kernel == Kernel::edges_backward || kernel == Kernel::transition_backward)) {
    add_kernel(Kernel::gradient_of_x);
  }
  if (plan->is_packed) return EVO_OK;
  use(planner, kWeightsSlot, problem, 0, "pack", 0);
  planner.reserve(plan->vector_bytes + pack.slab_count * plan->slab_bytes);
  return EVO_OK;
}

int run(const Plan& plan, const Operands& at, const Queue& queue) {
  if (plan.gives_weight_gradients) return run_weight_gradients(plan.gradients, at, queue);
  Params p = plan.params;
  uintptr_t all = 0;
  const auto aligned = [&](void* address) { return all |= uintptr_t(address), address; };
  p.x.data = aligned(at.x), p.dout.data = aligned(at.dout), p.result.data = aligned(at.result);
  p.update_mask.data = p.update_mask.channel ? aligned(at.update_mask) : at.update_mask;
  p.planes.data = aligned(at.planes), p.dplanes.data = aligned(at.dplanes);
  p.projections.data = aligned(at.projections), p.dprojections.data = aligned(at.dprojections);
  p.hidden.data = aligned(at.hidden), p.dhidden.data = aligned(at.dhidden);
  p.attended.data = aligned(at.attended), p.standardised.data = aligned(at.standardised);
  p.dupdate.data = aligned(at.dupdate), p.means.data = aligned(at.means);
  p.mask.data = at.mask, p.dbias.data = at.dbias, p.shrinkage = static_cast<float*>(at.shrinkage);
  p.shares = static_cast<float*>(aligned(at.sums));
  if (all % 16) return fail(queue.error, EVO_BAD_PROBLEM, "a layer's operand is not aligned");

  PackParams pack = plan.pack;
  set_addresses(pack.weights, at, offsetof(Operands, w0));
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

// clang-format off
#define EVO_IN_BOTH(name) EVO_FIELD(Problem, name), EVO_FIELD(Operands, name)
#define EVO_WEIGHT(index) EVO_FIELD(Operands, w##index), EVO_FIELD(Operands, dw##index)

const evo_fact kFacts[] = {
    EVO_CONSTANT(EVO_EDGES), EVO_CONSTANT(EVO_PRODUCT), EVO_CONSTANT(EVO_QKV),
    EVO_CONSTANT(EVO_ATTENDED), EVO_CONSTANT(EVO_TRANSITION), EVO_CONSTANT(EVO_RESIDUAL),
    EVO_CONSTANT(EVO_GATED), EVO_CONSTANT(EVO_WEIGHT_GRADIENTS), EVO_CONSTANT(EVO_PACKED_ONCE),
    {"EVO_MAX_HEADS", kMaxHeads}, {"EVO_MAX_FACTOR", kMaxFactor}, {"EVO_SLAB_LINES", kSlabLines},
    {"EVO_SHARES", kShares}, {"EVO_ADDER_CHANNELS", kAdderChannels}, {"EVO_ONES", kOnes},

    EVO_STRUCT(Strides), EVO_FIELD(Strides, batch), EVO_FIELD(Strides, row),
    EVO_FIELD(Strides, column), EVO_FIELD(Strides, channel), EVO_FIELD(Strides, type),

    EVO_STRUCT(Problem), EVO_FIELD(Problem, batch), EVO_FIELD(Problem, rows),
    EVO_FIELD(Problem, columns), EVO_FIELD(Problem, stream_rows),
    EVO_FIELD(Problem, stream_columns), EVO_FIELD(Problem, channels), EVO_FIELD(Problem, heads),
    EVO_FIELD(Problem, first_line), EVO_FIELD(Problem, lines), EVO_FIELD(Problem, stage),
    EVO_FIELD(Problem, flags), EVO_FIELD(Problem, type), EVO_FIELD(Problem, eps),
    EVO_FIELD(Problem, weight_types), EVO_IN_BOTH(means),

    EVO_IN_BOTH(x), EVO_IN_BOTH(dout), EVO_IN_BOTH(result), EVO_IN_BOTH(update_mask),
    EVO_IN_BOTH(mask), EVO_IN_BOTH(dbias), EVO_IN_BOTH(planes), EVO_IN_BOTH(dplanes),
    EVO_IN_BOTH(projections), EVO_IN_BOTH(dprojections), EVO_IN_BOTH(attended),
    EVO_IN_BOTH(hidden), EVO_IN_BOTH(dhidden), EVO_IN_BOTH(standardised), EVO_IN_BOTH(dupdate),

    EVO_STRUCT(Operands), EVO_FIELD(Operands, shrinkage), EVO_FIELD(Operands, packed),
    EVO_FIELD(Operands, sums),
    EVO_WEIGHT(0), EVO_WEIGHT(1), EVO_WEIGHT(2), EVO_WEIGHT(3), EVO_WEIGHT(4), EVO_WEIGHT(5),
    EVO_WEIGHT(6), EVO_WEIGHT(7), EVO_WEIGHT(8), EVO_WEIGHT(9), EVO_WEIGHT(10), EVO_WEIGHT(11),

    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::fused_layers

EVO_DEFINE_OP(fused_layers)
