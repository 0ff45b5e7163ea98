// Turns one call into its kernel launches.
#include "ops/attention/host/plan.h"
#include "ops/attention/host/tensor_maps.h"

namespace evo {
namespace {

Tensor tensor(void* data, const evo_strides& s) {
  return {data, s.batch, s.row, s.head, s.token, s.last};
}

class Run {
 public:
  Run(const evo_call& call, const Plan& plan, evo_error* error)
      : call_(call),
        problem_(*call.problem),
        plan_(plan),
        staging_(*reinterpret_cast<const Unit*>(call.staging)),
        unit_(*reinterpret_cast<const Unit*>(call.unit)),
        error_(error) {}

  int forward() const {
    EVO_TRY(stage());
    return attend(Pass::forward);
  }

  int backward() const {
    EVO_TRY(stage());
    EVO_TRY(attend(Pass::queries));
    EVO_TRY(attend(Pass::keys));
    if (!plan_.summed_dbias || plan_.keys_gather_dbias) return EVO_OK;
    GatherParams p = gather_params();
    return launch(staging_.kernels[kGatherDbias], p.blocks, kStageThreads, 0, &p);
  }

 private:
  template <class T>
  T* workspace(i64 offset) const {
    return reinterpret_cast<T*>(static_cast<char*>(call_.workspace) + offset);
  }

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
    auto matrix = planes<StagedMatrix>(workspace<float>(offset), plan_.plane_floats() >> packed,
                                       i64{kStrip} * padded_across(transposed) >> packed);
    matrix.packed = packed;
    return matrix;
  }

  StagedMatrix staged_bias(bool transposed) const {
    return staged(plan_.bias[transposed], transposed, plan_.packed_bias);
  }

  StagedMatrix staged_dbias() const { return staged(plan_.dbias, false, false); }

  WildFlags wild(bool transposed) const {
    return planes<WildFlags>(workspace<u32>(plan_.wild[transposed]),
                             plan_.plane_floats() / (kStagedTile * kStagedTile),
                             padded_across(transposed) / kStagedTile);
  }

  i64 dbias_floats() const { return plan_.planes * plan_.plane_floats(); }

  // An early kernel may start while the one before still runs, and must wait for it itself.
  int launch(Handle kernel, i64 blocks, int threads, int shared_bytes, void* params,
             bool early = false) const {
    constexpr int kProgrammaticSerialization = 6;
    LaunchAttribute attribute{kProgrammaticSerialization, {1}};
    const LaunchConfig config{{u32(blocks), 1, 1}, {u32(threads), 1, 1}, u32(shared_bytes),
                              call_.stream,        &attribute,           early};
    return check(driver.cuLaunchKernelEx(&config, kernel, &params, nullptr), "launching a kernel",
                 error_);
  }

  // One block for each SM, which walks its share of the pieces.
  int launch_persistent(Handle kernel, const Tiling& tiling, HopperParams* hopper) const {
    const u32 pieces = hopper->attention.grid.pieces, room = unit_.multiprocessors;
    return launch(kernel, pieces < room ? pieces : room, tiling.threads, tiling.shared_bytes,
                  hopper, unit_.starts_early);
  }

  // A linear layer leaves the heads innermost, where reading one at a time wastes most of each
  // load.
  int heads_staged_together() const {
    const evo_strides& s = problem_.bias;
    const int heads = problem_.bias_type == EVO_F32 ? 4 : 8;
    const bool together = plan_.has_bias && problem_.bias_type != EVO_F64 && s.head == 1 &&
                          (problem_.heads | s.batch | s.row | s.token | s.last) % heads == 0 &&
                          reinterpret_cast<uintptr_t>(call_.bias) % 16 == 0;
    return together ? heads : 1;
  }

