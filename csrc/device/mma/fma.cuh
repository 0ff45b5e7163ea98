// Products in plain float32 FMA, for precisions and GPUs without tensor cores. See warp.cuh.
#pragma once

#include "device/fragment.cuh"

namespace evo {

template <class T, int Width>
struct FmaMma : PlainLanes {
  using Element = T;
  using Pair = float2;
  static constexpr bool kTensorCores = false;
  static constexpr int kRow = kPitch<T, Width>;

  static __device__ __forceinline__ Pair pair(float x, float y) { return make_float2(x, y); }

  template <int J>
  static __device__ __forceinline__ void row_sums(float (&sums)[2], const Pair (&a)[J][2]) {
    sum_float_rows<PlainLanes>(sums, a);
  }

  template <int J>
  static __device__ __forceinline__ void gemm_nt(float (&c)[J][4], const T* a, const T* b) {
    clear(c);
    a += lane() / 4 * kRow;
    b += lane() % 4 * 2 * kRow;
#pragma unroll 1
    for (int k = 0; k < Width; k += 4) {
      float left[2][4];
      read_floats(left[0], a + k);
      read_floats(left[1], a + 8 * kRow + k);
#pragma unroll
      for (int column = 0; column < 2 * J; ++column) {
        const int j = column / 2, odd = column % 2;
        float right[4];
        read_floats(right, b + (8 * j + odd) * kRow + k);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& sum = c[j][i / 4 * 2 + odd];
          sum = fmaf(left[i / 4][i % 4], right[i % 4], sum);
        }
      }
    }
  }

  // A row of `a` is spread over a quad, so each of its lanes in turn shares its values with the
  // rest.
  template <int J>
  static __device__ __forceinline__ void gemm_nn(Fragment<Width>& c, const Pair (&a)[J][2],
                                                 const T* b) {
    b += lane() % 4 * 2;
#pragma unroll 1
    for (int lender = 0; lender < 4; ++lender) {
      const int source = (lane() & ~3) + lender;
#pragma unroll
      for (int column = 0; column < 2 * J; ++column) {
        const int j = column / 2, odd = column % 2;
        float left[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Pair own = a[j][half];
          left[half] = __shfl_sync(kAllLanes, odd ? own.y : own.x, source);
        }
#pragma unroll
        for (int n = 0; n < Width / 8; ++n) {
          float right[2];
          read_floats(right, b + (8 * j + 2 * lender + odd) * kRow + 8 * n);
#pragma unroll
          for (int i = 0; i < 4; ++i) c[n][i] = fmaf(left[i / 2], right[i % 2], c[n][i]);
        }
      }
    }
  }
};

}  // namespace evo
