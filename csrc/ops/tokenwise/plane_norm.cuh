// Layer norm of a product, where each channel is a plane of its own, and its gradient.
//
// A block holds all the channels of a run of tokens in registers. Adjacent lanes take adjacent
// tokens, so a token's channels lie in every warp, and its sums go through shared memory.
#pragma once

#include "ops/tokenwise/access.cuh"
#include "ops/tokenwise/shrinkage.cuh"

namespace evo::tokenwise {

using Tokens = Floats<kPlaneTokens>;
using Channels = Floats<kPlaneChannels>;
using PlaneValues = Tokens[kPlaneChannels];

struct PlaneTile {
  int lanes, lane;  // along the tokens; at most a warp
  int channels, first_channel;
  bool is_present;  // the last threads may have no channels

  __device__ __forceinline__ explicit PlaneTile(const Params& p)
      : lanes(kThreads >> p.group_bits),
        lane(threadIdx.x & (lanes - 1)),
        channels(p.channels),
        first_channel((threadIdx.x << p.group_bits) / kThreads * kPlaneChannels),
        is_present(first_channel < channels) {}

  __device__ __forceinline__ int tokens() const { return lanes * kPlaneTokens; }

  __device__ __forceinline__ Channels parameter(const float* vector, float otherwise) const {
    if (!vector) return filled<kPlaneChannels>(otherwise);
    return load<float, kPlaneChannels>(vector, first_channel, is_present).floats();
  }

  template <class T>
  __device__ __forceinline__ void read(Raw<T, kPlaneTokens> (&raw)[kPlaneChannels],
                                       const Matrix& planes, int first_token) const {
    const T* source = origin<T>(planes, first_token);
#pragma unroll
    for (int c = 0; c < kPlaneChannels; ++c) {
      raw[c] = load<T, kPlaneTokens>(source, c * planes.pitch, is_present);
    }
  }

  template <class T>
  __device__ __forceinline__ void write(const PlaneValues& values, const Matrix& planes,
                                        int first_token) const {
    if (!is_present) return;
    T* const destination = origin<T>(planes, first_token);
#pragma unroll
    for (int c = 0; c < kPlaneChannels; ++c) {
      store<T>(destination, c * planes.pitch, values[c]);
    }
  }

  // A mean over the channels takes a share, a __syncthreads, then a read. Each mean in a kernel has
  // its own slot, so none needs a second barrier.
  __device__ __forceinline__ void share_sums(int slot, Tokens sums) const {
    sums = sum_over_lanes(sums, lanes, 32);
    if (threadIdx.x % 32 < lanes) {
      store<float>(ptx::dynamic_shared(), place(slot, threadIdx.x / 32), sums);
    }
  }

  __device__ __forceinline__ Tokens read_means(int slot) const {
    Tokens means{};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const Tokens sums =
          load<float, kPlaneTokens>(ptx::dynamic_shared(), place(slot, warp)).floats();
#pragma unroll
      for (int t = 0; t < kPlaneTokens; ++t) means[t] += sums[t];
    }
#pragma unroll
    for (int t = 0; t < kPlaneTokens; ++t) means[t] *= ptx::reciprocal(channels);
    return means;
  }

  // Fills x with (value - mean) / deviation, and returns 1 / deviation. Absent channels are zero.
  // Uses slots 0 and 1.
  template <class T>
  __device__ __forceinline__ Tokens standardise(const Params& p,
                                                Raw<T, kPlaneTokens> (&raw)[kPlaneChannels],
                                                PlaneValues& x) const {
    Tokens sums{};
#pragma unroll
    for (int c = 0; c < kPlaneChannels; ++c) {
      x[c] = raw[c].floats();
#pragma unroll
      for (int t = 0; t < kPlaneTokens; ++t) sums[t] += x[c][t];
    }
    share_sums(0, sums);
    __syncthreads();
    const Tokens means = read_means(0);

    const float scale = is_present ? Shrinkage<T>(p.shrinkage).product_scale() : 0.0f;
    Tokens squares{};
#pragma unroll
    for (int c = 0; c < kPlaneChannels; ++c) {
#pragma unroll
      for (int t = 0; t < kPlaneTokens; ++t) {
        x[c][t] = (x[c][t] - means[t]) * scale;
        squares[t] = fmaf(x[c][t], x[c][t], squares[t]);
      }
    }
    share_sums(1, squares);
    __syncthreads();
    Tokens scales = read_means(1);

#pragma unroll
    for (int t = 0; t < kPlaneTokens; ++t) {
      scales[t] = rsqrtf(scales[t] + p.eps);
#pragma unroll
      for (int c = 0; c < kPlaneChannels; ++c) x[c][t] *= scales[t];
    }
    return scales;
  }

