// Turing: fp16 on mma.m16n8k8. See warp.cuh.
#pragma once

#include "device/mma/ldmatrix.cuh"

namespace evo {

struct TuringAtom {
  using Element = f16;

  static __device__ __forceinline__ u32 pair(float x, float y) { return round_f16_pair(x, y); }

  static __device__ __forceinline__ void m16n8k16(float (&c)[4], const u32 (&a)[4], u32 b0,
                                                  u32 b1) {
    ptx::mma_m16n8k8_f16(c, a[0], a[1], b0);
    ptx::mma_m16n8k8_f16(c, a[2], a[3], b1);
  }
};

}  // namespace evo
