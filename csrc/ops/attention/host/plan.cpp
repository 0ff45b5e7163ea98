#include "ops/attention/host/plan.h"

namespace evo {
namespace {

static_assert(static_cast<int>(Type::i32) == EVO_LENGTHS, "Type must mirror evo_type");
static_assert(static_cast<int>(Family::sm90) == EVO_SM90, "Family must mirror evo_family");

constexpr i64 kLengthLimit = i64{1} << 24;
constexpr double kTileLimit = 0x1p29;  // so that a grid with a block for each strip is legal

bool is_float(int type) { return type >= EVO_F16 && type <= EVO_F64; }

int check_limits(const evo_problem& p, evo_error* error) {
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
  if (!is_float(p.type) || p.type == EVO_F64 || p.mask_type < 0 || p.mask_type > EVO_LENGTHS ||
      (p.bias_type != EVO_ABSENT && !is_float(p.bias_type)) ||
      (p.dbias_type != EVO_ABSENT && (!is_float(p.dbias_type) || p.bias_type == EVO_ABSENT))) {
    return fail(error, EVO_BAD_PROBLEM, "the kernels do not take this combination of types");
  }
  return EVO_OK;
}

// Whether the channels of q, k, v, out and the pass's gradients are adjacent, and every other
// stride that is ever taken passes the test.
template <class Test>
bool all_strides(const evo_problem& p, Test test) {
  const auto passes = [&](const evo_strides& s, i64 tokens) {
    return s.last == 1 && (p.batch == 1 || test(s.batch)) && (p.rows == 1 || test(s.row)) &&
           (p.heads == 1 || test(s.head)) && (tokens == 1 || test(s.token));
  };
  return passes(p.q, p.queries) && passes(p.k, p.keys) && passes(p.v, p.keys) &&
         passes(p.out, p.queries) &&
         (!(p.flags & EVO_BACKWARD) || (passes(p.dout, p.queries) && passes(p.dq, p.queries) &&
                                        passes(p.dk, p.keys) && passes(p.dv, p.keys)));
}

bool is_vectorised(const evo_problem& p, Precision precision) {
  const int chunk = 16 / element_bytes(precision);
  return (p.flags & EVO_ALIGNED) && p.width % chunk == 0 &&
         all_strides(p, [&](i64 stride) { return stride % chunk == 0; });
}

// The Hopper kernels always compute a whole group of rows, so most of a group must be there. Their
// tensor map of the bias has no axis for the rows.
bool suits_tma(const evo_problem& p, const Plan& plan) {
  const Variant& variant = plan.variant;
  return variant.family == Family::sm90 && element_bytes(variant.precision) == 2 &&
         plan.vectorised && !plan.per_row &&
         2 * p.rows > hopper_tiling(variant.width, Pass::forward).rows &&
         all_strides(p, [](i64 stride) { return stride > 0 && stride < i64{1} << 39; });
}

bool suits_single(const evo_problem& p, const Plan& plan) {
  return plan.variant.family >= Family::sm80 && element_bytes(plan.variant.precision) == 2 &&
         (plan.per_row || p.rows == 1) && p.bias_type == p.type &&
         (p.dbias_type == p.type || p.dbias_type == EVO_ABSENT);
}

Variant choose_variant(Family family, const evo_problem& p) {
  Variant variant{family, Precision::f32, 0, Kind::portable};
  if (p.type == EVO_F16) variant.precision = Precision::f16;
  if (p.type == EVO_BF16) variant.precision = Precision::bf16;
  if (p.type == EVO_F32 && (p.flags & EVO_ALLOW_TF32) && family >= Family::sm80) {
    variant.precision = Precision::tf32;
  }
  for (const int width : kWidths) {
    if (variant.width < p.width) variant.width = width;
  }
  return variant;
}

// Enough copies of the bias gradient for each launch to fill a large GPU twice.
int ordered_copies(const evo_problem& p, const Plan& plan) {
  constexpr int kLargeGpu = 132;
  const Tiling tiling = plan.variant.tiling(Pass::queries);
  const i64 group_pieces = p.batch * p.heads * ceil_div(plan.padded_queries, tiling.tokens());
  const i64 wanted = 2 * kLargeGpu * tiling.resident / group_pieces;
  const i64 groups = ceil_div<i64>(p.rows, tiling.rows);
  return wanted < 1 ? 1 : wanted < groups ? wanted : groups;
}

void lay_out_workspace(const evo_problem& p, Plan& plan) {
  const auto reserve = [&](i64 words) {
    const i64 offset = plan.workspace_bytes;
    plan.workspace_bytes += round_up<i64>(4 * words, 128);
    return offset;
  };
  const i64 bias_floats = plan.planes * plan.plane_floats();
  for (int side = 0; side < (plan.backward ? 2 : 1); ++side) {
    const i64 zero_strip = i64{kStrip} * (side ? plan.padded_queries : plan.padded_keys);
    plan.bias[side] = reserve(plan.has_bias ? bias_floats >> plan.packed_bias : zero_strip);
    plan.wild[side] = reserve(bias_floats / (kStagedTile * kStagedTile));
  }
  plan.mask = reserve(p.batch * p.rows * kMaskForms * plan.padded_keys);
  plan.summaries = reserve(p.batch * p.rows * sizeof(MaskSummary) / 4);
  if (!plan.backward) return;
  const i64 queries = p.batch * p.rows * p.heads * plan.padded_queries;
  plan.dbias = reserve(plan.dbias_copies * bias_floats);
  plan.handover = reserve(queries * kHandovers);
  plan.unusual = reserve(queries / kStrip);
}

}  // namespace

int make_plan(Family family, const evo_problem& p, Plan* out, evo_error* error) {
  EVO_TRY(check_limits(p, error));
  Plan plan{};
  plan.variant = choose_variant(family, p);
  plan.backward = p.flags & EVO_BACKWARD;
  plan.has_bias = p.bias_type != EVO_ABSENT;
  plan.per_row = (p.flags & EVO_BIAS_PER_ROW) && plan.has_bias;
  plan.exact_maximum = (p.flags & EVO_EXACT_MAXIMUM) && !plan.backward;
  plan.vectorised = is_vectorised(p, plan.variant.precision);
  plan.variant.kind = suits_single(p, plan) ? Kind::single
                      : suits_tma(p, plan)  ? Kind::tma
                                            : Kind::portable;
  plan.packed_bias = plan.variant.single() || (plan.variant.tma() && p.bias_type == p.type &&
                                               packs_bias(plan.variant.width));
  plan.padded_queries = round_up<i64>(p.queries, kStagedTile);
  plan.padded_keys = round_up<i64>(p.keys, kStagedTile);
  plan.plane_rows = plan.per_row ? p.rows : 1;
  plan.planes = plan.has_bias ? p.batch * plan.plane_rows * p.heads : 0;
  if (static_cast<double>(plan.planes) * plan.plane_floats() >= 0x1p40) {
    return fail(error, EVO_BAD_PROBLEM,
                "the pair bias is past the limit of 2^40 elements; split the rows or the batch");
  }
  const bool wants_dbias = plan.backward && p.dbias_type != EVO_ABSENT;
  plan.direct_dbias = wants_dbias && plan.variant.single();
  plan.summed_dbias = wants_dbias && !plan.direct_dbias;
  if (plan.summed_dbias) {
    plan.ordered = (p.flags & EVO_DETERMINISTIC) && plan.plane_rows < p.rows;
    plan.dbias_copies = plan.ordered ? ordered_copies(p, plan) : 1;
    // With this many rows, Hopper's key pass lasts long enough.
    plan.keys_gather_dbias = plan.variant.tma() && p.rows >= 24 * plan.dbias_copies;
  }
  lay_out_workspace(p, plan);
  *out = plan;
  return EVO_OK;
}

}  // namespace evo

int evo_make_plan(int32_t family, const evo_problem* problem, evo_plan* out, evo_error* error) {
  evo::Plan plan;
  EVO_TRY(evo::make_plan(static_cast<evo::Family>(family), *problem, &plan, error));
  plan.variant.write_name(out->unit);
  out->workspace_bytes = plan.workspace_bytes;
  return EVO_OK;
}
