// The multiplication's kernels, on either side of the batched product.
#pragma once

#include "ops/pair_layers/fused/tile.cuh"

namespace evo::fused_layers {

// What multiplies the edges of a lane's two tokens. It is zero in the padding.
template <class T>
struct Keep {
  float factors[2];

  __device__ __forceinline__ explicit Keep(const Strip<T>& strip) {
    const Params& p = strip.p;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float mask = p.mask.data ? strip.read_scalar(p.mask, half) : 1.0f;
      factors[half] =
          strip.places[half].is_real ? mask * (p.shrinkage ? *p.shrinkage : 1.0f) : 0.0f;
    }
  }

  // Not only by multiplying, which would let an overflow through a zero as NaN.
  template <int Width>
  __device__ __forceinline__ void round(Pairs pairs, Values values) const {
    round_to_pairs<T, Width>(pairs, values);
#pragma unroll
    for (int n = 0; n < Width / 4; ++n) pairs[n / 2][n % 2] &= factors[n % 2] == 0.0f ? 0 : ~0u;
  }
};

// x -> planes of the edges, from `first_line` on.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::edges>& tile) {
  const Params& p = tile.p;
  Operand<C> y;
  tile.normalise_x(y);
  const Keep<T> keep(tile.strip);
  const Strip<T> next = tile.next_strip();
  next.template prefetch<C>(p.x);
  if (p.mask.data) ptx::prefetch_line(next.address(p.mask, 0));
#pragma unroll 1
  for (int line = 0; line < p.lines; line += 32) {
    Fragment<64> both;
    tile.project_gated(both, y, p.first_line + line, 2 * C);
    for_each_value<32>(
        [&](int j, int i) { both[j][i] *= keep.factors[i / 2] * sigmoid(both[4 + j][i]); });
    Operand<32> edges;
    keep.template round<32>(edges, both);
    tile.strip.template write_planes<32>(p.planes, line, edges, p.lines - line);
  }
}

// The edges' gradients -> those of their projections, and on to x's where registers allow. The
// output gate's gradient is already in the last columns of dprojections.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::edges_backward>& tile) {
  const Params& p = tile.p;
  if (p.mask.data) ptx::prefetch_line(tile.strip.address(p.mask, 0));
  tile.strip.template prefetch_planes<32>(p.dplanes, 0);
  Operand<C> y;
  tile.normalise_x(y);
  const Keep<T> keep(tile.strip);
  Fragment<C> gradient = {};
#pragma unroll 1
  for (int line = 0; line < 2 * C; line += 32) {
    uint2 raw[4];
    tile.strip.template load_planes<32>(raw, p.dplanes, line);
    if (line + 32 < 2 * C) {
      tile.strip.template prefetch_planes<32>(p.dplanes, line + 32);
    } else if (reaches_x(C)) {
      tile.strip.template prefetch<C>(p.x);
      tile.strip.template prefetch<C>(p.dprojections, 4 * C);
      if (p.is_residual) tile.strip.template prefetch<C>(p.dout);
    }
    Fragment<64> both;
    tile.project_gated(both, y, line, 2 * C);
    Fragment<32> dedges;
    Strip<T>::transpose(dedges, raw);
    for_each_value<32>([&](int j, int i) {
      const float open = sigmoid(both[4 + j][i]);
      const float dvalue = dedges[j][i] * keep.factors[i / 2] * open;
      both[4 + j][i] = dvalue * both[j][i] * (1.0f - open);
      both[j][i] = dvalue;
    });
    Operand<64> dboth;
    keep.template round<64>(dboth, both);
    tile.strip.template write<32>(p.dprojections, line, dboth);
    tile.strip.template write<32>(p.dprojections, 2 * C + line, dboth + 4);
    if constexpr (reaches_x(C)) tile.slabs.accumulate(gradient, dboth);
  }
  if constexpr (reaches_x(C)) {
    tile.accumulate_columns(gradient, p.dprojections, 4 * C, 5 * C);
    tile.finish_backward(gradient, tile.standardised_x());
  }
}

// In float16 the planes hold the product times shrinkage^2 / scale.
template <class T, int C, Kernel Which>
__device__ __forceinline__ void standardise_product(const Tile<T, C, Which>& tile,
                                                    Fragment<C>& product, float (&reciprocals)[2]) {
  const Params& p = tile.p;
  uint2 raw[C / 8];
  tile.strip.template load_planes<C>(raw, p.planes, 0);
  Strip<T>::transpose(product, raw);
  const float squared = p.shrinkage ? *p.shrinkage * *p.shrinkage : 1.0f;
  tile.standardise(product, reciprocals, p.eps * (squared * squared), p.scale);
}

// The product's planes and x -> the result.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::product>& tile) {
  tile.strip.template prefetch<C>(tile.p.x);
  Operand<C> normalised, y;
  {
    Fragment<C> product;
    float reciprocals[2];
    standardise_product(tile, product, reciprocals);
    tile.to_operand(normalised, product, kOutNorm);
  }
  tile.normalise_x(y);
#pragma unroll 1
  for (int channel = 0; channel < C; channel += 64) {
    Fragment<64> value, gate;
    tile.project(gate, y, (kBiases + 4) * C + channel);
    tile.project(value, normalised, kOutBias * C + channel);
    for_each_value<64>([&](int j, int i) { value[j][i] *= sigmoid(gate[j][i]); });
    tile.finish(value, channel);
  }
}

// dout -> the gradients of the output's value and gate, and planes of the product's.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::product_backward>& tile) {
  const Params& p = tile.p;
  tile.strip.template prefetch<C>(p.x);
  Operand<C> normalised, y;
  Fragment<C> product;
  typename Tile<T, C, Kernel::product_backward>::Standardised standardised;
  standardise_product(tile, product, standardised.reciprocals);
  tile.strip.template prefetch<C>(p.dout);
  tile.strip.template write<C>(p.hidden, 0, product, kStoredMean);
  tile.to_operand(normalised, product, kOutNorm);
  tile.normalise_x(y);
#pragma unroll 1
  for (int channel = 0; channel < C; channel += 64) {
    Fragment<64> gate, dvalue, value;
    tile.project(gate, y, (kBiases + 4) * C + channel);
    tile.read_dupdate(dvalue, channel);
    for_each_value<64>([&](int j, int i) {
      const float open = sigmoid(gate[j][i]);
      dvalue[j][i] *= open;
      gate[j][i] = dvalue[j][i] * (1.0f - open);
    });
    tile.strip.template write<64>(p.dhidden, channel, dvalue);
    tile.project(value, normalised, kOutBias * C + channel);
    for_each_value<64>([&](int j, int i) { gate[j][i] *= value[j][i]; });
    tile.strip.template write<64>(p.dprojections, 4 * C + channel, gate);
  }

  // Registers cannot hold everything, so the product and dvalue come back from the cache.
  standardise_product(tile, product, standardised.reciprocals);
  round_to_pairs<T, C>(standardised.values, product);
  // A masked token has no variance, and the shrinkage must not make its gradient overflow.
#pragma unroll
  for (float& reciprocal : standardised.reciprocals) reciprocal = fminf(reciprocal, rsqrtf(p.eps));
  Fragment<C> gradient = {};
  tile.accumulate_columns(gradient, p.dhidden, 0, C);
  standardised.pass_back(gradient);
  Operand<C> dproduct;
  round_to_pairs<T, C>(dproduct, gradient);
  tile.strip.template write_planes<C>(p.dplanes, 0, dproduct);
}

}  // namespace evo::fused_layers
