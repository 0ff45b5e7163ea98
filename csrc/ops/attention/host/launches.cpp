#include "ops/attention/host/launches.h"

#include "ops/attention/host/tensor_maps.h"

namespace evo::attention {
namespace {

Tensor tensor(void* data, const Strides& s) {
  return {data, s.batch, s.row, s.head, s.token, s.last};
}

class Launches {
 public:
  Launches(const Plan& plan, const Operands& operands, const Queue& queue)
      : plan_(plan), problem_(plan.problem), operands_(operands), queue_(queue) {}

  int forward() const {
    EVO_TRY(stage());
    return attend(Kernel::forward);
  }

  int backward() const {
    EVO_TRY(stage());
    EVO_TRY(attend(Kernel::dq));
    EVO_TRY(attend(Kernel::dkv));
    if (!plan_.launches_gather()) return EVO_OK;
    const GatherParams p = gather_params();
    return queue_.launch(kGatherSlot, p.blocks, kStageThreads, &p);
  }

 private:
  int padded_across(bool transposed) const {
    return transposed ? plan_.padded_queries : plan_.padded_keys;
  }

  // With no bias every stride is 0.
  template <class Planes, class T>
  Planes planes(T* data, i64 plane, i64 inner) const {
    if (!plan_.has_bias) return {data, 0, 0, 0, 0};
    const i64 row = plane * problem_.heads;
    return {data, row * plan_.plane_rows, plan_.per_row ? row : 0, plane, inner};
  }

  StagedMatrix staged(i64 offset, bool transposed, bool packed) const {
    auto matrix =
        planes<StagedMatrix>(queue_.workspace<float>(offset), plan_.plane_floats() >> packed,
                             i64{kStrip} * padded_across(transposed) >> packed);
    matrix.packed = packed;
    return matrix;
  }

  StagedMatrix staged_bias(bool transposed) const {
    return staged(plan_.bias[transposed], transposed, plan_.packed_bias);
  }

  StagedMatrix staged_dbias() const { return staged(plan_.dbias, false, false); }

  OutlierFlags outliers(bool transposed) const {
    return planes<OutlierFlags>(queue_.workspace<u32>(plan_.outliers[transposed]),
                                plan_.plane_floats() / (kStagedTile * kStagedTile),
                                padded_across(transposed) / kStagedTile);
  }

  i64 dbias_floats() const { return plan_.planes * plan_.plane_floats(); }

  // The warp MMA kernels do not wait for the previous kernel, so they must not start early.
  Start start() const { return plan_.variant.tma() ? Start::early : Start::in_order; }

  // A linear layer leaves the heads innermost, where reading one at a time wastes most of each
  // load.
  int heads_staged_together() const {
    const Strides& s = problem_.bias;
    const int heads = problem_.bias_type == EVO_F32 ? 4 : 8;
    const bool together = plan_.has_bias && problem_.bias_type != EVO_F64 && s.head == 1 &&
                          (problem_.heads | s.batch | s.row | s.token | s.last) % heads == 0 &&
                          reinterpret_cast<uintptr_t>(operands_.bias) % 16 == 0;
    return together ? heads : 1;
  }

  BiasStaging bias_staging(bool transposed, int heads) const {
    BiasStaging b{};
    b.source = tensor(operands_.bias, problem_.bias);
    b.down = problem_.queries, b.across = problem_.keys;
    if (transposed) {
      b.source.token = problem_.bias.last, b.source.last = problem_.bias.token;
      b.down = problem_.keys, b.across = problem_.queries;
    }
    b.staged = staged_bias(transposed);
    b.outliers = outliers(transposed);
    b.tiles_down = plan_.has_bias ? ceil_div(b.down, kStagedTile) : 1;
    b.tiles_across = ceil_div(b.across, kStagedTile);
    b.blocks = (plan_.has_bias ? plan_.planes / heads : 1) * b.tiles_down * b.tiles_across;
    return b;
  }

