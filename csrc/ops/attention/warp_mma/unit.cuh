// The three portable kernels of one unit.
//
// A family supplies an Engine, which multiplies a warp's fragments:
//   dot(c, a, b)   c = a b^T, for a strip a and a tile b in shared memory
//   mix(c, w, b)   c += w b, for weights w in registers
//   pair(x, y)     two adjacent weights, rounded as mix takes them
//   row_sums(s, w) the sums of the weights of the lane's two rows
#pragma once

#include "ops/attention/entry.cuh"
#include "device/mma/fma.cuh"
#include "ops/attention/warp_mma/backward.cuh"
#include "ops/attention/warp_mma/forward.cuh"

#ifndef EVO_SINGLE
#define EVO_SINGLE false
#endif

namespace evo {

// Precisions for which the family has no tensor cores take plain FMA.
template <Family F, class TensorEngine, class CopyMethod>
struct PortableUnit {
  static constexpr Family kFamily = F;
  static constexpr Precision kPrecision = kUnitPrecision;
  static constexpr int kWidth = EVO_WIDTH;
  // Each row has a bias of its own, which sets the pace: it is packed, read a tile ahead, and its
  // gradient goes straight to the caller.
  static constexpr bool kSingle = EVO_SINGLE;
  using Engine =
      Either<uses_tensor_cores(F, kUnitPrecision), TensorEngine, FmaEngine<UnitElement, kWidth>>;
  using Copy = CopyMethod;
};

}  // namespace evo

#define EVO_PORTABLE_KERNEL(UNIT, NAME, BODY)                                \
  EVO_KERNEL(NAME, evo::BODY<UNIT>::kTiling, const evo::AttentionParams p) { \
    evo::BODY<UNIT>(p).run();                                                \
  }

#define EVO_PORTABLE_KERNELS(UNIT)                             \
  EVO_PORTABLE_KERNEL(UNIT, forward, Forward)                  \
  EVO_PORTABLE_KERNEL(UNIT, backward_queries, BackwardQueries) \
  EVO_PORTABLE_KERNEL(UNIT, backward_keys, BackwardKeys)
