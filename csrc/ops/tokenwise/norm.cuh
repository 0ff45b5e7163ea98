// Layer norm from a tensor into a matrix with a line for each token, and its gradient.
//
// A group of adjacent lanes holds one token in registers, so x is read once.
#pragma once

#include "ops/tokenwise/access.cuh"

namespace evo::tokenwise {

static_assert(32 * kNormVectors * kVector >= kMaxChannels, "a warp must hold a whole token");

struct TokenGroup {
  int size, lane, channels;

  __device__ __forceinline__ explicit TokenGroup(const Params& p)
      : size(1 << p.group_bits), lane(threadIdx.x & (size - 1)), channels(p.channels) {}

  __device__ __forceinline__ int channel(int v) const { return (v * size + lane) * kVector; }
  __device__ __forceinline__ bool has(int v) const { return channel(v) < channels; }

  __device__ __forceinline__ Vector weight(const Params& p, int v) const {
    return p.weight ? load<float>(p.weight, channel(v), has(v)).floats() : filled<kVector>(1.0f);
  }

  // Turns x into (x - mean) / deviation, and returns 1 / deviation. Absent channels stay zero.
  __device__ __forceinline__ float standardise(Vector (&x)[kNormVectors], float eps) const {
    const float share = ptx::reciprocal(channels);
    float sum = 0.0f;
#pragma unroll
    for (int v = 0; v < kNormVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) sum += x[v][i];
    }
    const float rough_mean = sum_over_lanes(sum, 1, size) * share;

    // The mean of an off-centre token is rounded coarsely, so the differences get their own.
    Floats<2> moments{};
#pragma unroll
    for (int v = 0; v < kNormVectors; ++v) {
      const float centre = has(v) ? rough_mean : 0.0f;
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        x[v][i] -= centre;
        moments[0] += x[v][i];
        moments[1] = fmaf(x[v][i], x[v][i], moments[1]);
      }
    }
    moments = sum_over_lanes(moments, 1, size);
    const float rest = moments[0] * share;
    const float scale = rsqrtf(fmaxf(moments[1] * share - rest * rest, 0.0f) + eps);
#pragma unroll
    for (int v = 0; v < kNormVectors; ++v) {
      const float centre = has(v) ? rest : 0.0f;
#pragma unroll
      for (int i = 0; i < kVector; ++i) x[v][i] = (x[v][i] - centre) * scale;
    }
    return scale;
  }
};

// The padding is normalised as if x were zero there, which leaves it finite.
template <class T, class TensorElement>
__device__ __forceinline__ void norm(const Params& p) {
  const TokenGroup group(p);
  const int line = blockIdx.x * (kThreads >> p.group_bits) + (threadIdx.x >> p.group_bits);
  const Token token(p, line);

  Raw<TensorElement> raw[kNormVectors];
#pragma unroll
  for (int v = 0; v < kNormVectors; ++v) {
    raw[v] = load<TensorElement>(p.x.data, token.offset(p.x) + group.channel(v),
                                 token.is_real && group.has(v));
  }
  Vector x[kNormVectors];
#pragma unroll
  for (int v = 0; v < kNormVectors; ++v) x[v] = raw[v].floats();
  group.standardise(x, p.eps);

#pragma unroll
  for (int v = 0; v < kNormVectors; ++v) {
    if (line >= p.lines || !group.has(v)) continue;
    const Vector weight = group.weight(p, v);
    Vector y = load<float>(p.bias, group.channel(v), p.bias).floats();
#pragma unroll
    for (int i = 0; i < kVector; ++i) y[i] = fmaf(x[v][i], weight[i], y[i]);
    store<T>(p.y.data, line * p.y.pitch + group.channel(v), y);
  }
}

