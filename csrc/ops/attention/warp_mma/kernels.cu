// Attention for every family, with products that each warp computes alone. The builder compiles
// this once for each precision (EVO_TYPE) and head width (EVO_WIDTH).
#include "device/kernel.cuh"
#include "device/mma/warp.cuh"
#include "ops/attention/warp_mma/backward.cuh"
#include "ops/attention/warp_mma/forward.cuh"

#ifndef EVO_SINGLE
#define EVO_SINGLE false
#endif

namespace evo::attention {

struct Config {
  static constexpr Precision kPrecision = kUnitPrecision;
  static constexpr int kWidth = EVO_WIDTH;
  // Each row has a bias of its own, and reading it bounds the speed. So it stays in 16 bits and is
  // read a tile ahead, and its gradient goes straight to the caller's tensor.
  static constexpr bool kSingle = EVO_SINGLE;
  using Mma = WarpMma<kPrecision, UnitElement, kWidth>;
};

}  // namespace evo::attention

using namespace evo::attention;

EVO_KERNEL(forward, Forward<Config>::kTiling, const AttentionParams p) { Forward<Config>(p).run(); }

EVO_KERNEL(backward_queries, BackwardDq<Config>::kTiling, const AttentionParams p) {
  BackwardDq<Config>(p).run();
}

EVO_KERNEL(backward_keys, BackwardDkv<Config>::kTiling, const AttentionParams p) {
  BackwardDkv<Config>(p).run();
}