 private:
  template <class T>
  __device__ __forceinline__ T* origin(const Matrix& planes, int first_token) const {
    return static_cast<T*>(planes.data) + first_channel * planes.pitch + first_token +
           lane * kPlaneTokens;
  }

  __device__ __forceinline__ int place(int slot, int warp) const {
    return ((slot * kWarps + warp) * 32 + lane) * kPlaneTokens;
  }
};

// The planes' length is a whole number of tiles.
template <class T>
__device__ __forceinline__ void plane_norm(const Params& p) {
  const PlaneTile tile(p);
  const int first_token = blockIdx.x * tile.tokens();
  Raw<T, kPlaneTokens> raw[kPlaneChannels];
  tile.read(raw, p.value, first_token);
  PlaneValues x;
  tile.standardise(p, raw, x);

  const Channels weight = tile.parameter(p.weight, 1.0f), bias = tile.parameter(p.bias, 0.0f);
#pragma unroll
  for (int c = 0; c < kPlaneChannels; ++c) {
#pragma unroll
    for (int t = 0; t < kPlaneTokens; ++t) x[c][t] = fmaf(x[c][t], weight[c], bias[c]);
  }
  tile.write<T>(x, p.y, first_token);
}

// dvalue may take dy's place. Each block takes many tiles.
template <class T>
__device__ __forceinline__ void plane_norm_backward(const Params& p) {
  const PlaneTile tile(p);
  const Shrinkage<T> shrinkage(p.shrinkage);
  Channels dweight{}, dbias{};

  for (int first_token = blockIdx.x * tile.tokens(); first_token < p.width;
       first_token += gridDim.x * tile.tokens()) {
    Raw<T, kPlaneTokens> raw_value[kPlaneChannels], raw_dy[kPlaneChannels];
    tile.read(raw_value, p.value, first_token);
    tile.read(raw_dy, p.dy, first_token);
    PlaneValues x, dx;
    const Tokens scales = tile.standardise(p, raw_value, x);

    // The gradient loses its parts along the two directions that the norm removes.
    const Channels weight = tile.parameter(p.weight, 1.0f);
    Tokens along_ones{}, along_x{};
#pragma unroll
    for (int c = 0; c < kPlaneChannels; ++c) {
      const Tokens dy = raw_dy[c].floats();
#pragma unroll
      for (int t = 0; t < kPlaneTokens; ++t) {
        dweight[c] = fmaf(dy[t], x[c][t], dweight[c]);
        dbias[c] += dy[t];
        dx[c][t] = dy[t] * weight[c];
        along_ones[t] += dx[c][t];
        along_x[t] = fmaf(dx[c][t], x[c][t], along_x[t]);
      }
    }
    tile.share_sums(2, along_ones);
    tile.share_sums(3, along_x);
    __syncthreads();
    along_ones = tile.read_means(2), along_x = tile.read_means(3);

#pragma unroll
    for (int c = 0; c < kPlaneChannels; ++c) {
#pragma unroll
      for (int t = 0; t < kPlaneTokens; ++t) {
        dx[c][t] = (dx[c][t] - fmaf(x[c][t], along_x[t], along_ones[t])) * scales[t];
        dx[c][t] = shrinkage.stored_gradient(dx[c][t], scales[t], p.eps);
      }
    }
    tile.write<T>(dx, p.dvalue, first_token);
  }

  dweight = sum_over_lanes(dweight, 1, tile.lanes), dbias = sum_over_lanes(dbias, 1, tile.lanes);
  if (tile.lane != 0 || !tile.is_present) return;
#pragma unroll
  for (int c = 0; c < kPlaneChannels; ++c) {
    const int channel = tile.first_channel + c;
    p.partials[channel * p.partial_count + blockIdx.x] = dweight[c];
    p.partials[(p.channels + channel) * p.partial_count + blockIdx.x] = dbias[c];
  }
}

}  // namespace evo::tokenwise
