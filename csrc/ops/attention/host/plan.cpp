#include "ops/attention/host/plan.h"

namespace evo::attention {
namespace {

constexpr i64 kLengthLimit = i64{1} << 24;
constexpr double kTileLimit = 0x1p29;  // so that a grid with a block for each strip is legal

bool is_float(int type) { return type >= EVO_F16 && type <= EVO_F64; }

int check_limits(const Problem& p, evo_error* error) {
  if (p.batch < 1 || p.rows < 1 || p.heads < 1 || p.queries < 1 || p.keys < 1 || p.width < 1) {
    return fail(error, EVO_BAD_PROBLEM, "every size must be at least 1");
  }
  if (p.width > 128) {
    return fail(error, EVO_BAD_PROBLEM, "the head width is %lld, and the limit is 128",
                i64{p.width});
  }
  const i64 longest = p.queries > p.keys ? p.queries : p.keys;
  if (longest >= kLengthLimit) {
    return fail(error, EVO_BAD_PROBLEM, "%lld tokens are past the limit of %lld", longest,
                kLengthLimit - 1);
  }
  const double tiles = ceil_div<i64>(longest, kStagedTile);
  if (tiles * p.batch * p.rows * p.heads >= kTileLimit) {
    return fail(error, EVO_BAD_PROBLEM,
                "batch * rows * heads * ceil(tokens / 64) must be under 2^29; split the rows");
  }
  if (!is_float(p.type) || p.type == EVO_F64 || p.mask_type < 0 || p.mask_type > EVO_I32 ||
      (p.bias_type != EVO_ABSENT && !is_float(p.bias_type)) ||
      (p.dbias_type != EVO_ABSENT && (!is_float(p.dbias_type) || p.bias_type == EVO_ABSENT))) {
    return fail(error, EVO_BAD_PROBLEM, "the kernels do not take this combination of types");
  }
  return EVO_OK;
}

// Whether the channels of q, k, v, out and the pass's gradients are adjacent, and every other
// stride that is ever taken passes the test.
template <class Test>
bool all_strides(const Problem& p, Test test) {
  const auto passes = [&](const Strides& s, i64 tokens) {
    return s.last == 1 && (p.batch == 1 || test(s.batch)) && (p.rows == 1 || test(s.row)) &&
           (p.heads == 1 || test(s.head)) && (tokens == 1 || test(s.token));
  };
  return passes(p.q, p.queries) && passes(p.k, p.keys) && passes(p.v, p.keys) &&
         passes(p.out, p.queries) &&
         (!(p.flags & EVO_BACKWARD) || (passes(p.dout, p.queries) && passes(p.dq, p.queries) &&
                                        passes(p.dk, p.keys) && passes(p.dv, p.keys)));
}

bool is_vectorised(const Problem& p, Precision precision) {
  const int chunk = 16 / element_bytes(precision);
  return (p.flags & EVO_ALIGNED) && p.width % chunk == 0 &&
         all_strides(p, [&](i64 stride) { return stride % chunk == 0; });
}

// The Hopper kernels always compute a whole group of rows, so most of a group must be there. Their
// tensor map of the bias has no axis for the rows.
bool suits_tma(const Problem& p, const Plan& plan) {
  const Variant& variant = plan.variant;
  return variant.features.has(kWgmma | kTma) && element_bytes(variant.precision) == 2 &&
         plan.vectorised && !plan.per_row &&
         2 * p.rows > hopper_tiling(variant.width, Kernel::forward).rows &&
         all_strides(p, [](i64 stride) { return stride > 0 && stride < i64{1} << 39; });
}

bool suits_single(const Problem& p, const Plan& plan) {
  return plan.variant.features.has(kMmaM16N8K16) && element_bytes(plan.variant.precision) == 2 &&
         (plan.per_row || p.rows == 1) && p.bias_type == p.type &&
         (p.dbias_type == p.type || p.dbias_type == EVO_ABSENT);
}

Variant choose_variant(Features features, const Problem& p) {
  Variant variant{features, Precision::f32, 0, Kind::warp_mma};
  if (p.type == EVO_F16) variant.precision = Precision::f16;
  if (p.type == EVO_BF16) variant.precision = Precision::bf16;
  if (p.type == EVO_F32 && (p.flags & EVO_ALLOW_TF32) && features.has(kMmaTf32)) {
    variant.precision = Precision::tf32;
  }
  for (const int width : kWidths) {
    if (variant.width < p.width) variant.width = width;
  }
  return variant;
}

// Enough copies of the bias gradient for each launch to fill a large GPU twice.
int ordered_copies(const Problem& p, const Plan& plan) {
  constexpr int kLargeGpu = 132;
  const Tiling tiling = plan.variant.tiling(Kernel::dq);
  const i64 work_tiles_per_group =
      p.batch * p.heads * ceil_div(plan.padded_queries, tiling.tokens());
  const i64 wanted = 2 * kLargeGpu * tiling.resident / work_tiles_per_group;
  const i64 groups = ceil_div<i64>(p.rows, tiling.rows);
  return wanted < 1 ? 1 : wanted < groups ? wanted : groups;
}

void lay_out_workspace(const Problem& p, Planner& planner, Plan& plan) {
  const auto reserve = [&](i64 words) { return planner.reserve(4 * words); };
  const i64 bias_floats = plan.planes * plan.plane_floats();
  for (int side = 0; side < (plan.backward ? 2 : 1); ++side) {
    const i64 zero_strip = i64{kStrip} * (side ? plan.padded_queries : plan.padded_keys);
    plan.bias[side] = reserve(plan.has_bias ? bias_floats >> plan.packed_bias : zero_strip);
    plan.outliers[side] = reserve(bias_floats / (kStagedTile * kStagedTile));
  }
  plan.mask = reserve(p.batch * p.rows * kMaskForms * plan.padded_keys);
  plan.summaries = reserve(p.batch * p.rows * sizeof(MaskSummary) / 4);
  if (!plan.backward) return;
  const i64 queries = p.batch * p.rows * p.heads * plan.padded_queries;
  plan.dbias = reserve(plan.dbias_copies * bias_floats);
  plan.query_terms = reserve(queries * kQueryTerms);
  plan.needs_residual = reserve(queries / kStrip);
}

// The names are those of evoformer/_ops/attention/units.py.
void name_kernels(const Plan& plan, Planner& planner) {
  const char* const precisions[] = {"f16", "bf16", "f32", "tf32"};
  const char* const kinds[] = {"", "_single", "_tma"};
  const Variant& variant = plan.variant;
  char unit[sizeof evo_kernel::unit];
  snprintf(unit, sizeof unit, "%s_d%d%s", precisions[static_cast<int>(variant.precision)],
           variant.width, kinds[static_cast<int>(variant.kind)]);
  const auto use = [&](Kernel kernel, const char* stem) {
    char name[sizeof evo_kernel::name];
    snprintf(name, sizeof name, "evoformer_%s_%s", stem, unit);
    planner.use_kernel(slot_of(kernel), unit, name, variant.tiling(kernel).shared_bytes);
  };

  planner.use_kernel(kStageSlot, "staging", "evoformer_stage");
  if (!plan.backward) return use(Kernel::forward, "forward");
  use(Kernel::dq, "backward_queries");
  use(Kernel::dkv, "backward_keys");
  if (plan.launches_gather()) planner.use_kernel(kGatherSlot, "staging", "evoformer_gather_dbias");
}

}  // namespace

int make_plan(const Problem& p, Planner& planner, Plan* out) {
  EVO_TRY(check_limits(p, planner.error));
  Plan& plan = *out;
  plan.problem = p;
  plan.variant = choose_variant(planner.features, p);
  plan.backward = p.flags & EVO_BACKWARD;
  plan.has_bias = p.bias_type != EVO_ABSENT;
  plan.per_row = (p.flags & EVO_BIAS_PER_ROW) && plan.has_bias;
  plan.exact_maximum = (p.flags & EVO_EXACT_MAXIMUM) && !plan.backward;
  plan.vectorised = is_vectorised(p, plan.variant.precision);
  plan.variant.kind = suits_single(p, plan) ? Kind::single
                      : suits_tma(p, plan)  ? Kind::tma
                                            : Kind::warp_mma;
  plan.packed_bias = plan.variant.single() || (plan.variant.tma() && p.bias_type == p.type &&
                                               packs_bias(plan.variant.width));
  plan.padded_queries = round_up<i64>(p.queries, kStagedTile);
  plan.padded_keys = round_up<i64>(p.keys, kStagedTile);
  plan.plane_rows = plan.per_row ? p.rows : 1;
  plan.planes = plan.has_bias ? p.batch * plan.plane_rows * p.heads : 0;
  if (static_cast<double>(plan.planes) * plan.plane_floats() >= 0x1p40) {
    return fail(planner.error, EVO_BAD_PROBLEM,
                "the pair bias is past the limit of 2^40 elements; split the rows or the batch");
  }
  const bool wants_dbias = plan.backward && p.dbias_type != EVO_ABSENT;
  plan.direct_dbias = wants_dbias && plan.variant.single();
  plan.summed_dbias = wants_dbias && !plan.direct_dbias;
  if (plan.summed_dbias) {
    plan.ordered = (p.flags & EVO_DETERMINISTIC) && plan.plane_rows < p.rows;
    plan.dbias_copies = plan.ordered ? ordered_copies(p, plan) : 1;
    // With this many rows, Hopper's dk/dv kernel lasts long enough.
    plan.dkv_gathers_dbias = plan.variant.tma() && p.rows >= 24 * plan.dbias_copies;
  }
  lay_out_workspace(p, planner, plan);
  name_kernels(plan, planner);
  return EVO_OK;
}

}  // namespace evo::attention
