// The transition's kernels. They take 64 hidden units at a time, which the forward pass never
// stores.
#pragma once

#include "ops/pair_layers/fused/tile.cuh"

namespace evo::fused_layers {

template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::transition>& tile) {
  const Params& p = tile.p;
  Operand<C> y;
  tile.normalise_x(y);
  tile.next_strip().template prefetch<C>(p.x);
  Fragment<C> update = {};
  // With a gate, a slab gives only 32 hidden units, and every other one waits here for the next.
  Operand<32> waiting = {};
#pragma unroll 1
  for (int line = 0; line < p.lines; line += p.is_gated ? 32 : 64) {
    Fragment<64> both;
    Operand<64> hidden;
    tile.project_gated(both, y, line, p.is_gated ? p.lines : 32);
    if (p.is_gated) {
      for_each_value<32>(
          [&](int j, int i) { both[j][i] *= both[4 + j][i] * sigmoid(both[4 + j][i]); });
#pragma unroll
      for (int n = 0; n < 8; ++n) hidden[n / 2][n % 2] = waiting[n / 2][n % 2];
      round_to_pairs<T, 32>(waiting, both);
      if (line % 64 == 0) continue;
#pragma unroll
      for (int n = 0; n < 8; ++n) hidden[4 + n / 2][n % 2] = waiting[n / 2][n % 2];
    } else {
      for_each_value<64>(
          [&](int j, int i) { both[j][i] = both[j][i] <= 0.0f ? 0.0f : both[j][i]; });
      round_to_pairs<T, 64>(hidden, both);
    }
    tile.slabs.accumulate(update, hidden);
  }
  tile.finish_all(update);
}

// dout -> the hidden units and their projections' gradients, and on to x's where registers allow.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::transition_backward>& tile) {
  const Params& p = tile.p;
  tile.strip.template prefetch<C>(p.dout);
  Operand<C> y, dupdate;
  tile.normalise_x(y, p.standardised);
  tile.read_dupdate(dupdate);
  Fragment<C> gradient = {};
#pragma unroll 1
  for (int line = 0; line < p.lines; line += 64) {
    Fragment<64> dhidden, both;
    Operand<64> dboth;
    tile.slabs.project(dhidden, dupdate);
    if (p.is_gated) {
#pragma unroll
      for (int part = 0; part < 64; part += 32) {
        tile.project_gated(both, y, line + part, p.lines);
        const Values own = dhidden + part / 8;
        for_each_value<32>([&](int j, int i) {
          const float up = both[j][i], gate = both[4 + j][i], open = sigmoid(gate);
          const float activation = gate * open;
          both[j][i] = own[j][i] * activation;
          both[4 + j][i] = own[j][i] * up * fmaf(activation, 1.0f - open, open);
          own[j][i] = up * activation;
        });
        round_to_pairs<T, 64>(dboth, both);
        tile.strip.template write<32>(p.hidden, line + part, own);
        tile.strip.template write<32>(p.dprojections, line + part, dboth);
        tile.strip.template write<32>(p.dprojections, p.lines + line + part, dboth + 4);
        if constexpr (reaches_x(C)) tile.slabs.accumulate(gradient, dboth);
      }
    } else {
      tile.project(both, y, kBiases * C + line);
      for_each_value<64>([&](int j, int i) {
        if (both[j][i] <= 0.0f) both[j][i] = dhidden[j][i] = 0.0f;
      });
      round_to_pairs<T, 64>(dboth, dhidden);
      tile.strip.template write<64>(p.hidden, line, both);
      tile.strip.template write<64>(p.dprojections, line, dboth);
      if constexpr (reaches_x(C)) tile.slabs.accumulate(gradient, dboth);
    }
  }
  if constexpr (reaches_x(C)) tile.finish_backward(gradient, tile.standardised_x());
}

}  // namespace evo::fused_layers