  int stage() const {
    StageParams p{};
    const int heads = heads_staged_together();
    p.bias[0] = bias_staging(false, heads);
    if (plan_.backward) p.bias[1] = bias_staging(true, heads);
    p.bias_sides = plan_.backward ? 2 : 1;
    p.bias_blocks = p.bias[0].blocks > p.bias[1].blocks ? p.bias[0].blocks : p.bias[1].blocks;
    p.bias_type = static_cast<Type>(problem_.bias_type);
    p.mask_type = static_cast<Type>(problem_.mask_type);
    p.plane_rows = plan_.plane_rows;
    p.head_groups = plan_.has_bias ? problem_.heads / heads : 1;
    p.heads_together = heads > 1;
    p.mask = tensor(operands_.mask, problem_.mask);
    p.staged_mask = queue_.workspace<float>(plan_.mask);
    p.summaries = queue_.workspace<MaskSummary>(plan_.summaries);
    p.mask_rows = problem_.batch * problem_.rows;
    p.rows = problem_.rows, p.keys = problem_.keys, p.padded_keys = plan_.padded_keys;
    p.mask_blocks = ceil_div<i64>(p.mask_rows, kStageThreads / 32);
    p.one = problem_.type == EVO_F16 ? kOne<f16> : kOne<bf16>;
    p.cleared = queue_.workspace<float>(plan_.dbias);
    p.cleared_float4s = plan_.dbias_copies * dbias_floats() / 4;
    const i64 blocks = i64{p.mask_blocks} + i64{p.bias_sides} * p.bias_blocks +
                       ceil_div<i64>(p.cleared_float4s, kClearedPerBlock);
    return queue_.launch(kStageSlot, blocks, kStageThreads, &p, start());
  }

  AttentionParams attention_params(Kernel kernel) const {
    const Problem& problem = problem_;
    const bool transposed = kernel == Kernel::dkv;
    AttentionParams p{};
    p.q = tensor(operands_.q, problem.q), p.dq = tensor(operands_.dq, problem.dq);
    p.k = tensor(operands_.k, problem.k), p.dk = tensor(operands_.dk, problem.dk);
    p.v = tensor(operands_.v, problem.v), p.dv = tensor(operands_.dv, problem.dv);
    p.out = tensor(operands_.out, problem.out), p.dout = tensor(operands_.dout, problem.dout);
    p.bias = staged_bias(transposed);
    p.outliers = outliers(transposed);
    if (plan_.summed_dbias) p.dbias = staged_dbias();
    if (plan_.direct_dbias) p.direct_dbias = tensor(operands_.dbias, problem.dbias);
    p.dbias_copy = plan_.ordered ? dbias_floats() : 0;
    p.mask = queue_.workspace<float>(plan_.mask);
    p.summaries = queue_.workspace<MaskSummary>(plan_.summaries);
    p.statistics = static_cast<float*>(operands_.statistics);
    p.query_terms = queue_.workspace<float>(plan_.query_terms);
    p.needs_residual = queue_.workspace<u32>(plan_.needs_residual);
    p.dmask = static_cast<float*>(operands_.dmask);
    p.batch = problem.batch, p.rows = problem.rows, p.heads = problem.heads;
    p.queries = problem.queries, p.keys = problem.keys, p.width = problem.width;
    p.padded_queries = plan_.padded_queries, p.padded_keys = plan_.padded_keys;
    p.scale = problem.scale;
    p.scale_log2 = p.scale * 1.44269504088896341;
    p.vectorised = plan_.vectorised;
    p.exact_maximum = plan_.exact_maximum;
    return p;
  }

  // Fewer rows to a block cost bias traffic, but are better than idle SMs.
  int group_rows(const Tiling& tiling, i64 work_tiles_per_group) const {
    int rows = plan_.per_row ? 1 : tiling.rows;
    while (rows > 1 && work_tiles_per_group * ceil_div<i64>(problem_.rows, rows - 1) <=
                           queue_.multiprocessors() * tiling.resident) {
      --rows;
    }
    return rows;
  }

