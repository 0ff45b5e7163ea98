// What is done once to the weights of all the layers.
#pragma once

#include "ops/diffusion_transformer/line.cuh"

namespace evo::diffusion {

using WeightLine = Line<2 * kLongLine>;

// The gain of the norm or the units before it go into a weight.
__device__ __forceinline__ Vector read_weight(const WeightParams& p, int layer, int line, int c) {
  Vector weight = read(p.weight, i64{layer} * p.weight_step + i64{line} * p.channels + c);
#pragma unroll
  for (int g = 0; g < kMostFactors; ++g) {
    if (g < p.gains) weight = weight * read(p.gain, layer * p.gain_step + g * p.channels + c);
  }
  return weight;
}

// The result, which starts as zeros, becomes an Operand's balance.
__device__ __forceinline__ void measure_weights(const WeightParams& p) {
  const int groups = ceil_div(p.lines, kLinesToMeasure);
  const int layer = warp_index() / groups, first = warp_index() % groups * kLinesToMeasure;
  if (layer >= p.layers) return;
  for (int c = threadIdx.x % 32 * kWidth; c < p.channels; c += 32 * kWidth) {
    Vector largest{};
#pragma unroll
    for (int line = 0; line < kLinesToMeasure; ++line) {
      const Vector weight = read_weight(p, layer, min(first + line, p.lines - 1), c);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) largest[i] = fmaxf(largest[i], fabsf(weight[i]));
    }
    u32* const balance = reinterpret_cast<u32*>(p.result) + layer * p.balance_step + c;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) atomicMax(balance + i, __float_as_uint(largest[i]));
  }
}

// The result is a Product's columns. By Cauchy and Schwarz, no output is over kRange of its units.
__device__ __forceinline__ void stage_weights(const WeightParams& p) {
  const int layer = warp_index() / p.lines, line = warp_index() % p.lines;
  if (layer >= p.layers) return;
  const WeightLine weight(p.channels, [&](int c) { return read_weight(p, layer, line, c); });
  const float bound = p.bounds ? p.bounds[layer * p.bounds_step] : p.bound;
  const float unit = power_above(weight.length() * bound) * (1.0f / kRange);
  const float sum = weight.sums()[0];

  Operand operand = p.operand;
  if (operand.balance) operand.balance += layer * p.balance_step;
  const int place = layer * p.lines_step + line;
  const float scale = weight.write(operand, place, bound * inverse_of_power(unit), true);
  if (threadIdx.x % 32 != 0) return;
  float* const column = p.result + place;
  column[kScales * p.columns_pitch] = kIsExact ? scale : unit;
  column[kBiases * p.columns_pitch] = p.bias ? p.bias[warp_index()] : 0.0f;
  column[kWeightSums * p.columns_pitch] = sum;
  column[kUnits * p.columns_pitch] = unit;
}

// No conditioned norm is longer than this. `weight` has the units of each layer's shifts.
__device__ __forceinline__ void bound_norms(const WeightParams& p) {
  const int layer = warp_index();
  if (layer >= p.layers) return;
  const WeightLine units(p.channels, [&](int c) { return read_weight(p, layer, 0, c); });
  const float bound = sqrtf(p.channels) + kRange * units.length();
  if (threadIdx.x % 32 == 0) p.result[layer * p.bounds_step] = bound;
}

}  // namespace evo::diffusion
