// Ampere's 16-bit tensor-core instruction.
#pragma once

#include "device/ptx/sm80.cuh"
#include "device/mma/matrices.cuh"

namespace evo {

template <class T>
struct AmpereMma {
  using Element = T;

  static __device__ __forceinline__ u32 pair(float x, float y) { return ptx::round_pair<T>(x, y); }

  static __device__ __forceinline__ u32 multiply(u32 x, u32 y) {
    return ptx::multiply_pairs<T>(x, y);
  }

  static __device__ __forceinline__ void m16n8k16(float (&c)[4], const u32 (&a)[4], u32 b0,
                                                  u32 b1) {
    ptx::mma_m16n8k16<T>(c, a, b0, b1);
  }
};

}  // namespace evo