// Adds up the block's threads' sums for each channel, in a fixed order, into p.partials.
__device__ __forceinline__ void store_partials(const Params& p, const TokenGroup& group,
                                               Vector (&sums)[2][kNormVectors]) {
  float* const totals = reinterpret_cast<float*>(ptx::dynamic_shared());
#pragma unroll
  for (int kind = 0; kind < 2; ++kind) {
#pragma unroll
    for (int v = 0; v < kNormVectors; ++v) {
      sums[kind][v] = sum_over_lanes(sums[kind][v], group.size, 32);
    }
  }
#pragma unroll 1
  for (int warp = 0; warp < kWarps; ++warp) {
#pragma unroll
    for (int kind = 0; kind < 2; ++kind) {
#pragma unroll
      for (int v = 0; v < kNormVectors; ++v) {
        if (threadIdx.x != warp * 32 + group.lane || !group.has(v)) continue;
        const int offset = kind * p.channels + group.channel(v);
        Vector total = load<float>(totals, offset, warp > 0).floats();
#pragma unroll
        for (int i = 0; i < kVector; ++i) total[i] += sums[kind][v][i];
        store<float>(totals, offset, total);
      }
    }
    __syncthreads();
  }
  for (int i = threadIdx.x; i < 2 * p.channels; i += kThreads) {
    p.partials[i * p.partial_count + blockIdx.x] = totals[i];
  }
}

// result = the gradient of x, plus dout if the layer was residual. Each block takes many tokens.
template <class T, class TensorElement>
__device__ __forceinline__ void norm_backward(const Params& p) {
  const TokenGroup group(p);
  const int tokens = kThreads >> p.group_bits;
  Vector sums[2][kNormVectors]{};  // for dweight and dbias

  for (int first = blockIdx.x * tokens; first < p.lines; first += gridDim.x * tokens) {
    const int line = first + (threadIdx.x >> p.group_bits);
    const Token token(p, line);

    Raw<TensorElement> raw_x[kNormVectors], raw_dout[kNormVectors];
    Raw<T> raw_dy[kNormVectors];
#pragma unroll
    for (int v = 0; v < kNormVectors; ++v) {
      const int channel = group.channel(v);
      const bool present = token.is_real && group.has(v);
      raw_x[v] = load<TensorElement>(p.x.data, token.offset(p.x) + channel, present);
      raw_dy[v] = load<T>(p.dy.data, line * p.dy.pitch + channel, present);
      raw_dout[v] =
          load<TensorElement>(p.dout.data, token.offset(p.dout) + channel, present && p.dout.data);
    }
    Vector x[kNormVectors], dx[kNormVectors];
#pragma unroll
    for (int v = 0; v < kNormVectors; ++v) x[v] = raw_x[v].floats();
    const float scale = group.standardise(x, p.eps);

    // The gradient loses its parts along the two directions that the norm removes.
    Floats<2> parts{};
#pragma unroll
    for (int v = 0; v < kNormVectors; ++v) {
      const Vector dy = raw_dy[v].floats(), weight = group.weight(p, v);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        sums[0][v][i] = fmaf(dy[i], x[v][i], sums[0][v][i]);
        sums[1][v][i] += dy[i];
        dx[v][i] = dy[i] * weight[i];
        parts[0] += dx[v][i];
        parts[1] = fmaf(dx[v][i], x[v][i], parts[1]);
      }
    }
    parts = sum_over_lanes(parts, 1, group.size);
    const float share = ptx::reciprocal(p.channels);
    const float along_ones = parts[0] * share, along_x = parts[1] * share;

#pragma unroll
    for (int v = 0; v < kNormVectors; ++v) {
      Vector result = raw_dout[v].floats();
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        result[i] = fmaf(dx[v][i] - fmaf(x[v][i], along_x, along_ones), scale, result[i]);
      }
      if (token.is_real && group.has(v)) {
        store<TensorElement>(p.result.data, token.offset(p.result) + group.channel(v), result);
      }
    }
  }
  store_partials(p, group, sums);
}

// Ends either norm's backward pass. A warp adds up one channel of dweight or dbias.
__device__ __forceinline__ void sum_partials(const Params& p) {
  const int index = blockIdx.x * kWarps + threadIdx.x / 32;
  if (index >= 2 * p.channels) return;
  float sum = 0.0f;
  for (int i = threadIdx.x % 32; i < p.partial_count; i += 32) {
    sum += p.partials[index * p.partial_count + i];
  }
  sum = sum_over_lanes(sum, 1, 32);
  if (threadIdx.x % 32 == 0) (index < p.channels ? p.dweight : p.dbias)[index % p.channels] = sum;
}

}  // namespace evo::tokenwise
