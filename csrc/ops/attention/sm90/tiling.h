// Block shapes and arguments of the Hopper kernels.
#pragma once

#include "ops/attention/tiling.h"

namespace evo::attention {

struct HopperTiling : Tiling {
  int bias_stages;  // of floats; the same memory holds twice as many packed ones
  // With two sets of registers a warpgroup's products run behind its own arithmetic.
  int register_sets;
  int query_term_bytes;  // of two pieces of the query pass
};

// Whether a bias in the type of q is staged packed. That halves its traffic for two more
// instructions on each element, which pays where few rows share a tile.
constexpr bool packs_bias(int width) { return width >= 64; }

constexpr HopperTiling hopper_tiling(int width, Kernel kernel) {
  HopperTiling t{};
  t.strips = 8;
  t.rows = width <= 32 ? 4 : 128 / width;
  t.tile = kernel == Kernel::forward ? 64 : 32;
  t.stages = 3;
  t.bias_stages = kernel == Kernel::forward && width > 16 ? 1 : 2;
  t.register_sets = t.rows == 1 ? 1 : 2;
  t.query_term_bytes = kernel == Kernel::dq ? 2 * t.rows * kQueryTerms * t.tokens() * 4 : 0;
  t.resident = 1;
  t.threads = 32 * t.strips + kWarpgroup;
  constexpr int kOnesAndBookkeeping = 2048 + 512;
  const int stationary = 2 * stationary_tensors(kernel) * t.rows * t.tokens() * 2 * width;
  const int stage = t.rows * t.tile * (2 * 2 * width + 4 * streamed_vectors(kernel));
  t.shared_bytes = stationary + t.stages * stage + t.bias_stages * t.tokens() * t.tile * 4 +
                   t.query_term_bytes + kOnesAndBookkeeping;
  return t;
}

struct HopperParams {
  TensorMap stationary[2];               // boxes of a piece
  TensorMap streamed[2], vectors, bias;  // boxes of a tile
  // Boxes of a warpgroup. The query pass has one result, and reads pieces of `out` with the second.
  TensorMap results[2];
  AttentionParams attention;
  GatherParams gather;  // for the key pass's spare warps, or with no blocks
};

}  // namespace evo::attention