  BiasStaging bias_staging(bool transposed, int heads) const {
    BiasStaging b{};
    b.source = tensor(call_.bias, problem_.bias);
    b.down = problem_.queries, b.across = problem_.keys;
    if (transposed) {
      b.source.token = problem_.bias.last, b.source.last = problem_.bias.token;
      b.down = problem_.keys, b.across = problem_.queries;
    }
    b.staged = staged_bias(transposed);
    b.wild = wild(transposed);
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
    p.mask = tensor(call_.mask, problem_.mask);
    p.staged_mask = workspace<float>(plan_.mask);
    p.summaries = workspace<MaskSummary>(plan_.summaries);
    p.mask_rows = problem_.batch * problem_.rows;
    p.rows = problem_.rows, p.keys = problem_.keys, p.padded_keys = plan_.padded_keys;
    p.mask_blocks = ceil_div<i64>(p.mask_rows, kStageThreads / 32);
    p.one = problem_.type == EVO_F16 ? kOne<f16> : kOne<bf16>;
    p.cleared = workspace<float>(plan_.dbias);
    p.cleared_float4s = plan_.dbias_copies * dbias_floats() / 4;
    const i64 blocks = i64{p.mask_blocks} + i64{p.bias_sides} * p.bias_blocks +
                       ceil_div<i64>(p.cleared_float4s, kClearedPerBlock);
    return launch(staging_.kernels[kStage], blocks, kStageThreads, 0, &p, unit_.starts_early);
  }

  AttentionParams attention_params(Pass pass) const {
    const evo_problem& problem = problem_;
    const bool transposed = pass == Pass::keys;
    AttentionParams p{};
    p.q = tensor(call_.q, problem.q), p.dq = tensor(call_.dq, problem.dq);
    p.k = tensor(call_.k, problem.k), p.dk = tensor(call_.dk, problem.dk);
    p.v = tensor(call_.v, problem.v), p.dv = tensor(call_.dv, problem.dv);
    p.out = tensor(call_.out, problem.out), p.dout = tensor(call_.dout, problem.dout);
    p.bias = staged_bias(transposed);
    p.wild = wild(transposed);
    if (plan_.summed_dbias) p.dbias = staged_dbias();
    if (plan_.direct_dbias) p.direct_dbias = tensor(call_.dbias, problem.dbias);
    p.dbias_copy = plan_.ordered ? dbias_floats() : 0;
    p.mask = workspace<float>(plan_.mask);
    p.summaries = workspace<MaskSummary>(plan_.summaries);
    p.statistics = static_cast<float*>(call_.statistics);
    p.handover = workspace<float>(plan_.handover);
    p.unusual = workspace<u32>(plan_.unusual);
    p.dmask = static_cast<float*>(call_.dmask);
    p.batch = problem.batch, p.rows = problem.rows, p.heads = problem.heads;
    p.queries = problem.queries, p.keys = problem.keys, p.width = problem.width;
    p.padded_queries = plan_.padded_queries, p.padded_keys = plan_.padded_keys;
    p.scale = problem.scale;
    p.scale_log2 = problem.scale * 1.44269504088896341;
    p.vectorised = plan_.vectorised;
    p.exact_maximum = plan_.exact_maximum;
    return p;
  }

  // Fewer rows to a block cost bias traffic, but are better than idle SMs.
  int group_rows(const Tiling& tiling, i64 pieces_per_group) const {
    int rows = plan_.per_row ? 1 : tiling.rows;
    while (rows > 1 && pieces_per_group * ceil_div<i64>(problem_.rows, rows - 1) <=
                           unit_.multiprocessors * tiling.resident) {
      --rows;
    }
    return rows;
  }

