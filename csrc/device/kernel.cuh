// Declares a unit's kernels. The builder defines EVO_UNIT as the unit's name.
#pragma once

#include "common/types.h"

// Two levels, so that EVO_UNIT is expanded before it is pasted.
#define EVO_PASTE_NOW(a, b, c, d) a##b##c##d
#define EVO_PASTE(a, b, c, d) EVO_PASTE_NOW(a, b, c, d)

// Declares the kernel evoformer_<NAME>_<unit>, whose body follows. SHAPE is a constant with the
// members `threads`, `resident` (the blocks that should fit on one SM) and `shared_bytes`.
//
// A cubin does not record dynamic shared memory, so a constant beside the kernel does. The builder
// reads it back and checks it against the target's limit.
#define EVO_KERNEL(NAME, SHAPE, PARAMETER)                                                       \
  extern "C" __device__ const unsigned EVO_PASTE(evoformer_, NAME##_, EVO_UNIT, _shared_bytes) = \
      SHAPE.shared_bytes;                                                                        \
  extern "C" __global__ void __launch_bounds__(SHAPE.threads, SHAPE.resident)                    \
      EVO_PASTE(evoformer_, NAME##_, EVO_UNIT, )(PARAMETER)

#ifdef EVO_TYPE
namespace evo {

// For a unit that is compiled once for each precision.
constexpr Precision kUnitPrecision = Precision::EVO_TYPE;

using UnitElement = Either<kUnitPrecision == Precision::f16, f16,
                           Either<kUnitPrecision == Precision::bf16, bf16, float>>;

}  // namespace evo
#endif
