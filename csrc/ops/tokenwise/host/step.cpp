// Plans and launches one tokenwise kernel.
#include "launcher/step.h"

#include "ops/tokenwise/host/problem.h"
#include "ops/tokenwise/params.h"

namespace evo::tokenwise {

struct Plan {
  Params params;  // but for the addresses
  i64 blocks;
  Start start;
  int resident;  // if not 0, the blocks loop over the work, and leave partial sums
};

namespace {

enum Slot { kMainSlot, kSumSlot };

constexpr i64 kMaxTokens = i64{1} << 30, kMaxElements = i64{1} << 38;
constexpr int kMaxPartials = 512;
constexpr int kLargestPlaneTile = 32 * kPlaneTokens;

static_assert(kVector % kPlaneChannels == 0);
static_assert(int(Activation::relu) == EVO_RELU && int(Activation::sigmoid) == EVO_SIGMOID &&
              int(Activation::silu) == EVO_SILU);

Tensor tensor(const Strides& strides) {
  return {nullptr, strides.batch, strides.row, strides.column};
}

// The least power of two, from 2^bits on, that is at least `count`.
int bits_to_hold(i64 count, int bits) {
  while (i64{1} << bits < count) ++bits;
  return bits;
}

int check(const Problem& p, evo_error* error) {
  const i64 tokens = p.batch * p.rows * p.columns;
  const bool is_planar = p.flags & EVO_PLANAR;
  const bool is_norm = p.kernel == EVO_NORM || p.kernel == EVO_PLANE_NORM;
  if (tokens > kMaxTokens) {
    return fail(error, EVO_BAD_PROBLEM,
                "%lld pairs, with their padding, are past the limit of 2^30; split the batch",
                tokens);
  }
  const char* fault = nullptr;
  if (p.kernel < EVO_NORM || p.kernel > EVO_CENTRE ||
      (p.kernel == EVO_CENTRE && p.flags & EVO_BACKWARD)) {
    fault = "is unknown";
  } else if (p.type < EVO_F16 || p.type > EVO_F32 ||
             (p.tensor_type != p.type && p.tensor_type != EVO_F32)) {
    fault = "has no kernel for these types";
  } else if (p.kernel != EVO_GATE && is_planar != (p.kernel == EVO_PLANE_NORM)) {
    fault = "has no kernel for this layout";
  } else if (tokens < 1 || p.channels < 1 ||
             p.channels > (is_norm ? kMaxChannels : kMaxElements / tokens)) {
    fault = "is empty or too large";
  } else if (p.channels % kVector || (is_planar && tokens % kLargestPlaneTile)) {
    fault = "ends in part of a vector or tile";
  }
  return fault ? fail(error, EVO_BAD_PROBLEM, "the layer's step %s", fault) : EVO_OK;
}

Params params_of(const Problem& problem) {
  Params p{};
  p.x = tensor(problem.x), p.dout = tensor(problem.dout), p.result = tensor(problem.result);
  p.update_mask = tensor(problem.update_mask);
  p.masks_channels = problem.flags & EVO_MASKS_CHANNELS;
  p.mask = tensor(problem.mask), p.mask_is_bool = problem.flags & EVO_BOOL_MASK;
  p.value.pitch = problem.value, p.gate.pitch = problem.gate, p.y.pitch = problem.y;
  p.dvalue.pitch = problem.dvalue, p.dgate.pitch = problem.dgate, p.dy.pitch = problem.dy;

  const i64 tokens = problem.batch * problem.rows * problem.columns;
  p.is_planar = problem.flags & EVO_PLANAR;
  p.channels = problem.channels;
  p.lines = p.is_planar ? problem.channels : tokens;
  p.width = p.is_planar ? tokens : problem.channels;
  p.vectors = divisor(p.width / kVector);
  p.rows = divisor(problem.rows), p.columns = divisor(problem.columns);
  p.real_rows = problem.real_rows, p.real_columns = problem.real_columns;

  p.activation = Activation(problem.activation);
  p.eps = problem.eps;
  return p;
}

void use(Planner& planner, Slot slot, const Problem& problem, const char* stem, int shared_bytes) {
  const char* type = problem.type == EVO_F16 ? "f16" : problem.type == EVO_BF16 ? "bf16" : "f32";
  char unit[24], kernel[80];
  snprintf(unit, sizeof unit, "tokenwise_%s", type);
  snprintf(kernel, sizeof kernel, "evoformer_%s_%s", stem, unit);
  planner.use_kernel(slot, unit, kernel, shared_bytes);
}

}  // namespace

int make_plan(const Problem& problem, Planner& planner, Plan* plan) {
  EVO_TRY(check(problem, planner.error));
  Params& p = plan->params = params_of(problem);
  const bool is_backward = problem.flags & EVO_BACKWARD;

  BlockShape shape = kElementwiseShape;
  if (problem.kernel == EVO_NORM) {
    shape = is_backward ? kNormBackwardShape : kNormShape;
    p.group_bits = bits_to_hold(ceil_div(p.channels, kNormVectors * kVector), 0);
    plan->blocks = ceil_div(p.lines, kThreads >> p.group_bits);
  } else if (problem.kernel == EVO_PLANE_NORM) {
    shape = is_backward ? kPlaneNormBackwardShape : kPlaneNormShape;
    // With a group for each warp or more, the lanes along the tokens are at most a warp.
    p.group_bits = bits_to_hold(ceil_div(p.channels, kPlaneChannels), bits_to_hold(kWarps, 0));
    plan->blocks = p.width / ((kThreads >> p.group_bits) * kPlaneTokens);
  } else if (problem.kernel == EVO_CENTRE) {
    shape = kCentreShape, plan->start = Start::early;
    plan->blocks = problem.batch * problem.rows * ceil_div(p.channels, kCentredChannels);
  } else {
    plan->blocks = ceil_div<i64>(i64{p.lines} * p.vectors.value, kThreads);
  }

  const char* const names[] = {"norm", "plane_norm", "gate", "finish", "centre"};
  const bool has_tensors = problem.kernel == EVO_NORM || problem.kernel == EVO_FINISH;
  char stem[40];
  snprintf(stem, sizeof stem, "%s%s%s",
           has_tensors && problem.tensor_type != problem.type ? "mixed_" : "",
           names[problem.kernel], is_backward ? "_backward" : "");
  use(planner, kMainSlot, problem, stem, shape.shared_bytes);

  if (is_backward && (problem.kernel == EVO_NORM || problem.kernel == EVO_PLANE_NORM)) {
    plan->resident = shape.resident;
    if (plan->blocks > kMaxPartials) plan->blocks = kMaxPartials;
    planner.reserve(plan->blocks * 2 * p.channels * kFloatBytes);
    use(planner, kSumSlot, problem, "sum_partials", 0);
  }
  return EVO_OK;
}

int run(const Plan& plan, const Operands& at, const Queue& queue) {
  Operands vectorised = at;
  vectorised.mask = nullptr;
  if (!plan.params.masks_channels) vectorised.update_mask = nullptr;
  uintptr_t addresses[sizeof at / sizeof(void*)], all = 0;
  memcpy(addresses, &vectorised, sizeof at);
  for (const uintptr_t address : addresses) all |= address;
  if (all % 16) return fail(queue.error, EVO_BAD_PROBLEM, "a layer's operand is not aligned");

  Params p = plan.params;
  p.x.data = at.x, p.dout.data = at.dout, p.result.data = at.result;
  p.value.data = at.value, p.gate.data = at.gate, p.y.data = at.y;
  p.dvalue.data = at.dvalue, p.dgate.data = at.dgate, p.dy.data = at.dy;
  p.keep = at.keep, p.update_mask.data = at.update_mask, p.mask.data = at.mask;
  p.weight = static_cast<float*>(at.weight), p.dweight = static_cast<float*>(at.dweight);
  p.bias = static_cast<float*>(at.bias), p.dbias = static_cast<float*>(at.dbias);
  p.gate_bias = static_cast<float*>(at.gate_bias), p.means = at.means;
  p.shrinkage = static_cast<float*>(at.shrinkage);
  if (plan.resident == 0) return queue.launch(kMainSlot, plan.blocks, kThreads, &p, plan.start);

  const i64 one_wave = queue.multiprocessors() * plan.resident;
  p.partial_count = plan.blocks < one_wave ? plan.blocks : one_wave;
  p.partials = queue.workspace<float>(0);
  EVO_TRY(queue.launch(kMainSlot, p.partial_count, kThreads, &p));
  return queue.launch(kSumSlot, ceil_div(2 * p.channels, kWarps), kThreads, &p);
}

// clang-format off
const evo_fact kFacts[] = {
    EVO_CONSTANT(EVO_NORM), EVO_CONSTANT(EVO_PLANE_NORM), EVO_CONSTANT(EVO_GATE),
    EVO_CONSTANT(EVO_FINISH), EVO_CONSTANT(EVO_NO_ACTIVATION), EVO_CONSTANT(EVO_RELU),
    EVO_CONSTANT(EVO_SIGMOID), EVO_CONSTANT(EVO_SILU), EVO_CONSTANT(EVO_PLANAR),
    EVO_CONSTANT(EVO_MASKS_CHANNELS), EVO_CONSTANT(EVO_BOOL_MASK), EVO_CONSTANT(EVO_CENTRE),

    EVO_STRUCT(Strides), EVO_FIELD(Strides, batch), EVO_FIELD(Strides, row),
    EVO_FIELD(Strides, column),

    EVO_STRUCT(Problem), EVO_FIELD(Problem, batch), EVO_FIELD(Problem, rows),
    EVO_FIELD(Problem, columns), EVO_FIELD(Problem, real_rows),
    EVO_FIELD(Problem, real_columns), EVO_FIELD(Problem, channels), EVO_FIELD(Problem, kernel),
    EVO_FIELD(Problem, activation), EVO_FIELD(Problem, flags), EVO_FIELD(Problem, type),
    EVO_FIELD(Problem, tensor_type), EVO_FIELD(Problem, eps),
    EVO_FIELD(Problem, x), EVO_FIELD(Problem, dout), EVO_FIELD(Problem, result),
    EVO_FIELD(Problem, update_mask), EVO_FIELD(Problem, mask),
    EVO_FIELD(Problem, value), EVO_FIELD(Problem, gate), EVO_FIELD(Problem, y),
    EVO_FIELD(Problem, dy), EVO_FIELD(Problem, dvalue), EVO_FIELD(Problem, dgate),

    kOperandsFact,
    EVO_END_OF_FACTS,
};
// clang-format on

}  // namespace evo::tokenwise

EVO_DEFINE_STEP(tokenwise)