  int attend(Pass pass) const {
    // The L2 of the GPUs that matter holds this much bias beside k and v.
    constexpr i64 kCachedBiasFloats = 3 << 20;
    constexpr u32 kBand = 16;
    const Tiling tiling = plan_.variant.tiling(pass);
    const bool tma = plan_.variant.tma();
    HopperParams hopper{};
    AttentionParams& p = hopper.attention = attention_params(pass);
    if (tma) EVO_TRY(encode_tensor_maps(plan_.variant, pass, &hopper, error_));
    if (pass == Pass::keys && plan_.keys_gather_dbias) hopper.gather = gather_params();
    Grid& grid = p.grid;
    // The query pass covers the padding too, since the key pass reads its handover there.
    const int tokens = pass == Pass::forward   ? p.queries
                       : pass == Pass::queries ? p.padded_queries
                                               : p.keys;
    grid.tiles = ceil_div(tokens, tiling.tokens());
    const i64 pieces_per_group = problem_.batch * problem_.heads * grid.tiles;
    const bool ordered = plan_.ordered && pass == Pass::queries;
    grid.group_rows = ordered || tma ? tiling.rows : group_rows(tiling, pieces_per_group);
    const bool cached = !plan_.has_bias || p.heads * plan_.plane_floats() <= kCachedBiasFloats;
    grid.band = cached || plan_.per_row || pieces_per_group * kBand >> 31 ? 1 : kBand;

    // Launches follow one another, so each copy of the bias gradient is summed in a fixed order.
    const u32 groups = ceil_div<u32>(p.rows, grid.group_rows);
    for (; grid.first_group < groups; grid.first_group += grid.groups) {
      grid.groups = groups - grid.first_group;
      if (ordered && grid.groups > u32(plan_.dbias_copies)) grid.groups = plan_.dbias_copies;
      grid.pieces = grid.groups * pieces_per_group;
      const Handle kernel = unit_.kernels[static_cast<int>(pass)];
      EVO_TRY(tma ? launch_persistent(kernel, tiling, &hopper)
                  : launch(kernel, grid.pieces, tiling.threads, tiling.shared_bytes, &p));
    }
    return EVO_OK;
  }

  GatherParams gather_params() const {
    GatherParams p{};
    p.staged = staged_dbias();
    p.copy = dbias_floats();
    p.copies = plan_.dbias_copies;
    p.lane_major = plan_.variant.tma();
    p.dbias = tensor(call_.dbias, problem_.dbias);
    p.type = static_cast<Type>(problem_.dbias_type);
    p.queries = problem_.queries, p.keys = problem_.keys;
    p.plane_rows = plan_.plane_rows, p.plane_heads = problem_.heads;
    p.tiles_down = plan_.padded_queries / kStagedTile;
    p.tiles_across = plan_.padded_keys / kStagedTile;
    p.blocks = plan_.planes * p.tiles_down * p.tiles_across;
    return p;
  }

  const evo_call& call_;
  const evo_problem& problem_;
  const Plan& plan_;
  const Unit &staging_, &unit_;
  evo_error* error_;
};

int check_addresses(const evo_call& call, const Plan& plan, evo_error* error) {
  const evo_problem& problem = *call.problem;
  const void* const tensors[] = {call.q,    call.k,  call.v,  call.out,
                                 call.dout, call.dq, call.dk, call.dv};
  bool missing = !call.workspace || (problem.mask_type != EVO_ABSENT && !call.mask) ||
                 (plan.has_bias && !call.bias) || (plan.backward && !call.statistics) ||
                 ((plan.summed_dbias || plan.direct_dbias) && !call.dbias);
  bool misaligned = reinterpret_cast<uintptr_t>(call.workspace) % 16 != 0 ||
                    reinterpret_cast<uintptr_t>(call.statistics) % 8 != 0;
  for (int i = 0; i < (plan.backward ? 8 : 4); ++i) {
    missing |= tensors[i] == nullptr;
    misaligned |= plan.vectorised && reinterpret_cast<uintptr_t>(tensors[i]) % 16 != 0;
  }
  if (missing) return fail(error, EVO_BAD_PROBLEM, "a tensor that the problem needs is null");
  if (misaligned) return fail(error, EVO_BAD_PROBLEM, "a tensor is less aligned than planned");
  return EVO_OK;
}

}  // namespace
}  // namespace evo

int evo_run(const evo_call* call, evo_error* error) {
  using namespace evo;
  const Unit& staging = *reinterpret_cast<const Unit*>(call->staging);
  const Unit& unit = *reinterpret_cast<const Unit*>(call->unit);
  Plan plan;
  EVO_TRY(make_plan(unit.variant.family, *call->problem, &plan, error));
  if (!staging.staging || !(unit.variant == plan.variant) || unit.context != staging.context) {
    return fail(error, EVO_BAD_PROBLEM, "the units are not the plan's, or not on one GPU");
  }
  EVO_TRY(check_addresses(*call, plan, error));

  ContextScope scope;
  EVO_TRY(scope.enter_device(unit.device, unit.context, error));
  const Run run(*call, plan, error);
  return plan.backward ? run.backward() : run.forward();
}
