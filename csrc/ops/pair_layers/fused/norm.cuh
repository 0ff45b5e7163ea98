// A layer norm without its weight and bias, forward and backward, on a fragment of all C channels.
#pragma once

#include "ops/pair_layers/fused/operand.cuh"

namespace evo::fused_layers {

template <int C>
__device__ __forceinline__ void mean_over_channels(float (&sums)[2]) {
  sums[0] = quad_sum<PlainLanes>(sums[0]) * (1.0f / C);
  sums[1] = quad_sum<PlainLanes>(sums[1]) * (1.0f / C);
}

// Turns values into (values - mean) * scale / deviation, and gives 1 / deviation.
template <int C>
__device__ __forceinline__ void standardise(Fragment<C>& x, float (&reciprocals)[2], float eps,
                                            float scale = 1.0f) {
  // The sums are taken about one of the token's own values. That lies within sqrt(C) deviations
  // of the mean, however far off centre the token is, so the variance keeps 16 bits.
  const int quad = threadIdx.x % 32 / 4 * 4;
  const float pivots[2] = {__shfl_sync(kAllLanes, x[0][0], quad),
                           __shfl_sync(kAllLanes, x[0][2], quad)};
  float sums[2] = {}, squares[2] = {};
  for_each_value<C>([&](int j, int i) {
    x[j][i] -= pivots[i / 2];
    sums[i / 2] += x[j][i];
    squares[i / 2] = fmaf(x[j][i], x[j][i], squares[i / 2]);
  });
  mean_over_channels<C>(sums), mean_over_channels<C>(squares);
  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float variance = fmaxf(squares[half] - sums[half] * sums[half], 0.0f);
    reciprocals[half] = rsqrtf(variance * scale * scale + eps);
    factors[half] = reciprocals[half] * scale;
  }
  for_each_value<C>([&](int j, int i) {
    x[j][i] = fmaf(x[j][i], factors[i / 2], -sums[i / 2] * factors[i / 2]);
  });
}

// What a norm's backward pass needs of its input.
template <class T, int C>
struct Standardised {
  Operand<T, C> values;
  float reciprocals[2];
  float mean = 0.0f;  // with which the values were stored

  // The gradient loses its parts along the two directions that the norm removes.
  __device__ __forceinline__ void pass_back(Fragment<C>& gradient) const {
    float along_ones[2] = {}, along_x[2] = {};
    for_each_value<C>([&](int j, int i) {
      along_ones[i / 2] += gradient[j][i];
      along_x[i / 2] = fmaf(gradient[j][i], widen_at<T>(values, j, i), along_x[i / 2]);
    });
    mean_over_channels<C>(along_ones), mean_over_channels<C>(along_x);
#pragma unroll
    for (int half = 0; half < 2 && mean != 0.0f; ++half) {
      along_x[half] -= mean * along_ones[half], along_ones[half] -= mean * along_x[half];
    }
    for_each_value<C>([&](int j, int i) {
      const float removed = fmaf(widen_at<T>(values, j, i), along_x[i / 2], along_ones[i / 2]);
      gradient[j][i] = (gradient[j][i] - removed) * reciprocals[i / 2];
    });
  }
};

}  // namespace evo::fused_layers