  int attend(Kernel kernel) const {
    // The L2 of the GPUs that matter holds this much bias beside k and v.
    constexpr i64 kCachedBiasFloats = 3 << 20;
    constexpr u32 kBand = 16;
    const Tiling tiling = plan_.variant.tiling(kernel);
    const bool tma = plan_.variant.tma();
    HopperParams hopper{};
    AttentionParams& p = hopper.attention = attention_params(kernel);
    if (tma) EVO_TRY(encode_tensor_maps(plan_.variant, kernel, &hopper, queue_.error));
    if (kernel == Kernel::dkv && plan_.dkv_gathers_dbias) hopper.gather = gather_params();
    Grid& grid = p.grid;
    // The dq kernel covers the padding too, since the dk/dv kernel reads its query terms there.
    const int tokens = kernel == Kernel::forward ? p.queries
                       : kernel == Kernel::dq    ? p.padded_queries
                                                 : p.keys;
    grid.tiles = ceil_div(tokens, tiling.tokens());
    const i64 work_tiles_per_group = problem_.batch * problem_.heads * grid.tiles;
    const bool ordered = plan_.ordered && kernel == Kernel::dq;
    grid.group_rows = ordered || tma ? tiling.rows : group_rows(tiling, work_tiles_per_group);
    const bool cached = !plan_.has_bias || p.heads * plan_.plane_floats() <= kCachedBiasFloats;
    grid.band = cached || plan_.per_row || work_tiles_per_group * kBand >> 31 ? 1 : kBand;

    // Launches follow one another, so each copy of the bias gradient is summed in a fixed order.
    const u32 groups = ceil_div<u32>(p.rows, grid.group_rows);
    for (; grid.first_group < groups; grid.first_group += grid.groups) {
      grid.groups = groups - grid.first_group;
      if (ordered && grid.groups > u32(plan_.dbias_copies)) grid.groups = plan_.dbias_copies;
      grid.work_tiles = grid.groups * work_tiles_per_group;
      // Hopper's blocks are persistent: one on each SM walks its share of the work tiles.
      const u32 room = queue_.multiprocessors();
      const u32 blocks = tma && room < grid.work_tiles ? room : grid.work_tiles;
      const void* params = tma ? static_cast<void*>(&hopper) : &p;
      EVO_TRY(queue_.launch(slot_of(kernel), blocks, tiling.threads, params, start()));
    }
    return EVO_OK;
  }

  GatherParams gather_params() const {
    GatherParams p{};
    p.staged = staged_dbias();
    p.copy = dbias_floats();
    p.copies = plan_.dbias_copies;
    p.lane_major = plan_.variant.tma();
    p.dbias = tensor(operands_.dbias, problem_.dbias);
    p.type = static_cast<Type>(problem_.dbias_type);
    p.queries = problem_.queries, p.keys = problem_.keys;
    p.plane_rows = plan_.plane_rows, p.plane_heads = problem_.heads;
    p.tiles_down = plan_.padded_queries / kStagedTile;
    p.tiles_across = plan_.padded_keys / kStagedTile;
    p.blocks = plan_.planes * p.tiles_down * p.tiles_across;
    return p;
  }

  const Plan& plan_;
  const Problem& problem_;
  const Operands& operands_;
  const Queue& queue_;
};

int check_addresses(const Plan& plan, const Operands& at, evo_error* error) {
  const void* const tensors[] = {at.q, at.k, at.v, at.out, at.dout, at.dq, at.dk, at.dv};
  bool missing = (plan.problem.mask_type != EVO_ABSENT && !at.mask) ||
                 (plan.has_bias && !at.bias) || (plan.backward && !at.statistics) ||
                 ((plan.summed_dbias || plan.direct_dbias) && !at.dbias);
  bool misaligned = reinterpret_cast<uintptr_t>(at.statistics) % 8 != 0;
  for (int i = 0; i < (plan.backward ? 8 : 4); ++i) {
    missing |= tensors[i] == nullptr;
    misaligned |= plan.vectorised && reinterpret_cast<uintptr_t>(tensors[i]) % 16 != 0;
  }
  if (missing) return fail(error, EVO_BAD_PROBLEM, "a tensor that the problem needs is null");
  if (misaligned) return fail(error, EVO_BAD_PROBLEM, "a tensor is less aligned than planned");
  return EVO_OK;
}

}  // namespace

int run(const Plan& plan, const Operands& operands, const Queue& queue) {
  EVO_TRY(check_addresses(plan, operands, queue.error));
  const Launches launches(plan, operands, queue);
  return plan.backward ? launches.backward() : launches.forward();
}

}  // namespace evo::attention
