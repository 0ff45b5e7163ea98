// The loop over tiles, and the steps that the layers' kernels share.
//
// Slabs brings the packed weights through shared memory. Every warp of a block takes all the slabs
// in order, once for each tile, with one of these:
//
//   project(c, a)      c = a slab^T, for an operand a of all the channels
//   accumulate(c, a)   c += a slab, for a fragment c of all the channels
//   skip()             in a warp that has no tokens
#pragma once

#ifdef EVO_WGMMA_SLABS
#include "ops/pair_layers/fused/slabs_sm90.cuh"
#else
#include "ops/pair_layers/fused/slabs_sm80.cuh"
#endif

namespace evo::fused_layers {

__device__ __forceinline__ float sigmoid(float x) {
  return ptx::reciprocal(1.0f + ptx::exp2(-kLog2e * x));
}

// Calls step(j, i) for each of a lane's values in a fragment.
template <int Width, class Step>
__device__ __forceinline__ void for_each_value(Step step) {
#pragma unroll
  for (int n = 0; n < Width / 2; ++n) step(n / 4, n % 4);
}

// One warp's part of a tile.
template <class T, int C, Kernel Which>
struct Tile {
  static constexpr Shape kShape = shape_of(kFeatures, Which, C);

  const Params& p;
  Slabs<T, C, Which>& slabs;
  Strip<T> strip;

  static __device__ __forceinline__ float* vectors() {
    return reinterpret_cast<float*>(ptx::dynamic_shared() + kShape.stages * slab_bytes(C));
  }

  // A block is persistent. Its groups are far apart, so the last tiles are spread over all SMs.
  template <class Body>
  static __device__ __forceinline__ void for_each(const Params& p, Body body) {
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    const int tiles = ceil_div(p.tokens, kTileTokens), step = gridDim.x * kShape.groups;
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int i = threadIdx.x; i < vector_bytes(C) / 16; i += kShape.threads) {
      reinterpret_cast<float4*>(vectors())[i] = reinterpret_cast<const float4*>(p.vectors)[i];
    }
    Slabs<T, C, Which> slabs(p, ceil_div<int>(tiles - blockIdx.x, step));
#pragma unroll 1
    for (int first = blockIdx.x; first < tiles; first += step) {
      const int own = first + warp / 4 * gridDim.x;
      if (own < tiles) {
        body(Tile{p, slabs, {p, own * kTileTokens + warp % 4 * kStrip}});
      } else {
#pragma unroll 1
        for (int i = 0; i < p.slab_count; ++i) slabs.skip();
      }
    }
  }

  __device__ __forceinline__ Strip<T> next_strip() const {
    return {p, strip.first + int(gridDim.x) * kShape.groups * kTileTokens};
  }

  // ---- Norms

