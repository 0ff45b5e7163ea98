// The values and layouts of the staged mask and pair bias. Logits are in units of log2 throughout,
// since the hardware's exponential is exp2.
#pragma once

#include "device/fragment.cuh"
#include "ops/attention/params.h"

namespace evo::attention {

// The staged mask of a False key. No additive mask has this value: see kLargestBias.
constexpr float kFalseKey = -3.40282347e38f;
constexpr float kFalseKeyLogit = -1e9f * kLog2e;
// Finite biases are clamped to this, so that neither the change of units nor their sum overflows.
// bf16 holds it exactly, so a packed bias gives the same logits as one of floats.
constexpr float kLargestBias = 0x1p126f;
// A key whose mask is at most kMaskedOut has no weight beside one whose mask and bias are within
// kOutlier. Floats are 128 apart from kMaskedOut down, which absorbs ordinary logits as PyTorch's
// do.
constexpr float kMaskedOut = -0x1p30f;
constexpr float kOutlier = 0x1p26f;
// From here down, a masked logit whose exponential was finite has no weight in any sum that the
// quick softmax accepts.
constexpr float kNegligible = -400.0f;

__device__ __forceinline__ float clamped(float x) {
  return fabsf(x) < infinity() ? fminf(fmaxf(x, -kLargestBias), kLargestBias) : x;
}

// The same for 16-bit factors: a lane's eight of each 32 columns, at the start of 32 floats' room.
__device__ __forceinline__ int factor_order(int column) {
  return (column & ~31) * 2 | (column & 6) << 2 | (column & 24) >> 2 | (column & 1);
}

// `own` points at the lane's first value in a tile of a staged strip.
template <int J>
__device__ __forceinline__ void read_staged(float (&bias)[J][4], const float* own) {
#pragma unroll
  for (int j = 0; j < J; ++j) {
    const float4 x = __ldg(reinterpret_cast<const float4*>(own) + 32 * j);
    bias[j][0] = x.x, bias[j][1] = x.y, bias[j][2] = x.z, bias[j][3] = x.w;
  }
}

// `packed` was read as if it were a bias of half as many columns.
template <class T, int J>
__device__ __forceinline__ void unpack_bias(float (&bias)[J][4], const float (&packed)[J / 2][4]) {
#pragma unroll
  for (int i = 0; i < 4 * J; ++i) {
    bias[i / 4][i % 4] = widen_half<T>(__float_as_uint(packed[i / 8][i / 2 % 4]), i % 2) * kLog2e;
  }
}

}  // namespace evo::attention
