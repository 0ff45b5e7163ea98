// Block shapes and arguments of the Hopper kernels.
#pragma once

#include "ops/attention/tiling.h"

namespace evo::attention {

struct HopperTiling : Tiling {
  int bias_stages;  // for a bias of floats; a packed one gets twice as many
  // With two sets, the tensor cores work in one while the warps compute in the other.
  int register_sets;
  int query_term_bytes;  // for two work tiles of the dq kernel
};

// Whether a bias in the type of q stays in 16 bits when staged. That halves its traffic but costs
// two more instructions an element, which pays only for wide heads, where few rows share a tile.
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
  TensorMap stationary[2];               // TMA moves a work tile at a time
  TensorMap streamed[2], vectors, bias;  // TMA moves a streamed tile at a time
  // TMA moves one warpgroup's tokens of one row at a time. The dq kernel has only one result, and
  // uses the second map to load whole work tiles of `out`.
  TensorMap results[2];
  AttentionParams attention;
  GatherParams gather;  // for the dk/dv kernel's spare warps; unused if it has no blocks
};

}  // namespace evo::attention
