// One line of a matrix, spread over the registers of a warp.
#pragma once

#include "device/kernel.cuh"
#include "ops/diffusion_transformer/params.h"
#include "ops/tokenwise/access.cuh"

namespace evo::diffusion {

using tokenwise::Floats;
using Vector = Floats<kWidth>;

// A unit in float16 has TF32's precision, and one in float32 is exact.
using Sum = UnitElement;
constexpr bool kIsExact = is_same<Sum, float>;
constexpr bool kSplits = kIsExact && uses_tensor_cores(kFeatures, Precision::f16);
// Exact keys and values are a float16 and what it leaves over, which is scaled up by this.
constexpr float kLowScale = 2048.0f;

template <int N = kWidth, class T = float>
__device__ __forceinline__ Floats<N> read(const T* data, i64 offset) {
  return tokenwise::load<T, N>(data, offset).floats();
}

template <int N>
__device__ __forceinline__ Floats<N> operator*(Floats<N> a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] *= b[i];
  return a;
}

__device__ __forceinline__ float sigmoid(float x) {
  const float exponent = -kLog2e * x;
  float power = ptx::exp2(exponent);
  if (kIsExact && fabsf(x) < 128.0f) {
    // In a nearly closed gate, the exponent's rounding would be several times float32's.
    constexpr float kRestOfLog2e = 1.44269504088896341 - double{kLog2e};
    const float rest = fmaf(-kRestOfLog2e, x, fmaf(-kLog2e, x, -exponent));
    power *= fmaf(rest, 1.0f / kLog2e, 1.0f);
  }
  return ptx::reciprocal(1.0f + power);
}

template <int N>
__device__ __forceinline__ Floats<N> sigmoids(Floats<N> x) {
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = sigmoid(x[i]);
  return x;
}

// The next power of two above a magnitude, kept so far within float32's range that it has an
// inverse.
__device__ __forceinline__ float power_above(float magnitude) {
  const u32 exponent = (__float_as_uint(magnitude) >> 23) + 1;
  return __uint_as_float((exponent < 32 ? 32 : exponent > 253 ? 253 : exponent) << 23);
}

__device__ __forceinline__ float inverse_of_power(float power) {
  return __uint_as_float(0x7f000000u - __float_as_uint(power));
}

__device__ __forceinline__ int warp_index() {
  return blockIdx.x * kLinesInABlock + threadIdx.x / 32;
}

// One line of a Product whose sums are of type T, in its true scale.
template <class T = Sum>
struct Projection {
  const T* sums;
  const float* columns;
  int columns_pitch;
  float scale;

  __device__ __forceinline__ Projection(const Product& product, i64 line)
      : sums(static_cast<const T*>(product.sums) + line * product.pitch),
        columns(product.columns),
        columns_pitch(product.columns_pitch),
        scale(product.line_scales ? product.line_scales[line] : 1.0f) {}

  template <int N = kWidth>
  __device__ __forceinline__ Floats<N> of_columns(ColumnRow row, int column) const {
    return read<N>(columns + row * columns_pitch, column);
  }

  template <int N = kWidth>
  __device__ __forceinline__ Floats<N> unbiased(int column) const {
    const Floats<N> scales = of_columns<N>(kScales, column) * tokenwise::filled<N>(scale);
    return read<N>(sums, column) * scales;
  }

  template <int N = kWidth>
  __device__ __forceinline__ Floats<N> at(int column) const {
    Floats<N> value = unbiased<N>(column);
    const Floats<N> bias = of_columns<N>(kBiases, column);
#pragma unroll
    for (int i = 0; i < N; ++i) value[i] += bias[i];
    return value;
  }
};

struct Moments {
  float mean, deviation;
};

// Past its end, a line repeats its last vector. So no load needs a branch, and all fly together.
template <int Longest>
class Line {
 public:
  // `value(channel)` gives the vector that starts there.
  template <class Value>
  __device__ __forceinline__ Line(int channels, Value value) : channels_(channels) {
    each([&](Vector& vector, int channel) { vector = value(channel); });
  }

