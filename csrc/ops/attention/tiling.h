// Block shapes of the portable kernels, which every family has.
#pragma once

#include "ops/attention/params.h"

namespace evo::attention {

// The backward is two passes: one yields dq and dbias, and the other dk, dv and dmask.
enum class Kernel : int { forward, dq, dkv };

// A block keeps `strips` strips of each of `rows` rows in shared memory, and streams the other
// side's tokens past them, `tile` at a time.
struct Tiling {
  int strips, rows, tile, stages;
  int resident;  // blocks that should fit on one SM
  int threads, shared_bytes;

  constexpr int tokens() const { return strips * kStrip; }
};

constexpr int stationary_tensors(Kernel kernel) { return kernel == Kernel::forward ? 1 : 2; }

// Floats that are streamed with each token: its mask, or what the query pass handed over.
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

  // 8.6, 8.9 and 12.x allow 99 KB. Older GPUs hide their blocking loads behind a second block.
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
  return t;
}

}  // namespace evo::attention
