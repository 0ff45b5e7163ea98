// Block shapes of the warp MMA kernels, which every family has.
#pragma once

#include "ops/attention/params.h"

namespace evo::attention {

// The backward pass has two kernels. dq also yields dbias, and dkv yields dk, dv and dmask.
enum class Kernel : int { forward, dq, dkv };

// For each of its `rows` rows, a block keeps `strips` strips of stationary tokens in shared memory:
// queries, or keys in the dk/dv kernel. The other side's tokens stream past, `tile` at a time,
// through `stages` buffers.
struct Tiling {
  int strips, rows, tile, stages;
  int resident;  // blocks that should fit on one SM
  int threads, shared_bytes;
  bool holds_strips;  // in registers, so that each tile's products need not load them again

  constexpr int tokens() const { return strips * kStrip; }
};

// q in the forward kernel, q and dout in dq, and k and v in dkv.
constexpr int stationary_tensors(Kernel kernel) { return kernel == Kernel::forward ? 1 : 2; }

// Floats that are streamed with each token: a key's mask, or a query's terms.
constexpr int streamed_vectors(Kernel kernel) { return kernel == Kernel::dkv ? kQueryTerms : 1; }

// `single` is for a bias that no two rows share.
constexpr Tiling warp_mma_tiling(Features features, Precision precision, int width, Kernel kernel,
                                 bool single) {
  const bool ampere = features.has(kCpAsync | kLargeShared);
  const bool packed = uses_tensor_cores(features, precision) && element_bytes(precision) == 2;
  const int accumulators = kernel == Kernel::dkv ? 2 * width : width;

  Tiling t{};
  t.strips = 4;
  t.rows = packed && !single && accumulators <= 64 ? 2 : 1;
  t.tile = packed && kernel == Kernel::forward && t.rows * width <= 64 ? 64 : 32;
  t.stages = ampere ? 2 : 1;
  // Floats double the traffic from L2. Hopper has the shared memory to spread it over more work.
  const bool narrow_tf32 = precision == Precision::tf32 && width <= 32;
  const bool shares_floats = narrow_tf32 && features.has(kTma);
  if (shares_floats)
    t.rows = kernel == Kernel::dkv ? 1 : 2, t.strips = kernel == Kernel::dq ? 4 : 8;
  t.holds_strips = shares_floats && kernel == Kernel::dkv;

  // Compute capabilities 8.6, 8.9 and 12.x allow a block only 99 KB. Older GPUs get less still, so
  // that a second block fits and runs while the first waits for its loads.
  const int budget = (ampere ? 99 : 48) * 1024;
  const int token = padded_row_bytes(precision, width);
  for (;;) {
    t.shared_bytes = t.rows * (stationary_tensors(kernel) * t.tokens() * token +
                               t.stages * t.tile * (2 * token + 4 * streamed_vectors(kernel)));
    if (t.shared_bytes <= budget) break;
    if (t.tile == 16) {
      t.strips /= 2;
    } else {
      t.tile /= 2;
    }
  }
  t.threads = 32 * t.strips;
  t.resident = ampere && packed && t.rows * accumulators <= 128 ? 3 : 2;
  if (single && width <= 32) t.resident = 4;
  if (narrow_tf32 && (kernel == Kernel::dq || !shares_floats)) t.resident = 3;
  return t;
}

}  // namespace evo::attention