  template <class Change>
  __device__ __forceinline__ void each(Change change) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      change(vectors_[v], is_real(v) ? start(v) : channels_ - kWidth);
    }
  }

  template <class Store>
  __device__ __forceinline__ void each_real(Store store) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (is_real(v)) store(vectors_[v], start(v));
    }
  }

  __device__ __forceinline__ const Vector& operator[](int v) const { return vectors_[v]; }

  __device__ __forceinline__ void multiply(float factor) {
    each([&](Vector& vector, int) { vector = vector * tokenwise::filled<kWidth>(factor); });
  }

  // Of the values less `offset`, and of their squares, after both are scaled.
  __device__ __forceinline__ Floats<2> sums(float offset = 0.0f, float factor = 1.0f) const {
    Floats<2> totals{};
    each_real([&](const Vector& vector, int) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float value = (vector[i] - offset) * factor;
        totals[0] += value, totals[1] = fmaf(value, value, totals[1]);
      }
    });
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
#pragma unroll
      for (int i = 0; i < 2; ++i) totals[i] += __shfl_xor_sync(kAllLanes, totals[i], bit);
    }
    return totals;
  }

  // Its squares need not be within float32's range.
  __device__ __forceinline__ float length() const {
    const float power = power_above(largest());
    return power * sqrtf(sums(0.0f, inverse_of_power(power))[1]);
  }

  // Makes it (x - mean) / deviation.
  __device__ __forceinline__ Moments standardise(float eps) {
    // The mean of an off-centre line is rounded coarsely, so the differences get their own.
    const float share = 1.0f / channels_, rough_mean = sums()[0] * share;
    const Floats<2> totals = sums(rough_mean);
    const float rest = totals[0] * share;
    const float deviation = sqrtf(fmaxf(totals[1] * share - rest * rest, 0.0f) + eps);
    const float inverse = 1.0f / deviation;
    each([&](Vector& vector, int) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) vector[i] = (vector[i] - rough_mean - rest) * inverse;
    });
    return {rough_mean + rest, deviation};
  }

  template <class T>
  __device__ __forceinline__ void store(void* matrix, i64 line) const {
    each_real([&](const Vector& vector, int channel) {
      tokenwise::store<T>(matrix, line * channels_ + channel, vector);
    });
  }

  // In float16 it is scaled by `factor` or, if that is 0, by one of its own. Returns its scale.
  __device__ __forceinline__ float write(const Operand& operand, i64 line, float factor,
                                         bool is_weight = false) const {
    Line copy = *this;
    float scale = 1.0f;
    if constexpr (!kIsExact) {
      if (factor == 0.0f) {
        scale = power_above(largest()) * (1.0f / kRange);
        factor = inverse_of_power(scale);
      }
      copy.multiply(factor);
      copy.template store<f16>(operand.lines, line);
    } else if (kSplits && operand.balance) {
      scale = copy.write_in_three_parts(operand, line, is_weight);
    } else {
      store<float>(operand.lines, line);
    }
    if (operand.scales && threadIdx.x % 32 == 0) operand.scales[line] = scale;
    return scale;
  }

 private:
  static constexpr int kVectors = Longest / (32 * kWidth);

  static __device__ __forceinline__ int start(int v) {
    return (32 * v + threadIdx.x % 32) * kWidth;
  }

  __device__ __forceinline__ bool is_real(int v) const {
    return channels_ == Longest || start(v) < channels_;
  }

  __device__ __forceinline__ float largest() const {
    float found = 0.0f;
#pragma unroll
    for (int i = 0; i < kVectors * kWidth; ++i) {
      found = fmaxf(found, fabsf(vectors_[i / kWidth][i % kWidth]));
    }
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      found = fmaxf(found, __shfl_xor_sync(kAllLanes, found, bit));
    }
    return found;
  }

  // Tensor cores truncate their sums, which would leave eight times float32's error. So the high
  // halves are integers, small enough that the sums of their products fit in 24 bits, and come
  // last. Tokens are written as (low, high, high), and weights as (whole, low, high).
  __device__ __forceinline__ float write_in_three_parts(const Operand& operand, i64 line,
                                                        bool is_weight) {
    each([&](Vector& vector, int channel) {
      const Vector weights = read(operand.balance, channel);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float power = power_above(weights[i]);
        vector[i] *= is_weight ? inverse_of_power(power) : power;
      }
    });
    const float power = power_above(largest());
    multiply(inverse_of_power(power));
    // Two such lines' products sum to about 1900^2, which leaves room for 4.6 deviations.
    const float squares = sums()[1];
    const float factor = squares > 1e-30f ? 1900.0f * sqrtf(sqrtf(channels_) / squares) : 1.0f;
    each_real([&](const Vector& vector, int channel) {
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
    return power / factor;
  }

  Vector vectors_[kVectors];
  int channels_;
};

}  // namespace evo::diffusion
