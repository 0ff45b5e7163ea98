// Ampere and later: fp16 and bf16 on mma.m16n8k16, and TF32 on mma.m16n8k8. See warp.cuh.
#pragma once

#include "device/mma/ldmatrix.cuh"
#include "device/ptx/sm80.cuh"

namespace evo {

template <class T>
struct AmpereAtom {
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

template <int Width>
struct Tf32Mma : PlainLanes {
  using Element = float;
  using Pair = float2;
  static constexpr bool kTensorCores = true;
  static constexpr int kRow = kPitch<float, Width>;

  static __device__ __forceinline__ Pair pair(float x, float y) {
    return make_float2(__uint_as_float(ptx::round_to_tf32(x)),
                       __uint_as_float(ptx::round_to_tf32(y)));
  }

  template <int J>
  static __device__ __forceinline__ void row_sums(float (&sums)[2], const Pair (&a)[J][2]) {
    sum_float_rows<PlainLanes>(sums, a);
  }

  template <int J>
  static __device__ __forceinline__ void gemm_nt(float (&c)[J][4], const float* a, const float* b) {
    clear(c);
    const int own = lane() / 4 * kRow + lane() % 4;
#pragma unroll 2
    for (int k = own; k < own + Width; k += 8) {
      u32 left[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        left[i] = ptx::round_to_tf32(a[k + i % 2 * 8 * kRow + i / 2 * 4]);
      }
#pragma unroll
      for (int j = 0; j < J; ++j) {
        const float* right = b + 8 * j * kRow + k;
        ptx::mma_m16n8k8_tf32(c[j], left, ptx::round_to_tf32(right[0]),
                              ptx::round_to_tf32(right[4]));
      }
    }
  }

  // The instruction expects a lane to hold columns t and t + 4 of `a`, but a fragment gives it 2t
  // and 2t + 1. The order of a sum is free, so b's rows are read in that order and nothing is
  // shuffled.
  template <int J>
  static __device__ __forceinline__ void gemm_nn(Fragment<Width>& c, const Pair (&a)[J][2],
                                                 const float* b) {
    b += lane() % 4 * 2 * kRow + lane() / 4;
#pragma unroll
    for (int j = 0; j < J; ++j) {
      const u32 left[4] = {__float_as_uint(a[j][0].x), __float_as_uint(a[j][1].x),
                           __float_as_uint(a[j][0].y), __float_as_uint(a[j][1].y)};
#pragma unroll
      for (int n = 0; n < Width / 8; ++n) {
        const float* right = b + 8 * j * kRow + 8 * n;
        ptx::mma_m16n8k8_tf32(c[n], left, ptx::round_to_tf32(right[0]),
                              ptx::round_to_tf32(right[kRow]));
      }
    }
  }
};

}  // namespace evo
