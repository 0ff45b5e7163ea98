// The attention layer's kernels, on either side of attention itself.
#include "ops/fused/gradient_of_x.cuh"

namespace evo::fused {

// x -> q, k and v side by side, and planes of the pair bias. Either may be left out.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::qkv>& tile) {
  const Params& p = tile.p;
  Operand<T, C> y;
  tile.normalise_x(y, [&] { tile.request_next(); });
  if (p.planes.data) {
    Fragment<8> bias = {};
#pragma unroll
    for (int j = 0; j < C / kChunk<T>; j += 2) {
      auto weight = pair_bias_weight(tile, j * kChunk<T> / 32 * 32);
      const int w = j % weight.kWords;
      multiply_chunks<T>(bias[0], y + j, weight.word(w), weight.word(w + 1));
    }
    tile.strip.write_few_planes(p.planes, bias, p.heads);
  }
#pragma unroll 1
  for (int line = 0; line < p.lines; line += 64) {
    Fragment<64> values;
    tile.slabs.project(values, y), tile.slabs.finish(values);
    tile.strip.template write<64>(p.projections, line, values);
  }
}

// In training, attention's values have lost their means, which come with what it gave.
template <class T, int C, Kernel Which>
__device__ __forceinline__ void request_attended(const Tile<T, C, Which>& tile) {
  tile.inbox.request(tile.p.attended);
  if (!kIsTf32<T> && tile.p.means.data) tile.second_inbox().request(tile.p.means);
}

// For 64 channels.
template <class T, int C, Kernel Which>
__device__ __forceinline__ void restore_means(Pairs attended, const Tile<T, C, Which>& tile,
                                              int channel) {
  if constexpr (!kIsTf32<T>) {
    if (Which == Kernel::attended && !tile.p.means.data) return;
    Operand<T, 64> means;
    tile.afresh().second_inbox().template take<64>(means, tile.p.means, channel);
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      attended[n / 2][n % 2] = ptx::add_pairs<T>(attended[n / 2][n % 2], means[n / 2][n % 2]);
    }
  }
}

// What attention gave, and x -> the result. Finding the gate here spares writing and reading it.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::attended>& tile) {
  const Params& p = tile.p;
  const auto& inbox = tile.inbox;
  Operand<T, C> y, gated;
  tile.normalise_x(y, [&] { request_attended(tile); });
#pragma unroll
  for (int line = 0; line < C; line += 64) {
    Fragment<64> gate;
    tile.slabs.project(gate, y);
    if (line == 0) {
      inbox.await();
      inbox.take(gated, p.attended);
      inbox.request(p.x);
    }
    restore_means(gated + line / kChunk<T>, tile, line);
    tile.slabs.finish(gate);
    tile.template add_bias<64>(gate, (kBiases + 3) * C + line, kGateScale<T>);
    // The output's weight holds the scale that these values lack.
    for_each_value<64>([&](int j, int i) {
      gate[j][i] = scaled_sigmoid<T>(gate[j][i], widen_at<T>(gated + line / kChunk<T>, j, i));
    });
    round_to_pairs<T, 64>(gated + line / kChunk<T>, gate);
  }
#pragma unroll 1
  for (int channel = 0; channel < C; channel += 64) {
    Fragment<64> update;
    tile.slabs.project(update, gated);
    const auto x = tile.template hold_residual<64>(p.x, channel);
    tile.slabs.finish(update);
    tile.template add_bias<64>(update, kOutBias * C + channel);
    tile.finish(update, x);
  }
}

// dout -> the gradients of what attention gave and of the gate, and the gated values again.
template <class T, int C>
__device__ __forceinline__ void run(const Tile<T, C, Kernel::attended_backward>& tile) {
  const Params& p = tile.p;
  const auto& inbox = tile.inbox;
  constexpr bool kHasTray = Tile<T, C, Kernel::attended_backward>::kShape.has_adder;
  Operand<T, C> y, dupdate;
  tile.normalise_x(y, [&] { inbox.request(p.dout); }, p.standardised);
  tile.strip.template prefetch<C>(p.attended, 0);
  tile.take_dupdate(dupdate);
  request_attended(tile);
  if constexpr (kHasTray) {
    tile.tray().wait_until_empty();
    tile.tray().template put<C>(kOutputs, 0, dupdate);
  }
#pragma unroll 1
  for (int line = 0; line < C; line += 64) {
    Operand<T, 64> attended;
    Fragment<64> gate, gradient;
    tile.slabs.project(gate, y), tile.slabs.project(gradient, dupdate);
    if (line == 0) inbox.await();
    inbox.template take<64>(attended, p.attended, line);
    restore_means(attended, tile, line);
    tile.afresh().template request_next<64>(line);
    tile.slabs.finish(gate, gradient);
    tile.template add_bias<64>(gate, (kBiases + 3) * C + line);
    const auto strip = tile.afresh().strip;
#pragma unroll
    for (int part = 0; part < 8; part += 4) {
      Fragment<32> gated;
      for_each_value<32>([&](int j, int i) {
        const float open = sigmoid<T>(gate[part + j][i]);
        gated[j][i] = widen_at<T>(attended, part + j, i) * open;
        gate[part + j][i] = gradient[part + j][i] * gated[j][i] * (1.0f - open);
        gradient[part + j][i] *= open;
      });
      if constexpr (kHasTray) {
        tile.tray().template put<32>(kInputs, line + 8 * part, gated);
      } else {
        strip.template write<32>(p.hidden, line + 8 * part, gated);
      }
      strip.template write<32>(p.dattended, line + 8 * part, gradient + part);
      strip.template write<32>(p.dprojections, line + 8 * part, gate + part);
    }
  }
  if constexpr (kHasTray) tile.tray().hand_over();
}

}  // namespace evo::fused

using namespace evo;
using namespace evo::fused;

EVO_FUSED_KERNEL(qkv)
EVO_FUSED_KERNEL(attended)
#ifdef EVO_WITH_BACKWARD
EVO_FUSED_KERNEL(attended_backward)
EVO_FUSED_KERNEL(gradient_of_x)
#endif
