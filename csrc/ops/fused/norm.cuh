// A layer norm without its weight and bias, forward and backward, on a fragment of all C channels.
#pragma once

#include "ops/fused/operand.cuh"

namespace evo::fused {

template <int C>
__device__ __forceinline__ void mean_over_channels(float (&sums)[2]) {
  sums[0] = quad_sum<PlainLanes>(sums[0]) * (1.0f / C);
  sums[1] = quad_sum<PlainLanes>(sums[1]) * (1.0f / C);
}

// Of one token. In pairs, so that it is exact if all the values are equal.
template <int Width>
__device__ __forceinline__ float lane_sum(Values x, int half) {
  if constexpr (Width == 8) {
    return x[0][2 * half] + x[0][2 * half + 1];
  } else {
    return lane_sum<Width / 2>(x, half) + lane_sum<Width / 2>(x + Width / 16, half);
  }
}

// Subtracts each token's mean.
template <int C>
__device__ __forceinline__ void centre(Fragment<C>& x) {
  float means[2] = {lane_sum<C>(x, 0), lane_sum<C>(x, 1)};
  mean_over_channels<C>(means);
  for_each_value<C>([&](int j, int i) { x[j][i] -= means[i / 2]; });
}

// The same for values that are still in T. The tensor cores widen, add and subtract 16-bit ones in
// an eighth of the instructions: a product with -1 / C gives minus the mean, and one with the
// identity is added to that.
template <class T, int C>
__device__ __forceinline__ void centre(Fragment<C>& x, Operand<T, C>& pairs) {
  if constexpr (kIsTf32<T>) {
    widen_all<T, C>(x, pairs), centre<C>(x);
  } else {
    const u32 share = ptx::round_pair<T>(-1.0f / C, -1.0f / C);
    const int offset = threadIdx.x % 32 / 4 - threadIdx.x % 4 * 2;
    const u32 identity = ptx::round_pair<T>(offset == 0, offset == 1);
    // Both of a product's halves get the same token, whose words were loaded side by side.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 words[C / 32][4];
#pragma unroll
      for (int j = 0; j < C / 8; ++j) words[j / 4][j % 4] = pairs[j][half];
      float sums[4] = {};
#pragma unroll
      for (const auto& four : words) ptx::mma_m16n8k16<T>(sums, four, share, share);
#pragma unroll
      for (int j = 0; j < C / 8; j += 2) {
        // All four are equal. Were the compiler to see that, it would copy one for each product.
        float centred[4] = {sums[0] + sums[2], sums[1] + sums[3], sums[0] + sums[3],
                            sums[1] + sums[2]};
        ptx::mma_m16n8k16<T>(centred, words[j / 4], j % 4 ? 0 : identity, j % 4 ? identity : 0);
#pragma unroll
        for (int i = 0; i < 4; ++i) x[j + i / 2][2 * half + i % 2] = centred[i];
      }
    }
  }
}

// Multiplies centred values by scale / deviation, and gives 1 / deviation.
template <int C>
__device__ __forceinline__ void standardise(Fragment<C>& x, float (&reciprocals)[2], float eps,
                                            float scale = 1.0f) {
  float squares[4] = {};
  for_each_value<C>([&](int j, int i) { squares[i] = fmaf(x[j][i], x[j][i], squares[i]); });
  float variances[2] = {squares[0] + squares[1], squares[2] + squares[3]};
  mean_over_channels<C>(variances);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    reciprocals[half] = rsqrtf(variances[half] * scale * scale + eps);
  }
  for_each_value<C>([&](int j, int i) { x[j][i] *= reciprocals[i / 2] * scale; });
}

// What a norm's backward pass needs of its input.
template <class T, int C>
struct Standardised {
  Operand<T, C> values;
  float reciprocals[2];

  // The gradient loses its parts along the two directions that the norm removes.
  __device__ __forceinline__ void pass_back(Fragment<C>& gradient) const {
    float along_ones[2] = {}, along_x[2] = {};
    for_each_value<C>([&](int j, int i) {
      along_ones[i / 2] += gradient[j][i];
      along_x[i / 2] = fmaf(gradient[j][i], widen_at<T>(values, j, i), along_x[i / 2]);
    });
    mean_over_channels<C>(along_ones), mean_over_channels<C>(along_x);
    for_each_value<C>([&](int j, int i) {
      const float reciprocal = reciprocals[i / 2];
      const float removed = fmaf(widen_at<T>(values, j, i), along_x[i / 2] * reciprocal,
                                 along_ones[i / 2] * reciprocal);
      gradient[j][i] = fmaf(gradient[j][i], reciprocal, -removed);
    });
  }
};

}  // namespace evo::fused
