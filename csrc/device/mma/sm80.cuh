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

// The instruction would truncate, so what lies in shared memory must already be rounded by pair().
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

  // A strip that is kept in registers, for many products.
  struct Held {
    u32 steps[Width / 8][4];
  };

  static __device__ __forceinline__ Held hold(const float* a) {
    Held held;
#pragma unroll
    for (int k = 0; k < Width; k += 8) load_step(held.steps[k / 8], a, k);
    return held;
  }

  // `a` is in shared memory, or held.
  template <int J, class Strip>
  static __device__ __forceinline__ void gemm_nt(float (&c)[J][4], const Strip& a, const float* b) {
    clear(c);
    b += (lane() % 8 + lane() / 16 * 8) * kRow + (lane() & 8) / 2;
#pragma unroll 4
    for (int k = 0; k < Width; k += 8) {
      u32 left[4];
      load_step(left, a, k);
#pragma unroll
      for (int j = 0; j < J; j += 2) {
        u32 right[4];
        ptx::load_matrices(right, b + 8 * j * kRow + k);
        ptx::mma_m16n8k8_tf32(c[j], left, right[0], right[1]);
        ptx::mma_m16n8k8_tf32(c[j + 1], left, right[2], right[3]);
      }
    }
  }

  // The column of b that gemm_nn puts in column n of group j. This order lets a lane read its part
  // of several groups at once.
  static __device__ __forceinline__ int column_of(int j, int n) {
    return j / kAtOnce * 8 * kAtOnce + n * kAtOnce + j % kAtOnce;
  }

  // The instruction expects a lane to hold columns t and t + 4 of `a`, but a fragment gives it 2t
  // and 2t + 1. The order of a sum is free, so b's rows are read in that order and nothing is
  // shuffled.
  template <int J>
  static __device__ __forceinline__ void gemm_nn(Fragment<Width>& c, const Pair (&a)[J][2],
                                                 const float* b) {
    using Words = Packet<u32, kAtOnce>;
    b += lane() % 4 * 2 * kRow + column_of(0, lane() / 4);
#pragma unroll
    for (int j = 0; j < J; ++j) {
      const u32 left[4] = {__float_as_uint(a[j][0].x), __float_as_uint(a[j][1].x),
                           __float_as_uint(a[j][0].y), __float_as_uint(a[j][1].y)};
#pragma unroll
      for (int n = 0; n < Width / 8; n += kAtOnce) {
        const float* right = b + 8 * j * kRow + 8 * n;
        const Words even = *reinterpret_cast<const Words*>(right);
        const Words odd = *reinterpret_cast<const Words*>(right + kRow);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          ptx::mma_m16n8k8_tf32(c[n + i], left, even.at[i], odd.at[i]);
        }
      }
    }
  }

 private:
  static constexpr int kAtOnce = Width == 16 ? 2 : 4;

  // To ldmatrix, a float is two 16-bit values, which puts each where the instruction wants it.
  static __device__ __forceinline__ void load_step(u32 (&left)[4], const float* a, int k) {
    ptx::load_matrices(left, a + lane() % 16 * kRow + lane() / 16 * 4 + k);
  }

  static __device__ __forceinline__ void load_step(u32 (&left)[4], const Held& a, int k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) left[i] = a.steps[k / 8][i];
  }
};

}  // namespace evo
