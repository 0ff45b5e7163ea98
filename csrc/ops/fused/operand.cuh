// A warp's 16 tokens in registers: as floats, and rounded for the tensor cores.
//
// A product does not care in which order its terms or its outputs come, as long as the weights are
// packed to match. So they come in the order that gives each lane eight adjacent channels of a
// token.
#pragma once

#include "device/fragment.cuh"
#include "device/ptx/sm80.cuh"

namespace evo::fused {

// T is a 16-bit type, or float for TF32. The tensor cores take either in chunks of 16 bytes.
template <class T>
constexpr bool kIsTf32 = is_same<T, float>;
template <class T>
constexpr int kChunk = 16 / sizeof(T);

// A fragment that is rounded to T, indexed [chunk][half]. In TF32 a group of eight columns makes
// two chunks: its even columns, and then its odd ones.
template <class T, int Width>
using Operand = u32[Width / kChunk<T>][2];

// Some column groups of a fragment or of an operand.
using Values = float (*)[4];
using Pairs = u32 (*)[2];

// The channel that a fragment's column holds.
__device__ __forceinline__ int channel_of(int column) {
  return (column & ~30) | (column & 6) << 2 | (column & 24) >> 2;
}

// Calls step(j, i) for each of a lane's values in a fragment.
template <int Width, class Step>
__device__ __forceinline__ void for_each_value(Step step) {
#pragma unroll
  for (int n = 0; n < Width / 2; ++n) step(n / 4, n % 4);
}

template <class T, int Width>
__device__ __forceinline__ void round_to_pairs(Pairs pairs, const float (*values)[4]) {
#pragma unroll
  for (int n = 0; n < Width / 4; ++n) {
    const float* two = values[n / 2] + n % 2 * 2;
    if constexpr (kIsTf32<T>) {
      pairs[n / 2 * 2][n % 2] = ptx::round_to_tf32(two[0]);
      pairs[n / 2 * 2 + 1][n % 2] = ptx::round_to_tf32(two[1]);
    } else {
      pairs[n / 2][n % 2] = ptx::round_pair<T>(two[0], two[1]);
    }
  }
}

template <class T>
__device__ __forceinline__ float widen_at(const u32 (*pairs)[2], int j, int i) {
  if constexpr (kIsTf32<T>) {
    return __uint_as_float(pairs[2 * j + i % 2][i / 2]);
  } else {
    return widen_half<T>(pairs[j][i / 2], i % 2);
  }
}

template <class T, int Width>
__device__ __forceinline__ void widen_all(Values values, const u32 (*pairs)[2]) {
#pragma unroll
  for (int n = 0; n < Width / 2; ++n) values[n / 4][n % 4] = widen_at<T>(pairs, n / 4, n % 4);
}

// c += a b for two chunks of terms, in one warp.
template <class T>
__device__ __forceinline__ void multiply_chunks(float (&c)[4], Pairs a, u32 b0, u32 b1) {
  const u32 left[4] = {a[0][0], a[0][1], a[1][0], a[1][1]};
  if constexpr (kIsTf32<T>) {
    ptx::mma_m16n8k8_tf32(c, left, b0, b1);
  } else {
    ptx::mma_m16n8k16<T>(c, left, b0, b1);
  }
}

// For bfloat16 a sigmoid takes one special function, and not two. The result is then within 1e-5,
// and down to a gate of -13 relatively closer than if the gate were rounded to bfloat16. That
// function wants half the gate, and packed weights can hold the half with no rounding.
template <class T>
constexpr float kGateScale = is_same<T, bf16> ? 0.5f : 1.0f;

// factor * sigmoid(x), from both times kGateScale, is let_through(opening(x), factor).
template <class T>
__device__ __forceinline__ float opening(float x) {
  return is_same<T, bf16> ? ptx::tanh(x) : ptx::reciprocal(1.0f + ptx::exp2(-kLog2e * x));
}

template <class T>
__device__ __forceinline__ float let_through(float opening, float factor) {
  return is_same<T, bf16> ? fmaf(opening, factor, factor) : opening * factor;
}

template <class T>
__device__ __forceinline__ float scaled_sigmoid(float x, float factor) {
  return let_through<T>(opening<T>(x), factor);
}

template <class T>
__device__ __forceinline__ float sigmoid(float x) {
  return scaled_sigmoid<T>(kGateScale<T> * x, kGateScale<T>);
}

}  // namespace evo::fused