  // Turns values into (values - mean) * scale / deviation, and gives 1 / deviation.
  static __device__ __forceinline__ void standardise(Fragment<C>& x, float (&reciprocals)[2],
                                                     float eps, float scale = 1.0f) {
    float centres[2] = {}, sums[2] = {}, squares[2] = {};
    for_each_value<C>([&](int j, int i) { centres[i / 2] += x[j][i]; });
    mean_over_channels(centres);
    // The mean of an off-centre token is rounded coarsely, so the differences get their own.
    for_each_value<C>([&](int j, int i) {
      x[j][i] -= centres[i / 2];
      sums[i / 2] += x[j][i];
      squares[i / 2] = fmaf(x[j][i], x[j][i], squares[i / 2]);
    });
    mean_over_channels(sums), mean_over_channels(squares);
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

  // Applies a norm's weight and bias.
  __device__ __forceinline__ void to_operand(Operand<C>& y, Fragment<C>& x, Vector norm) const {
#pragma unroll
    for (int part = 0; part < C; part += 32) {
      const auto weight = own_eight(norm * C + part), bias = own_eight((norm + 1) * C + part);
      const Values own = x + part / 8;
      for_each_value<32>([&](int j, int i) {
        own[j][i] = fmaf(own[j][i], weight[2 * j + i % 2], bias[2 * j + i % 2]);
      });
      round_to_pairs<T, 32>(y + part / 8, own);
    }
  }

  // `copy` gets the standardised tokens, for the weights' gradients.
  __device__ __forceinline__ void normalise_x(Operand<C>& y, const Matrix& copy = {}) const {
    Fragment<C> x;
    float reciprocals[2];
    strip.template read<C>(x, p.x, 0);
    standardise(x, reciprocals, p.eps);
    if (copy.data) strip.template write<C>(copy, 0, x, kStoredMean);
    to_operand(y, x, kNorm);
  }

  // What a norm's backward pass needs of its input.
  struct Standardised {
    Operand<C> values;
    float reciprocals[2];

    // The gradient loses its parts along the two directions that the norm removes.
    __device__ __forceinline__ void pass_back(Fragment<C>& gradient) const {
      float along_ones[2] = {}, along_x[2] = {};
      for_each_value<C>([&](int j, int i) {
        along_ones[i / 2] += gradient[j][i];
        along_x[i / 2] = fmaf(gradient[j][i], widen_at<T>(values, j, i), along_x[i / 2]);
      });
      mean_over_channels(along_ones), mean_over_channels(along_x);
      for_each_value<C>([&](int j, int i) {
        const float removed = fmaf(widen_at<T>(values, j, i), along_x[i / 2], along_ones[i / 2]);
        gradient[j][i] = (gradient[j][i] - removed) * reciprocals[i / 2];
      });
    }
  };

  __device__ __forceinline__ Standardised standardised_x() const {
    Fragment<C> x;
    Standardised found;
    strip.template read<C>(x, p.x, 0);
    standardise(x, found.reciprocals, p.eps);
    round_to_pairs<T, C>(found.values, x);
    return found;
  }

  // ---- Projections

  template <int Width>
  __device__ __forceinline__ void add_bias(Values values, int start) const {
    if (!p.has_biases) return;
#pragma unroll
    for (int part = 0; part < Width; part += 32) {
      const auto bias = own_eight(start + part);
      for_each_value<32>([&](int j, int i) { values[part / 8 + j][i] += bias[2 * j + i % 2]; });
    }
  }

  // 64 outputs of one linear layer.
  __device__ __forceinline__ void project(Fragment<64>& values, Operand<C>& y, int bias) const {
    slabs.project(values, y);
    add_bias<64>(values, bias);
  }

  // 32 values, then their gates, whose biases lie `width` further on.
  __device__ __forceinline__ void project_gated(Fragment<64>& both, Operand<C>& y, int line,
                                                int width) const {
    slabs.project(both, y);
    add_bias<32>(both, kBiases * C + line);
    add_bias<32>(both + 4, kBiases * C + width + line);
  }

  // Adds the product of some columns of a matrix with the next slabs.
  __device__ __forceinline__ void accumulate_columns(Fragment<C>& sum, const Matrix& matrix,
                                                     int first, int end) const {
#pragma unroll 1
    for (int column = first; column < end; column += 64) {
      Operand<64> terms;
      strip.template read<64>(terms, matrix, column);
      if (column + 128 < end) strip.template prefetch<64>(matrix, column + 128);
      slabs.accumulate(sum, terms);
    }
  }

  // ---- The two ends of a layer

  // Takes 64 channels of the update to the result.
  __device__ __forceinline__ void finish(Values update, int channel) const {
    apply_update_mask(update, channel);
    add_residual_and_write(update, p.x, channel);
  }

  __device__ __forceinline__ void finish_all(Fragment<C>& update) const {
#pragma unroll
    for (int channel = 0; channel < C; channel += 64) {
      add_bias<64>(update + channel / 8, kOutBias * C + channel);
      finish(update + channel / 8, channel);
    }
  }

  // 64 channels of the update's gradient, which is zero in the padding.
  __device__ __forceinline__ void read_dupdate(Fragment<64>& dupdate, int channel) const {
    strip.template read<64>(dupdate, p.dout, channel);
    apply_update_mask(dupdate, channel);
    const bool is_real[2] = {strip.places[0].is_real, strip.places[1].is_real};
    for_each_value<64>(
        [&](int j, int i) { dupdate[j][i] = is_real[i / 2] ? dupdate[j][i] : 0.0f; });
  }

  __device__ __forceinline__ void read_dupdate(Operand<C>& dupdate) const {
#pragma unroll
    for (int channel = 0; channel < C; channel += 64) {
      Fragment<64> part;
      read_dupdate(part, channel);
      round_to_pairs<T, 64>(dupdate + channel / 8, part);
    }
    strip.template write<C>(p.dupdate, 0, dupdate);
  }

  // The slabs have already applied the norm's weight to `gradient`.
  __device__ __forceinline__ void finish_backward(Fragment<C>& gradient,
                                                  const Standardised& x) const {
    x.pass_back(gradient);
#pragma unroll
    for (int channel = 0; channel < C; channel += 64) {
      add_residual_and_write(gradient + channel / 8, p.dout, channel);
    }
  }

 private:
  __device__ __forceinline__ pair_layers::Vector own_eight(int start) const {
    return load<float>(vectors(), start + 8 * strip.t).floats();
  }

  static __device__ __forceinline__ void mean_over_channels(float (&sums)[2]) {
    sums[0] = quad_sum<PlainLanes>(sums[0]) * (1.0f / C);
    sums[1] = quad_sum<PlainLanes>(sums[1]) * (1.0f / C);
  }

  // Not only by multiplying, which would let an overflow through a zero as NaN.
  __device__ __forceinline__ void apply_update_mask(Values values, int channel) const {
    if (!p.update_mask.data) return;
    Fragment<64> mask;
    if (p.update_mask.channel) {
      strip.template read_as<float, 64>(mask, p.update_mask, channel);
    } else {
      const float own[2] = {*strip.template at<float>(p.update_mask, 0),
                            *strip.template at<float>(p.update_mask, 1)};
      for_each_value<64>([&](int j, int i) { mask[j][i] = own[i / 2]; });
    }
    for_each_value<64>([&](int j, int i) {
      values[j][i] = mask[j][i] == 0.0f ? 0.0f : values[j][i] * mask[j][i];
    });
  }

  __device__ __forceinline__ void add_residual_and_write(Values values, const Stream& residual,
                                                         int channel) const {
    if (p.is_residual) {
      Fragment<64> passed_on;
      strip.template read<64>(passed_on, residual, channel);
      for_each_value<64>([&](int j, int i) { values[j][i] += passed_on[j][i]; });
    }
    strip.template write<64>(p.result, channel, values);
  }
};

}  // namespace evo::fused_layers
