// Names a unit's kernels. The builder defines EVO_UNIT, EVO_TYPE and EVO_WIDTH.
#pragma once

#include "ops/attention/tiling.h"

#define EVO_PASTE_NOW(a, b, c, d) a##b##c##d
#define EVO_PASTE(a, b, c, d) EVO_PASTE_NOW(a, b, c, d)

// The builder reads NAME_shared_bytes back, to check it against the target's limit.
#define EVO_KERNEL(NAME, TILING, PARAMETER)                                                      \
  extern "C" __device__ const unsigned EVO_PASTE(evoformer_, NAME##_, EVO_UNIT, _shared_bytes) = \
      TILING.shared_bytes;                                                                       \
  extern "C" __global__ void __launch_bounds__(TILING.threads, TILING.resident)                  \
      EVO_PASTE(evoformer_, NAME##_, EVO_UNIT, )(PARAMETER)

namespace evo {

constexpr Precision kUnitPrecision = Precision::EVO_TYPE;

using UnitElement = Either<kUnitPrecision == Precision::f16, f16,
                           Either<kUnitPrecision == Precision::bf16, bf16, float>>;

}  // namespace evo
