// The values and layouts of the staged mask and pair bias. Logits are in units of log2 throughout,
// since the hardware's exponential is exp2.
#pragma once

#include "device/fragment.cuh"
#include "ops/attention/params.h"

namespace evo::attention {

// The staged mask of a key that a boolean mask or a length drops. As with masked_fill, that key's
// logit is replaced, and not added to. No additive mask has this value: see kLargestBias.
constexpr float kFalseKey = -3.40282347e38f;
constexpr float kFalseKeyLogit = -1e9f * kLog2e;
// Finite biases are clamped to this, so that neither the change of units nor their sum overflows.
// bf16 holds it exactly, so a packed bias gives the same logits as one of floats.
constexpr float kLargestBias = 0x1p126f;
// A key whose mask is at most kMaskedOut has no weight beside one whose mask and bias are smaller
// in size than kOutlier, so it can be skipped. From kMaskedOut down floats are at least 128 apart,
// so such a mask absorbs an ordinary logit, as it does in PyTorch.
constexpr float kMaskedOut = -0x1p30f;
constexpr float kOutlier = 0x1p26f;
// The quick softmax treats a mask at or below this as a factor of zero. If the logit's exponential
// was finite, its true weight is too small to change any sum that passes the range check.
constexpr float kNegligible = -400.0f;

__device__ __forceinline__ float clamped(float x) {
  return fabsf(x) < infinity() ? fminf(fmaxf(x, -kLargestBias), kLargestBias) : x;
}

// Where a key's mask factor is stored, as column_order() is for floats. A lane's eight factors of
// each 32 keys are adjacent, and each 32 keys take the space of 32 floats.
__device__ __forceinline__ int factor_order(int column) {
  return (column & ~31) * 2 | (column & 6) << 2 | (column & 24) >> 2 | (column & 1);
}

// Loads a fragment of a staged bias from global memory. `own` points at the lane's first value.
template <int J>
__device__ __forceinline__ void read_staged(float (&bias)[J][4], const float* own) {
#pragma unroll
  for (int j = 0; j < J; ++j) {
    const float4 x = __ldg(reinterpret_cast<const float4*>(own) + 32 * j);
    bias[j][0] = x.x, bias[j][1] = x.y, bias[j][2] = x.z, bias[j][3] = x.w;
  }
}

// Widens a packed bias to floats in units of log2. `packed` holds its bits, loaded as if it were a
// float bias of half as many columns.
template <class T, int J>
__device__ __forceinline__ void unpack_bias(float (&bias)[J][4], const float (&packed)[J / 2][4]) {
#pragma unroll
  for (int i = 0; i < 4 * J; ++i) {
    bias[i / 4][i % 4] = widen_half<T>(__float_as_uint(packed[i / 8][i / 2 % 4]), i % 2) * kLog2e;
  }
}

}  // namespace evo::attention
