// The kernel that ends a backward pass, where an op's own cannot go on to the gradient of x.
#pragma once

#include "ops/fused/tile.cuh"

namespace evo::fused {

// The lane's B fragments of the pair bias's weight, for 32 channels. Its heads are too few for a
// slab.
template <class T, int C, Kernel Which>
__device__ __forceinline__ Raw<T> pair_bias_weight(const Tile<T, C, Which>& tile, int channel) {
  return load<T>(tile.vectors() + kPairBiasWeight * C, 8 * (channel + threadIdx.x % 32));
}

// Adds the pair bias's share to the gradient of y, and passes its own on for its weight's.
template <class T, int C>
__device__ __forceinline__ void add_pair_bias_gradient(
    const Tile<T, C, Kernel::gradient_of_x>& tile, Fragment<C>& gradient) {
  const Params& p = tile.p;
  const Strip<T>& strip = tile.strip;
  u32 left[4] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int head = 2 * strip.t + i;
      if (head >= p.heads) continue;
      left[half] |= u32{strip.template at<T>(p.dbias, half)[head * p.dbias.channel].bits} << 16 * i;
    }
    if constexpr (Tile<T, C, Kernel::gradient_of_x>::kShape.has_adder) {
      tile.tray().put_heads(half, strip.places[half].is_real ? left[half] : 0);
    } else if (p.dbias_lines.data && strip.token(half) < p.tokens) {
      reinterpret_cast<u32*>(strip.line(p.dbias_lines, half))[strip.t] = left[half];
    }
  }
#pragma unroll
  for (int j = 0; j < C / 8; ++j) {
    ptx::mma_m16n8k16<T>(gradient[j], left, pair_bias_weight(tile, j / 4 * 32).word(j % 4), 0);
  }
}

// The projections' gradients -> x's. An adder takes k's columns, which are the last, and the pair
// bias's.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::gradient_of_x>& tile) {
  const Params& p = tile.p;
  const auto& inbox = tile.inbox;
  constexpr bool kHasTray = Tile<T, C, Kernel::gradient_of_x>::kShape.has_adder;
  const int columns = p.slab_count * kSlabLines;
  const auto request_first = [&] {
#pragma unroll
    for (int column = 0; column < C; column += 64) {
      column < columns ? inbox.template request<64>(p.dprojections, column)
                       : inbox.template request<64>(p.dout, column);
    }
  };
  Standardised<T, C> x;
  if constexpr (kHasTray) {
    tile.standardise_x(x.reciprocals, request_first,
                       [&](Values values) { tile.tray().start(values); });
  } else {
    x = tile.standardised_x(request_first);
  }
  Fragment<C> gradient = {};
  if (p.dbias.data) add_pair_bias_gradient(tile, gradient);
  const auto request_dout = [&](int channel) { inbox.template request<64>(p.dout, channel); };
  if constexpr (kHasTray) {
    tile.accumulate_columns(gradient, p.dprojections, 0, columns, request_dout,
                            [&](int column, Pairs terms) {
                              if (column >= 3 * C)
                                tile.tray().put_real(column - 3 * C, terms, tile.strip);
                            });
    tile.tray().hand_over(), tile.tray().take_back(x);
  } else {
    tile.accumulate_columns(gradient, p.dprojections, 0, columns, request_dout);
  }
  tile.afresh().finish_backward(gradient, x);
}

}  // namespace evo::fused
