// The transition's kernels. They take 64 hidden units at a time, which the forward pass never
// stores.
#include "ops/fused/gradient_of_x.cuh"

namespace evo::fused {

template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::transition>& tile) {
  const Params& p = tile.p;
  Operand<T, C> y;
  tile.normalise_x(y, [] {});
  tile.next().strip.template prefetch<C>(p.x, 0);
  Fragment<C> update = {};
  Operand<T, 64> hidden;
  // With a gate, a slab gives only 32 hidden units, and every other one waits here for the next.
  Operand<T, 32> waiting = {};
  const int step = p.is_gated ? 32 : 64;
#pragma unroll 1
  for (int line = 0;; line += step) {
    Fragment<64> both;
    tile.slabs.project(both, y), tile.slabs.finish(both);
    tile.add_gated_biases(both, line, p.is_gated ? p.lines : 32, p.is_gated ? kGateScale<T> : 1.0f);
    if (p.is_gated) {
      for_each_value<32>(
          [&](int j, int i) { both[j][i] *= scaled_sigmoid<T>(both[4 + j][i], both[4 + j][i]); });
      if (line % 64 == 0) {
        round_to_pairs<T, 32>(waiting, both);
        continue;
      }
      round_to_pairs<T, 32>(hidden + 32 / kChunk<T>, both);
#pragma unroll
      for (int n = 0; n < 64 / kChunk<T>; ++n) hidden[n / 2][n % 2] = waiting[n / 2][n % 2];
    } else {
      for_each_value<64>(
          [&](int j, int i) { both[j][i] = both[j][i] <= 0.0f ? 0.0f : both[j][i]; });
      round_to_pairs<T, 64>(hidden, both);
    }
    if (line + step == p.lines) break;
    tile.slabs.accumulate(update, hidden), tile.slabs.finish(update);
  }
  // y's registers are free now.
  const auto late = tile.afresh();
  const auto x = late.hold_residual(p.x);
  late.slabs.accumulate(update, hidden), late.slabs.finish(update);
#pragma unroll
  for (int channel = 0; channel < C; channel += 64) {
    late.template add_bias<64>(update + channel / 8, kOutBias * C + channel);
    late.finish(update + channel / 8, x, channel);
  }
}

// dout -> the hidden units and their projections' gradients, and on to x's where registers allow.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::transition_backward>& tile) {
  const Params& p = tile.p;
  const auto& inbox = tile.inbox;
  Operand<T, C> y, dupdate;
  tile.normalise_x(y, [&] { inbox.request(p.dout); }, p.standardised);
  tile.take_dupdate(dupdate);
  reaches_x(C) ? inbox.request(p.x) : tile.request_next();
  Fragment<C> gradient = {};
#pragma unroll 1
  for (int line = 0; line < p.lines; line += 64) {
    Fragment<64> dhidden, both;
    Operand<T, 64> dboth;
    tile.slabs.project(dhidden, dupdate), tile.slabs.project(both, y);
    tile.slabs.finish(dhidden, both);
    if (p.is_gated) {
#pragma unroll
      for (int part = 0; part < 64; part += 32) {
        tile.add_gated_biases(both, line + part, p.lines);
        const Values own = dhidden + part / 8;
        for_each_value<32>([&](int j, int i) {
          const float up = both[j][i], gate = both[4 + j][i], open = sigmoid<T>(gate);
          const float activation = gate * open;
          both[j][i] = own[j][i] * activation;
          both[4 + j][i] = own[j][i] * up * fmaf(activation, 1.0f - open, open);
          own[j][i] = up * activation;
        });
        round_to_pairs<T, 64>(dboth, both);
        tile.strip.template write<32>(p.hidden, line + part, own);
        // The products run during the other stores.
        if (part == 0) tile.slabs.project(both, y);
        if (reaches_x(C)) tile.slabs.accumulate(gradient, dboth);
        tile.strip.template write<32>(p.dprojections, line + part, dboth);
        tile.strip.template write<32>(p.dprojections, p.lines + line + part, dboth + 4);
        if (part == 0) tile.slabs.finish(both);
        if (reaches_x(C)) tile.slabs.finish(gradient);
      }
    } else {
      tile.template add_bias<64>(both, kBiases * C + line);
      for_each_value<64>([&](int j, int i) {
        if (both[j][i] <= 0.0f) both[j][i] = dhidden[j][i] = 0.0f;
      });
      round_to_pairs<T, 64>(dboth, dhidden);
      tile.strip.template write<64>(p.hidden, line, both);
      tile.strip.template write<64>(p.dprojections, line, dboth);
      if (reaches_x(C)) tile.slabs.accumulate(gradient, dboth), tile.slabs.finish(gradient);
    }
  }
  if constexpr (reaches_x(C)) {
    const auto late = tile.afresh();
    late.finish_backward(gradient, late.standardised_x([&] { late.inbox.request(p.dout); }));
  }
}

}  // namespace evo::fused

using namespace evo;
using namespace evo::fused;

EVO_FUSED_KERNEL(transition)
#ifdef EVO_WITH_BACKWARD
EVO_FUSED_KERNEL(transition_backward)
#ifdef EVO_WITH_GRADIENT_OF_X
EVO_FUSED_KERNEL(gradient_of_x)
#endif
#endif
