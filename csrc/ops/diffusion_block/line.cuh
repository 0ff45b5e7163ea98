// One line of a matrix, spread over the registers of a block.
#pragma once

#include "device/ptx/memory.cuh"
#include "ops/diffusion_block/params.h"
#include "ops/tokenwise/access.cuh"

namespace evo::diffusion_block {

using Vector = tokenwise::Floats<kWidth>;

__device__ __forceinline__ Vector read(const float* data, i64 offset) {
  return tokenwise::load<float, kWidth>(data, offset).floats();
}

__device__ __forceinline__ float sigmoid(float x) {
  return ptx::reciprocal(1.0f + ptx::exp2(-kLog2e * x));
}

// One line of a Product, in its true scale.
struct Projection {
  const float *sums, *columns;
  int pitch;
  float scale;

  __device__ __forceinline__ Projection(const Product& product, i64 line)
      : sums(product.sums + line * product.pitch),
        columns(product.columns),
        pitch(product.pitch),
        scale(product.line_scales[line]) {}

  __device__ __forceinline__ Vector at(int column) const {
    Vector value = read(sums, column);
    const Vector scales = read(columns, column), bias = read(columns, pitch + column);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) value[i] = fmaf(value[i], scale * scales[i], bias[i]);
    return value;
  }
};

struct Moments {
  float mean, deviation;
};

class Line {
 public:
  // `value(channel)` gives the vector that starts there.
  template <class Value>
  __device__ __forceinline__ Line(int channels, Value value) : channels_(channels) {
#pragma unroll
    for (int v = 0; v < kMostVectors; ++v) vectors_[v] = {};
    each([&](Vector& vector, int channel) { vector = value(channel); });
  }

  template <class Change>
  __device__ __forceinline__ void each(Change change) {
#pragma unroll
    for (int v = 0; v < kMostVectors; ++v) {
      const int channel = (v * kThreads + threadIdx.x) * kWidth;
      if (channel < channels_) change(vectors_[v], channel);
    }
  }

  __device__ __forceinline__ float sum() {
    float total = 0.0f;
    each_value([&](float& value) { total += value; });
    return over_block(total, [](float a, float b) { return a + b; });
  }

  // Makes it (x - mean) / deviation.
  __device__ __forceinline__ Moments standardise(float eps) {
    // The mean of an off-centre line is rounded coarsely, so the differences get their own.
    const float rough_mean = sum() / channels_;
    each_value([&](float& value) { value -= rough_mean; });
    const float rest = sum() / channels_;
    float squares = 0.0f;
    each_value([&](float& value) {
      value -= rest;
      squares = fmaf(value, value, squares);
    });
    squares = over_block(squares, [](float a, float b) { return a + b; });
    const float deviation = sqrtf(squares / channels_ + eps), inverse = 1.0f / deviation;
    each_value([&](float& value) { value *= inverse; });
    return {rough_mean + rest, deviation};
  }

  __device__ __forceinline__ void write(float* matrix, i64 line) {
    each([&](Vector& vector, int channel) {
      tokenwise::store<float>(matrix, line * channels_ + channel, vector);
    });
  }

  // Returns its scale.
  __device__ __forceinline__ float write(const Operand& operand, i64 line, bool is_weight) {
    float scale = 1.0f;
    if (operand.parts == 0) {
      write(static_cast<float*>(operand.lines), line);
    } else if (operand.parts == 1) {
      scale = bring_into_range();
      each([&](Vector& vector, int channel) {
        tokenwise::store<f16>(operand.lines, line * channels_ + channel, vector);
      });
    } else {
      scale = write_in_three_parts(operand, line, is_weight);
    }
    if (threadIdx.x == 0) operand.scales[line] = scale;
    return scale;
  }

 private:
  static constexpr int kWarps = kThreads / 32;

  template <class Change>
  __device__ __forceinline__ void each_value(Change change) {
    each([&](Vector& vector, int) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) change(vector[i]);
    });
  }

  // Each reduction has shared memory of its own, so it needs only one barrier.
  template <class Combine>
  __device__ __forceinline__ float over_block(float value, Combine combine) {
    float* const shared = reinterpret_cast<float*>(ptx::dynamic_shared()) + 8 * reductions_++;
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
    }
    if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = value;
    __syncthreads();
    value = shared[0];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) value = combine(value, shared[warp]);
    return value;
  }

  // Its largest value comes to lie in [2^14, 2^15). Returns the power of two that undoes that.
  __device__ __forceinline__ float bring_into_range() {
    float largest = 0.0f;
    each_value([&](float& value) { largest = fmaxf(largest, fabsf(value)); });
    largest = over_block(largest, [](float a, float b) { return fmaxf(a, b); });
    const u32 found = __float_as_uint(largest) >> 23;
    const u32 exponent = (found < 15 ? 15 : found > 254 ? 254 : found) - 14;
    const float factor = __uint_as_float((254 - exponent) << 23);
    each_value([&](float& value) { value *= factor; });
    return __uint_as_float(exponent << 23);
  }

  // Tensor cores truncate their sums, which would leave eight times float32's error. So the high
  // halves are integers, small enough that the sums of their products fit in 24 bits, and come
  // last. Tokens are written as (low, high, high), and weights as (whole, low, high).
  __device__ __forceinline__ float write_in_three_parts(const Operand& operand, i64 line,
                                                        bool is_weight) {
    each([&](Vector& vector, int channel) {
      const Vector largest = read(operand.balance, channel);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float power = __uint_as_float(__float_as_uint(largest[i]) & 0x7f800000u);
        vector[i] *= is_weight && power > 0.0f ? 1.0f / power : power;
      }
    });
    const float scale = bring_into_range();
    float squares = 0.0f;
    each_value([&](float& value) { squares = fmaf(value, value, squares); });
    squares = over_block(squares, [](float a, float b) { return a + b; });
    // Two such lines' products sum to about 1900^2, which leaves room for 4.6 deviations.
    const float factor = squares > 0.0f ? 1900.0f * sqrtf(sqrtf(channels_) / squares) : 1.0f;
    each([&](Vector& vector, int channel) {
      Vector whole, high, low;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        whole[i] = vector[i] * factor;
        high[i] = widen(round_to<f16>(rintf(whole[i])));
        low[i] = fmaf(vector[i], factor, -high[i]);
      }
      const i64 start = line * 3 * channels_ + channel;
      tokenwise::store<f16>(operand.lines, start, is_weight ? whole : low);
      tokenwise::store<f16>(operand.lines, start + channels_, is_weight ? low : high);
      tokenwise::store<f16>(operand.lines, start + 2 * channels_, high);
    });
    return scale / factor;
  }

  Vector vectors_[kMostVectors];
  int channels_, reductions_ = 0;
};

}  // namespace evo::diffusion_block
